"""Stands a plan in for a call's own, whose stages do the same and show their casts.

Kernels that would write only FP8 also write the values that they cast, which changes no result.
Collectives stay as they are, so some ranks may record while others do not.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._collectives import process_group_of
from .._core.grouped import GroupedDense
from .._core.operand import Operand, Request
from .._core.plan import Plan
from .._core.plumbing import Communicate
from .._core.rounded import RoundedDense
from .._core.run import Run
from .._core.stage import Step
from .._core.variants import GroupByGroup
from .probe import Probe
from .records import GRADIENT, INPUT, WEIGHT


class _Watched:
    """Takes the place of a GEMM's stage. It looks afterwards, when a gather is complete."""

    def __init__(self, step: Step, probe: Probe) -> None:
        self._stage: Any = step.stage
        self._probe = probe

    def forward(self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]) -> Any:
        result = self._stage.forward(run, replace(step, stage=self._stage), x, parameters)
        self._see_weights(run, parameters)
        self._see(run, INPUT, x)
        return result

    def backward(self, run: Run, step: Step, dy: Operand, saved: list[Any]) -> Any:
        self._probe.begin_backward()
        result = self._stage.backward(run, replace(step, stage=self._stage), dy, saved)
        self._see(run, GRADIENT, dy)
        return result

    def _see(self, run: Run, tensor: str, operand: Operand) -> None:
        self._probe.see(run.ops, tensor, operand)

    def _see_weights(self, run: Run, parameters: Sequence[Any]) -> None:
        self._probe.see(run.ops, WEIGHT, run.weights[self._stage.index])


class _WatchedInside(_Watched):
    """For a stage that casts its own operands, through its method `_CASTS`."""

    _CASTS = "_convert"

    def __init__(self, step: Step, probe: Probe) -> None:
        super().__init__(step, probe)
        real, own = getattr(step.stage, self._CASTS), step.own
        casts: list[tuple[Any, ...]] = []

        def spy(*arguments: Any) -> Operand:
            operand = real(*arguments)
            if arguments[-1] is own.x or arguments[-1] is own.dy:
                casts.append((operand, *arguments[1:-1]))
            return operand

        self._stage, self._casts = copy.copy(step.stage), casts
        object.__setattr__(self._stage, self._CASTS, spy)

    def _see(self, run: Run, tensor: str, operand: Operand) -> None:
        super()._see(run, tensor, self._casts.pop()[0])


class _WatchedGroups(_WatchedInside):
    _CASTS = "_cast"

    def _see(self, run: Run, tensor: str, operand: Operand) -> None:
        self._probe.see_groups(run.ops, tensor, *self._casts.pop())

    def _see_weights(self, run: Run, parameters: Sequence[Any]) -> None:
        self._probe.see_stack(run.ops, run.weights[0], parameters[: self._stage.groups])


class _WatchedCollective:
    """Shows its GEMM's probe this rank's rows, which a gather in FP8 does not pass on."""

    def __init__(self, stage: Communicate, probe: Probe) -> None:
        self._stage, self._probe = stage, probe

    def _show(self, tensor: str, x: Tensor) -> None:
        self._probe.shards[tensor] = (x, process_group_of(self._stage.group).rank())

    def forward(self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]) -> Any:
        if self._stage.there == "all_gather":
            self._show(INPUT, x.plain)
        return self._stage.forward(run, step, x, parameters)

    def backward(self, run: Run, step: Step, dy: Operand, saved: list[Any]) -> Any:
        if self._stage.back == "all_gather":
            self._show(GRADIENT, dy.plain)
        return self._stage.backward(run, step, dy, saved)


def _watched_gemm(step: Step, probe: Probe) -> Step:
    if isinstance(step.stage, GroupByGroup):
        own = [_watched_gemm(one, probe.for_group(i)) for i, one in enumerate(step.own)]
        return replace(step, own=own)
    kind: Any = _WatchedInside if isinstance(step.stage, RoundedDense) else _Watched
    kind = _WatchedGroups if isinstance(step.stage, GroupedDense) else kind
    return replace(step, stage=kind(step, probe))


def _with_values(request: Request) -> Request:
    return request if request.plain else request._replace(plain=True)


def watched(plan: Plan, probes: Sequence[Probe | None]) -> Plan:
    """`probes` go with `plan.gemms`, which stay as they are."""
    steps = list(plan.steps)
    places = {id(step): place for place, step in enumerate(steps)}
    for gemm, probe in zip(plan.gemms, probes, strict=True):
        if probe is None:
            continue
        place = places[id(gemm)]
        steps[place] = _watched_gemm(steps[place], probe)
        for beside, given, direction in ((place - 1, "y", "there"), (place + 1, "dx", "back")):
            if not 0 <= beside < len(steps):
                continue
            step, stage = steps[beside], plan.steps[beside].stage
            if isinstance(stage, Communicate) and getattr(stage, direction) == "all_gather":
                change: Any = {"stage": _WatchedCollective(stage, probe)}
            else:
                change = {given: _with_values(getattr(step, given))}
            steps[beside] = replace(step, **change)
    for place in range(1, len(steps)):
        steps[place] = replace(steps[place], before=steps[place - 1])
    backward = tuple(step for step in reversed(steps) if step.differentiated)
    return plan._replace(steps=tuple(steps), backward_steps=backward, tapes=None)
