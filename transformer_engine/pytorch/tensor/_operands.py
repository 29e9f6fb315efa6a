"""What quantized tensors do to an FP8 `Operand` without rounding it again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common._formats import Cast, Fp8, Scaling, ceil_div, scale_shape
from .._backend import ops_for
from .._backend.device import arch_of
from .._backend.reference.scaling import FP8_DTYPES
from .._checks import check_choice
from .._core.operand import Operand
from ..constants import DType
from ._storage import Change, checked_form

FORMS = ("data", "scale_inv", "data_t", "scale_inv_t")


def format_on(fp8_dtype: DType, device: torch.device) -> Fp8:
    check_choice("fp8_dtype", fp8_dtype, (DType.kFloat8E4M3, DType.kFloat8E5M2))
    format = Fp8.E4M3 if fp8_dtype == DType.kFloat8E4M3 else Fp8.E5M2
    return format.in_flavour(arch_of(device).fp8)


def forms_of(operand: Operand) -> list[Any]:
    return [getattr(operand, name) for name in FORMS]


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def checked_operand(
    shape: Sequence[int] | None, scaling: Scaling, fp8_dtype: DType, *forms: Any
) -> Operand:
    """From a user's tensors: data, its inverse scales, transposed data and its inverse scales."""
    data, _, data_t, _ = forms
    if data is None and data_t is None:
        raise ValueError("Neither row-wise nor column-wise data is given.")
    if shape is None:
        shape = data.shape if data is not None else (*data_t.shape[1:], data_t.shape[0])
    m, n = matrix_shape(shape)
    scale_dtype = torch.uint8 if scaling >= Scaling.MX_1D else torch.float32
    checked: list[Tensor | None] = []
    sides = (("row", (m, n), forms[:2]), ("column", (n, m), forms[2:]))
    for side, size, (values, scales) in sides:
        if values is None:
            checked += [None, None]
            continue
        checked.append(checked_form(f"The {side}-wise data", values, torch.uint8, size))
        wanted = scale_shape(scaling, *size)
        checked.append(checked_form(f"The {side}-wise scale_inv", scales, scale_dtype, wanted))
    format = format_on(fp8_dtype, (data_t if data is None else data).device)
    return Operand(shape, None, Cast(scaling, format), *checked)


def same_kind(a: Cast, b: Cast) -> bool:
    """Whether they differ at most in their flavour, and in how scales are chosen."""
    first, second = ((max(c.scaling, Scaling.CURRENT), c.format.in_flavour("ocp")) for c in (a, b))
    return first == second


def _over(shape: Sequence[int], cast: Cast, forms: list[Any]) -> Operand:
    """Both forms keep one per-tensor scale, since users see only one."""
    if cast.scaling <= Scaling.CURRENT and forms[0] is not None and forms[2] is not None:
        forms[3] = forms[1]
    return Operand(shape, None, cast, *forms)


def changed(operand: Operand, change: Change) -> Operand:
    forms = [None if form is None else change(form) for form in forms_of(operand)]
    return _over(operand.shape, operand.cast, forms)


def with_both_forms(operand: Operand) -> Operand:
    """Of one with a per-tensor scale."""
    forms = forms_of(operand)
    for side in (0, 2):
        if forms[side] is None:
            other = forms[2 - side]
            forms[side], forms[side + 1] = other.new_empty(other.shape[::-1]), forms[3 - side]
            ops_for(other).transpose(other, forms[side])
    return Operand(operand.shape, None, operand.cast, *forms)


def in_format(operand: Operand, format: Fp8) -> Operand:
    """The same values in the other flavour."""
    old, forms = operand.cast.format, forms_of(operand)
    if format == old:
        return operand
    for side in (0, 2):
        if forms[side] is not None:
            forms[side : side + 2] = _recoded(forms[side], forms[side + 1], old, format)
    return _over(operand.shape, operand.cast._replace(format=format), forms)


def _recoded(data: Tensor, scale_inv: Tensor, old: Fp8, new: Fp8) -> tuple[Tensor, Tensor]:
    """FNUZ has a bias larger by one, so its codes are OCP's at twice the scale, which is exact.

    The other way, FNUZ's top codes are not finite in OCP. Data that uses them keeps its scale, and
    so loses the last bit of its smallest values.
    """
    values = torch.arange(256, dtype=torch.uint8, device=data.device).view(FP8_DTYPES[old]).float()
    if new > old:
        factor = values.new_full((), 0.5)
    else:
        too_large = (values.abs() * 2 > new.max).index_select(0, data.flatten().int())
        factor = torch.where(too_large.any(), 1.0, 2.0)
    table = (values * factor).to(FP8_DTYPES[new]).view(torch.uint8)
    data = table.index_select(0, data.flatten().int()).view(data.shape)
    if scale_inv.dtype == torch.float32:
        return data, scale_inv / factor
    exponent = (scale_inv - factor.log2()).round().clamp(0, 254).to(torch.uint8)
    return data, torch.where(scale_inv == 255, scale_inv, exponent)  # 255 is NaN


def bytes_of(operand: Operand, view: Tensor) -> Tensor:
    """The row-wise bytes under a view of the tensor."""
    offset = operand.data.storage_offset() + view.storage_offset()
    return operand.data.as_strided(view.shape, view.stride(), offset)


def is_same_matrix(operand: Operand, view: Tensor) -> bool:
    return view.is_contiguous() and matrix_shape(view.shape) == matrix_shape(operand.shape)


def _takes_whole_rows(operand: Operand, view: Tensor) -> bool:
    step = operand.cast.scaling.block[0] * view.shape[-1]
    same_rows = view.is_contiguous() and view.shape[-1:] == operand.shape[-1:]
    return same_rows and view.storage_offset() % step == 0


def _takes_whole_blocks(operand: Operand, view: Tensor) -> bool:
    height, length = operand.cast.scaling.block
    steps = (operand.data.shape[1], view.shape[-1], view.storage_offset(), *view.stride()[:-1])
    return height == 1 and view.stride(-1) == 1 and not any(step % length for step in steps)


def has_part(operand: Operand, view: Tensor) -> bool:
    """Whether the bytes under a view, with some of the scales, are data of the same kind."""
    if is_same_matrix(operand, view):
        return True
    if operand.data is None or operand.cast.scaling <= Scaling.CURRENT:
        return operand.data is not None
    if view.ndim == 0 or view.numel() == 0:
        return False
    return _takes_whole_rows(operand, view) or _takes_whole_blocks(operand, view)


def part_of(operand: Operand, view: Tensor) -> Operand:
    """For reading only: it is a copy where kernels could not take the bytes as they lie."""
    if is_same_matrix(operand, view):
        return Operand(view.shape, None, operand.cast, *forms_of(operand))
    data = bytes_of(operand, view).contiguous().view(matrix_shape(view.shape))
    data = data.clone() if data.storage_offset() % 16 else data
    blocks = operand.cast.scaling > Scaling.CURRENT
    scale_inv = _scales_of(operand, view) if blocks else operand.scale_inv
    return Operand(view.shape, None, operand.cast, data, scale_inv)


def _scales_of(operand: Operand, view: Tensor) -> Tensor:
    scaling, (m, n) = operand.cast.scaling, matrix_shape(view.shape)
    rows, columns = operand.data.shape
    length, offset = scaling.block[1], int(view.storage_offset())
    scales = operand.scale_inv.T if scaling == Scaling.BLOCK_1D else operand.scale_inv
    if _takes_whole_rows(operand, view):
        height = 128 if scaling == Scaling.BLOCK_2D else 1  # MX repeats a scale for each row
        scales = scales[offset // n // height :][: ceil_div(m, height)]
    else:
        dense = scales[:rows, : columns // length].clone(memory_format=torch.contiguous_format)
        strides = (*(step // length for step in view.stride()[:-1]), 1)
        scales = dense.as_strided((*view.shape[:-1], n // length), strides, offset // length)
        scales = scales.reshape(m, n // length)
    scales = scales.T if scaling == Scaling.BLOCK_1D else scales
    height, width = scale_shape(scaling, m, n)
    return F.pad(scales, (0, width - scales.shape[1], 0, height - len(scales))).contiguous()
