"""The stages that only operations use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Cast, Fp8, Scaling
from .._core.activation import Activate
from .._core.dense import Dense
from .._core.operand import Operand, Request, allocate, dequantize
from .._core.run import Run
from .._core.stage import Saved, Shapes, Stage, Step, as_dtype


def overwrite_if_asked(run: Run, weights: Sequence[Any]) -> None:
    """Frameworks may set the weights' attribute as late as the backward pass."""
    asking = [weight for weight in weights if getattr(weight, "overwrite_main_grad", False)]
    run.main_grads = run.main_grads._replace(accumulate=len(asking) < len(weights))
    if not (asking and run.main_grads.accumulate):
        return

    def clear() -> tuple[()]:
        torch._foreach_zero_([weight.main_grad for weight in asking])
        return ()

    if run.postponed is None:
        clear()
    else:
        run.postponed.append((0, clear))


@dataclass(frozen=True)
class Product(Dense):
    """A GEMM whose last tensor, unless it is None, is added to the output."""

    adds_skip: bool = True
    unchecked = ("addend",)

    def parameters(self, width: int) -> Shapes:
        return {**super().parameters(width), "addend": ()}

    def plan(self, step: Step) -> None:
        needs, step.needs_grads = step.needs_grads, step.needs_grads[:2]
        # The output's gradient is wanted unquantized only if it is the addend's too.
        Dense.plan(replace(self, adds_skip=needs[2]), step)
        step.needs_grads = needs

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        run.skip = as_dtype(parameters[2], step.setting.dtype)
        return super().forward(run, step, x, parameters)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        dx, grads = super().backward(run, step, dy, saved)
        run.skip = None
        return dx, (*grads, dy.plain if step.needs_grads[2] else None)

    def _accumulate_main_grad(
        self, run: Run, step: Step, dy: Operand, saved: Sequence[Any]
    ) -> Tensor | None:
        overwrite_if_asked(run, [run.main_grads.weights[self.index]])
        return super()._accumulate_main_grad(run, step, dy, saved)


class KeepsFp8(Stage):
    """Has an activation keep its input for the backward pass in E4M3, with one measured scale."""

    def _cast(self, step: Step) -> Cast:
        return Cast(Scaling.CURRENT, Fp8.E4M3.in_flavour(step.setting.arch.fp8))

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        y, _ = super().forward(run, step, x, parameters)
        if not step.differentiated:
            return y, ()
        # Not through `run`, which would record the amax in a slot of delayed scaling.
        kept, sink = allocate(x.plain, x.shape, Request(self._cast(step), False, True), None, None)
        run.ops.quantize(x.plain, *sink)
        return y, (kept.scale_inv, kept.data)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        shape = (*dy.shape[:-1], step.width)
        kept = Operand(shape, None, self._cast(step), saved.pop(), saved.pop())
        return super().backward(run, step, dy, [dequantize(run.ops, kept, step.setting.dtype)])


@dataclass(frozen=True)
class ActivateKeepingFp8(KeepsFp8, Activate):
    pass


@dataclass(frozen=True)
class Deinterleave(Stage):
    """From alternating blocks of a gated activation's two inputs to its two halves."""

    size: int

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        return self._swapped(run, x, (step.width // (2 * self.size), 2), step.y), ()

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        return self._swapped(run, dy, (2, step.width // (2 * self.size)), step.dx), ()

    def _swapped(self, run: Run, x: Operand, sizes: tuple[int, int], request: Request) -> Operand:
        blocks = x.plain.unflatten(-1, (*sizes, self.size)).transpose(-3, -2)
        return run.convert(blocks.contiguous().view(x.shape), request)


@dataclass(frozen=True)
class Drop(Stage):
    """Dropout. The mask is a function of the seed, so only that is kept."""

    probability: float
    unchecked = ("seed",)

    def parameters(self, width: int) -> Shapes:
        return {"seed": (2,)}

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        return self._masked(run, x, parameters[0], step.y), (parameters[0],)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        return self._masked(run, dy, saved.pop(), step.dx), (None,)

    def _masked(self, run: Run, x: Operand, seed: Tensor, request: Request) -> Operand:
        y, sink = run.sink(x.plain, x.shape, request)
        run.ops.dropout_add(x.plain, None, None, seed, self.probability, *sink)
        return y

    @staticmethod
    def new_seed(device: torch.device) -> Tensor:
        """From PyTorch's generator, so that a recomputation draws it again."""
        return torch.randint(1 << 62, (2,), device=device)
