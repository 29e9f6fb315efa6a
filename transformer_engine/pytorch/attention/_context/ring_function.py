"""The autograd function of a ring: block after block, with a running softmax.

The backward pass fetches the keys again, so between the passes a rank keeps only its own.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._backend.flash.ops import Problem
from ..._checks import prepared_input
from ..._collectives import Group, all_reduce
from ..._tracing import as_output
from .._triton_function import slope_gradient
from .blocks import Block, Fused, Total, Unfused, divisor
from .split import Split
from .transport import Gather, Ring

# For each rank, the blocks with work in them: which of our chunks, and which of its, from 0.
Meetings = tuple[tuple[tuple[int, int], ...], ...]


class Plan(NamedTuple):
    """The arguments that are no tensors."""

    group: Group
    split: Split
    gathers: bool
    fused: bool
    layout: str
    longest: tuple[int, int]  # the most queries, and keys, that a sequence has in a chunk
    options: tuple[Any, ...]  # the fields of a Problem from `left` on
    meetings: Meetings
    max_logit: bool

    @property
    def dim(self) -> int:
        return 1 if self.layout == "bshd" else 0


class _Tensors(NamedTuple):
    q: Tensor
    kv: Tensor  # joined along the head
    bias: Any
    slopes: Any
    hidden: Any
    seeds: Any  # [our chunks, rows]
    query_spans: Any  # [chunks, sequences, 2]
    key_spans: Any
    shifts: Tensor  # [our chunks, chunks, sequences]


def _pieces(plan: Plan, x: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(plan.split.chunks // plan.split.ranks, plan.dim)


def _cell(plan: Plan, x: Tensor | None, ours: int, theirs: int) -> Any:
    """Of a tensor that broadcasts to [b, h, our queries, all keys]."""
    for dim, number, width in ((2, ours, plan.longest[0]), (3, theirs, plan.longest[1])):
        if x is not None and x.shape[dim] > 1:
            x = x.narrow(dim, number * width, width)
    return x


def _block(plan: Plan, t: _Tensors, kv: Tensor, ours: int, theirs: int) -> Block:
    """`ours` counts this rank's chunks, and `theirs`, whose keys are `kv`, those of all ranks."""
    mine, size = plan.split.chunks_of(plan.split.rank)[ours], t.q.shape[-1]
    seeds = None
    if t.seeds is not None:  # so far along each row's sequence of numbers that no blocks share any
        place = (mine * plan.split.chunks + theirs) * plan.longest[1]
        seeds = t.seeds[ours] + ((place * 0x9E3779B9 + (1 << 31)) % (1 << 32) - (1 << 31))
    problem = Problem(
        _pieces(plan, t.q)[ours], kv[..., :size], kv[..., size:],
        None if t.query_spans is None else t.query_spans[mine],
        None if t.key_spans is None else t.key_spans[theirs],
        None, None, None, _cell(plan, t.bias, ours, theirs), t.slopes,
        _cell(plan, t.hidden, ours, theirs), seeds, plan.layout, plan.longest[0], *plan.options,
    )  # fmt: skip
    return Block(problem._replace(shifts=t.shifts[ours, theirs]), plan.longest[1])


def _slope_sums_shape(plan: Plan, t: _Tensors) -> tuple[int, ...]:
    """Of what the blocks give for the slopes, for each of our chunks."""
    chunks, _, sequences = t.shifts.shape
    each = (sequences, t.q.shape[-2], plan.longest[0], 3) if plan.fused else t.slopes.shape
    return chunks, *each


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, sinks: Any, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        t, kernels = _Tensors(*tensors), Fused if plan.fused else Unfused
        transport = (Gather if plan.gathers else Ring)(t.kv, plan.group, plan.split.rank)
        shape = (*t.q.shape[:-1], t.kv.shape[-1] - t.q.shape[-1])
        out = t.q.new_zeros(shape, dtype=torch.float32)
        log_sums = t.q.new_full(shape[:-1], -math.inf, dtype=torch.float64)
        if sinks is not None:
            log_sums.copy_(sinks)
        largest = out.new_full(shape[-2:-1], -math.inf) if plan.max_logit else None
        for step in range(plan.split.ranks):
            rank, kv = transport.take(step)
            for ours, its in plan.meetings[rank]:
                block = _block(
                    plan, t, _pieces(plan, kv)[its], ours, plan.split.chunks_of(rank)[its]
                )
                part, part_sums, peak = kernels.forward(block, plan.max_logit)
                sums = _pieces(plan, log_sums)[ours]
                sums.copy_(torch.logaddexp(sums, part_sums))
                share = (part_sums - divisor(sums)).exp().float()
                _pieces(plan, out)[ours].lerp_(part, share[..., None])
                if largest is not None and peak is not None:
                    largest = torch.maximum(largest, peak)
        # Distances multiply the output's rounding error, which only the kernels' sums take out.
        unrounded, out = out, out.to(t.q.dtype)
        kept = unrounded if ctx.needs_input_grad[5] and not plan.fused else out
        ctx.plan = plan
        ctx.save_for_backward(kept, log_sums, sinks, *t)
        if largest is not None:
            largest = all_reduce(largest, plan.group, "max").to(out.dtype)
            ctx.mark_non_differentiable(largest)
        return as_output(out), largest

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        plan, (out, log_sums, sinks, *tensors) = ctx.plan, ctx.saved_tensors
        t, kernels = _Tensors(*tensors), Fused if plan.fused else Unfused
        transport = (Gather if plan.gathers else Ring)(t.kv, plan.group, plan.split.rank)
        needs = (True, True, True, *ctx.needs_input_grad[4:6])
        dq = t.q.new_zeros(t.q.shape, dtype=torch.float32)
        dbias = dq.new_zeros(t.bias.shape) if needs[3] else None
        dslopes = dq.new_zeros(_slope_sums_shape(plan, t)) if needs[4] else None
        dout = prepared_input("grad", dout)
        totals = [Total(*each) for each in zip(*(_pieces(plan, x) for x in (out, dout, log_sums)))]
        for step in range(plan.split.ranks):
            rank, kv = transport.take(step)
            dkv, size = kv.new_zeros(kv.shape, dtype=torch.float32), t.q.shape[-1]
            for ours, its in plan.meetings[rank]:
                theirs, both = plan.split.chunks_of(rank)[its], _pieces(plan, dkv)[its]
                block = _block(plan, t, _pieces(plan, kv)[its], ours, theirs)
                sums: list[Any] = [_pieces(plan, dq)[ours], both[..., :size], both[..., size:]]
                sums += [
                    _cell(plan, dbias, ours, theirs),
                    None if dslopes is None else dslopes[ours],
                ]
                for total, part in zip(sums, kernels.backward(block, totals[ours], needs)):
                    if part is not None:
                        total.add_(part)
            transport.give(dkv)
        if dslopes is not None and plan.fused:
            dslopes = slope_gradient(dslopes, t.slopes, sinks is not None)
        elif dslopes is not None:
            dslopes = dslopes.sum(0)
        dsinks = None
        if ctx.needs_input_grad[1]:
            weighted = (sinks - divisor(log_sums)).exp() * (out.float() * dout).sum(-1)
            dsinks = -weighted.flatten(0, -2).sum(0)
        found = zip((dsinks, dq, transport.own_gradient(), dbias, dslopes), (sinks, *t))
        return None, *(None if d is None else d.to(x.dtype) for d, x in found), *(None,) * 5
