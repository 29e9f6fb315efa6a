"""The activation stages that only operations use. PyTorch does what no kernel of ours does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._core.activation import Activate
from .._core.operand import AS_IS, Operand
from .._core.run import Run
from .._core.stage import Saved, Shapes, Stage, Step, as_dtype
from ._stages import KeepsFp8


@dataclass(frozen=True)
class Formula(Stage):
    """An activation computed in float32. Only its input is kept."""

    gated: ClassVar[bool]

    def _value(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def output_width(self, width: int) -> int:
        return width // 2 if self.gated else width

    def value(self, x: Tensor) -> Tensor:
        return as_dtype(self._value(x.float()), x.dtype)

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        return run.convert(self.value(x.plain), step.y), (x.plain,)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        x = saved.pop()
        dx = self._gradient(dy.plain.float(), x.float())
        return run.convert(as_dtype(dx, x.dtype), step.dx), ()


def _capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def _slope(capped: Tensor, cap: float) -> Tensor:
    """Of `_capped`, from its value."""
    return 1 - (capped / cap).square()


@dataclass(frozen=True)
class SiTU(Formula):
    beta1: float
    beta2: float
    gated = True

    def _value(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return _capped(a, self.beta1) * a.sigmoid() * _capped(b, self.beta2)

    def _gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        gate, a, b = a.sigmoid(), _capped(a, self.beta1), _capped(b, self.beta2)
        dy = dy * gate
        da = dy * b * (_slope(a, self.beta1) + a * (1 - gate))
        return torch.cat((da, dy * a * _slope(b, self.beta2)), -1)


@dataclass(frozen=True)
class SiTUKeepingFp8(KeepsFp8, SiTU):
    pass


@dataclass(frozen=True)
class TanhSquaredReLU(Formula):
    cap: float
    gated = False

    def _value(self, x: Tensor) -> Tensor:
        return _capped(x.relu(), self.cap).square()

    def _gradient(self, dy: Tensor, x: Tensor) -> Tensor:
        capped = _capped(x.relu(), self.cap)
        return 2 * dy * capped * _slope(capped, self.cap)


@dataclass(frozen=True)
class Scaled(Stage):
    """An activation times a factor for each row. The unscaled values are made again, not kept."""

    inner: Activate | Formula
    is_remade: bool  # experts that follow keep this stage's input, and not their own
    unchecked = ("scales",)

    def parameters(self, width: int) -> Shapes:
        return {"scales": ()}

    def output_width(self, width: int) -> int:
        return self.inner.output_width(width)

    def plan(self, step: Step) -> None:
        self.inner.plan(step)

    def _unscaled(self, run: Run, x: Tensor) -> Tensor:
        inner = self.inner
        if isinstance(inner, Formula):
            return inner.value(x)
        y, sink = run.sink(x, (*x.shape[:-1], inner.output_width(x.shape[-1])), AS_IS)
        attributes = (inner.kind, inner.gated, inner.alpha, inner.limit, inner.offset)
        run.ops.activation_forward(x, *attributes, *sink)
        return y.plain

    def value(self, run: Run, x: Tensor, scales: Tensor) -> Tensor:
        return self._unscaled(run, x).mul_(scales[..., None])

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        kept = run.link = (x.plain, parameters[0])
        return run.convert(self.value(run, *kept), step.y), kept

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        scales, x, dx, dscales = saved.pop(), saved.pop(), None, None
        if step.needs_grads[0]:
            dscales = self._unscaled(run, x).float().mul_(dy.plain).sum(-1)
        if step.needs_dx:
            scaled = as_dtype(dy.plain * scales[..., None], x.dtype)
            dx, _ = self.inner.backward(run, step, Operand(dy.shape, scaled), [x])
        return dx, (dscales,)
