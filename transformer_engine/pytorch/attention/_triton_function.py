"""The autograd function over our flash kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend.flash.ops import Problem, flash_ops
from .._checks import prepared_input
from . import _fp8, _triton_twice

_ENOUGH_KEYS = 1 << 16  # over all heads and sequences, to fill a card


class Call(NamedTuple):
    """The arguments that are no tensors."""

    qkv_format: str
    longest: tuple[int, int]  # the most queries, and keys, that a sequence may have
    options: tuple[Any, ...]  # the fields of a Problem from `left` on
    same_sides: bool  # the keys are padded as the queries are
    max_logit: bool
    deterministic: bool
    fp8: bool
    key_parts: int  # that are attended to side by side; 1 if a backward pass may follow

    def problem(self, *tensors: Any) -> Problem:
        sizes: Any = (self.qkv_format, self.longest[0])
        return Problem(*tensors, *sizes, *self.options)


def spans_and_order(
    out: Tensor, tokens: int, longest: int, padding: Any, offsets: Any, starts: Any
) -> Any:
    """Of the queries, or of the keys."""
    if padding is not None:
        order = out.new_empty((padding.shape[0], longest + 1), dtype=torch.int32)
        flash_ops(out).order(order, padding)
        return None, order
    if offsets is not None:
        spans = out.new_empty((offsets.shape[0] - 1, 2), dtype=torch.int32)
        flash_ops(out).spans(spans, out, offsets, starts, tokens, longest)
        return spans, None
    return None, None


def row_shape(problem: Problem, heads: int) -> tuple[int, int, int]:
    """Of what the kernels keep for each row of scores."""
    tokens = problem.q.shape[1 if problem.layout == "bshd" else 0]
    return 1 if problem.layout == "thd" else problem.sequences, heads, tokens


def _room(like: Tensor, shape: Any, ragged: bool, dtype: torch.dtype | None = None) -> Tensor:
    """No kernel writes to padding."""
    return (like.new_zeros if ragged else like.new_empty)(shape, dtype=dtype)


def merged(call: Call, out: Tensor, log_sums: Tensor) -> Tensor:
    """The output from those of the parts of the keys. A part that has none has an infinite sum."""
    logits = log_sums.unflatten(1, (call.key_parts, -1)).nan_to_num(math.nan, -1e30) * math.log(2)
    shares = logits.softmax(1).permute((3, 0, 1, 2) if call.qkv_format == "sbhd" else (0, 3, 1, 2))
    parts = out.unflatten(-2, (call.key_parts, -1))
    return (parts * shares.view(parts.shape[:-1])[..., None]).sum(-3)


def _parts(problem: Problem) -> int:
    """The heads of dk and dv. Where the key heads are too few, their groups are summed in parts."""
    groups, keys = problem.k.shape[-2], problem.k.numel() // problem.k.shape[-1]
    group, share = problem.q.shape[-2] // groups, 1
    for parts in range(2, group + 1):
        if group % parts == 0 and keys * share < _ENOUGH_KEYS:
            share = parts
    return groups * share


def _bias_gradients(problem: Problem, longest: tuple[int, int], wanted: Any) -> list[Tensor | None]:
    """Room for the gradient of the bias or the slopes: whole, for each query or for each key."""
    room: list[Tensor | None] = [None] * 3
    if wanted is not None:
        outer = (problem.sequences, problem.q.shape[-2])
        if wanted.shape[3] == 1:
            sums = 1 if problem.slopes is None else 3
            room[1] = wanted.new_zeros((*outer, longest[0], sums), dtype=torch.float32)
        elif wanted.shape[2] == 1:
            room[2] = wanted.new_zeros((*outer, 1, longest[1]), dtype=torch.float32)
        else:
            shared = tuple(wanted.shape[:2]) != outer
            room[0] = wanted.new_zeros(wanted.shape, dtype=torch.float32 if shared else None)
    return room


def _sink_gradient(sinks: Tensor, log_sums: Tensor, peaks: Any, deltas: Tensor) -> Tensor:
    logits = sinks.float()[:, None] if peaks is None else sinks.float()[:, None] - peaks
    weights = torch.exp2(logits / math.log(2) - log_sums)
    return -(weights * deltas).sum((0, 2)).to(sinks.dtype)


def slope_gradient(sums: Tensor, slopes: Any, has_sinks: bool) -> Tensor:
    """From the three sums of each query over all its keys.

    Without sinks the first would be 0, had the output not been rounded. That error is in the second
    too, times the mean distance, which can be far more than the distances' spread. So it goes.
    """
    errors, moments, means = sums.split(1, -1)
    rows = -moments if has_sinks else errors * means - moments
    return rows.sum_to_size(slopes.shape).to(slopes.dtype)


class FlashAttention(torch.autograd.Function):
    """`bounds` are the padding mask, offsets and starts of the queries, then of the keys."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Any, slopes: Any, sinks: Any,
        pages: Any, hidden: Any, seeds: Any, *bounds: Any,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ragged = bounds[0] is not None or bounds[1] is not None
        heads, parted = q.shape[-2] * call.key_parts, call.key_parts > 1
        out = _room(
            q, (*q.shape[:-2], heads, v.shape[-1]), ragged, torch.float32 if parted else None
        )
        queries = keys = spans_and_order(out, q.shape[0], call.longest[0], *bounds[:3])
        if not call.same_sides:
            keys = spans_and_order(out, k.shape[0], call.longest[1], *bounds[3:])
        tensors = (queries[0], keys[0], queries[1], keys[1], pages, bias, slopes, hidden, seeds)
        scales: Any = (None,) * 3
        operands = stored = (q, k, v)
        if call.fp8:
            # Matrix instructions want V by columns, whose loads are only aligned in whole rows.
            whole = keys[1] is None and call.qkv_format != "thd"
            ctx.by_columns = call.qkv_format if whole else None
            stored, scales, operands = _fp8.quantize(q, k, v, ctx.by_columns)
            ctx.shapes = (q.shape, k.shape, v.shape)
        problem = call.problem(*operands, *tensors)

        log_sums = q.new_empty(row_shape(problem, heads), dtype=torch.float32)
        if sinks is not None or (parted and ragged):  # padding's rows are then read too
            log_sums.fill_(math.inf)
        peaks = None if bias is None else torch.zeros_like(log_sums)
        largest = torch.full_like(log_sums, -math.inf) if call.max_logit else None
        flash_ops(q).forward(out, log_sums, peaks, largest, sinks, *scales, *problem)

        ctx.call = call
        ctx.save_for_backward(*stored, *scales, out, log_sums, peaks, sinks, *tensors)
        if largest is not None:
            largest = largest.unflatten(1, (call.key_parts, -1)).amax((0, 1, 3)).to(q.dtype)
            ctx.mark_non_differentiable(largest)
        return merged(call, out, log_sums).to(q.dtype) if parted else out, largest

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        call, saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:7]
        operands, rest, dout = saved[:3], saved[6:10], prepared_input("grad", dout)
        if call.fp8:  # the gradient of what was computed, so that the weights still sum to 1
            operands = _fp8.dequantize(operands, saved[3:6], ctx.shapes, ctx.by_columns, dout.dtype)
        problem = call.problem(*operands, *saved[10:])
        if not _is_beyond_the_kernels(dout):
            found: Any = gradients(problem, call.longest, call.deterministic, needs, dout, *rest)
            if needs[4]:
                found[4] = slope_gradient(found[4], problem.slopes, rest[3] is not None)
            return None, *found, *(None,) * 9
        if call.fp8:
            raise NotImplementedError(
                "FP8 attention has no second or batched gradients; turn off fp8_dpa and fp8_mha"
            )
        found = _triton_twice.gradients(problem, call.longest[1], rest[3], dout, needs)
        return None, *found, *(None,) * 9


def _is_beyond_the_kernels(dout: Tensor) -> bool:
    """Under `create_graph` or `is_grads_batched`."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(dout)


def gradients(
    problem: Problem, longest: tuple[int, int], deterministic: bool, needs: Any, dout: Tensor,
    out: Tensor, log_sums: Tensor, peaks: Any, sinks: Any,
) -> list[Tensor | None]:  # fmt: skip
    """Of q, k, v, the bias, the slopes (as the sums for `slope_gradient`) and the sinks."""
    q, k, v = problem[:3]
    ragged = any(table is not None for table in problem[3:7])

    dq, dk, dv = _room(q, q.shape, ragged), None, None
    if needs[1] or needs[2]:
        parts = _parts(problem)
        dtype = None if parts == k.shape[-2] else torch.float32
        dk, dv = (_room(x, (*x.shape[:-2], parts, x.shape[-1]), ragged, dtype) for x in (k, v))
    wanted = problem.bias if needs[3] else problem.slopes if needs[4] else None
    dbias = _bias_gradients(problem, longest, wanted)
    deltas = _room(log_sums, log_sums.shape, sinks is not None)
    given = (dout, out, log_sums, peaks, deterministic)
    flash_ops(out).backward(dq, dk, dv, *dbias, deltas, *given, *problem)

    if dk is not None and dv is not None and dk.shape != k.shape:
        dk, dv = (x.unflatten(-2, (k.shape[-2], -1)).sum(-2).to(k.dtype) for x in (dk, dv))
    added = next((room for room in dbias if room is not None), None)
    if needs[3] and added is not None and wanted is not None:
        added = added.sum_to_size(wanted.shape).to(wanted.dtype)
    dsinks = _sink_gradient(sinks, log_sums, peaks, deltas) if needs[5] else None
    return [dq, dk, dv, added if needs[3] else None, added if needs[4] else None, dsinks]
