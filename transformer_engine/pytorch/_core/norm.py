"""The LayerNorm and RMSNorm stage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...common._op_table import norm_teams
from .._backend.device import compute_units
from .operand import Operand
from .run import Run
from .stage import Saved, Shapes, Stage, Step, as_dtype


@dataclass(frozen=True)
class Norm(Stage):
    """Normalizes the last dimension.

    With `opens_skip`, it first adds a residual: a tensor of its own, or with `adds_skip` what has
    come around the chain. With that or `shares_input`, what it normalizes also goes around the
    chain, to the next stage that has `adds_skip`.
    """

    prefix: str
    centered: bool  # LayerNorm
    eps: float
    zero_centered_gamma: bool
    opens_skip: bool = False
    adds_skip: bool = False
    shares_input: bool = False
    taped = True

    def parameters(self, width: int) -> Shapes:
        shapes: Shapes = {f"{self.prefix}weight": (width,), f"{self.prefix}bias": (width,)}
        has_residual = self.opens_skip and not self.adds_skip
        return {**shapes, "residual": (-1, width)} if has_residual else shapes

    def plan(self, step: Step) -> None:
        row_bytes = step.width * step.setting.dtype.itemsize
        step.own = norm_teams(row_bytes, self.centered, compute_units(step.setting.device))

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        dtype, values = step.setting.dtype, x.plain
        gamma, beta = as_dtype(parameters[0], dtype), as_dtype(parameters[1], dtype)
        residual = total = None
        if self.opens_skip:
            residual = run.skip if self.adds_skip else as_dtype(parameters[2], dtype)
            run.skip = total = run.empty(x.shape, dtype)
        elif self.shares_input:
            run.skip = values
        rows = math.prod(x.shape[:-1])
        rstd = run.empty((rows,), torch.float32)
        mean = run.empty((rows,), torch.float32) if self.centered else None
        y, sink = run.sink(values, x.shape, step.y)
        options = (self.eps, self.zero_centered_gamma)
        run.ops.norm_forward(values, residual, total, gamma, beta, mean, rstd, *options, *sink)
        return y, (values if total is None else total, gamma, mean, rstd)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        rstd, mean, gamma, x = saved.pop(), saved.pop(), saved.pop(), saved.pop()
        dgamma = run.empty((step.width,), step.grad_dtypes[0])
        dbeta = run.empty((step.width,), step.grad_dtypes[0]) if self.centered else None
        teams = torch.sym_max(torch.sym_min(step.own, rstd.shape[0]), 1)
        team_sums = run.empty((1 + self.centered, teams, step.width), torch.float32)
        dx, sink = run.sink(x, x.shape, step.dx if step.dx.plain else step.dx._replace(plain=True))
        skip = run.skip if self.opens_skip or self.shares_input else None
        run.ops.norm_backward(
            dy.plain, x, skip, gamma, mean, rstd, dgamma, dbeta, team_sums,
            self.zero_centered_gamma, *sink,
        )  # fmt: skip
        # In a graph, delayed scaling hangs its amaxes on a gradient, which must be a wanted one.
        needs = step.needs_grads
        grads = (dgamma if needs[0] else None, dbeta if needs[1] else None)
        if self.adds_skip:
            run.skip = dx.plain
        return dx, (*grads, dx.plain if needs[2] else None) if len(needs) > 2 else grads
