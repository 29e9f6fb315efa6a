"""FP8 bytes and their scales, to and from float32."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from ....common._formats import Fp8, Scaling, round_up
from .bands import WHOLE

LARGEST_SCALE = torch.finfo(torch.float32).max

# By the value of an `Fp8`.
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def encode(values: torch.Tensor, format: int) -> torch.Tensor:
    """Saturates. `values` is float32, and is overwritten."""
    limit = Fp8(format).max
    return values.clamp_(-limit, limit).to(FP8_DTYPES[format]).view(torch.uint8)


@functools.cache
def _values_of_bytes(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype).float()


def _decode(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """By table, which on a CPU is several times quicker than PyTorch's conversion."""
    table = _values_of_bytes(dtype, data.device)
    return table.index_select(0, data.int().flatten()).view(data.shape)


def scale_from_amax(
    amax: torch.Tensor, fp8_max: float, power_of_two: bool, epsilon: float
) -> torch.Tensor:
    amax = amax.clamp(min=epsilon)
    scale = (torch.full_like(amax, fp8_max) / amax).clamp_(max=LARGEST_SCALE)
    if power_of_two:
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite() & (amax > 0), scale, 1.0)


def mx_exponent(amax: torch.Tensor, fp8_max: float) -> torch.Tensor:
    ratio = amax / torch.full_like(amax, fp8_max)
    exponent = ((ratio.view(torch.int32) + 0x7FFFFF) >> 23).clamp_(max=254)
    exponent = exponent.masked_fill_(ratio <= 2.0**-127, 0).masked_fill_(ratio.isnan(), 255)
    return exponent.to(torch.uint8)


def mx_scale_inv(exponent: torch.Tensor) -> torch.Tensor:
    return _decode(exponent, torch.float8_e8m0fnu)


def in_blocks(matrix: torch.Tensor, scaling: int) -> torch.Tensor:
    """Zero-padded to whole blocks, as [rows, blocks, block length]."""
    length = 32 if scaling >= Scaling.MX_1D else 128
    missing = round_up(matrix.shape[1], length) - matrix.shape[1]
    matrix = F.pad(matrix, (0, missing)) if missing else matrix
    return matrix.reshape(matrix.shape[0], matrix.shape[1] // length, length)


def _blocks(span: slice, length: int) -> slice:
    return slice(span.start // length, span.stop and span.stop // length)


def scales_of(scale_inv: torch.Tensor, scaling: int, rows: slice, columns: slice) -> torch.Tensor:
    """A view of the scales of a band of rows or of columns."""
    if scaling <= Scaling.CURRENT or rows == columns == WHOLE:
        return scale_inv
    if scaling == Scaling.BLOCK_1D:
        return scale_inv[_blocks(columns, 128), rows]
    if scaling == Scaling.BLOCK_2D:
        return scale_inv[_blocks(rows, 128), _blocks(columns, 128)]
    return scale_inv[rows, _blocks(columns, 32)]


def decoded(data: torch.Tensor, scale_inv: torch.Tensor, scaling: int, format: int) -> torch.Tensor:
    """The float32 values of a quantized matrix."""
    values = _decode(data, FP8_DTYPES[format])
    if scaling <= Scaling.CURRENT:
        return values.mul_(scale_inv.view(()))
    if scaling == Scaling.BLOCK_1D:
        scale_inv = scale_inv.T
    elif scaling == Scaling.BLOCK_2D:
        scale_inv = scale_inv.repeat_interleave(128, dim=0)
    else:
        scale_inv = mx_scale_inv(scale_inv)
    blocks = in_blocks(values, scaling)
    blocks *= scale_inv[: blocks.shape[0], : blocks.shape[1], None]
    return blocks.flatten(1)[:, : data.shape[1]]
