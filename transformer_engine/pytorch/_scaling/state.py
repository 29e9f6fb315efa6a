"""One module's scales and amax histories."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp8
from ...common._policy import History, Policy
from ...common.recipe import DelayedScaling, Format
from .._backend.device import arch_of
from .._collectives import Group
from .._core.dense import BACKWARD_SLOTS, FORWARD_SLOTS
from .._core.run import Views


@dataclass(frozen=True, eq=False)
class Scales:
    """The state of one direction. Write to its tensors in place: kernels keep their addresses."""

    scale: Tensor  # float32 [slots]
    amax_history: Tensor  # float32 [length, slots]; row 0 is the running amax, the last the newest
    _format: Fp8
    _max: float = field(init=False, repr=False)
    _slots: tuple[Any, Any] = field(init=False, repr=False)  # one-element views of both

    def __post_init__(self) -> None:
        object.__setattr__(self, "_max", self._format.max)
        object.__setattr__(self, "_slots", (Views.of(self.scale), Views.of(self.amax_history[0])))

    def __reduce__(self) -> tuple[Any, ...]:
        return Scales, (self.scale, self.amax_history, self._format)

    def _converted(self, length: int, format: Fp8, device: torch.device) -> Scales:
        """For another history length, format or device. The newest amaxes are kept."""
        old = self.amax_history
        if (length, format, device) == (len(old), self._format, old.device):
            return self
        history = old.new_zeros((length, old.shape[1]))
        kept = min(length, len(old)) - 1
        history[0], history[length - kept :] = old[0], old[len(old) - kept :]
        # A scale of exactly 1 has never been updated.
        scale = self.scale * torch.where(self.scale == 1, 1.0, format.max / self._format.max)
        return Scales(scale.nan_to_num().to(device), history.to(device), format)


def _fresh(slots: int, format: Fp8, device: torch.device) -> Scales:
    ones = torch.ones(slots, dtype=torch.float32, device=device)
    return Scales(ones, ones.new_zeros((1, slots)), format)


class ScalingState:
    """Delayed scaling for one module, set up for the recipe and device of its latest call."""

    def __init__(self, forward: Scales, backward: Scales, history: History) -> None:
        self.forward, self.backward, self.history = forward, backward, history
        self.key: Any = None  # the policy, the group that shares amaxes, and the device
        self.device = forward.scale.device
        self.serial = 0  # its module's, by which ranks match their amaxes

    def __reduce__(self) -> tuple[Any, ...]:
        return ScalingState, (self.forward, self.backward, self.history)

    @property
    def recipe(self) -> DelayedScaling:
        length, margin, amax_algorithm, scale_algorithm, reduce = self.history
        hybrid = self.backward._format.in_flavour("ocp") == Fp8.E5M2
        format = Format.HYBRID if hybrid else Format.E4M3
        options: Any = (margin, format, length, amax_algorithm, scale_algorithm, reduce)
        return DelayedScaling(*options, backward_override=None)  # type: ignore[misc]

    def reset(self) -> None:
        for scales in (self.forward, self.backward):
            scales.scale.data.fill_(1)
            scales.amax_history.data.zero_()

    def take(self, other: ScalingState) -> ScalingState:
        """The state after loading `other`: this one if it has room, so that addresses stay."""
        pairs = ((self.forward, other.forward), (self.backward, other.backward))
        if self.device.type == "meta" or any(
            (a.amax_history.shape, a._format) != (b.amax_history.shape, b._format) for a, b in pairs
        ):
            return other
        for mine, theirs in pairs:
            mine.scale.data.copy_(theirs.scale)
            mine.amax_history.data.copy_(theirs.amax_history)
        return self


def state_for(
    old: ScalingState | None, gemms: int, policy: Policy, group: Group | None, device: torch.device
) -> ScalingState:
    """`old` if it suits this call; else a state that does, and carries on from it."""
    if old is not None and old.key == (policy, group, device):
        return old
    assert policy.history is not None
    flavour = arch_of(device).fp8
    formats = (policy.input.format.in_flavour(flavour), policy.gradient.format.in_flavour(flavour))
    with torch.inference_mode(False), torch.no_grad():  # the state outlives an evaluation
        if old is None or old.device.type == "meta":
            slots = (FORWARD_SLOTS * gemms, BACKWARD_SLOTS * gemms)
            both = [_fresh(n, format, device) for n, format in zip(slots, formats, strict=True)]
        else:
            both = [old.forward, old.backward]
        forward, backward = (
            scales._converted(policy.history.length, format, device)
            for scales, format in zip(both, formats, strict=True)
        )
    is_new = old is None or forward is not old.forward or backward is not old.backward
    if is_new and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A graph would reset the delayed scales at each replay. "
            "Run a step under this recipe before the capture."
        )
    state = ScalingState(forward, backward, policy.history)
    state.key = (policy, group, device)
    return state
