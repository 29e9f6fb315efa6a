"""`torch.cuda`'s graphs for CPU tensors.

    with graphs_on(device):
        model = te.make_graphed_callables(model, (x,))  # or torch.cuda.graph(...)

On a GPU that does nothing. On the CPU it puts in a double that is as strict as the real thing:

- A capture has no effect on memory or on the random stream, and may not read a value on the host.
- A host read spoils it, and so does a wait for a stream, on another thread too unless that is let
  through. PyTorch is then unusable until a capture has ended well.
- A replay runs the recorded ATen ops and kernels on the recorded addresses, and nothing else.
- A graph keeps no outside tensor alive. Its replay raises if one has been freed.
- Memory that is freed during a capture is used again by later captures of the same pool.
- PyTorch's matrix products use a workspace of their stream, which dies with any of its graphs.
"""

import collections
import contextlib
import functools
import itertools
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from transformer_engine.common._op_table import ALL_OPS
from transformer_engine.pytorch import _splits
from transformer_engine.pytorch._backend import reference
from transformer_engine.pytorch._backend.moe import ops as moe_ops
from transformer_engine.pytorch._graphs import gpu
from transformer_engine.pytorch._scaling import in_graph
from transformer_engine.pytorch.attention import _sequences

aten = torch.ops.aten
_HOST_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd

_pools, _handles = {}, itertools.count(1)
_recorder = None
_unusable = False
_streams = []  # the side streams that are entered
replays = collections.Counter()  # "all" counts every replay of the double


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    if type(value) is dict:
        return {name: _mapped(function, each) for name, each in value.items()}
    return value


def _listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


class _Pool:
    """Blocks by size, each with a weak reference to the storage that last had it."""

    def __init__(self):
        self.blocks, self.addresses = collections.defaultdict(list), {}

    def moved_in(self, tensor):
        size = tensor.untyped_storage().nbytes()
        entry = next((entry for entry in self.blocks[size] if entry[1].expired()), None)
        if entry is None:
            entry = [np.full(size, 255, np.uint8), None]
            self.blocks[size].append(entry)
        storage = torch.from_numpy(entry[0]).untyped_storage()
        entry[1], self.addresses[storage.data_ptr()] = StorageWeakRef(storage), entry[0]
        storage.copy_(tensor.untyped_storage())
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.new_empty(0).set_(storage, *place)


class _Recorder(TorchDispatchMode):
    """Runs each op, for the shapes of its results, and undoes it all at the end."""

    def __init__(self, graph, mode):
        super().__init__()
        self.mode, self.thread, self.spoiled = mode, threading.current_thread(), False
        self.graph, self.before, self.made = graph, {}, []
        self.random, self.in_kernel = torch.get_rng_state(), False

    def address_of(self, tensor):
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) and address not in self.before:
            whole = gpu.borrowed(torch.empty(0, dtype=torch.uint8).set_(storage))
            self.before[address] = (whole, whole.clone())
            if address not in self.graph._pool.addresses:
                self.graph._outside.append(StorageWeakRef(storage))
                self.before[address] += (storage,)
        return gpu.borrowed(tensor.as_subclass(torch.Tensor)) if address else tensor.clone()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        if op.namespace == "transformer_engine":  # Python, which a replay skips
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):  # in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        masked = op is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if op.overloadpacket in _HOST_READS or masked:
            _refuse_to_read()
        if op is aten.lift_fresh.default:  # a Python number, which becomes part of the graph
            self.graph._constants.append(args[0])
        if op.overloadpacket in _PRODUCTS and _streams:
            self.graph._workspace = _streams[-1].workspace
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        operands = _mapped(self.address_of, (args, kwargs))
        result = op(*args, **kwargs)
        result = _mapped(self.allocated, result)
        if op.overloadpacket not in _ALLOCATIONS:
            self.graph._nodes.append((op, *operands, _mapped(self.address_of, _listed(result))))
        return result

    def allocated(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        if not address or address in self.before:
            return tensor
        tensor = self.graph._pool.moved_in(tensor)
        self.address_of(tensor)
        if tensor.is_floating_point() or tensor.dtype == torch.uint8:  # indices must stay valid
            self.made.append(self.graph._pool.addresses[tensor.untyped_storage().data_ptr()])
        return tensor

    def launch(self, kernel, operands):
        with _disable_current_modes(), mock.patch.object(self, "in_kernel", True):
            self.graph._nodes.append((kernel, _mapped(self.address_of, operands), {}, []))
            kernel(*operands)

    def undo(self):
        torch.set_rng_state(self.random)
        for whole, values, *_ in self.before.values():
            whole.copy_(values)
        for block in self.made:
            block.fill(255)  # NaN, in every format


class _Stream:
    def __init__(self):
        self.workspace = SimpleNamespace(freed=False)

    def synchronize(self):
        if _recorder:
            own = _recorder.thread is threading.current_thread()
            if _recorder.mode == "global" or (own and _recorder.mode == "thread_local"):
                _refuse_to_read()


@contextlib.contextmanager
def _side_stream(device):
    _streams.append(_Stream())
    try:
        yield
    finally:
        _streams.pop()


class Graph:
    _stream = _workspace = None

    def __init__(self):
        self.reset()

    def __del__(self):
        self.reset()

    def reset(self):
        if self._stream is not None:
            self._stream.workspace.freed = True
            self._stream.workspace, self._stream = SimpleNamespace(freed=False), None
        self._nodes, self._outside, self._constants, self._pool = None, [], [], None

    def register_generator_state(self, generator):
        """Only the default generator is replayed."""

    def replay(self):
        if self._nodes is None:
            raise RuntimeError("Called replay without a preceding successful capture.")
        if any(s.expired() for s in self._outside) or (self._workspace and self._workspace.freed):
            raise RuntimeError("The graph uses memory that has been freed.")
        replays["all"] += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self._nodes:
                for target, value in zip(results, _listed(op(*args, **kwargs))):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                        target.copy_(value)


@contextlib.contextmanager
def _capture(graph, pool=None, stream=None, capture_error_mode="global"):
    global _recorder, _unusable
    assert _recorder is None, "captures cannot be nested"
    graph._nodes, graph._pool = [], _pools.setdefault(pool or _new_handle(), _Pool())
    graph._stream = _streams[-1] if _streams else None
    _recorder = recorder = _Recorder(graph, capture_error_mode)
    try:
        with recorder:
            yield
    finally:
        _recorder = None
        recorder.undo()
        recorder.before.clear()
        if _unusable := recorder.spoiled:
            raise RuntimeError("The operation failed due to a previous error during capture.")


def _new_handle():
    return (0, next(_handles))


def _is_capturing():
    return _recorder is not None and not _recorder.in_kernel


def _refuse_to_read(*_):
    _recorder.spoiled = True
    raise RuntimeError("The host read or waited, which is not permitted when stream is capturing.")


def _unless_capturing(function, instead):
    return lambda *args: (instead if _is_capturing() else function)(*args)


def _as_one_launch(kernel):
    return _unless_capturing(kernel, lambda *operands: _recorder.launch(kernel, operands))


def _patches():
    def nothing(*_):
        return contextlib.nullcontext()

    cuda = {
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": _new_handle,
        "Stream": _Stream,
        **dict.fromkeys(("stream", "current_stream", "synchronize"), nothing),
        "is_current_stream_capturing": _is_capturing,
    }
    yield mock.patch.multiple(torch.cuda, **cuda)
    yield mock.patch.multiple(gpu, has_graphs=lambda d: d.type == "cpu", side_stream=_side_stream)
    for module, names in ((reference, ALL_OPS), (moe_ops.reference, moe_ops._SCHEMAS)):
        kernels = {n: _as_one_launch(getattr(module, n)) for n in names if hasattr(module, n)}
        yield mock.patch.multiple(module, **kernels)
    for name in ("tolist", "numpy"):
        read = _unless_capturing(getattr(torch.Tensor, name), _refuse_to_read)
        yield mock.patch.object(torch.Tensor, name, read)

    # A scaler's handle is on the host wherever the model is. Any other tensor stands for a GPU's.
    def on_host(handle, find=in_graph._scaler):
        with _disable_current_modes():
            return find(handle)

    yield mock.patch.object(in_graph, "_scaler", on_host)
    ours = [m for name, m in sys.modules.items() if name.startswith("transformer_engine.pytorch")]
    for check in (_sequences.free_to_read, _splits.is_readable):
        strict = _unless_capturing(check, lambda value: not isinstance(value, torch.Tensor))
        for module in ours:
            if vars(module).get(check.__name__) is check:
                yield mock.patch.object(module, check.__name__, strict)


@contextlib.contextmanager
def graphs_on(device):
    """Inside, graphs can be captured on this device. Replay them inside too."""
    with contextlib.ExitStack() as stack:
        if torch.device(device).type == "cpu":
            stack.callback(_pools.clear)
            for patch in _patches():
                stack.enter_context(patch)
        yield
        assert not _unusable, "the last capture was spoiled"
