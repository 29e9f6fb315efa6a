"""Sequences of different lengths as a library takes them: end to end, with int32 offsets."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._request import Request, Side, longest_of


class Span(NamedTuple):
    """The sizes of the queries, or of the keys."""

    tokens: int  # in all, with padding
    sequences: int
    longest: int
    gaps: bool


def why_not_by_offsets(request: Request) -> str | None:
    if request.keys.pages is not None:
        return "it does not read a KV cache"
    if request.hidden is not None:
        return "it takes no arbitrary mask"
    if request.queries.padding is not None or request.keys.padding is not None:
        return "it takes padding as cu_seqlens, not as a mask"
    return None


def is_packed(request: Request) -> bool:
    """A batch that is padded on the right counts as packed, with gaps."""
    return request.queries.offsets is not None or request.keys.offsets is not None


def span_of(x: Tensor, side: Side, qkv_format: str) -> Span:
    if qkv_format == "thd":
        assert side.offsets is not None
        longest = max(min(longest_of(side, x.shape[0]), x.shape[0]), 1)
        return Span(x.shape[0], side.offsets.shape[0] - 1, longest, side.starts is not side.offsets)
    length, batch = x.shape[qkv_format.find("s")], x.shape[qkv_format.find("b")]
    return Span(batch * length, batch, length, side.offsets is not None)


def spans_of(q: Tensor, k: Tensor, request: Request) -> tuple[Span, Span]:
    layout = request.qkv_format
    return span_of(q, request.queries, layout), span_of(k, request.keys, layout)


def is_square(request: Request, queries: Span, keys: Span) -> bool:
    """Whether the keys are known to be laid out as the queries are."""
    one, other = request.queries, request.keys
    if one.offsets is not other.offsets or one.starts is not other.starts:
        return False
    return bool(queries.tokens == keys.tokens and queries.longest == keys.longest)


def _bounds(side: Side, span: Span, request: Request, device: torch.device) -> list[Tensor]:
    """Where each sequence starts and, if there are gaps, the running total of the lengths."""
    if request.qkv_format == "thd":
        starts = side.starts
    else:
        starts = torch.arange(span.sequences + 1, device=device) * span.longest
    return [each for each in (starts, side.offsets if span.gaps else None) if each is not None]


def _is_sound(bounds: list[Tensor], span: Span) -> Tensor:
    starts, lengths = bounds[0], bounds[-1].diff()
    room = starts.diff().clamp(max=span.longest) if span.gaps else span.longest
    inside = starts == starts.clamp(0, span.tokens)
    return torch.cat((inside, lengths >= 0, lengths <= room)).all()


def pack(
    request: Request, queries: Span, keys: Span, device: torch.device
) -> tuple[list[Tensor | None], Tensor]:
    """The op table's starts_q, starts_k, offsets_q and offsets_k, and whether they were sound.

    A library would follow bad offsets out of its tensors, and only the device knows their values.
    So it gets empty sequences in their place, and the caller's output has to say so.
    """
    for_q, for_k = _bounds(request.queries, queries, request, device), []
    sound = _is_sound(for_q, queries)
    if not is_square(request, queries, keys):
        for_k = _bounds(request.keys, keys, request, device)
        sound = sound & _is_sound(for_k, keys)
    q, k = ([(each * sound).int() for each in side] + [None, None] for side in (for_q, for_k))
    return [q[0], k[0], q[1], k[1]], sound
