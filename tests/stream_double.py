"""`torch.cuda`'s streams for CPU tensors, as far as offloading uses them.

    with streams_on(device) as copies:
        ...

On a GPU that only lists the copies. On the CPU every op runs at once, and the double raises where a
GPU might have raced, whatever the timing:

- Two streams use one storage, one of them writes, and no wait orders them.
- Memory is freed while a stream that did not allocate it may use it, with no `record_stream`.
- Memory is used by another stream before that has waited for the one that allocated it.
- A copy to or from pinned memory blocks the host, or anything else touches pinned memory.
"""

import contextlib
import functools
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_engine.pytorch._offload import block

aten = torch.ops.aten


class Copy(NamedTuple):
    way: str  # "out" or "back"
    size: int
    stream: object


class Stream:
    """`seen` has, for each stream, how many of its ops come before this one's next."""

    device = torch.device("cpu")

    def __init__(self, device=None):
        self.seen = {self: 0}

    def record_event(self):
        return dict(self.seen)

    def wait_event(self, event):
        self.seen |= {s: count for s, count in event.items() if count > self.seen.get(s, 0)}

    def wait_stream(self, other):
        self.wait_event(other.seen)

    def follows(self, uses):
        return all(count <= self.seen.get(stream, 0) for stream, count in uses.items())


class _Memory:
    def __init__(self, owner):
        self.owner, self.reads, self.writes, self.recorded = owner, {}, {}, set()
        self.pinned = False


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


@functools.cache
def _written_by(op):
    return [(i, each.name) for i, each in enumerate(op._schema.arguments) if each.is_write]


class _Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.copies = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if isinstance(op, torch._ops.HigherOrderOperator):
            with self:
                return op.dispatch(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        if op is aten.copy_.default and (pinned := [self.is_pinned(t) for t in args[:2]]).count(1):
            way, stream = "out" if pinned[0] else "back", torch.cuda.current_stream()
            self.copies.append(Copy(way, args[0].nbytes, stream))
            assert args[2:] == (True,), "a copy blocks the host"
        return self.run(op, args, kwargs or {})

    def is_pinned(self, tensor):
        return tensor.is_pinned()

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


class _Double(_Watcher):
    def __init__(self):
        super().__init__()
        self.current = self.default = Stream()
        self.faults, self._memories = [], {}

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def memory(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = _Memory(owner or self.default)
            weakref.finalize(storage, self._freed, storage._cdata).atexit = False
        return self._memories[storage._cdata]

    def _freed(self, key):
        memory = self._memories.pop(key)
        for uses in () if memory.pinned else (memory.reads, memory.writes):
            unrecorded = {s: count for s, count in uses.items() if s not in memory.recorded}
            if not memory.owner.follows(unrecorded):
                self.faults.append("memory was freed while another stream used it")

    def is_pinned(self, tensor):
        return self.memory(tensor).pinned

    def run(self, op, args, kwargs):
        pins, stream = kwargs.get("pin_memory"), self.current
        result = op(*args, **{**kwargs, "pin_memory": False} if pins else kwargs)
        if op.is_view or (op.overloadpacket in (aten.set_, aten.new_empty) and not result.numel()):
            return result
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_by(op)]
        stream.seen[stream] += 1
        if op.overloadpacket not in (aten.set_, aten.new_empty):
            self._use((*args, *kwargs.values()), False, op)
        if op.overloadpacket is not aten.set_:
            self._use((written, result), True, op)  # an allocation takes over what was there
        if pins:
            self._memories[result.untyped_storage()._cdata] = memory = _Memory(stream)
            memory.pinned = True
        return result

    def _use(self, tensors, writes, op):
        stream = self.current
        for tensor in _tensors(tensors):
            if tensor.is_cpu and tensor.numel():
                memory = self.memory(tensor, stream if writes else None)
                if not all(map(stream.follows, (memory.writes, memory.reads if writes else {}))):
                    self.faults.append(f"{op} races with another stream")
                if memory.pinned and op is not aten.copy_.default:
                    self.faults.append(f"{op} touches pinned memory")
                (memory.writes if writes else memory.reads)[stream] = stream.seen[stream]


@contextlib.contextmanager
def streams_on(device):
    """Gives the list of copies to and from pinned memory."""
    if torch.device(device).type != "cpu":
        with _Watcher() as watcher:
            yield watcher.copies
        return
    double = _Double()
    cuda = {"Stream": Stream, "stream": double.stream, "current_stream": lambda *_: double.current}

    def record_stream(tensor, stream):
        double.memory(tensor).recorded.add(stream)

    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(block, "has_streams", lambda device: device.type == "cpu"),
        mock.patch.object(torch.Tensor, "record_stream", record_stream),
        double,
    ):
        yield double.copies
    assert not double.faults, ", ".join(double.faults)
