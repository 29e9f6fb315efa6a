"""A matrix in the forms that its consumer asked for, and how a producer op fills them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import PLAIN, Cast, Scaling, ceil_div, scale_shape
from .._backend.memory import Empty, allocator


class Request(NamedTuple):
    """The forms in which a consumer wants a matrix."""

    cast: Cast = PLAIN
    plain: bool = True  # unquantized
    rowwise: bool = False
    columnwise: bool = False  # transposed, with blocks along the original columns
    column_sum: torch.dtype | None = None
    slot: int = -1  # where delayed scaling keeps its scale and amax, if it does
    alignment: int = 1  # both sizes of the FP8 forms are padded with zeros to a multiple of this


AS_IS = Request()


class Operand:
    """A plain record, far cheaper than a tensor subclass. Forms that were not asked for are None.

    `plain` has `shape`; the FP8 forms are uint8 matrices with the leading dimensions flattened.
    """

    __slots__ = (
        "cast",
        "column_sum",
        "data",
        "data_t",
        "plain",
        "scale_inv",
        "scale_inv_t",
        "shape",
    )

    def __init__(
        self,
        shape: Sequence[int],
        plain: Any = None,
        cast: Cast = PLAIN,
        data: Any = None,
        scale_inv: Any = None,
        data_t: Any = None,
        scale_inv_t: Any = None,
        column_sum: Any = None,
    ) -> None:
        self.shape = tuple(shape)  # slices several times faster than a torch.Size
        self.plain, self.cast, self.column_sum = plain, cast, column_sum
        self.data, self.scale_inv = data, scale_inv
        self.data_t, self.scale_inv_t = data_t, scale_inv_t


_NOTHING_MORE = (None,) * 8 + PLAIN
_BYTE, _FLOAT = torch.uint8, torch.float32
_TENSOR, _CURRENT = Scaling.TENSOR, Scaling.CURRENT


def allocate(
    like: Tensor,
    shape: Sequence[int],
    request: Request,
    scale: Tensor | None,
    amax: Tensor | None,
    plain: Tensor | None = None,
    empty: Empty | None = None,
) -> tuple[Operand, tuple[Any, ...]]:
    """An operand to be filled, and the op table's sink for it. `plain` is already computed."""
    cast, wants_plain, rowwise, columnwise, sum_dtype, _, alignment = request
    out, empty = None, empty or allocator(like)
    if wants_plain and plain is None:
        plain = out = empty(tuple(shape), like.dtype)
        if request is AS_IS:
            return Operand(shape, out), (out, *_NOTHING_MORE)

    # This runs for every tensor of every step, so it calls as little as it can.
    scaling, n = cast[0], shape[-1]
    m = shape[0] if len(shape) == 2 else math.prod(shape[:-1])
    rows, columns = m + -m % alignment, n + -n % alignment
    data = empty((rows, columns), _BYTE) if rowwise else None
    data_t = empty((columns, rows), _BYTE) if columnwise else None
    scale_inv = scale_inv_t = column_sum = partial_sums = None
    if scaling is _TENSOR:
        scale_inv = empty((1,), _FLOAT)
    elif scaling is _CURRENT:
        scale, scale_inv = None, empty((1,), _FLOAT)
        amax = empty((1,), _FLOAT) if amax is None else amax
    else:
        scale, dtype = None, _BYTE if scaling >= Scaling.MX_1D else _FLOAT
        if rowwise:
            scale_inv = empty(scale_shape(scaling, rows, columns), dtype)
        if columnwise:
            scale_inv_t = empty(scale_shape(scaling, columns, rows), dtype)
    if sum_dtype is not None:
        column_sum = empty((n,), sum_dtype)
        partial_sums = empty((ceil_div(m, 128), n), _FLOAT)

    for_columns = scale_inv_t if scaling > _CURRENT else scale_inv
    operand = Operand(shape, plain, cast, data, scale_inv, data_t, for_columns, column_sum)
    sink = (out, data, scale_inv, data_t, scale_inv_t, scale, amax, column_sum, partial_sums)
    return operand, sink + cast


def dequantize(ops: Any, operand: Operand, dtype: torch.dtype) -> Tensor:
    """The values of the row-wise form, or else of the column-wise one."""
    scaling, format = operand.cast[:2]
    shape = operand.shape
    if operand.data is not None:
        out = operand.data.new_empty(shape, dtype=dtype)
        ops.dequantize(operand.data, operand.scale_inv, out, scaling, format)
        return out
    out = operand.data_t.new_empty((shape[-1], math.prod(shape[:-1])), dtype=dtype)
    ops.dequantize(operand.data_t, operand.scale_inv_t, out, scaling, format)
    return out.T.contiguous().view(shape)
