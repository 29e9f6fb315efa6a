"""The operands of FP8 attention: E4M3, each with a power of two from its own amax as its scale.

That keeps no state, so it is the same under every recipe, and dequantizing is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp8, Scaling, round_up
from .._backend import ops_for
from .._backend.device import arch_of
from .._backend.reference.scaling import FP8_DTYPES
from .._scaling import region, replay
from .._tracing import assume_constant
from ..constants import DType
from ..tensor.float8_tensor import Float8CurrentScalingQuantizer
from ._request import Request, Side
from ._sequences import locate

_CURRENT = int(Scaling.CURRENT)


class Switch:
    """Whether a module's attention runs in FP8. A recomputation does as its first pass did."""

    def __init__(self) -> None:
        self._log: replay.CallLog | None = None  # from the first call in FP8 on

    def __reduce__(self) -> tuple[Any, ...]:
        return Switch, ()

    def is_on(self) -> bool:
        frame = region.local.thread.frame
        if torch.compiler.is_compiling():
            return _asks_for_fp8(frame)
        if self._log is None:
            if not _asks_for_fp8(frame):
                return False
            self._log = replay.CallLog()
        return _asks_for_fp8(self._log.frame_for(frame))


def _asks_for_fp8(frame: region.Frame) -> bool:
    return frame.enabled and frame.policy is not None and frame.policy.fp8_attention


def quantized_output(out: Tensor) -> Tensor:
    return Float8CurrentScalingQuantizer(DType.kFloat8E4M3, out.device, columnwise=False)(out)


def _format_on(device: torch.device) -> int:
    """As a plain number: Dynamo cannot trace enums."""
    return int(Fp8.E4M3.in_flavour(arch_of(device).fp8))


assume_constant(_format_on)


def _matrix(shape: Sequence[int], by_columns: str | None) -> tuple[int, int]:
    """Each row is one token, which in "sbhd" is that of all sequences."""
    split = 1 if by_columns == "sbhd" else len(shape) - 2
    return math.prod(shape[:split]), math.prod(shape[split:])


def _quantize(x: Tensor, by_columns: str | None) -> tuple[Tensor, Tensor, Tensor]:
    (rows, columns), format = _matrix(x.shape, by_columns), _format_on(x.device)
    scale, amax = (x.new_empty(1, dtype=torch.float32) for _ in range(2))
    if by_columns is None:
        values = data = x.new_empty((rows, columns), dtype=torch.uint8)
        forms: Any = (data, scale, None)
    else:
        data = x.new_empty((columns, round_up(rows, 16)), dtype=torch.uint8)
        values, forms = data.T[:rows], (None, scale, data)
    sink = (None, *forms, None, None, amax, None, None, _CURRENT, format, True, 0.0)
    ops_for(x).quantize(x.contiguous().view(rows, columns), *sink)
    return data, scale, values.view(x.shape).view(FP8_DTYPES[format])


def quantize(q: Tensor, k: Tensor, v: Tensor, by_columns: str | None) -> Any:
    """The bytes to keep, the inverse scales, and FP8 views in the shapes of q, k and v.

    `by_columns` is V's layout if the tokens of each of its columns are to be neighbours.
    """
    return tuple(zip(_quantize(q, None), _quantize(k, None), _quantize(v, by_columns)))


def _dequantize(
    data: Tensor, scale: Tensor, shape: Sequence[int], by_columns: str | None, dtype: torch.dtype
) -> Tensor:
    rows, columns = _matrix(shape, by_columns)
    out = data.new_empty((rows, columns) if by_columns is None else (columns, rows), dtype=dtype)
    ops_for(data).dequantize(data, scale, out, _CURRENT, _format_on(data.device))
    return (out if by_columns is None else out.T.contiguous()).view(shape)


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


def padding_of(side: Side, qkv_format: str, tokens: int) -> Tensor | None:
    """[s, b], [b, s] or [tokens], where True is padding."""
    if qkv_format == "thd":
        assert side.starts is not None and side.offsets is not None
        return locate(side.starts, side.offsets.diff(), tokens)[2]
    if side.padding is not None:
        padding = side.padding[:, 0, 0]
    elif side.offsets is not None:
        padding = torch.arange(tokens, device=side.offsets.device) >= side.offsets.diff()[:, None]
    else:
        return None
    return padding.T if qkv_format == "sbhd" else padding


def _cleared(x: Tensor, side: Side, qkv_format: str) -> Tensor:
    padding = padding_of(side, qkv_format, x.shape[1 if qkv_format == "bshd" else 0])
    return x if padding is None else x.masked_fill(padding[..., None, None], 0)


def without_padding(q: Tensor, k: Tensor, v: Tensor, request: Request) -> list[Tensor]:
    """Padding may hold anything, and must not set a scale."""
    sides = (request.queries, request.keys, request.keys)
    return [_cleared(x, side, request.qkv_format) for x, side in zip((q, k, v), sides)]
