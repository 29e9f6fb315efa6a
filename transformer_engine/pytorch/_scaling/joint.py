"""Scaling for a chain with the GEMMs of one module or of several, each with scales of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.function import Slots, Tracker
from .._core.plan import Plan
from .region import Frame, in_function_forward
from .scaler import end_to_end


class _Trackers:
    """Lays the slots of each GEMM's tracker end to end, as a module with them all has them."""

    def __init__(self, trackers: Sequence[Tracker]) -> None:
        self._trackers = trackers

    def forward_slots(self, x: Tensor) -> Slots:
        return end_to_end(*[tracker.forward_slots(x) for tracker in self._trackers])

    def after_forward(self, y: Tensor) -> None:
        for tracker in self._trackers:
            tracker.after_forward(y)

    def backward_slots(self, dy: Tensor) -> Slots:
        return end_to_end(*[tracker.backward_slots(dy) for tracker in self._trackers])

    def after_backward(self, grads: Sequence[Any]) -> None:
        for tracker in self._trackers:
            tracker.after_backward(grads)


def joined_tracker(trackers: Sequence[Any]) -> Tracker | None:
    """Unless scaling is delayed, all of them are None."""
    if len(trackers) > 1 and trackers[0] is not None:
        return _Trackers(trackers)
    return trackers[0] if trackers else None


def begin(
    modules: Sequence[Any], frame: Frame, firsts: Sequence[Any], plan: Plan, x: Tensor
) -> Tracker | None:
    """Begin an eager call. In a recomputation, `firsts` say how each module ran."""
    if firsts:
        return joined_tracker(
            [m._scaler.repeat(frame, x.device, f) for m, f in zip(modules, firsts)]
        )
    trackers = []
    for module in modules:
        scaler = module._scaler
        trackers.append(scaler.first_pass(frame, x, module.training, False, len(modules)))
        scaler.enabled, scaler.calibrating = frame.enabled, frame.calibrating
    if frame.group is not None and (plan.backward_steps or in_function_forward()):
        frame.region.differentiated.add(frame.group)
    return joined_tracker(trackers)
