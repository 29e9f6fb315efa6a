"""The ops in plain PyTorch: what CPU tensors take, and the oracle for the kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....common._formats import Scaling, round_up
from ..reference.quantize import as_matrix, quantize
from ..reference.scaling import decoded
from .layout import ALIGNMENT, Factors, each


def _groups(sizes: Tensor, rows: int) -> Iterator[tuple[int, slice, slice]]:
    """Each group's number, its tight rows and its spread rows."""
    numbers, tight, spread = sizes.tolist(), 0, 0
    if min(numbers) < 0 or sum(numbers) > rows:
        raise ValueError(f"m_splits is {numbers}, expected counts that add up to {rows} rows.")
    for group, size in enumerate(numbers):
        yield group, slice(tight, tight + size), slice(spread, spread + size)
        tight, spread = tight + size, spread + round_up(size, ALIGNMENT)


def _values(x: Tensor, scale_inv: Any, scaling: int, format: int) -> Tensor:
    """In float32. The groups' own scales are left for the product."""
    if scaling == Scaling.NONE:
        return as_matrix(x).float()
    one = torch.ones(1, device=x.device)
    return decoded(x, scale_inv if scaling > Scaling.CURRENT else one, scaling, format)


def _multiplied(a: Tensor, b: Tensor, group: int, f: Factors) -> Tensor:
    if f.a_scaling in (Scaling.TENSOR, Scaling.CURRENT):
        a, b = a * f.a_scale_inv[group], b * f.b_scale_inv[group]
    # With `out`, torch.autocast leaves the product alone.
    return torch.mm(a, b.T, out=a.new_empty(len(a), len(b)))


def product(out: Tensor, bias: Tensor | None, b_transposed: bool, *factors: Any) -> None:
    """`out[rows of g] = a[rows of g] @ b[g].T + bias[g]`. Rows past the last group give 0."""
    f, out = Factors(*factors), as_matrix(out).zero_()
    a, b = _values(f.a, f.a_scale_inv, f.a_scaling, f.a_format), each(f.b)
    for group, tight, spread in _groups(f.sizes, len(out)):
        scale_inv = f.b_scale_inv[group] if f.b_scaling else None
        weight = _values(b[group], scale_inv, f.b_scaling, f.b_format)
        rows = a[spread if f.a_scaling else tight]
        y = _multiplied(rows, weight.T if b_transposed else weight, group, f)[:, : out.shape[1]]
        out[tight] = y if bias is None else y + bias[group]


def outer_product(out: list[Any], accumulate: bool, rows: int, *factors: Any) -> None:
    """`out[g] = a[rows of g].T @ b[0][rows of g]`, where `out[g]` is not None.

    FP8 factors come transposed.
    """
    f = Factors(*factors)
    a = _values(f.a, f.a_scale_inv, f.a_scaling, f.a_format)
    b = _values(f.b[0], f.b_scale_inv, f.b_scaling, f.b_format)
    a, b = (a, b) if f.a_scaling else (a.T, b.T)
    for result, (group, tight, spread) in zip(each(out), _groups(f.sizes, rows)):
        if result is not None:
            own = spread if f.a_scaling else tight
            total = _multiplied(a[:, own], b[:, own], group, f)[: len(result), : result.shape[1]]
            result.copy_(total + result if accumulate else total)


def spread(
    x: Tensor, sizes: Tensor, out: Any, data: Any, data_t: Any, scale_inv: Any, amax: Any,
    scale: Any, slot: int, *cast: Any,
) -> None:  # fmt: skip
    """Copies tight `x` to spread `out`, or casts it with a scale for each group, as `quantize`.

    `amax` and `scale` have the same number of slots for each group. Under Scaling.CURRENT, `amax`
    starts at 0. The `scale_inv` of a group with no rows is not meaningful.
    """
    x = as_matrix(x)
    for form in (out, data, data_t):
        if form is not None:
            form.zero_()

    def own(slots: Any, group: int) -> Any:
        return None if slots is None else slots.view(len(sizes), -1, 1)[group, slot]

    for group, tight, rows in _groups(sizes, len(x)):
        quantize(
            x[tight], None if out is None else out[rows], None if data is None else data[rows],
            None if scale_inv is None else scale_inv[group],
            None if data_t is None else data_t[:, rows], None,
            own(scale, group), own(amax, group), None, None, *cast,
        )  # fmt: skip
