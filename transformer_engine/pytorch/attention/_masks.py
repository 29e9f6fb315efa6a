"""Masks and ALiBi as tensors over [batch, heads, queries, keys]."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._request import Request


class Hidden(NamedTuple):
    """What the caller hides, as bool tensors."""

    queries: Tensor | None  # [b, sq], padding
    keys: Tensor | None  # [b, skv], padding
    scores: Tensor | None  # broadcasts to [b, h, sq, skv]


def token_places(padding: Tensor | None, x: Tensor, from_end: bool) -> Tensor:
    """[b or 1, s]: each token's place among the real ones, so padding can be on either side."""
    if padding is None:
        first = -x.shape[2] if from_end else 0
        return torch.arange(first, first + x.shape[2], device=x.device)[None]
    count = (~padding).cumsum(1)
    return count - 1 - count[:, -1:] if from_end else count - 1


def places(q: Tensor, k: Tensor, request: Request, hidden: Hidden) -> tuple[Tensor, Tensor]:
    """Return [b or 1, 1, sq, 1] and [b or 1, 1, 1, skv], which are equal on the diagonal."""
    queries = token_places(hidden.queries, q, request.bottom_right)
    keys = token_places(hidden.keys, k, request.bottom_right)
    if request.shifts is not None:
        queries = queries + request.shifts[:, None]
    return queries[:, None, :, None], keys[:, None, None, :]


def hidden_scores(q: Tensor, k: Tensor, request: Request, hidden: Hidden) -> Tensor | None:
    """Return a bool tensor that broadcasts to the scores, or None if all are visible."""
    parts = [] if hidden.scores is None else [hidden.scores]
    if hidden.queries is not None:
        parts.append(hidden.queries[:, None, :, None])
    if hidden.keys is not None:
        parts.append(hidden.keys[:, None, None, :])
    if request.left >= 0 or request.right >= 0:
        queries, keys = places(q, k, request, hidden)
        if request.left >= 0:
            parts.append(keys < queries - request.left)
        if request.right >= 0:
            parts.append(keys > queries + request.right)
    mask = None
    for part in parts:
        mask = part if mask is None else mask | part
    return mask


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Those of "Train Short, Test Long" (Press et al., 2021). A copy from the host would wait."""
    whole = 1
    while whole * 2 <= heads:
        whole *= 2
    steps = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    if whole < heads:
        steps = torch.where(steps > whole, steps - (whole + 0.5), steps)
    return torch.exp2(steps * (-8 / whole))
