"""Matrix products, computed in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .quantize import as_matrix
from .scaling import decoded


def as_factor(x: Tensor) -> Tensor:
    """An aligned float32 matrix. A CPU's BLAS sums in another order where it is not."""
    return as_matrix(x).to(torch.float32, copy=x.data_ptr() % 64 != 0)


def _values(x: Tensor, scale_inv: Any, transposed: bool, scaling: int, format: int) -> Tensor:
    x = decoded(as_matrix(x), scale_inv, scaling, format) if scaling else as_factor(x)
    return x.T if transposed else x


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
    a = _values(a, a_scale_inv, a_transposed, a_scaling, a_format)
    b = _values(b, b_scale_inv, b_transposed, b_scaling, b_format)
    # With `out`, torch.autocast leaves the product alone.
    product = torch.mm(a, b.T, out=a.new_empty(a.shape[0], b.shape[0])).view(out.shape)
    for term in (bias, out if accumulate else addend):
        if term is not None:
            product += term if term is bias else term.view(out.shape)
    out.copy_(product)
