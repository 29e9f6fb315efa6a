"""The operands of FP8 attention: E4M3, each with a power of two from its own amax as its scale.

That keeps no state, so it is the same under every recipe, and dequantizing is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Cast, Fp8, Scaling
from .._backend import ops_for
from .._backend.device import arch_of
from .._backend.reference.scaling import FP8_DTYPES
from .._core import operand
from .._tracing import assume_constant
from ._request import Request, Side
from ._sequences import locate

WEIGHT_GAIN = 128.0  # brings weights of up to 1 near the top of either E4M3


def format_on(device: torch.device) -> int:
    return int(Fp8.E4M3.in_flavour(arch_of(device).fp8))


assume_constant(format_on)


def _cast(x: Tensor) -> Cast:
    return Cast(Scaling.CURRENT, Fp8(format_on(x.device)), power_of_two=True)


def _matrix(shape: Sequence[int], by_columns: str | None) -> tuple[int, int]:
    """Each row is one token, which in "sbhd" is that of all sequences."""
    size = torch.Size(shape).numel()
    rows = shape[0] if by_columns == "sbhd" else size // (shape[-2] * shape[-1])
    return rows, size // rows


def _quantize(x: Tensor, by_columns: str | None) -> tuple[Tensor, Tensor, Tensor]:
    shape, columns = _matrix(x.shape, by_columns), by_columns is not None
    request = operand.Request(_cast(x), False, not columns, columns, alignment=16 if columns else 1)
    result, sink = operand.allocate(x, shape, request, None, None, empty=_empty_like(x))
    ops_for(x).quantize(x.contiguous().view(shape), *sink)
    data = result.data_t if columns else result.data
    values = data.T[: shape[0], : shape[1]] if columns else data
    return data, result.scale_inv, values.view(x.shape).view(FP8_DTYPES[request.cast.format])


def _empty_like(x: Tensor) -> Any:
    return lambda shape, dtype: x.new_empty(shape, dtype=dtype)


def quantize(q: Tensor, k: Tensor, v: Tensor, by_columns: str | None) -> Any:
    """The bytes to keep, the inverse scales, and FP8 views in the shapes of q, k and v.

    `by_columns` is V's layout if the tokens of each of its columns are to be neighbours.
    """
    return tuple(zip(_quantize(q, None), _quantize(k, None), _quantize(v, by_columns)))


def _dequantize(
    data: Tensor, scale: Tensor, shape: Sequence[int], by_columns: str | None, dtype: torch.dtype
) -> Tensor:
    matrix, forms = _matrix(shape, by_columns), (None, None) if by_columns else ()
    stored = operand.Operand(matrix, None, _cast(data), *forms, data, scale)
    return operand.dequantize(ops_for(data), stored, dtype).view(shape)


def dequantize(
    stored: Any, scales: Any, shapes: Any, by_columns: str | None, dtype: torch.dtype
) -> list[Tensor]:
    """The inverse of `quantize`."""
    parts = zip(stored, scales, shapes, (None, None, by_columns))
    return [_dequantize(data, scale, shape, layout, dtype) for data, scale, shape, layout in parts]


def rounded(x: Tensor) -> Tensor:
    """The values that FP8 attention sees, with the gradient passed straight through."""
    if x.numel() == 0:
        return x
    data, scale, _ = _quantize(x.detach(), None)
    return _dequantize(data, scale, x.shape, None, x.dtype) + (x - x.detach())


def _cleared(x: Tensor, side: Side, qkv_format: str) -> Tensor:
    if qkv_format == "thd":
        assert side.starts is not None and side.offsets is not None
        padding = locate(side.starts, side.offsets.diff(), x.shape[0])[2]
    elif side.padding is not None:
        padding = side.padding[:, 0, 0]
    elif side.offsets is not None:
        place = torch.arange(x.shape[qkv_format.find("s")], device=x.device)
        padding = place >= side.offsets.diff()[:, None]
    else:
        return x
    return x.masked_fill((padding.T if qkv_format == "sbhd" else padding)[..., None, None], 0)


def without_padding(q: Tensor, k: Tensor, v: Tensor, request: Request) -> list[Tensor]:
    """Padding may hold anything, and must not set a scale."""
    sides = (request.queries, request.keys, request.keys)
    return [_cleared(x, side, request.qkv_format) for x, side in zip((q, k, v), sides)]
