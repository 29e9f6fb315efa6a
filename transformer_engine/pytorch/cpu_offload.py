"""Keeping activations in host memory until the backward pass."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._checks import check_size
from ._offload import block
from ._offload.layer import MARK, Layer, is_plain
from ._scaling import region
from .tensor._storage import Quantized

__all__ = ["ManualOffloadSynchronizer", "get_cpu_offload_context", "mark_not_offload"]

_saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks


def mark_not_offload(*tensors: Any) -> None:
    """Keep these tensors or quantized storages on the GPU, with all that shares their memory.

    Call it before the layer's copies start. None is skipped.
    """
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor | Quantized | None):
            found = type(tensor).__name__
            raise TypeError(f"tensors[{i}] is a {found}, expected a tensor, a storage or None.")
    for tensor in tensors:
        parts = [tensor]
        if isinstance(tensor, Quantized):
            whole = getattr(tensor, "_whole", None)
            parts += (tensor if whole is None else whole)._tensors()
        for part in parts:
            if isinstance(part, Tensor):
                setattr(part, MARK, True)
            if is_plain(part):
                block.keep_on_device(part)


class ManualOffloadSynchronizer:
    """Moves activations when told to. `get_cpu_offload_context` makes one.

    A `layer_id` counts the entries into the context from 0 to `num_layers - 1`, and means the
    latest such call with gradients. No method blocks the host. A layer that the backward pass finds
    in host memory is reloaded then.
    """

    def __init__(
        self, num_layers: int, retain_pinned_cpu_buffers: bool = False, offload_stream: Any = None
    ) -> None:
        check_size("num_layers", num_layers)
        if offload_stream is not None and not hasattr(offload_stream, "wait_stream"):
            raise TypeError(f"offload_stream is {offload_stream!r}, expected a torch.cuda.Stream.")
        self.num_layers, self._given = num_layers, offload_stream
        self._layers = [Layer() for _ in range(num_layers)]
        self._streams: dict[torch.device, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.num_layers,)  # a copy of a model shares no activations or streams

    @property
    def offload_stream(self) -> Any:
        """The stream of the current GPU's copies."""
        return self._given or self._side_of(torch.cuda.current_stream().device)

    @torch._disable_dynamo
    def start_offload_layer(self, layer_id: int) -> None:
        """Begin to copy the layer's activations, after the work that is queued so far."""
        self._layer(layer_id).start_offload(self._side_of)

    @torch._disable_dynamo
    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Free their GPU memory. Later kernels wait for the copies, which begin now if need be."""
        self.start_offload_layer(layer_id)
        self._layer(layer_id).release()

    @torch._disable_dynamo
    def start_reload_layer(self, layer_id: int) -> None:
        """Begin to copy them back. The backward pass waits for each where it needs it."""
        self._layer(layer_id).start_reload()

    def _layer(self, layer_id: int) -> Layer:
        if not isinstance(layer_id, int) or not 0 <= layer_id < self.num_layers:
            raise ValueError(f"layer_id is {layer_id!r}, expected 0 to {self.num_layers - 1}.")
        return self._layers[layer_id]

    def _side_of(self, device: torch.device) -> Any:
        if self._given is not None and self._given.device != device:
            raise ValueError(
                f"offload_stream is on {self._given.device}, but an activation is on {device}."
            )
        if device not in self._streams:
            self._streams[device] = self._given or torch.cuda.Stream(device)
        return self._streams[device]


def _may_offload() -> bool:
    """Not inside a checkpoint, whose hooks save nothing at all."""
    hooks = _saved_tensor_hooks(False)
    if hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint":
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        warnings.warn("Activations stay on the GPU while a graph is captured.", stacklevel=2)
        return False
    return True


class _Context(contextlib.ContextDecorator):
    """Entered once for each layer, in order. It moves the first `offloaded` of them by itself, or
    if that is None, leaves all of them to `mover`."""

    def __init__(self, mover: ManualOffloadSynchronizer, offloaded: int | None) -> None:
        self._mover, self._offloaded = mover, offloaded
        # A layer's copies run beside this many later layers, and its reload beside as many. So the
        # GPU never holds more layers than those that are not offloaded, or than one.
        self._lag = max(mover.num_layers - (offloaded or 0) - 1, 0)
        self._next, self._hooks = 0, contextlib.ExitStack()
        self._due: Layer | None = None  # to reload when the latest layer's backward pass begins
        self.inside_context = False  # Megatron reads it

    def __reduce__(self) -> tuple[Any, ...]:
        return _Context, (self._mover, self._offloaded)

    @torch._disable_dynamo
    def __enter__(self) -> _Context:
        if region.in_backward():  # a recomputation, whose results are used at once
            return self
        if self.inside_context:
            raise RuntimeError("The offloading context is entered twice. Enter it for each layer.")
        self.inside_context = True
        if torch.is_grad_enabled() and (self._offloaded is None or self._next < self._offloaded):
            self._mover._layers[self._next] = layer = Layer()
            if _may_offload():
                hooks = torch.autograd.graph.saved_tensors_hooks(layer.pack, layer.unpack)
                self._hooks.enter_context(hooks)
        return self

    @torch._disable_dynamo
    def __exit__(self, kind: object, *error: object) -> None:
        if region.in_backward():
            return
        self._hooks.close()
        index, self._due, self.inside_context = self._next, None, False
        self._next = 0 if kind else (index + 1) % self._mover.num_layers
        if kind or self._offloaded is None or not torch.is_grad_enabled():
            return
        if index < self._offloaded:
            self._mover.start_offload_layer(index)
        if 0 <= index - self._lag < self._offloaded:
            self._due = self._mover._layers[index - self._lag]
            self._due.release()

    @torch._disable_dynamo
    def synchronization_function(self, tensor: Any) -> Any:
        """Returns a layer's output, whose gradient now starts the reload of an earlier layer."""
        if self._due is not None and not region.in_backward():
            for each in pytree.tree_leaves(tensor):
                if isinstance(each, Tensor) and each.grad_fn is not None:
                    each.grad_fn.register_prehook(functools.partial(_reload, self._due))
        return tensor


@torch._disable_dynamo
def _reload(layer: Layer, grads: object) -> None:
    layer.start_reload()


def _unchanged(tensor: Any) -> Any:
    return tensor


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> tuple[Any, ...]:
    """A context to enter around each of `model_layers` layers, and a function for its output.

    What the first `num_layers` save for the backward pass waits in pinned host memory. The copies
    run on `offload_stream`, or on a new one, beside the other layers' kernels.

    With `manual_synchronization`, a third result takes the place of `num_layers`: a
    `ManualOffloadSynchronizer`, or None unless `enabled`. `double_buffering` and
    `retain_pinned_cpu_buffers` are speed hints with no effect.
    """
    if not enabled:
        return (contextlib.nullcontext(), _unchanged, None)[: 3 if manual_synchronization else 2]
    if offload_weights:
        raise NotImplementedError("offload_weights is True, which is not supported.")
    if not offload_activations:
        if manual_synchronization:
            raise ValueError("manual_synchronization is True, but offload_activations is False.")
        num_layers, model_layers = 0, 1
    check_size("model_layers", model_layers)
    mover = ManualOffloadSynchronizer(model_layers, retain_pinned_cpu_buffers, offload_stream)
    if manual_synchronization:
        return (context := _Context(mover, None)), context.synchronization_function, mover
    if not isinstance(num_layers, int) or not 0 <= num_layers <= model_layers:
        raise ValueError(f"num_layers is {num_layers!r}, expected 0 to {model_layers}.")
    return (context := _Context(mover, num_layers)), context.synchronization_function
