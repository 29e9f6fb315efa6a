"""The autograd function over the op table's two attention ops."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...common._attention_rules import Problem, needs_counter
from ...common._op_table import AttentionLibrary
from .._backend import ops_for
from .._checks import prepared_input
from .._tracing import as_output
from ._operands import aligned


class Call(NamedTuple):
    problem: Problem
    forward: AttentionLibrary
    backward: AttentionLibrary
    sequence_first: bool  # the operands are [s, b, h, d], not [b, s, h, d]
    scale: float
    dropout: float

    def views(self, *tensors: Tensor) -> list[Tensor]:
        return [x.transpose(0, 1) if self.sequence_first else x for x in tensors]

    def attributes(self, library: AttentionLibrary) -> tuple[Any, ...]:
        return tuple(self.problem.attributes(library, self.scale, self.dropout).values())


def _gradients(call: Call, q: Tensor, k: Tensor) -> list[Tensor]:
    """Room for dq, dk and dv. No kernel writes to padding."""
    shape = (*k.shape[:2], call.problem.gradient_heads(call.backward, k.shape[2]), k.shape[3])
    make = q.new_zeros if call.problem.packed else q.new_empty
    return [make(q.shape), make(shape), make(shape)]


def attend(
    call: Call, background: Any, q: Tensor, k: Tensor, v: Tensor, *extras: Any
) -> tuple[Tensor, Tensor]:
    """The output and `lse`. `background` is the value of outputs that belong to no sequence, and
    `extras` are the op table's operands from `bias` to `seed`."""
    out = q.new_empty(q.shape)
    if background is not None:
        out.copy_(background)
    lse = q.new_empty(call.problem.rows(call.forward), dtype=torch.float32)
    counter = q.new_empty(1, dtype=torch.int32) if needs_counter(call.forward) else None
    inputs = (*call.views(q, k, v), *extras, *call.attributes(call.forward))
    ops_for(q).attention_forward(*inputs, *call.views(out), lse, counter)
    return out, lse


def differentiate(call: Call, dout: Tensor, *kept: Any) -> tuple[Any, ...]:
    """The gradients of q, k, v and the bias."""
    problem, (q, k, v, out, lse, *extras) = call.problem, kept
    dq, dk, dv = _gradients(call, q, k)
    dbias = sums = None
    if (shape := problem.dbias_shape) is not None:
        dbias = q.new_empty(shape)
    if (shape := problem.sums_shape(call.backward)) is not None:
        sums = lse.new_empty(shape)
    ops_for(q).attention_backward(
        *call.views(q, k, v), *extras, *call.attributes(call.backward), *call.views(out), lse,
        *call.views(dout, dq, dk, dv),
        dbias, torch.empty_like(lse), sums, problem.deterministic,
    )  # fmt: skip
    if dk.shape[2] != k.shape[2]:
        dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=x.dtype) for x in (dk, dv))
    return dq, dk, dv, None if dbias is None else dbias[..., : problem.keys]


class VendorAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, background: Any, q: Tensor, k: Tensor, v: Tensor, *extras: Any
    ) -> Tensor:
        out, lse = attend(call, background, q, k, v, *extras)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse, *extras)
        return as_output(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved, dout = ctx.saved_tensors, prepared_input("grad", dout).contiguous()
        if not torch.compiler.is_compiling():  # which cannot read a gradient's strides
            dout = aligned(dout)
        return None, None, *differentiate(ctx.call, dout, *saved), *(None for _ in saved[6:])
