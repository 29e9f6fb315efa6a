"""Compares a tensor with what its cast made of it. Nothing here quantizes again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast, Fp4Cast, Scaling
from .._backend.reference import nvfp4
from .._backend.reference.quantize import as_matrix
from .._backend.reference.scaling import encode
from .._core.operand import Operand, dequantize

# A scale and its inverse are each rounded, so an amax may come out a few ulps over its own limit.
_SLACK = 1 + 2.0**-20
_SCALINGS = ("", "delayed", "current", "1x128", "128x128", "1x32", "32x32")


class Form(NamedTuple):
    """One cast of a matrix, widened to float32 and laid out as the matrix is."""

    format: str
    columnwise: bool  # a second cast, with blocks along the columns, for the backward pass
    values: Tensor
    limits: Tensor | None  # the largest magnitude that each value's scale allows, if it is known
    source: Tensor | None = None  # what was cast, if not the matrix itself

    def part(self, rows: slice, scale: Any = 1.0) -> Form:
        limits = None if self.limits is None else self.limits[rows] * scale
        return self._replace(values=self.values[rows] * scale, limits=limits)


def is_quantized(operand: Operand) -> bool:
    return operand.data is not None or operand.data_t is not None


def forms_of(ops: Any, operand: Operand) -> Iterator[Form]:
    """Those that differ in their values."""
    cast, sides = operand.cast, {False: (operand.data, operand.scale_inv)}
    sides[True] = (operand.data_t, operand.scale_inv_t)
    for columnwise, (data, scale) in sides.items():
        if data is None:
            continue
        if not isinstance(cast, Cast):
            yield _rounded_form(operand, columnwise, data if scale is None else data * scale)
            continue
        differ = cast.scaling in (Scaling.BLOCK_1D, Scaling.MX_1D)
        largest = encode(data.new_full((), math.inf, dtype=torch.float32), cast.format)
        both = (data, largest.expand_as(data).contiguous())
        values, limits = (_widened(ops, operand, columnwise, each, scale) for each in both)
        yield Form(_name_of(cast), columnwise and differ, values, limits)
        if not differ:
            return


def _widened(ops: Any, like: Operand, columnwise: bool, data: Tensor, scale: Tensor) -> Tensor:
    forms = (None, None, data, scale) if columnwise else (data, scale)
    return as_matrix(dequantize(ops, Operand(like.shape, None, like.cast, *forms), torch.float32))


def _rounded_form(operand: Operand, columnwise: bool, values: Tensor) -> Form:
    """See `_core/rounded.py`, which keeps values and no limits."""
    rounding: Any = operand.cast
    how, source = rounding.how, None
    if columnwise and isinstance(how, Fp4Cast) and rounding.keeps_transform:
        source = nvfp4.transformed(as_matrix(operand.plain).T, how).T
    return Form(
        _name_of(how), columnwise, (values.T if columnwise else values).float(), None, source
    )


def _name_of(how: Any) -> str:
    if isinstance(how, Cast):
        return f"{how.format.name} {_SCALINGS[how.scaling]}" if how.scaling else "unquantized"
    return "NVFP4" if isinstance(how, Fp4Cast) else type(how).__name__


def unquantized(x: Tensor) -> Tensor:
    """As `compared`, for a tensor that is used as it is."""
    return torch.nn.functional.pad(x.abs().amax().float().view(1), (0, 3))


def compared(x: Tensor, form: Form) -> Tensor:
    """The amax, the share clipped, the share flushed and the error, as float32 [4]."""
    x = as_matrix(x if form.source is None else form.source).float()
    size = x.abs()
    amax, nonzero = size.amax(), size != 0
    clipped = amax.new_full((), math.nan)
    if form.limits is not None:
        clipped = (size > form.limits * _SLACK).sum() / x.numel()
    flushed = (nonzero & (form.values == 0)).sum() / nonzero.sum().clamp(min=1)
    # In units of the amax, so that the squares neither overflow nor vanish.
    unit = torch.where(amax == 0, 1.0, amax)
    error, whole = (_length(each.div_(unit)) for each in (form.values - x, size))
    return torch.stack([amax, clipped, flushed, error / whole.clamp(min=1)]).float()


def _length(matrix: Tensor) -> Tensor:
    return matrix.square_().sum().sqrt()
