"""Brings any layout to [batch, heads, sequence, d], for back ends that know no other."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ._masks import Hidden
from ._request import Request, Side, longest_of
from ._sequences import locate

Result = tuple[Tensor, Tensor | None]  # the output, and each head's largest logit if asked for
Attend = Callable[[Tensor, Tensor, Tensor, Request], Result]
Kernel = Callable[[Tensor, Tensor, Tensor, Request, Hidden], Result]


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Keep float32 operands in float32."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def heads_first(x: Tensor, batch_first: bool) -> Tensor:
    """[b, s, heads, d] or [s, b, heads, d] as [b, heads, s, d]."""
    return x.transpose(1, 2) if batch_first else x.permute(1, 2, 0, 3)


def tokens_first(x: Tensor, batch_first: bool) -> Tensor:
    """The inverse of `heads_first`."""
    return x.transpose(1, 2) if batch_first else x.permute(2, 0, 1, 3)


def run_dense(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    """Run `kernel` on operands in the request's format; the output has the heads flattened."""
    if request.qkv_format == "thd":
        return _run_packed(kernel, q, k, v, request)
    batch_first = request.qkv_format == "bshd"
    q = heads_first(q, batch_first)
    if request.keys.pages is None:
        k, v = heads_first(k, batch_first), heads_first(v, batch_first)
    else:
        k, v = _gathered(k, request.keys), _gathered(v, request.keys)
    hidden = Hidden(_padding(request.queries, q), _padding(request.keys, k), request.hidden)
    if hidden.queries is not None or hidden.keys is not None:
        q, k, v = _cleared(q, hidden.queries), _cleared(k, hidden.keys), _cleared(v, hidden.keys)
    out, max_logit = kernel(q, k, v, request, hidden)
    return tokens_first(out, batch_first).flatten(2), max_logit


def _padding(side: Side, x: Tensor) -> Tensor | None:
    if side.padding is not None:
        return side.padding[:, 0, 0].expand(x.shape[0], x.shape[2])
    if side.offsets is not None:
        return torch.arange(x.shape[2], device=x.device) >= side.offsets.diff()[:, None]
    return None


def _cleared(x: Tensor, padding: Tensor | None) -> Tensor:
    """Padding may hold anything, and a weight of zero does not stop a NaN."""
    return x if padding is None else torch.where(padding[:, None, :, None], 0, x)


def _gathered(cache: Tensor, side: Side) -> Tensor:
    """[pages, page size, h, d] to [b, h, longest, d]."""
    assert side.pages is not None and side.longest is not None
    place, page_size = torch.arange(side.longest, device=cache.device), cache.shape[1]
    return cache[side.pages[:, place // page_size], place % page_size].transpose(1, 2)


class _Rows:
    """One side of a "thd" call, as a batch of rows that are padded on the right."""

    def __init__(self, side: Side, tokens: int) -> None:
        assert side.offsets is not None and side.starts is not None
        self.tokens, self.starts, self.lengths = tokens, side.starts, side.offsets.diff()
        self.longest = max(longest_of(side, tokens), 1)
        place = torch.arange(self.longest, device=self.starts.device)
        self.padding = place >= self.lengths[:, None]
        self.token = (self.starts[:-1, None] + place).clamp(0, max(tokens - 1, 0))

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, h, d] to [b, h, longest, d]."""
        if self.tokens == 0:
            x = torch.cat((x, x.new_zeros((1, *x.shape[1:]))))
        return _cleared(x[self.token].transpose(1, 2), self.padding)

    def collect(self, x: Tensor, cut_short: Tensor) -> Tensor:
        """[b, h, longest, d] to [tokens, h * d], with NaN for the sequences in `cut_short`."""
        sequence, place, padding = locate(self.starts, self.lengths, self.tokens)
        out = x.transpose(1, 2)[sequence, place.clamp(max=self.longest - 1)].flatten(1)
        out = out.masked_fill(cut_short[sequence, None], math.nan)
        return out.masked_fill(padding[:, None], 0)


class _CachedRows(_Rows):
    """The keys of a "thd" call, when they are in a cache."""

    def __init__(self, side: Side) -> None:
        assert side.offsets is not None and side.longest is not None
        self.side, self.lengths, self.longest = side, side.offsets.diff(), side.longest
        self.padding = (
            torch.arange(self.longest, device=side.offsets.device) >= self.lengths[:, None]
        )

    def spread(self, x: Tensor) -> Tensor:
        return _cleared(_gathered(x, self.side), self.padding)


def _spread_mask(mask: Tensor, queries: _Rows, keys: _Rows) -> Tensor | None:
    """[1, h or 1, query tokens, key tokens] to [b, h or 1, longest, longest]."""
    if queries.tokens == 0 or keys.tokens == 0:
        return None
    mask = mask[0].expand(-1, queries.tokens, keys.tokens)
    return mask[:, queries.token[:, :, None], keys.token[:, None, :]].transpose(0, 1)


def _run_packed(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    queries, cached = _Rows(request.queries, q.shape[0]), request.keys.pages is not None
    keys = _CachedRows(request.keys) if cached else _Rows(request.keys, k.shape[0])
    hidden = Hidden(queries.padding, keys.padding, None)
    if request.hidden is not None:
        hidden = Hidden(queries.padding, keys.padding, _spread_mask(request.hidden, queries, keys))
    elif (
        request.right == 0
        and request.queries.offsets is request.keys.offsets
        and queries.longest == keys.longest
        and not request.max_logit
    ):
        hidden = Hidden(None, None, None)  # pads come last, so causality hides them already
    out, max_logit = kernel(queries.spread(q), keys.spread(k), keys.spread(v), request, hidden)
    # Only the device knows whether max_seqlen was too small, so the output has to say so.
    cut_short = (queries.lengths > queries.longest) | (keys.lengths > keys.longest)
    return queries.collect(out, cut_short), max_logit
