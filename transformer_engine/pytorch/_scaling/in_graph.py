"""Delayed scaling for compiled code.

The state is no input of the graph. Opaque ops fetch the scales and hand over the amaxes while the
graph runs, so recomputation and evaluation follow the same rules as in eager mode. Each op takes
an `anchor`: a tensor that it reads or claims to write, only to hold its place in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from ...common._policy import BY_KEY
from .._backend.library import LIBRARY
from .._collectives import Group
from .._core.dense import BACKWARD_SLOTS, FORWARD_SLOTS, groups_of
from .._core.function import Slots
from .._core.grouped import GroupedDense
from .._core.stage import Step
from . import region, registry
from .scaler import Scaler

# Orders the amaxes before the update, where an autocast begins and ends inside one graph.
ORDER = torch.zeros(1, device="cpu")

_ops = torch.ops.transformer_engine


def opaque_op(
    schema: str, fake: Callable[..., Any] = lambda *operands: None
) -> Callable[[Any], None]:
    def register(function: Callable[..., Any]) -> None:
        unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)  # a replay would skip its Python
        LIBRARY.define(function.__name__ + schema, tags=[unsafe] if unsafe else [])
        LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"transformer_engine::{function.__name__}", fake, lib=LIBRARY)

    return register


def _scaler(handle: Tensor) -> Any:
    return registry.find(int(handle))


def _fake_scales(anchor: Tensor, handle: Tensor, slots: int, *call: Any) -> Tensor:
    return anchor.new_empty(slots, dtype=torch.float32)


@opaque_op(
    "(Tensor anchor, Tensor handle, int slots, str policy, bool enabled, bool calibrating, "
    "str group, int ranks, bool training, bool has_backward, Tensor? order) -> Tensor",
    _fake_scales,
)
def forward_scales(anchor: Tensor, handle: Tensor, slots: int, policy: str, *call: Any) -> Tensor:
    enabled, calibrating, group, ranks, training, has_backward, _ = call
    scaler: Scaler = _scaler(handle)
    frame = region.Frame(
        BY_KEY[policy], enabled, calibrating, Group(group, ranks) if group else None
    )
    if region.in_backward():
        frame.region = region.COMPILED_BACKWARD
        region.COMPILED_BACKWARD.finish_after_backward()
        tracker = scaler.repeat(frame, anchor.device, scaler.log.find(has_backward))
    else:
        frame.region, frame.trains = region.local.thread.compiled, region.local.thread.frame.trains
        tracker = scaler.first_pass(frame, anchor, training, has_backward)
        if has_backward or region.in_function_forward():
            frame.region.differentiated.add(frame.group)
    assert tracker is not None
    scales, _ = tracker.forward_slots(anchor)
    scaler.recording = tracker.recording
    return torch.cat(list(scales))


@opaque_op("(Tensor anchor, Tensor handle, int slots) -> Tensor", _fake_scales)
def backward_scales(anchor: Tensor, handle: Tensor, slots: int) -> Tensor:
    return _scaler(handle).state.backward.scale.clone()


@opaque_op("(Tensor(a!) anchor, Tensor handle, Tensor amaxes, bool forward) -> ()")
def record_amaxes(anchor: Tensor, handle: Tensor, amaxes: Tensor, forward: bool) -> None:
    scaler = _scaler(handle)
    state = scaler.recording if forward else scaler.state
    if state is None or (forward and region.in_backward()):  # a recomputation
        return
    latest = (state.forward if forward else state.backward).amax_history.data[0]
    torch.maximum(latest, amaxes, out=latest)
    if not forward:
        region.COMPILED_BACKWARD.states[state] = None
        region.COMPILED_BACKWARD.finish_after_backward()


@opaque_op("(Tensor(a!) anchor) -> ()")
def finish_forward(anchor: Tensor) -> None:
    if not region.in_backward():
        region.finish_forward(region.local.thread.frame.region)


def end_autocast() -> None:
    _ops.finish_forward(ORDER)


def _never_recompute(op: Any) -> None:
    """Have a checkpoint inside the graph save the result of the call that was just traced.

    The compiler orders a recomputation as it likes, so the log could not tell which call's scales
    are wanted. It would also save `ORDER`, which the next microbatch writes to.
    """
    if (mode := get_proxy_mode()) is not None:
        node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is op)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


class TracedTracker:
    """Puts these ops around a chain. `call` is the rest of the arguments of `forward_scales`."""

    def __init__(
        self, handle: Tensor, gemms: Sequence[Step], call: Sequence[Any], order: Tensor | None
    ):
        self._handle, self._call, self._order = handle, call, order
        self._gemms = sum(map(groups_of, gemms))
        self._grouped = isinstance(gemms[0].stage, GroupedDense)
        self._amaxes: list[Tensor] = []
        self.last_anchor: Tensor | None = None  # for a backward pass that may return no gradient

    def _slots(self, scales: Tensor) -> Slots:
        # Separate tensors: a graph that writes to views of one buffer can lose the writes.
        parts = (scales,) if self._grouped else scales.split(1)
        self._amaxes = [scales.new_zeros(len(part)) for part in parts]
        return parts, self._amaxes

    def forward_slots(self, x: Tensor) -> Slots:
        slots = FORWARD_SLOTS * self._gemms
        scales = _ops.forward_scales(x, self._handle, slots, *self._call, self._order)
        _never_recompute(_ops.forward_scales.default)
        return self._slots(scales)

    def after_forward(self, y: Tensor) -> None:
        anchor = y if self._order is None else self._order
        _ops.record_amaxes(anchor, self._handle, torch.cat(self._amaxes), True)

    def backward_slots(self, dy: Tensor) -> Slots:
        return self._slots(_ops.backward_scales(dy, self._handle, BACKWARD_SLOTS * self._gemms))

    def after_backward(self, grads: Sequence[Any]) -> None:
        anchor = next(grad for grad in (self.last_anchor, *reversed(grads)) if grad is not None)
        _ops.record_amaxes(anchor, self._handle, torch.cat(self._amaxes), False)
