"""Activations, plain and gated."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._op_table import Activation
from .quantize import as_matrix, fill_sink


def _value(x: Tensor, kind: int, alpha: float) -> Tensor:
    if kind == Activation.GELU:
        return F.gelu(x, approximate="tanh")
    if kind == Activation.SWISH:
        return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)
    if kind == Activation.SIGMOID:
        return x.sigmoid()
    return x.relu().square() if kind == Activation.SQUARED_RELU else x.relu()


def _gradient(dy: Tensor, x: Tensor, kind: int, alpha: float) -> Tensor:
    if kind == Activation.GELU:
        return torch.ops.aten.gelu_backward(dy, x, approximate="tanh")
    if kind == Activation.SWISH:
        return torch.ops.aten.silu_backward(dy, x if alpha == 1 else alpha * x)
    if kind == Activation.SIGMOID:
        return torch.ops.aten.sigmoid_backward(dy, x.sigmoid())
    return dy * (
        2 * x.relu() if kind == Activation.SQUARED_RELU else x.relu().masked_fill(x > 0, 1)
    )


def _halves(x: Tensor, gated: bool) -> tuple[Tensor, Any]:
    rows = x.float()
    middle = rows.shape[1] // 2
    return (rows[:, :middle], rows[:, middle:]) if gated else (rows, None)


def _factor(b: Tensor, limit: float, offset: float) -> Tensor:
    return b if limit == math.inf and not offset else b.clamp(-limit, limit) + offset


def activation_forward(
    x: Tensor, kind: int, gated: bool, alpha: float, limit: float, offset: float, *sink: Any
) -> None:
    x = as_matrix(x)

    def band(rows: slice) -> Tensor:
        a, b = _halves(x[rows], gated)
        y = _value(a if limit == math.inf else a.clamp(max=limit), kind, alpha)
        return y.mul_(_factor(b, limit, offset)) if gated else y

    fill_sink(band, x, *sink)


def activation_backward(
    dy: Tensor,
    x: Tensor,
    kind: int,
    gated: bool,
    alpha: float,
    limit: float,
    offset: float,
    *sink: Any,
) -> None:
    dy, x, limited = as_matrix(dy), as_matrix(x), limit != math.inf

    def band(rows: slice) -> Tensor:
        grad, (a, b) = dy[rows].float(), _halves(x[rows], gated)
        clipped = a.clamp(max=limit) if limited else a
        dx = _gradient(grad * _factor(b, limit, offset) if gated else grad, clipped, kind, alpha)
        if limited:
            dx *= ~(a > limit)
        if not gated:
            return dx
        db = grad * _value(clipped, kind, alpha)
        return torch.cat((dx, db * ~(b.abs() > limit) if limited else db), dim=1)

    fill_sink(band, x, *sink)


def activation_remake(dy: Tensor, x: Tensor, *operands: Any) -> None:
    function, forms, cast, sink = operands[:5], operands[5:10], operands[10:14], operands[14:]
    activation_backward(dy, x, *function, *sink)
    activation_forward(x, *function, *(None, None, *forms, None, None, *cast))
