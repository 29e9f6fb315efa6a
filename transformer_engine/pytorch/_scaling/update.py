"""The step of delayed scaling: update all the scales."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from .._backend.dispatch import ops_on
from .._backend.reference.update_scales import advance, amax_of, scale_for
from .._tracing import under_compiled_autograd
from .state import Scales, ScalingState

_KEY, _FORWARD, _BACKWARD, _HISTORY, _SCALE = map(
    operator.attrgetter, ("key", "forward", "backward", "amax_history", "scale")
)


def update(states: Sequence[ScalingState], forward: bool) -> None:
    """One launch for each recipe. Slots that saw nothing do not change."""
    for key in (keys := dict.fromkeys(map(_KEY, states))):
        batch = states if len(keys) == 1 else [state for state in states if state.key == key]
        sides, device = [*map(_FORWARD if forward else _BACKWARD, batch)], key[2]
        _, margin, amax_algorithm, scale_algorithm, _ = batch[-1].history
        if callable(amax_algorithm) or scale_algorithm is not None:
            _update_by_functions(sides, batch[-1])
        elif device.type != "meta":
            histories, scales = [*map(_HISTORY, sides)], [*map(_SCALE, sides)]
            most_recent = amax_algorithm == "most_recent"
            ops_on(device).update_scales(histories, scales, sides[-1]._max, margin, most_recent)


def discard(states: Iterable[ScalingState]) -> None:
    """Forget the forward amaxes since the last update."""
    rows = [state.forward.amax_history.data[0] for state in states]
    if rows:
        torch._foreach_zero_(rows)


def _update_by_functions(sides: list[Scales], state: ScalingState) -> None:
    _, margin, amax_algorithm, scale_algorithm, _ = state.history
    recipe = state.recipe
    for side in sides:
        history = side.amax_history
        if callable(amax_algorithm):
            amax = amax_algorithm(history)
        else:
            amax = amax_of(history, amax_algorithm == "most_recent")
        if scale_algorithm is None:
            scale = torch.where(amax > 0, scale_for(amax, side._max, margin), side.scale)
        else:
            scale = scale_algorithm(amax, side.scale.clone(), side._max, recipe)
        advance(history, side.scale, torch.where(scale.isfinite() & (scale > 0), scale, side.scale))


class AfterBackward:
    """Runs an action once when the backward pass in progress ends, however often it is asked."""

    def __init__(self) -> None:
        # The engine owns the callback. If the pass fails, it is dropped, and so is this reference.
        self._queued: Callable[[], object] = type(None)

    def request(self, action: Callable[[], None]) -> None:
        if self._queued() is not None:
            return

        def callback() -> None:
            self._queued = type(None)
            action()

        self._queued = weakref.ref(callback)
        if under_compiled_autograd():  # which drops its callbacks at the end, and calls none
            weakref.finalize(callback, action)
        torch.autograd.Variable._execution_engine.queue_callback(callback)
