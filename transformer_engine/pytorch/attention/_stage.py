"""Self-attention as a stage of a chain, between the projections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backend.device import concatenated
from .._core.operand import Operand
from .._core.run import Run
from .._core.stage import Saved, Shapes, Stage, Step, as_dtype
from .._core.tape import as_one
from ._rotation import Packing


class Passes(Protocol):
    """A back end's kernels without autograd, for a request that has no tensors and no dropout.

    The tensors are [outer, inner, heads, d], and results are dense. Equal passes do the same.
    """

    @property
    def keeps(self) -> int:
        """How many tensors `forward` returns after the output, for `backward`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]: ...
    def backward(self, dout: Tensor, *kept: Tensor) -> tuple[Tensor, ...]: ...


class Chosen(NamedTuple):
    """For one kind of call: `run.passes`, and the stage's tensors that follow RoPE's."""

    passes: Any
    tensors: tuple[Any, ...] = ()


Choices = list[tuple[Any, Chosen | None]]  # by the kind of call, the latest first


@dataclass(frozen=True)
class SelfAttention(Stage):
    """From the packed projection to the heads' outputs, by `run.passes`. Its tensor is RoPE's."""

    packing: Packing
    batch_first: bool
    interleaved: bool
    unchecked: ClassVar[tuple[str, ...]] = ("rotary_pos_emb",)
    taped = True

    def parameters(self, width: int) -> Shapes:
        return dict.fromkeys(self.unchecked, ())

    def output_width(self, width: int) -> int:
        return self.packing.groups * self.packing.heads[0] * self.packing.head_size

    def _rotation(self, angles: Tensor, positions: Tensor | None = None) -> tuple[Any, ...]:
        return angles, positions, self.batch_first, self.interleaved, self.packing.groups

    def _split(
        self, run: Run, x: Operand, table: Tensor | None, positions: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Gives q, k and v, and the angles that the first two were turned by."""
        if table is None:
            return self.packing.split(x.plain), None
        angles, (groups, heads, size) = as_dtype(table, torch.float32).flatten(1), self.packing
        parts = [run.empty((*x.shape[:2], groups * n, size), x.plain.dtype) for n in heads]
        run.ops.split_rope(x.plain, *parts, *self._rotation(angles, positions))
        return parts, angles

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        parts, angles = self._split(run, x, parameters[0])
        out, *kept = as_one(run.ops, run.passes.forward, *parts)
        return run.convert(out.flatten(2), step.y), (*kept, angles)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        *kept, angles = saved[-1 - run.passes.keeps :]
        del saved[-1 - run.passes.keeps :]
        tokens, (groups, _, size) = dy.shape[:2], self.packing
        grads = as_one(run.ops, run.passes.backward, dy.plain.view(*tokens, -1, size), *kept)
        del kept
        if angles is None:
            grads = [grad.view(*tokens, groups, -1) for grad in grads]
            dx = as_one(run.ops, concatenated, grads, -1).flatten(2)
        else:
            dx = run.empty((*tokens, step.width), dy.plain.dtype)
            run.ops.join_rope(dx, *grads, *self._rotation(angles))
        del grads
        return run.convert(dx, step.dx), (None,)
