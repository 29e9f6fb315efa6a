"""Casts and transposes. `quantize` is also how every other reference op fills its sink."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._formats import Cast, Fp8, Scaling
from ....common._op_table import one_by_one
from .scaling import decoded, encode, in_blocks, mx_exponent, mx_scale_inv, scale_from_amax


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    if matrix.numel() == 0:  # which PyTorch 2.8 cannot pad
        return matrix.new_zeros(rows, columns)
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def _quantize_blocks(x: Tensor, data: Tensor, scale_inv: Tensor, cast: Cast) -> None:
    rows, columns = data.shape
    blocks = in_blocks(_padded(x, rows, columns), cast.scaling)
    amax = blocks.abs().amax(2)
    if cast.scaling in (Scaling.BLOCK_2D, Scaling.MX_2D):
        squares = in_blocks(amax.T, cast.scaling)
        amax = squares.amax(2, keepdim=True).expand_as(squares).flatten(1).T

    if cast.scaling >= Scaling.MX_1D:
        exponent = mx_exponent(amax, cast.format.max)
        scale_inv.copy_(_padded(exponent, *scale_inv.shape))
        scale = torch.where(exponent == 0, 1.0, 1 / mx_scale_inv(exponent))
    else:
        scale = scale_from_amax(amax, cast.format.max, cast.power_of_two, cast.epsilon)
        stored = scale.T if cast.scaling == Scaling.BLOCK_1D else scale[::128]
        scale_inv.copy_(_padded(1 / stored, *scale_inv.shape))
    data.copy_(encode(blocks * scale[:rows, :, None], cast.format).flatten(1)[:, :columns])


def quantize(
    x: Tensor,
    out: Tensor | None,
    data: Tensor | None,
    scale_inv: Any,
    data_t: Tensor | None,
    scale_inv_t: Any,
    scale: Any,
    amax: Any,
    column_sum: Tensor | None,
    _partial_sums: Tensor | None,
    scaling: int,
    format: int,
    power_of_two: bool,
    epsilon: float,
) -> None:
    if out is not None:
        out.copy_(x.view(out.shape))
    if scaling == Scaling.NONE and amax is None and column_sum is None:
        return
    x = as_matrix(x).float()
    cast = Cast(Scaling(scaling), Fp8(format), power_of_two, epsilon)
    if column_sum is not None:
        column_sum.copy_(x.sum(0))
    if amax is not None:
        largest = x.abs().amax() if x.numel() else x.new_zeros(())
        # Through `data`, like a kernel's write: autograd must not see the history as changed.
        amax.data.copy_(largest if scaling == Scaling.CURRENT else torch.maximum(amax, largest))
    if scaling == Scaling.CURRENT:
        scale = scale_from_amax(amax, cast.format.max, power_of_two, epsilon)

    if scale is not None:
        scale_inv.copy_(1 / scale)
        encoded = encode(x * scale, format)
        for target, source in ((data, encoded), (data_t, encoded.T)):
            if target is not None:
                target.copy_(_padded(source, *target.shape))
        return
    if data is not None:
        _quantize_blocks(x, data, scale_inv, cast)
    if data_t is not None:
        _quantize_blocks(x.T.contiguous(), data_t, scale_inv_t, cast)


def quantize_many(*operands: Any) -> None:
    one_by_one(quantize, *operands)


def dequantize(data: Tensor, scale_inv: Tensor, out: Tensor, scaling: int, format: int) -> None:
    rows, columns = as_matrix(out).shape
    as_matrix(out).copy_(decoded(data, scale_inv, scaling, format)[:rows, :columns])


def transpose(data: Tensor, data_t: Tensor) -> None:
    data_t.copy_(data.T)
