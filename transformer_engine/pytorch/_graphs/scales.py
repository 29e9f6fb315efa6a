"""Delayed scaling around a graph.

A graph reads scales and raises amaxes, but never updates the scales. Each replay enrols its
modules in the autocast in force, so updates and collectives happen when they would in eager mode.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._collectives import group_of
from .._scaling import region, registry
from .._scaling.state import ScalingState


class StillRegion(region.Region):
    """Collects the modules that run, and updates none of them."""

    def finish_after_backward(self) -> None:
        pass

    @contextlib.contextmanager
    def for_compiled_code(self) -> Iterator[None]:
        thread = region.local.thread
        outer = (thread.compiled, region.COMPILED_BACKWARD)
        thread.compiled = region.COMPILED_BACKWARD = self
        try:
            yield
        finally:
            thread.compiled, region.COMPILED_BACKWARD = outer

    @contextlib.contextmanager
    def under(self, autocast: Any) -> Iterator[region.Frame]:
        with self.for_compiled_code():
            autocast.__enter__()
            frame = region.local.thread.frame
            frame.region, frame.trains = self, True  # so even an evaluation's graph has amaxes
            try:
                yield frame
            finally:
                region.leave(failed=True)


def _move_in(state: ScalingState, captured: ScalingState) -> None:
    """Have `state` live at the graph's addresses. A checkpoint, another recipe or another graph
    may have given it others."""
    if state.forward is not captured.forward or state.backward is not captured.backward:
        captured.take(state)
        state.forward, state.backward = captured.forward, captured.backward


class Scaling:
    """The modules with delayed scales in one graph. `frame` is its autocast."""

    def __init__(self, still: StillRegion, frame: region.Frame) -> None:
        self._captured = [(registry.find(state.serial), state) for state in still.states]
        self._process_group, self._group = frame.process_group, group_of(frame.process_group)

    def __bool__(self) -> bool:
        return bool(self._captured)

    @contextlib.contextmanager
    def forward(self, frame: region.Frame, differentiated: bool) -> Iterator[list[ScalingState]]:
        """Around a replay. Gives the modules' states."""
        trains, states = torch.is_grad_enabled() or frame.calibrating, []
        regrouped = frame.process_group is not self._process_group
        for scaler, captured in self._captured:
            policy, group, device = captured.key
            if regrouped and policy.history.reduce and group == self._group:
                group = group_of(frame.process_group)
            states.append(scaler.state_for(policy, group, device, trains))
            _move_in(states[-1], captured)
            scaler.enabled, scaler.calibrating = frame.enabled, frame.calibrating
            if differentiated and group is not None:
                frame.region.differentiated.add(group)
        if states and not (trains or frame.trains):
            rows: list[Tensor] = [state.forward.amax_history.data[0] for state in states]
            before = torch._foreach_mul(rows, 1)
            yield states
            torch._foreach_copy_(rows, before)
            return
        if states:
            frame.region.trains |= trains
            frame.region.states.update(dict.fromkeys(states))
        yield states

    def backward(self, states: list[ScalingState], of: region.Region) -> None:
        """Before the backward replay."""
        for state, (_, captured) in zip(states, self._captured):
            _move_in(state, captured)
        if states:
            of.finish_after_backward()
