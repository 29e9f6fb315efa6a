"""Attention to keys that other ranks hold: which chunks meet, and where each lies in the whole."""

from __future__ import annotations

import torch
from torch import Tensor

from ....common._attention_backends import why_off
from ..._backend import report
from ..._collectives import Group
from .. import _fp8, _triton
from .._dense import Result
from .._request import Request, Side
from .ring_function import Meetings, Plan, RingAttention
from .split import Split, chunk_tables, front_chunks_first, held
from .transport import Order


def _may_meet(
    request: Request, mine: int, theirs: int, widths: tuple[int, int], split: Split
) -> bool:
    """False if the host can tell that the window hides a chunk of keys from one of queries."""
    queries, keys = request.queries, request.keys
    if 0 in widths:
        return False
    alike = queries.offsets is keys.offsets and queries.starts is keys.starts
    alike = alike and widths[0] == widths[1]
    if request.qkv_format == "thd":
        return not (alike and request.right == 0 and theirs > mine)
    low = mine * widths[0] - theirs * widths[1]  # how far the first query is past the first key
    if request.bottom_right and not alike:
        if queries.offsets is not None or keys.offsets is not None:
            return True
        low += split.chunks * (widths[1] - widths[0])
    too_late = request.right >= 0 and low + widths[0] - 1 + request.right < 0
    return not (too_late or 0 <= request.left < low - (widths[1] - 1))


def _is_fused(q: Tensor, k: Tensor, v: Tensor, request: Request) -> bool:
    """No other back end can place a window, or gives log-sums that ours could be mixed with."""
    reason = why_off("triton") or _triton.decline(q, k, v, request)
    if reason and q.numel() and k.numel() and (off := why_off("unfused")):
        raise RuntimeError(
            "No attention back end accepts this call, as only two serve cp_comm_type 'p2p' and "
            f"'all_gather'.\n  triton: {reason}\n  unfused: {off}"
        )
    return not reason


def _rounded(q: Tensor, k: Tensor, v: Tensor, request: Request, split: Split) -> list[Tensor]:
    """The values that FP8 attention sees. Padding may hold anything, and must not set a scale."""
    dim, results = 1 if request.qkv_format == "bshd" else 0, []
    for x, side in ((q, request.queries), (k, request.keys), (v, request.keys)):
        tokens = x.shape[dim]
        padding = _fp8.padding_of(side, request.qkv_format, tokens * split.ranks)
        if padding is not None:
            own = padding.index_select(dim, held(split, side.starts, tokens, x.device))
            x = x.masked_fill(own[..., None, None], 0)
        results.append(_fp8.rounded(x))
    return results


def _tables(
    q: Tensor, request: Request, widths: tuple[int, int], split: Split
) -> list[Tensor | None]:
    """The spans of all chunks of queries and of keys, and the shifts of our blocks."""
    sides = (request.queries, request.keys)
    (query_first, query_spans), (key_first, key_spans) = (
        chunk_tables(split, side, width, q.device) for side, width in zip(sides, widths)
    )
    shifts = torch.stack([query_first[mine] - key_first for mine in split.chunks_of(split.rank)])
    if request.bottom_right:
        queries, keys = (
            width * split.chunks if side.offsets is None else side.offsets.diff()
            for side, width in zip(sides, widths)
        )
        shifts = shifts + (keys - queries)
    shifts = shifts.expand(-1, -1, _triton.sequences(q, request)).int().contiguous()
    return [query_spans, key_spans, shifts]


def _meetings(request: Request, widths: tuple[int, int], split: Split) -> Meetings:
    return tuple(
        tuple(
            (ours, its)
            for ours, mine in enumerate(split.chunks_of(split.rank))
            for its, theirs in enumerate(split.chunks_of(rank))
            if _may_meet(request, mine, theirs, widths, split)
        )
        for rank in range(split.ranks)
    )


def _order(side: Side, tokens: int, split: Split) -> Order:
    if side.starts is None or not split.balanced:
        return Order(None)
    return Order(front_chunks_first(split.ranks, side.starts, tokens))


def _longest(side: Side, width: int) -> int:
    return width if side.starts is None or side.longest is None else min(width, side.longest)


def attend(
    q: Tensor, k: Tensor, v: Tensor, request: Request, group: Group, split: Split, gathers: bool
) -> Result:
    layout, pieces = request.qkv_format, split.chunks // split.ranks
    dim, dtype, fused = 1 if layout == "bshd" else 0, q.dtype, _is_fused(q, k, v, request)
    if not torch.compiler.is_compiling():
        report.note("attention", "triton" if fused else "unfused")
    if request.fp8:
        q, k, v = _rounded(q, k, v, request, split)
    if fused:
        q, k, v = _triton.runnable(q, k, v)
    widths = (q.shape[dim] // pieces, k.shape[dim] // pieces) if q.numel() else (0, 0)
    longest = _longest(request.queries, widths[0]), _longest(request.keys, widths[1])
    left, right, _, *others = _triton.options_of(request)  # the shifts line the chunks up
    options, meetings = (left, right, False, *others), _meetings(request, widths, split)
    plan = Plan(group, split, gathers, fused, layout, longest, options, meetings, request.max_logit)
    queries = keys = _order(request.queries, q.shape[0], split)
    if request.keys.starts is not request.queries.starts or k.shape[0] != q.shape[0]:
        keys = _order(request.keys, k.shape[0], split)
    out, largest = RingAttention.apply(
        plan,
        request.sinks,
        queries.apply(q, 0),
        keys.apply(torch.cat((k, v), -1), 0),
        *_triton.grids_of(request),
        _triton.seeds(q).unflatten(0, (pieces, -1)) if request.dropout > 0 and q.numel() else None,
        *_tables(q, request, widths, split),
    )
    out = queries.undo(out, 0).flatten(-2).to(dtype)
    return out, None if largest is None else largest.to(dtype)
