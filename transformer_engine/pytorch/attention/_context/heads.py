"""All-to-all context parallelism: each rank trades its share of the tokens for one of the heads."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from ..._collectives import Group, all_gather
from .._dense import Attend, Result
from .._request import Request, Side
from .split import Split, held_by_all
from .transport import Order, exchange


def _order(side: Side, tokens: int, split: Split, outer_ranks: int, device: torch.device) -> Order:
    """From the whole sequence to one rank's tokens after another's."""
    if not split.balanced:
        return Order(None)
    starts = None if side.starts is None else side.starts // outer_ranks
    return Order(held_by_all(split.ranks, starts, tokens, device))


def _own_heads(x: Tensor | None, dim: int, split: Split) -> Tensor | None:
    if x is None or x.ndim < -dim or x.shape[dim] == 1:
        return x
    return x.tensor_split(split.ranks, dim)[split.rank]


def _all_rows(x: Tensor | None, group: Group, split: Split, order: Order) -> Tensor | None:
    """For a bias or a mask that broadcasts to [b, h, this rank's queries, all keys]."""
    if x is None or x.ndim < 2 or x.shape[-2] == 1:
        return _own_heads(x, -3, split)
    x = x[(None,) * (4 - x.ndim)]
    return order.undo(exchange(x.expand(-1, max(x.shape[1], split.ranks), -1, -1), group, 1, 2), 2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, request: Request, group: Group, split: Split,
    outer_ranks: int, inner: Attend,
) -> Result:  # fmt: skip
    """`inner` gets whole sequences, or with `outer_ranks`, this group's share of them."""
    dim, head_dim = 1 if request.qkv_format == "bshd" else 0, q.ndim - 2
    queries = keys = _order(request.queries, q.shape[dim], split, outer_ranks, q.device)
    if request.keys.starts is not request.queries.starts or k.shape[dim] != q.shape[dim]:
        keys = _order(request.keys, k.shape[dim], split, outer_ranks, q.device)
    if (copies := split.ranks // math.gcd(k.shape[-2], split.ranks)) > 1:
        k, v = k.repeat_interleave(copies, -2), v.repeat_interleave(copies, -2)
    q, k, v = (
        order.undo(exchange(x, group, head_dim, dim), dim)
        for x, order in ((q, queries), (k, keys), (v, keys))
    )
    own = dataclasses.replace(
        request,
        bias=_all_rows(request.bias, group, split, queries),
        hidden=_all_rows(request.hidden, group, split, queries),
        slopes=_own_heads(request.slopes, -1, split),
        sinks=_own_heads(request.sinks, -1, split),
    )
    out, largest = inner(q, k, v, own)
    out = exchange(queries.apply(out, dim), group, dim, head_dim)
    return out, None if largest is None else all_gather(largest, group)
