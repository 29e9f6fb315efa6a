"""Casts and transposes. `fill_sink` is also how every other reference op writes its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._formats import Cast, Fp8, Scaling
from ....common._op_table import one_by_one
from .bands import WHOLE, bands, tile_sums
from .scaling import (
    decoded,
    encode,
    in_blocks,
    mx_exponent,
    mx_scale_inv,
    scale_from_amax,
    scales_of,
)


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    if matrix.numel() == 0:  # which PyTorch 2.8 cannot pad
        return matrix.new_zeros(rows, columns)
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def _copy_padded(target: Tensor, matrix: Tensor) -> None:
    target.copy_(_padded(matrix, *target.shape))


def _quantize_blocks(x: Tensor, data: Tensor, scale_inv: Tensor, cast: Cast) -> None:
    rows, columns = data.shape
    blocks = in_blocks(_padded(x, rows, columns), cast.scaling)
    amax = blocks.abs().amax(2)
    if cast.scaling in (Scaling.BLOCK_2D, Scaling.MX_2D):
        squares = in_blocks(amax.T, cast.scaling)
        amax = squares.amax(2, keepdim=True).expand_as(squares).flatten(1).T

    if cast.scaling >= Scaling.MX_1D:
        exponent = mx_exponent(amax, cast.format.max)
        _copy_padded(scale_inv, exponent)
        scale = torch.where(exponent == 0, 1.0, 1 / mx_scale_inv(exponent))
    else:
        scale = scale_from_amax(amax, cast.format.max, cast.power_of_two, cast.epsilon)
        stored = scale.T if cast.scaling == Scaling.BLOCK_1D else scale[::128]
        _copy_padded(scale_inv, 1 / stored)
    data.copy_(encode(blocks * scale[:rows, :, None], cast.format).flatten(1)[:, :columns])


def _amax(x: Tensor) -> Tensor:
    return x.abs().amax() if x.numel() else x.new_zeros(())


def fill_sink(
    produce: Callable[[slice], Tensor],
    like: Tensor,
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
    """`produce` is called once for each band of the matrix `like`, in order, and gives those rows
    of the result. They are rounded to the dtype of `like` before anything else is made of them."""
    results: Iterable[tuple[slice, Tensor]]
    results = ((rows, produce(rows).to(like.dtype)) for rows in bands(like))
    cast, sums = Cast(Scaling(scaling), Fp8(format), power_of_two, epsilon), []
    if amax is not None:
        amax = amax.data  # like a kernel's write: autograd must not see the history as changed
    if scaling == Scaling.CURRENT:
        results = list(results)  # no band can be cast before all are measured
        amax.copy_(torch.stack([_amax(x.float()) for _, x in results]).amax())
        scale, amax = scale_from_amax(amax, cast.format.max, power_of_two, epsilon), None
    if scale is not None:
        scale_inv.copy_(1 / scale)

    for rows, x in results:
        if out is not None:
            out.view(len(like), x.shape[1])[rows] = x
        if scaling == Scaling.NONE and amax is None and column_sum is None:
            continue
        x = x.float()
        if column_sum is not None:
            sums += tile_sums(x)
        if amax is not None:
            amax.copy_(torch.maximum(amax, _amax(x)))
        if scale is not None:
            encoded = encode(x * scale, format)
            if data is not None:
                _copy_padded(data[rows], encoded)
            if data_t is not None:
                _copy_padded(data_t[:, rows], encoded.T)
            continue
        if data is not None:
            _quantize_blocks(x, data[rows], scales_of(scale_inv, scaling, rows, WHOLE), cast)
        if data_t is not None:
            scales = scales_of(scale_inv_t, scaling, WHOLE, rows)
            _quantize_blocks(x.T.contiguous(), data_t[:, rows], scales, cast)
    if column_sum is not None:
        column_sum.copy_(torch.stack(sums).sum(0))


def quantize(x: Tensor, *sink: Any) -> None:
    x = as_matrix(x)
    fill_sink(lambda rows: x[rows], x, *sink)


def quantize_many(*operands: Any) -> None:
    one_by_one(quantize, *operands)


def dequantize(data: Tensor, scale_inv: Tensor, out: Tensor, scaling: int, format: int) -> None:
    out = as_matrix(out)
    for rows in bands(out):
        values = decoded(data[rows], scales_of(scale_inv, scaling, rows, WHOLE), scaling, format)
        out[rows] = values[: len(out) - rows.start, : out.shape[1]]


def transpose(data: Tensor, data_t: Tensor) -> None:
    data_t.copy_(data.T)
