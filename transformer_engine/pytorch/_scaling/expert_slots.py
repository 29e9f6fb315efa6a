"""Gives each expert its own slots again, after a checkpoint.

Here, and in NVIDIA's engine from 2.3, an expert's slots are side by side. Up to 2.2 they were by
role: all inputs, then all weights. Megatron still cuts a state into experts that way, and joins as
many pieces as a rank has now. That undoes the cut only if the number is the same.
"""

from __future__ import annotations

import warnings

from torch import Tensor

from .._core.dense import FORWARD_SLOTS
from .state import ScalingState


def _ordered(slots: Tensor, experts: int, each: int) -> Tensor:
    """From the joined pieces of states that had `each` experts. With 1, that is from by role."""
    return slots.unflatten(-1, (-1, experts // each, each)).transpose(-3, -2).flatten(-3).clone()


def _inferred(state: ScalingState, experts: int) -> int | None:
    """Experts never use their outputs' slots, so the unused ones show the order."""
    history = state.forward.amax_history
    used = history.any(0) if history.any() else state.forward.scale != 1
    for each in range(experts, 0, -1):
        if experts % each == 0 and not _ordered(used, experts, each)[2::FORWARD_SLOTS].any():
            return each
    return None


def in_order(state: ScalingState, experts: int, each: int | None) -> ScalingState | None:
    """`each` is the number of GEMMs that the state was saved with, if it says so."""
    if each is None and (each := _inferred(state, experts)) is None:
        warnings.warn(
            "The delayed scales in this checkpoint seem to be mixed among experts, as after a "
            "change of expert parallelism. Drop its `_extra_state` keys to start them afresh.",
            stacklevel=1,
        )
        return state
    if experts % each:
        warnings.warn(
            f"Delayed scales were saved for {each} experts together, and cannot be shared out to "
            f"groups of {experts}. They start afresh.",
            stacklevel=1,
        )
        return None
    for scales in (state.forward, state.backward):
        for slots in (scales.scale, scales.amax_history):
            slots.copy_(_ordered(slots, experts, each))
    return state
