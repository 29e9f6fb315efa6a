"""A module's memory of FP8: its delayed scales, and the calls that may be recomputed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ...common._policy import Policy
from .._collectives import Group
from .._core.function import Slots
from . import registry, replay
from .region import Frame, Region, in_function_forward
from .state import ScalingState, state_for

_FORWARD, _BACKWARD = operator.attrgetter("forward._slots"), operator.attrgetter("backward._slots")


def end_to_end(first: Slots, *others: Slots) -> Slots:
    """The slots of several GEMMs or modules, as one module with them all has them."""
    if not others:
        return first
    scales, amaxes = zip(first, *others)
    return [*itertools.chain(*scales)], [*itertools.chain(*amaxes)]


class StateTracker:
    """Lets one call's kernels work straight on states. There are several only if all record, and
    have no `scales` from an earlier pass."""

    __slots__ = ("_records", "_region", "_scales", "_states")

    def __init__(
        self, states: dict[ScalingState, None], region: Region, records: bool, scales: Any
    ) -> None:
        self._states, self._region, self._records, self._scales = states, region, records, scales

    def forward_slots(self, x: torch.Tensor) -> Slots:
        slots = end_to_end(*map(_FORWARD, self._states))
        if self._records:
            self._region.states |= self._states
            return slots
        return self._scales or slots[0], (None,) * len(slots[1])

    @property
    def recording(self) -> ScalingState | None:
        """The state that takes this call's forward amaxes. It need not be the module's own."""
        return next(iter(self._states)) if self._records else None

    def after_forward(self, y: torch.Tensor) -> None:
        """The region's end updates the scales."""

    def backward_slots(self, dy: torch.Tensor) -> Slots:
        self._region.states |= self._states
        return end_to_end(*map(_BACKWARD, self._states))

    def after_backward(self, grads: Sequence[Any]) -> None:
        self._region.finish_after_backward()


class Scaler:
    def __init__(self, gemms: int, state: ScalingState | None = None, shapes: Any = None) -> None:
        self.gemms, self.state, self.log = gemms, state, replay.CallLog()
        self.recording: ScalingState | None = None  # takes the amaxes of a compiled call under way
        self.enabled = self.calibrating = False  # as in its latest eager call
        self.decided: Any = None  # what start.py may do again
        self.announced: Any = None  # the recipe of a state that a framework is about to load
        self.custom: dict[Any, Policy] = {}  # with the quantizers that a custom recipe gave it
        self._serial = serial = registry.add(self)
        self.shapes = shapes  # of the module's parameters, by which ranks tell modules apart
        # A tensor, so that compiled code can find this scaler without being specialized to it.
        self.handle = torch.tensor([serial], device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Scaler, (self.gemms, self.state, self.shapes)

    def state_for(
        self, policy: Policy | None, group: Group | None, device: torch.device, lasting: bool
    ) -> ScalingState | None:
        """Unless `lasting`, another recipe's call leaves the state of a training run as it is."""
        if policy is None or policy.history is None:
            return None
        old = self.state
        state = state_for(old, self.gemms, policy, group, device)
        if state is not old:
            state.serial = self._serial
            if lasting or old is None or old.key is None or old.device != device:
                self.state = state
        return state

    def first_pass(
        self,
        frame: Frame,
        x: torch.Tensor,
        training: bool,
        graph_has_backward: bool = False,
        modules: int = 1,
    ) -> StateTracker | None:
        """Begin a call, in a chain of so many `modules`. None unless scaling is delayed."""
        # Reentrant checkpointing only looks like an evaluation.
        trains = (
            torch.is_grad_enabled()
            or graph_has_backward
            or frame.calibrating
            or (frame.trains and (training or x.requires_grad) and in_function_forward())
        )
        state = self.state_for(frame.policy, frame.group, x.device, trains)
        if replay.may_be_repeated():
            self.log.record(frame, state and state.forward.scale, graph_has_backward, modules)
        if state is None:
            return None
        frame.region.trains |= trains
        return StateTracker({state: None}, frame.region, trains or frame.trains, None)

    def repeat(
        self, frame: Frame, device: torch.device, first: replay.Pass | None
    ) -> StateTracker | None:
        """Begin a call that a backward pass makes. It records no amax."""
        state = self.state_for(frame.policy, frame.group, device, False)
        if state is None:
            return None
        region = (first and first.frame.region) or frame.region
        region.finish_after_backward()  # asked here, it waits for the outer pass, not a segment's
        return StateTracker({state: None}, region, False, None if first is None else first.scales)
