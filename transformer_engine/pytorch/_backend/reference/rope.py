"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .bands import bands


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    a, b = x.chunk(2, dim=-1)
    return torch.cat((-b, a), dim=-1)


def rope(
    x: Tensor,
    out: Tensor,
    angles: Tensor,
    positions: Tensor | None,
    batch_first: bool,
    interleaved: bool,
    transposed: bool,
) -> None:
    length, r = angles.shape
    out[..., r:] = x[..., r:]
    if r == 0:
        return
    if positions is None:
        angles = angles[None, : x.shape[1]] if batch_first else angles[: x.shape[0], None]
    else:
        angles = torch.cat((angles, angles.new_full((1, r), torch.nan)))
        angles = angles[torch.where((positions >= 0) & (positions < length), positions, length)]
    angles = angles[:, :, None, None]
    cos, sin = (each.expand(len(x), *each.shape[1:]) for each in (angles.cos(), angles.sin()))
    for rows in bands(x, multiple=1):
        head = x[rows, ..., :r].float()
        if transposed:
            out[rows, ..., :r] = head * cos[rows] - _quarter_turn(head * sin[rows], interleaved)
        else:
            out[rows, ..., :r] = head * cos[rows] + _quarter_turn(head, interleaved) * sin[rows]


def _pairs(packed: Tensor, qkv: Sequence[Tensor], groups: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part's place in `packed`, and the part in the same shape."""
    shares = [part.shape[-2] // groups for part in qkv]
    places = packed.unflatten(-1, (groups, sum(shares), qkv[0].shape[-1])).split(shares, -2)
    return ((place, part.view(place.shape)) for place, part in zip(places, qkv))


def split_rope(packed: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    *rotated, (values, out) = _pairs(packed, (q, k, v), options[-1])
    angles, positions, batch_first, interleaved, _ = options
    for place, part in rotated:
        rope(place, part, angles, positions, batch_first, interleaved, False)
    out.copy_(values)


def join_rope(packed: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    *rotated, (out, values) = _pairs(packed, (q, k, v), options[-1])
    angles, positions, batch_first, interleaved, _ = options
    for place, part in rotated:
        rope(part, place, angles, positions, batch_first, interleaved, True)
    out.copy_(values)
