"""Bias, dropout and residual, with the kernel's random numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....common._formats import ceil_div
from .quantize import as_matrix, fill_sink

_WORD = 0xFFFFFFFF


def philox(key: Tensor, counter: Tensor, stream: Tensor) -> Tensor:
    """Philox4x32-10 for each int64 counter, as [..., 4] words."""
    a, b, c, d = counter & _WORD, counter >> 32 & _WORD, stream & _WORD, stream >> 32 & _WORD
    key0, key1 = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # wrapping keeps the low 64 bits
        a, b = (second >> 32 ^ b ^ key0) & _WORD, second & _WORD
        c, d = (first >> 32 ^ d ^ key1) & _WORD, first & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return torch.stack((a, b, c, d), dim=-1)


def _gains(like: Tensor, first_row: int, seed: Tensor, probability: float) -> Tensor:
    """What multiplies each value of a band: 0 if it is dropped."""
    rows, packs = like.shape[0], ceil_div(like.shape[1], 8)
    counters = torch.arange(rows * packs, device=like.device).view(rows, packs) + first_row * packs
    words = philox(seed[0], counters, seed[1])
    random = torch.stack((words & 0xFFFF, words >> 16), dim=-1).flatten(1)[:, : like.shape[1]]
    gain = 1 / (1 - probability) if probability < 1 else 0.0
    return torch.where(random < int(probability * 65536 + 0.5), 0.0, gain)


def dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    seed: Any,
    probability: float,
    *sink: Any,
) -> None:
    x = as_matrix(x)

    def band(rows: slice) -> Tensor:
        y = x[rows].float()
        if bias is not None:
            y = y + bias
        if probability:
            y = y * _gains(y, rows.start, seed, probability)
        return y if residual is None else y + as_matrix(residual)[rows]

    fill_sink(band, x, *sink)
