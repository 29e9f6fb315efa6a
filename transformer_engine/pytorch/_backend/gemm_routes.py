"""Ways around the library's faults: each turns one GEMM into others that the fault does not hit.

The new GEMMs are dense, since releases before ROCm 7.1 also get some leading dimensions wrong.
They go back through `gemm`, so each meets the fault table again and has its own fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common._formats import MX_ONE, Scaling, ceil_div
from ...common._gemm_faults import MX_DEPTH, pieces
from . import native
from .gemm_call import Call

Gemm = Callable[..., None]

_MX_BLOCK = 32
_ALL = slice(None)


def _pieces(op: Call, size: int) -> list[slice]:
    if not (parts := pieces(size)) or Scaling(op.a_scaling).family == "block":
        raise native.core.Unsupported("it has a fault on this problem, which cannot be split")
    return parts


def _cut(tensor: Tensor | None, rows: slice, columns: slice) -> Tensor | None:
    return None if tensor is None else tensor.view(-1, tensor.shape[-1])[rows, columns].contiguous()


def _factor(op: Call, name: str, rows: slice, depth: slice) -> dict[str, Any]:
    """A part of `a` or `b`, with its scales."""
    place = (depth, rows) if getattr(op, f"{name}_transposed") else (rows, depth)
    scales = getattr(op, f"{name}_scale_inv")
    if op.a_scaling >= Scaling.MX_1D:
        blocks = _ALL if depth is _ALL else slice(depth.start // _MX_BLOCK, depth.stop // _MX_BLOCK)
        scales = _cut(scales, rows, blocks)
    return {name: _cut(getattr(op, name), *place), f"{name}_scale_inv": scales}


def _compute_part(op: Call, gemm: Gemm, rows: slice, columns: slice) -> None:
    place = out = op.out.view(-1, op.out.shape[-1])[rows, columns]
    if not place.is_contiguous():
        out = place.contiguous() if op.accumulate else place.new_empty(place.shape)
    part = op._replace(
        **_factor(op, "a", rows, _ALL),
        **_factor(op, "b", columns, _ALL),
        bias=None if op.bias is None else op.bias[columns],
        addend=_cut(op.addend, rows, columns),
        out=out,
    )
    gemm(*part)
    if out is not place:
        place.copy_(out)


def _split_m(op: Call, gemm: Gemm) -> None:
    for rows in _pieces(op, op.sizes()[0]):
        _compute_part(op, gemm, rows, _ALL)


def _split_n(op: Call, gemm: Gemm) -> None:
    for columns in _pieces(op, op.sizes()[1]):
        _compute_part(op, gemm, _ALL, columns)


def _split_k(op: Call, gemm: Gemm) -> None:
    """The sum stays in float32 until its end, as it does in one GEMM."""
    total = torch.zeros_like(op.out, dtype=torch.float32)
    summing = op._replace(bias=None, addend=None, out=total, accumulate=True)
    for depth in _pieces(op, op.sizes()[2]):
        gemm(*summing._replace(**_factor(op, "a", _ALL, depth), **_factor(op, "b", _ALL, depth)))
    if op.bias is not None:
        total += op.bias
    if op.accumulate or op.addend is not None:
        total += op.out if op.accumulate else op.addend.view(total.shape)
    op.out.copy_(total)


def _split_longest(op: Call, gemm: Gemm) -> None:
    sizes = op.sizes()
    (_split_m, _split_n, _split_k)[sizes.index(max(sizes))](op, gemm)


def _pad_k(op: Call, gemm: Gemm) -> None:
    """For MX. The scales have room for the new blocks already, but it may hold NaNs."""
    k = op.sizes()[2]
    a, b = (F.pad(data, (0, -k % MX_DEPTH)) for data in (op.a, op.b))
    a_scales, b_scales = op.a_scale_inv.clone(), op.b_scale_inv.clone()
    for scales in (a_scales, b_scales):
        scales[:, ceil_div(k, _MX_BLOCK) :] = MX_ONE
    gemm(*op._replace(a=a, b=b, a_scale_inv=a_scales, b_scale_inv=b_scales))


def _bias_as_addend(op: Call, gemm: Gemm) -> None:
    """Costs the same as adding it afterwards, and the product is rounded only once."""
    addend = op.out if op.accumulate else op.addend
    if addend is None:
        op.out.copy_(op.bias)
    else:
        torch.add(addend.view(op.out.shape), op.bias, out=op.out)
    gemm(*op._replace(bias=None, addend=None, accumulate=True))


ROUTES = {
    "split m": _split_m,
    "split n": _split_n,
    "split longest": _split_longest,
    "pad k": _pad_k,
    "bias as addend": _bias_as_addend,
}
