"""A problem of our flash kernels as unfused attention, whose gradients have gradients too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backend.flash.ops import Problem
from . import _unfused
from ._dense import Result, run_dense, without_autocast
from ._masks import Hidden, token_places
from ._request import Request, Side


def _side(spans: Tensor | None, order: Tensor | None, x: Tensor, longest: int) -> Side:
    """From what the forward pass made of the padding: the caller's tensors may have changed."""
    if order is not None:
        place = torch.arange(longest, device=order.device)
        index = torch.where(place < order[:, -1:], order[:, :-1].long(), longest)
        padding = torch.ones_like(order, dtype=torch.bool).scatter(1, index, False)
        return Side(None, None, longest, padding[:, None, None, :-1])
    if spans is None:
        return Side(None, None, longest)
    offsets = F.pad(spans[:, 1].clamp(min=0).cumsum(0), (1, 0))
    return Side(offsets, F.pad(spans[:, 0], (0, 1), value=x.shape[0]), longest)


def dropout_factors(p: Problem, seeds: Tensor, q: Tensor, k: Tensor, hidden: Hidden) -> Tensor:
    """As `kept` in flash/scores.py, for [b, h, sq, skv]."""
    seeds = seeds.view(1 if p.layout == "thd" else q.shape[0], q.shape[1], -1)
    rows = token_places(hidden.queries, q, False)
    if p.layout == "thd" and p.query_spans is not None:
        rows = rows + p.query_spans[:, :1]
    rows = rows.clamp(0, seeds.shape[2] - 1)[:, None].expand(*q.shape[:3])
    bits = seeds.expand(q.shape[0], -1, -1).gather(2, rows).long()[..., None]
    bits = (bits + token_places(hidden.keys, k, False)[:, None, None] * 0x9E3779B9) & 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = ((bits ^ (bits >> shift)) * factor) & 0xFFFFFFFF
    return (bits >> 8 >= p.threshold) * p.gain


def request_of(p: Problem, longest_keys: int) -> Request:
    """Without its dropout."""
    request = Request(
        qkv_format=p.layout,
        left=p.left,
        right=p.right,
        bottom_right=p.bottom_right,
        queries=_side(p.query_spans, p.query_order, p.q, p.longest),
        keys=_side(p.key_spans, p.key_order, p.k, longest_keys),
        softcap=p.softcap,
        bias_type="pre_scale_bias" if p.bias_first else "post_scale_bias",
        bias=p.bias,
        slopes=None if p.slopes is None else p.slopes[:, :, 0, 0],
        hidden=p.hidden,
        scale=p.scale,
        shifts=p.shifts,
    )
    request.keys.pages = p.pages
    return request


def _kernel(
    p: Problem, q: Tensor, k: Tensor, v: Tensor, request: Request, hidden: Hidden
) -> Result:
    factors = None if p.seeds is None else dropout_factors(p, p.seeds, q, k, hidden)
    return _unfused.kernel(q, k, v, request, hidden, factors)


@torch.enable_grad()
def gradients(
    p: Problem, longest_keys: int, sinks: Tensor | None, dout: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Of q, k, v, the bias, the slopes and the sinks."""
    # Views, since one tensor may be several of them.
    inputs = [x if x is None else x.view_as(x) for x in (p.q, p.k, p.v, p.bias, p.slopes, sinks)]
    q, k, v, bias, slopes, sinks = inputs
    assert q is not None and k is not None and v is not None
    request = request_of(p._replace(bias=bias, slopes=slopes), longest_keys)
    request.sinks = sinks
    with without_autocast(q):
        out = run_dense(partial(_kernel, p), q, k, v, request)[0].unflatten(-1, dout.shape[-2:])
    wanted = [x for x, needed in zip(inputs, needs) if needed and x is not None]
    found = iter(torch.autograd.grad(out, wanted, dout, create_graph=True))
    return [next(found) if needed else None for needed in needs]
