"""Stages that only route values: an extra output, a late bias, and tensor parallelism."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._collectives import COLLECTIVES, Group
from .gather import gathered
from .operand import Operand, Request
from .run import Run
from .stage import Saved, Shapes, Stage, Step, as_dtype


@dataclass(frozen=True)
class Tap(Stage):
    """Also returns its input from the chain."""

    taped = True

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        run.extras.append(x.plain)
        return run.convert(x.plain, step.y), ()

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        return run.convert((dy.plain + run.extras.pop()).contiguous(), step.dx), ()


@dataclass(frozen=True)
class Bias(Stage):
    """A bias that its GEMM does not add, as where ranks sum their products first."""

    prefix: str
    taped = True

    def parameters(self, width: int) -> Shapes:
        return {f"{self.prefix}bias": (width,)}

    def plan(self, step: Step) -> None:
        if step.needs_grads[0]:
            step.dy = Request(column_sum=step.grad_dtypes[0])

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        bias = as_dtype(parameters[0], step.setting.dtype)
        y, sink = run.sink(x.plain, x.shape, step.y)
        run.ops.dropout_add(x.plain, bias, None, None, 0.0, *sink)
        return y, ()

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        return run.convert(dy.plain, step.dx), (dy.column_sum,)


@dataclass(frozen=True)
class Communicate(Stage):
    """One collective on the way forward and its adjoint on the way back, along dimension 0."""

    group: Group
    there: str
    back: str

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        return self._run(run, self.there, x, step.y), ()

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        return self._run(run, self.back, dy, step.dx), ()

    def _run(self, run: Run, collective: str, x: Operand, request: Request) -> Operand:
        if collective == "all_gather":
            return gathered(run, x.plain, request, self.group)
        return run.convert(COLLECTIVES[collective](x.plain, self.group), request)


def before_columns(group: Group, sequence_parallel: bool) -> Communicate:
    """What precedes a GEMM whose output features are split over the ranks."""
    if sequence_parallel:
        return Communicate(group, "all_gather", "reduce_scatter")
    return Communicate(group, "identity", "all_reduce")


def after_rows(group: Group, sequence_parallel: bool) -> Communicate:
    """What follows a GEMM whose input features are split over the ranks."""
    before = before_columns(group, sequence_parallel)
    return Communicate(group, before.back, before.there)
