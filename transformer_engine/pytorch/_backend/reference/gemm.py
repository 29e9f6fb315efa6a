"""Matrix products, computed in float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .bands import WHOLE, cut
from .quantize import as_matrix
from .scaling import decoded, scales_of

BAND_LENGTH = 1024  # long, since BLAS goes through a whole factor or product for each band


def as_factor(x: Tensor) -> Tensor:
    """An aligned float32 matrix. A CPU's BLAS sums in another order where it is not."""
    return as_matrix(x).to(torch.float32, copy=x.data_ptr() % 64 != 0)


class _Factor(NamedTuple):
    matrix: Tensor  # as stored: [rows, k], or [k, rows] if transposed
    scale_inv: Any
    transposed: bool
    scaling: int
    format: int

    def values(self, rows: slice, depth: slice) -> Tensor:
        """A part of the [rows, k] matrix, in float32."""
        if self.transposed:
            return self._stored(depth, rows).T
        return self._stored(rows, depth)

    def _stored(self, rows: slice, columns: slice) -> Tensor:
        part = self.matrix[rows, columns]
        if not self.scaling:
            return as_factor(part.contiguous())  # strides change the order of the sums too
        scale_inv = scales_of(self.scale_inv, self.scaling, rows, columns)
        return decoded(part, scale_inv, self.scaling, self.format)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # With `out`, torch.autocast leaves the product alone.
    return torch.mm(a, b.T, out=a.new_empty(a.shape[0], b.shape[0]))


def _product_bands(a: _Factor, b: _Factor, m: int, n: int) -> Iterator[tuple[slice, Tensor]]:
    """Cuts k where it is the longest size, as in a weight's gradient, and otherwise m.

    Cutting only one of them decodes each value once.
    """
    k = a.matrix.shape[0 if a.transposed else 1]
    if k > max(m, n):
        first, *others = cut(k, BAND_LENGTH, a.matrix)
        product = _product(a.values(WHOLE, first), b.values(WHOLE, first))
        for depth in others:
            product.addmm_(a.values(WHOLE, depth), b.values(WHOLE, depth).T)
        yield WHOLE, product
    else:
        right = b.values(WHOLE, WHOLE)
        for rows in cut(m, BAND_LENGTH, a.matrix):
            yield rows, _product(a.values(rows, WHOLE), right)


def gemm(
    a: Tensor,
    b: Tensor,
    a_scale_inv: Tensor | None,
    b_scale_inv: Tensor | None,
    bias: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
    _workspace: Tensor | None,
    a_transposed: bool,
    b_transposed: bool,
    a_scaling: int,
    b_scaling: int,
    a_format: int,
    b_format: int,
    accumulate: bool,
    _fast: bool,
) -> None:
    left = _Factor(as_matrix(a), a_scale_inv, a_transposed, a_scaling, a_format)
    right = _Factor(as_matrix(b), b_scale_inv, b_transposed, b_scaling, b_format)
    out = out.view(out.shape[:-1].numel(), out.shape[-1])
    addend = out if accumulate else addend
    for rows, product in _product_bands(left, right, *out.shape):
        if bias is not None:
            product += bias
        if addend is not None:
            product += addend.view(out.shape)[rows]
        out[rows] = product
