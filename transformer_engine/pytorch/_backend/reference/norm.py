"""LayerNorm and RMSNorm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .bands import tile_sums
from .quantize import as_matrix, fill_sink


def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    total: Any,
    gamma: Tensor,
    beta: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    eps: float,
    zero_centered: bool,
    *sink: Any,
) -> None:
    if residual is not None:
        x = total.copy_(x + residual.view(x.shape))
    x, gain = as_matrix(x), gamma.float() + zero_centered

    def band(rows: slice) -> Tensor:
        y = x[rows].float()
        if mean is not None:
            y = y - mean[rows].copy_(y.mean(1))[:, None]
        rstd[rows] = (y.square().mean(1) + eps).rsqrt()
        y = (y * rstd[rows, None]).mul_(gain)
        return y if beta is None else y.add_(beta)

    fill_sink(band, x, *sink)


def norm_backward(
    dy: Tensor,
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    dgamma: Tensor,
    dbeta: Tensor | None,
    _team_sums: Tensor,
    zero_centered: bool,
    *sink: Any,
) -> None:
    dy, x, gain = as_matrix(dy), as_matrix(x), gamma.float() + zero_centered
    gamma_sums, beta_sums = [], []

    def band(rows: slice) -> Tensor:
        values, grad = x[rows].float(), dy[rows].float()
        x_hat = (values if mean is None else values - mean[rows, None]) * rstd[rows, None]
        gamma_sums.extend(tile_sums(grad * x_hat))
        g = grad * gain
        dx = g - x_hat * (g * x_hat).mean(1, keepdim=True)
        if dbeta is not None:
            beta_sums.extend(tile_sums(grad))
            dx -= g.mean(1, keepdim=True)
        dx = dx.mul_(rstd[rows, None]).to(x.dtype)
        return dx if residual is None else dx.add_(as_matrix(residual)[rows])

    fill_sink(band, x, *sink)
    dgamma.copy_(torch.stack(gamma_sums).sum(0))
    if dbeta is not None:
        dbeta.copy_(torch.stack(beta_sums).sum(0))
