"""NVFP4 as bytes, over the numerics of the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp4Cast, ceil_div, round_up
from .._backend.reference import nvfp4
from ._operands import matrix_shape
from ._storage import checked_form

_SIDES = ("row", "column")


@dataclass(eq=False)
class Fp4Data:
    """`forms` are the data, block scales and amax by rows, and then by columns."""

    shape: tuple[int, ...]
    cast: Fp4Cast
    forms: list[Any]

    @property
    def device(self) -> torch.device:
        return next(form for form in self.forms if form is not None).device

    def side(self, columnwise: bool) -> list[Any]:
        return self.forms[3:] if columnwise else self.forms[:3]

    def values(self, columnwise: bool) -> Tensor:
        """As float32, from that form or from the only one."""
        if self.side(columnwise)[0] is None:
            columnwise = not columnwise
        data, scales, amax = self.side(columnwise)
        elements = nvfp4.unpack(data)
        scales = scales[: len(data), : elements.shape[1] // nvfp4.BLOCK]
        values = nvfp4.Fp4(elements, scales.view(torch.float8_e4m3fn).float(), amax).unscaled()
        if columnwise and self.cast.hadamard:
            values = nvfp4.hadamard(values, self.cast.random_signs, inverse=True)
        values = values * nvfp4.global_scale(amax, self.cast)
        m, n = matrix_shape(self.shape)
        return (values[:, :m].T if columnwise else values[:, :n]).contiguous().view(self.shape)


def reads_alike(a: Fp4Cast, b: Fp4Cast) -> bool:
    """Whether bytes made by one mean the same under the other."""
    first, second = (
        (c.by_row, c.largest_scale, c.hadamard, c.hadamard and c.random_signs) for c in (a, b)
    )
    return first == second


def _shapes(rows: int, columns: int, by_row: bool) -> list[tuple[int, ...]]:
    blocks = ceil_div(columns, nvfp4.BLOCK)
    data = (rows, blocks * nvfp4.BLOCK // 2)
    return [data, (round_up(rows, 128), round_up(blocks, 4)), (rows if by_row else 1,)]


def checked(shape: Sequence[int] | None, cast: Fp4Cast, forms: Sequence[Any]) -> Fp4Data:
    """From a user's tensors."""
    data, data_t = forms[0], forms[3]
    if data is None and data_t is None:
        raise ValueError("Neither row-wise nor column-wise data is given.")
    if shape is None:
        by_rows = None if data is None else (*data.shape[:-1], 2 * data.shape[-1])
        shape = by_rows or (2 * data_t.shape[1:].numel(), len(data_t))
    m, n = matrix_shape(shape)
    parts = (("data", torch.uint8), ("scale_inv", torch.uint8), ("amax", torch.float32))
    result: list[Any] = []
    for side, size, given in zip(_SIDES, ((m, n), (n, m)), (forms[:3], forms[3:]), strict=True):
        for (name, dtype), form, wanted in zip(parts, given, _shapes(*size, cast.by_row)):
            label = f"The {side}-wise {name}"
            result.append(None if given[0] is None else checked_form(label, form, dtype, wanted))
    return Fp4Data(tuple(shape), cast, result)


def quantized(
    x: Tensor, cast: Fp4Cast, usages: tuple[bool, bool], shared: Callable[[Tensor], Tensor]
) -> Fp4Data:
    """`shared` turns this rank's amax into the one to use."""
    matrix = x.reshape(matrix_shape(x.shape))
    forms: list[Any] = []
    for columnwise, wanted in enumerate(usages):
        if not wanted:
            forms += [None] * 3
            continue
        plain = matrix.T if columnwise else matrix
        source = nvfp4.transformed(plain, cast) if columnwise else plain
        amax = shared(nvfp4.amax_of(source if cast.amax_after_transform else plain, cast))
        made = nvfp4.quantize(source, amax, nvfp4.noise_for(source, cast), cast)
        scales = made.block_scales.to(torch.float8_e4m3fn).view(torch.uint8)
        padded = scales.new_zeros(_shapes(len(plain), plain.shape[1], cast.by_row)[1])
        padded[: len(scales), : scales.shape[1]] = scales
        forms += [nvfp4.pack(made.elements).contiguous(), padded, amax]
    return Fp4Data(tuple(x.shape), cast, forms)
