"""Attention from one chunk of queries to one of keys: by our flash kernels, or unfused.

A row's *log-sum* is the logarithm of its softmax's denominator, or -inf if it sees no key. It is
float64, in which a bias of -1e9 does not swallow the rest. Log-sums have the shape of the output
without its last dimension.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._backend.flash.ops import Problem, flash_ops
from .. import _triton_function, _triton_twice, _unfused
from .._dense import Result, run_dense, without_autocast
from .._masks import Hidden
from .._request import Request, wants_determinism


class Block(NamedTuple):
    problem: Problem
    longest_keys: int


class Total(NamedTuple):
    """What the backward pass needs of the queries' whole rows."""

    out: Tensor
    dout: Tensor
    log_sums: Tensor


def _by_token(rows: Tensor, layout: str) -> Tensor:
    """From the kernels' [sequences or 1, heads, tokens]."""
    if layout == "thd":
        return rows[0].T
    return rows.permute((2, 0, 1) if layout == "sbhd" else (0, 2, 1))


def _by_row(tokens: Tensor, layout: str) -> Tensor:
    if layout == "thd":
        return tokens.T[None].contiguous()
    return tokens.permute((1, 2, 0) if layout == "sbhd" else (0, 2, 1)).contiguous()


def divisor(log_sums: Tensor) -> Tensor:
    """To subtract from a logit. All weights of a row with no key are then 0."""
    return log_sums.masked_fill(log_sums == -math.inf, math.inf)


class Fused:
    @staticmethod
    def forward(block: Block, max_logit: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The float32 output, the log-sums, and each head's largest score."""
        p = block.problem
        make = p.q.new_empty if p.query_spans is None else p.q.new_zeros
        out = make((*p.q.shape[:-1], p.v.shape[-1]), dtype=torch.float32)
        rows = out.new_full(_triton_function.row_shape(p, p.q.shape[-2]), math.inf)
        peaks = None if p.bias is None else torch.zeros_like(rows)
        largest = torch.full_like(rows, -math.inf) if max_logit else None
        flash_ops(out).forward(out, rows, peaks, largest, None, None, None, None, *p)
        log_sums = rows.double().masked_fill(rows == math.inf, -math.inf) * math.log(2)
        log_sums = _by_token(log_sums if peaks is None else log_sums + peaks, p.layout)
        return out, log_sums, None if largest is None else largest.amax((0, 2))

    @staticmethod
    def backward(block: Block, total: Total, needs: tuple[bool, ...]) -> list[Tensor | None]:
        """The block's share of the gradients of q, k, v, the bias and the slopes' sums."""
        p = block.problem
        rows, peaks = _by_row(divisor(total.log_sums), p.layout), None
        if p.bias is not None:
            peaks = rows.nan_to_num(math.nan, 0.0).float()
            rows = rows - peaks
        given = (total.dout, total.out, (rows / math.log(2)).float(), peaks, None)
        found = _triton_function.gradients(
            p, (p.longest, block.longest_keys), wants_determinism(), (*needs, False), *given
        )
        return found[:5]


def _kernel(
    p: Problem, q: Tensor, k: Tensor, v: Tensor, request: Request, hidden: Hidden
) -> Result:
    """Each head's output has two more values: its row's peak, and the log-sum relative to that."""
    scores = _unfused.masked_scores(q, k, request, hidden)
    peaks = scores.detach().amax(-1, keepdim=True)
    blind = peaks == -math.inf
    weights = (scores - peaks.masked_fill(blind, 0)).exp()
    sums = weights.sum(-1, keepdim=True).masked_fill(blind, 1)
    if p.seeds is not None:
        weights = weights * _triton_twice.dropout_factors(p, p.seeds, q, k, hidden)
    out = _unfused.grouped_matmul(weights / sums, v.float())
    return torch.cat((out, peaks, sums.log()), -1), peaks.amax((0, 2, 3))


class Unfused:
    @staticmethod
    def forward(block: Block, max_logit: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        p = block.problem
        request = _triton_twice.request_of(p, block.longest_keys)
        with without_autocast(p.q):
            both, largest = run_dense(partial(_kernel, p), p.q, p.k, p.v, request)
        both = both.unflatten(-1, (p.q.shape[-2], -1))
        return both[..., :-2], both[..., -2:].double().sum(-1), largest if max_logit else None

    @staticmethod
    @torch.enable_grad()
    def backward(block: Block, total: Total, needs: tuple[bool, ...]) -> list[Tensor | None]:
        """The whole output is the blocks' outputs, mixed by the softmax of their log-sums."""
        wanted = [name for name, needed in zip(("q", "k", "v", "bias", "slopes"), needs) if needed]
        p = block.problem
        leaves = {name: getattr(p, name).detach().float().requires_grad_() for name in wanted}
        out, log_sums, _ = Unfused.forward(block._replace(problem=p._replace(**leaves)), False)
        share = (log_sums - divisor(total.log_sums)).exp()
        change = (share * ((out - total.out) * total.dout).sum(-1)).sum()
        found = iter(torch.autograd.grad(change, list(leaves.values())))
        return [next(found) if needed else None for needed in needs]
