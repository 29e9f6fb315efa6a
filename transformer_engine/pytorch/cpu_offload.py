"""Keeping activations in host memory until the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend.memory import PLAIN_TYPES
from ._checks import check_size

__all__ = ["get_cpu_offload_context"]

_LEAST_VALUES = 1 << 18  # a smaller tensor is not worth two transfers


class _Offloaded(NamedTuple):
    values: Tensor
    device: torch.device


def _pack(x: Tensor) -> Any:
    weight = isinstance(x if x._base is None else x._base, torch.nn.Parameter)
    if weight or type(x) not in PLAIN_TYPES or not x.is_cuda or x.numel() < _LEAST_VALUES:
        return x.detach()
    values = torch.empty_like(x, device="cpu", pin_memory=True)
    return _Offloaded(values.copy_(x.detach(), non_blocking=True), x.device)


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, _Offloaded):
        return packed.values.to(packed.device, non_blocking=True)
    return packed


class _Layers:
    """Entered once for each layer, in order. The first `offloaded` save to host memory."""

    def __init__(self, offloaded: int, layers: int) -> None:
        self._offloaded, self._layers, self._next = offloaded, layers, 0
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> None:
        if self._next < self._offloaded:
            # Recomputation tells segments apart by their hook, so each gets a new one.
            hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: _pack(x), _unpack)
            self._hooks.enter_context(hooks)

    def __exit__(self, kind: object, *error: object) -> None:
        self._hooks.close()
        self._next = 0 if kind else (self._next + 1) % self._layers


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
) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """A context to enter around each of `model_layers` layers, and a function for its output.

    What the first `num_layers` save for the backward pass waits in pinned host memory. The copies
    run on the current stream, so the function has nothing to wait for, and `double_buffering`,
    `retain_pinned_cpu_buffers` and `offload_stream` are speed hints with no effect.
    """
    if manual_synchronization or (enabled and offload_weights):
        name = "manual_synchronization" if manual_synchronization else "offload_weights"
        raise NotImplementedError(f"{name} is True, which is not supported.")
    if not (enabled and offload_activations):
        return contextlib.nullcontext(), lambda x: x
    check_size("model_layers", model_layers)
    if num_layers is None or not 0 <= num_layers <= model_layers:
        raise ValueError(f"num_layers is {num_layers}, expected 0 to {model_layers}.")
    return _Layers(num_layers, model_layers), lambda x: x
