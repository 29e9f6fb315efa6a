"""Which stage does a linear layer's work, under a recipe that is not one kind of FP8."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .._backend.reference.quantize import as_matrix
from .dense import Dense
from .grouped import GroupedDense
from .operand import Operand
from .overlap import OverlappedCommunicate, OverlappedDense
from .plumbing import Communicate
from .rounded import RoundedDense
from .run import Run
from .stage import Saved, Setting, Stage, Step


def _as(kind: Any, base: Any, stage: Stage) -> Any:
    return kind(**{field.name: getattr(stage, field.name) for field in fields(base)})


@functools.cache
def _mixed(first: type, second: type) -> type:
    return first if issubclass(first, second) else type(first.__name__, (first, second), {})


def variant(stage: Stage, setting: Setting) -> tuple[Stage, Setting]:
    """What runs in the place of a stage, and in which setting. Collectives do not overlap."""
    policy = setting.policy
    if policy is None or policy.is_uniform:
        return stage, setting
    if isinstance(stage, OverlappedCommunicate):
        return _as(Communicate, Communicate, stage), setting
    if isinstance(stage, GroupedDense):
        own: type = type(stage)
        kind = GroupByGroup if own is GroupedDense else _mixed(own, GroupByGroup)
        return _as(kind, own, stage), setting
    if not isinstance(stage, Dense):
        return stage, setting
    policy = policy.of_gemm(stage.index)
    base = Dense if isinstance(stage, OverlappedDense) else type(stage)
    kind = _mixed(RoundedDense, base) if policy.roundings and setting.enabled else base
    return _as(kind, base, stage), setting._replace(policy=policy)


def _ranges(sizes: Tensor, rows: int) -> list[slice]:
    ends = sizes.cumsum(0).tolist()
    pairs = list(zip([0, *ends], ends))
    if ends[-1] > rows or any(start > end for start, end in pairs):
        raise ValueError(f"m_splits is {sizes.tolist()}, expected counts that add up to {rows}.")
    return [slice(*pair) for pair in pairs]


def _gathered(out: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Rows that no group has are zero."""
    matrix, rows = as_matrix(out), sum(map(len, parts))
    matrix[:rows], matrix[rows:] = torch.cat(list(parts)), 0
    return out


class GroupByGroup(GroupedDense):
    """A linear layer for each group in turn, so it waits for the sizes. `step.own` has theirs."""

    def plan(self, step: Step) -> None:
        step.own = []
        for group in range(self.groups):
            one = Dense("", self.features, group, save_original_input=self.save_original_input)
            stage, setting = variant(one, step.setting)
            bias, first = self.groups + group if self.biased else group, step.parameters.start
            needs = (step.needs_grads[group], self.biased and step.needs_grads[bias])
            dtypes = (step.grad_dtypes[group], step.grad_dtypes[bias])
            own = slice(first + group, first + group + 1)
            step.own.append(Step(stage, setting, own, step.width, step.needs_dx, needs, dtypes))
            stage.plan(step.own[-1])

    def prepared_weights(self, run: Run, step: Step, parameters: Sequence[Any]) -> Operand:
        pairs = zip(step.own, parameters)
        return Operand((), [one.stage.prepared_weights(run, one, [w]) for one, w in pairs])

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        *biases, sizes, y, dx = parameters[self.groups :]
        matrix, run.weights = as_matrix(x.plain), run.weights[0].plain
        parts, saved = [], []
        for i, (one, rows) in enumerate(zip(step.own, _ranges(sizes, len(matrix)))):
            own = (parameters[i], biases[i] if biases else None)
            part, kept = one.stage.forward(run, one, run.convert(matrix[rows], one.x), own)
            parts.append(part.plain)
            saved += kept
        y = run.empty((*x.shape[:-1], self.features), matrix.dtype) if y is None else y.detach()
        return run.convert(_gathered(y, parts), step.y), (*saved, sizes, dx)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        dx, sizes, matrix = saved.pop(), saved.pop(), as_matrix(dy.plain)
        results = [
            one.stage.backward(run, one, run.convert(matrix[rows], one.dy), saved)
            for one, rows in reversed(list(zip(step.own, _ranges(sizes, len(matrix)))))
        ]
        parts, grads = zip(*reversed(results))
        if step.needs_dx:
            dx = (
                run.empty((*dy.shape[:-1], step.width), matrix.dtype) if dx is None else dx.detach()
            )
            dx = run.convert(_gathered(dx, [part.plain for part in parts]), step.dx)
        weights, biases = zip(*grads)
        return dx, (*weights, *biases * self.biased, None, None, None)
