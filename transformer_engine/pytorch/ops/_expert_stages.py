"""The stages of `GroupedLinear`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backend.moe import layout
from .._backend.moe.ops import moe_ops
from .._core.grouped import GroupedDense, _unscaled, _where
from .._core.operand import Operand
from .._core.run import Run
from .._core.stage import Saved, Shapes, Stage, Step, as_dtype
from .._core.variants import GroupByGroup
from ._activation_stages import Scaled
from ._stages import overwrite_if_asked


@dataclass(frozen=True)
class GroupedProduct(GroupedDense):
    """With `remakes`, the stage before it, that stage's tensors stand in for its saved input."""

    remakes: Scaled | None = None

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        y, kept = super().forward(run, step, x, parameters)
        is_grouped = not isinstance(self, GroupByGroup)  # which keeps other tensors
        if (
            self.remakes
            and is_grouped
            and step.own.needs_grads[0]
            and step.own.own.saves_plain_input
        ):
            kept = (*kept[:2], *run.link, *kept[4:])
        return y, kept

    def _weight_factors(
        self, run: Run, one: Step, dy: Operand, x: Tensor, scale: Any, sizes: Tensor
    ) -> layout.Factors:
        if self.remakes and one.own.saves_plain_input:
            x, scale = self.remakes.value(run, x, scale), None
        return super()._weight_factors(run, one, dy, x, scale, sizes)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        if run.main_grads is not None:
            overwrite_if_asked(run, list(compress(run.main_grads.weights, step.needs_grads)))
        return super().backward(run, step, dy, saved)


@dataclass(frozen=True)
class ScaledBiases(Stage):
    """Adds each row's factor times its group's bias, in place, to the output of the experts."""

    groups: int
    unchecked = ("sizes", "scales")

    def parameters(self, width: int) -> Shapes:
        shapes: Shapes = {f"bias{i}": (width,) for i in range(self.groups)}
        return shapes | dict.fromkeys(self.unchecked, ())

    def _by_row(self, biases: Tensor, sizes: Tensor, scales: Tensor) -> Tensor:
        """Rows past the last group get zeros."""
        rows = torch.arange(scales.numel(), device=sizes.device).view(scales.shape)
        group = torch.searchsorted(sizes.cumsum(0), rows, right=True)
        return F.embedding(group, F.pad(biases, (0, 0, 0, 1)))

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        *each, sizes, scales = parameters
        kept = (torch.stack([as_dtype(bias, x.plain.dtype) for bias in each]), sizes, scales)
        y = x.plain.addcmul_(self._by_row(*kept), scales[..., None])
        return run.convert(y, step.y), kept

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        scales, sizes, biases = saved.pop(), saved.pop(), saved.pop()
        *needed, _, needs_dscales = step.needs_grads
        grads, dscales = [None] * self.groups, None
        if any(needed):
            # A bias is a weight whose input is the factor. Sixteen keep the loads aligned.
            inputs = as_dtype(scales.reshape(-1, 1).expand(-1, 16), dy.plain.dtype)
            sums = run.empty((self.groups, 16, step.width), torch.float32)
            factors = _unscaled(inputs, [dy.plain], sizes)._replace(fast=False)
            moe_ops(inputs).outer_product([sums], False, inputs.shape[0], *factors)
            grads = _where(needed, sums[:, 0].contiguous().unbind())
        if needs_dscales:
            dscales = self._by_row(biases.float(), sizes, scales).mul_(dy.plain).sum(-1)
        return run.convert(dy.plain, step.dx), (*grads, None, dscales)
