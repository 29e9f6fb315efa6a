"""The kernels that move rows. Each token has a row of `places`, in which -1 is no place."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _entry(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(do_not_specialize=["rows", "columns"])
def gather_kernel(
    out: tl.tensor, out_extra: tl.tensor, x: tl.tensor, places: tl.tensor, weights: tl.tensor,
    extra: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor,
    WIDE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A block of one token's row of `gather`. A place past the last row gives NaN."""
    blocks = tl.cdiv(n, BLOCK)
    token, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    inside, own = tl.arange(0, COLUMNS) < columns, token * columns + tl.arange(0, COLUMNS)
    place = tl.load(places + own, inside, other=-1)
    present = (place >= 0) & (place < rows)
    if extra is not None:
        values = tl.load(extra + place, present, other=0.0)
        tl.store(out_extra + own, values, tl.arange(0, COLUMNS) < tl.where(block == 0, columns, 0))
    if weights is not None:
        weight = tl.load(weights + own, present, other=0.0).to(WIDE)
    rank, at = tl.cumsum(present.to(tl.int32)), block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), WIDE) + tl.where(tl.max(place) < rows, 0.0, float("nan"))
    for i in range(tl.max(rank)):
        chosen = present & (rank == i + 1)
        row = tl.load(x + _entry(place, chosen).to(tl.int64) * n + at, at < n).to(WIDE)
        total += row if weights is None else row * _entry(weight, chosen)
    tl.store(out + token * n + at, total.to(out.dtype.element_ty), at < n)


@triton.jit(do_not_specialize=["rows", "columns"])
def scatter_kernel(
    out: tl.tensor, out_extra: tl.tensor, dots: tl.tensor, filled: tl.tensor, x: tl.tensor,
    places: tl.tensor, weights: tl.tensor, extra: tl.tensor, other: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, n: tl.tensor,
    WIDE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One token's part of `scatter`. It marks its places in `filled`."""
    token = tl.program_id(0).to(tl.int64)
    inside, own = tl.arange(0, COLUMNS) < columns, token * columns + tl.arange(0, COLUMNS)
    place = tl.load(places + own, inside, other=-1)
    present = (place >= 0) & (place < rows)
    tl.store(filled + place, 1, present)
    if extra is not None:
        tl.store(out_extra + place, tl.load(extra + own, present), present)
    if weights is not None:
        weight = tl.load(weights + own, present, other=0.0).to(WIDE)
    rank, sums = tl.cumsum(present.to(tl.int32)), tl.zeros((COLUMNS,), WIDE)
    for i in range(tl.max(rank)):
        chosen = present & (rank == i + 1)
        first, products = _entry(place, chosen).to(tl.int64) * n, tl.zeros((BLOCK,), WIDE)
        if weights is not None:
            factor = _entry(weight, chosen)
        for start in range(0, n, BLOCK):
            at = start + tl.arange(0, BLOCK)
            row = tl.load(x + token * n + at, at < n, other=0.0)
            if dots is not None:
                products += row.to(WIDE) * tl.load(other + first + at, at < n, other=0.0).to(WIDE)
            if weights is not None:
                row = (row.to(WIDE) * factor).to(out.dtype.element_ty)
            tl.store(out + first + at, row, at < n)
        if dots is not None:
            sums = tl.where(chosen, tl.sum(products), sums)
    if dots is not None:
        tl.store(dots + own, sums.to(dots.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def clear_kernel(
    out: tl.tensor, out_extra: tl.tensor, filled: tl.tensor, rows: tl.tensor, n: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Zeros the rows that no token filled. Zeroing all first would double the bytes written."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    unfilled = tl.load(filled + row, row < rows, other=1) == 0
    if out_extra is not None:
        tl.store(out_extra + row, tl.zeros((ROWS,), tl.float32), unfilled)
    for start in range(0, tl.max(unfilled.to(tl.int32)) * n, BLOCK):
        at = (start + tl.arange(0, BLOCK))[None, :]
        zeros = tl.zeros((ROWS, BLOCK), tl.float32)
        tl.store(out + row[:, None] * n + at, zeros, unfilled[:, None] & (at < n))
