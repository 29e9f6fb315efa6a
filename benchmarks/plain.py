"""Llama in plain PyTorch, twice: as the peers run it, and written out as the reference."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from rows import Size
from torch import Tensor
from torch.utils.checkpoint import checkpoint

EPS = 1e-5


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def sdpa(*qkv: Tensor, causal: bool = True) -> Tensor:
    """Of [batch, sequence, heads, size]."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(
        1, 2
    )


def turns(length: int, size: int, device: Any) -> Tensor:
    """RoPE's cosines and sines, as [2, length, 1, size]."""
    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(0, size, 2) / size))
    return torch.stack((angles.cos(), angles.sin())).repeat(1, 1, 2)[:, :, None].to(device)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * table[0] + torch.cat((-b, a), -1) * table[1]


class Block(torch.nn.Module):
    """Its parameters come in the order of `te.TransformerLayer`'s."""

    def __init__(self, size: Size, **place: Any) -> None:
        super().__init__()
        h, self.heads = size.hidden, (size.heads, size.kv_heads, size.kv_heads)
        self.norm1 = torch.nn.RMSNorm(h, EPS, **place)
        self.qkv = torch.nn.Linear(h, sum(self.heads) * h // size.heads, False, **place)
        self.proj = torch.nn.Linear(h, h, False, **place)
        self.norm2 = torch.nn.RMSNorm(h, EPS, **place)
        self.fc1 = torch.nn.Linear(h, 2 * size.ffn, False, **place)
        self.fc2 = torch.nn.Linear(size.ffn, h, False, **place)

    def forward(self, x: Tensor, table: Tensor, cache: Tensor | None = None) -> Tensor:
        """`cache` holds the keys and the values, and ends with room for the new ones."""
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        q, k, new = rotate(q, table), rotate(k, table), x.shape[1]
        if cache is not None:
            cache[0, :, -new:], cache[1, :, -new:] = k, v
            k, v = cache
        x = x + self.proj(sdpa(q, k, v, causal=new > 1).flatten(2))
        return x + self.fc2(swiglu(self.fc1(self.norm2(x))))


def exact_norm(x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
    """RMSNorm, or with a bias, LayerNorm."""
    if bias is not None:
        return exact_norm(x - x.mean(-1, keepdim=True), gain) + bias
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * gain


def exact_attention(q: Tensor, k: Tensor, v: Tensor, hidden: Any = False, cap: float = 0) -> Tensor:
    """Causal. A head at a time, and again in the backward pass, so that the scores fit."""
    hidden = q.new_ones((q.shape[1],) * 2, dtype=torch.bool).triu(1) | hidden

    def head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        scores = cap * (scores / cap).tanh() if cap else scores
        return scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0) @ v

    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    heads = zip(q.unbind(2), k.unbind(2), v.unbind(2))
    return torch.stack([checkpoint(head, *each, use_reentrant=False) for each in heads], 2)


def exact_layers(size: Size, grouped: bool, x: Tensor, *weights: Tensor) -> Tensor:
    """With `grouped`, the rows of the QKV weight go group by group, as in the engines."""
    width, groups = size.hidden // size.heads, size.kv_heads if grouped else 1
    shares = [heads // groups for heads in (size.heads, size.kv_heads, size.kv_heads)]
    table = turns(x.shape[1], width, x.device)

    def layer(x: Tensor, *weights: Tensor) -> Tensor:
        norm1, qkv, proj, norm2, fc1, fc2 = weights
        packed = (exact_norm(x, norm1) @ qkv.T).unflatten(-1, (groups, -1, width))
        q, k, v = (part.flatten(2, 3) for part in packed.split(shares, 3))
        x = x + exact_attention(rotate(q, table), rotate(k, table), v).flatten(2) @ proj.T
        return x + swiglu(exact_norm(x, norm2) @ fc1.T) @ fc2.T

    for first in range(0, len(weights), 6):
        x = checkpoint(layer, x, *weights[first : first + 6], use_reentrant=False)
    return x
