"""The scaled softmax of attention scores."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def softmax_forward(
    x: Tensor, mask: Tensor | None, out: Tensor, scale: float, causal: bool, bottom_right: bool
) -> None:
    scores = x.float() * scale
    if mask is not None:
        scores.masked_fill_(mask != 0, -math.inf)
    if causal:
        queries, keys = x.shape[2:]
        later = x.new_ones((queries, keys), dtype=torch.bool)
        scores.masked_fill_(later.triu(1 + (keys - queries) * bottom_right), -math.inf)
    out.copy_(scores.softmax(-1).masked_fill_(scores == -math.inf, 0))


def softmax_gradient(dy: Tensor, y: Tensor, scale: float) -> Tensor:
    """In float32, and differentiable in its turn."""
    dy, y = dy.float(), y.float()
    return ((dy - (dy * y).sum(-1, keepdim=True)) * y * scale).masked_fill(y == 0, 0)


def softmax_backward(dy: Tensor, y: Tensor, dx: Tensor, scale: float) -> None:
    dx.copy_(softmax_gradient(dy.view(dx.shape), y.view(dx.shape), scale))
