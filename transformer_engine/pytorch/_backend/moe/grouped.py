"""The kernels that work on groups of rows. Each program finds its group from the sizes alone."""

from __future__ import annotations

import triton
import triton.language as tl

from ....common._formats import Scaling
from ..triton_gemm_kernel import _add_step
from .layout import ALIGNMENT

_NONE = tl.constexpr(int(Scaling.NONE))
_CURRENT = tl.constexpr(int(Scaling.CURRENT))
_ALIGNMENT = tl.constexpr(ALIGNMENT)


@triton.jit
def _locate(
    sizes: tl.tensor, groups: tl.tensor, rows: tl.tensor, key: tl.tensor, BY_ROW: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A group's number, size, first tight row and first spread row, and whether the sizes fit.

    `key` is its number, or one of its spread rows. The rows that are left form group `groups`.
    Sizes that do not fit count as 0, so that no access is out of bounds.
    """
    number = tl.arange(0, GROUPS)
    size = tl.load(sizes + number, number < groups, other=0)
    total = tl.sum(tl.where((size < 0) | (size > rows), rows + 1, size))
    fits = total <= rows
    left = rows - tl.where(fits, total, 0)
    size = tl.where(number == groups, left, tl.where(fits, size, 0)).to(tl.int32)
    blocks = (size + (_ALIGNMENT - 1)) // _ALIGNMENT
    group = tl.sum((tl.cumsum(blocks) <= key // _ALIGNMENT).to(tl.int32)) if BY_ROW else key
    tight = tl.sum(tl.where(number < group, size, 0))
    spread = tl.sum(tl.where(number < group, blocks, 0)) * _ALIGNMENT
    return group, tl.sum(tl.where(number == group, size, 0)), tight, spread, fits


@triton.jit
def _matrix_of(
    stack: tl.tensor, addresses: tl.tensor, group: tl.tensor, size: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """With `addresses`, `stack` gives only the type. No offset from it could serve: on AMD, Triton
    takes offsets from a small tensor to fit in 32 bits."""
    if addresses is None:
        matrix = stack + group.to(tl.int64) * size
    else:
        matrix = tl.load(addresses + group).to(stack.dtype)
        if ALIGNED:
            matrix = tl.multiple_of(matrix, 16)
    return matrix


@triton.jit(do_not_specialize=["rows", "groups"])
def product_kernel(
    a: tl.tensor, b: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor, bias: tl.tensor,
    out: tl.tensor, addresses: tl.tensor, sizes: tl.tensor, groups: tl.tensor, rows: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, a_rows: tl.tensor, b_rows: tl.tensor,
    a_row_stride: tl.tensor, a_k_stride: tl.tensor, b_row_stride: tl.tensor, b_k_stride: tl.tensor,
    b_scales_size: tl.tensor,
    OUTER: tl.constexpr, ACCUMULATE: tl.constexpr, ALIGNED: tl.constexpr, GROUPS: tl.constexpr,
    A_SCALING: tl.constexpr, B_SCALING: tl.constexpr,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr,
    WIDE: tl.constexpr, BY_BITS: tl.constexpr, FAST: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `product`, or of `outer_product`, whose groups divide the summed dimension.

    `a_rows` and `b_rows` count the padding. The constants from A_SCALING on are `gemm_kernel`'s.
    """
    across = tl.cdiv(n, TILE)
    down, first_column = tl.program_id(0) // across, tl.program_id(0) % across * TILE
    lane, depth = tl.arange(0, TILE), tl.arange(0, STEP)
    if OUTER:
        per_group = tl.cdiv(m, TILE)
        group, size, tight, spread, fits = _locate(
            sizes, groups, rows, down // per_group, False, GROUPS
        )
        first_row = down % per_group * TILE
        out_row, height = first_row, m - first_row
        if A_SCALING == _NONE:
            begin, end = tight, tight + size
        else:
            begin, end = spread, spread + tl.cdiv(size, STEP) * STEP
        if addresses is not None:  # noqa: SIM102 (the first condition is a constant)
            if tl.load(addresses + group) == 0:
                return
        out = _matrix_of(out, addresses, group, tl.cast(m, tl.int64) * n, ALIGNED)
    else:
        group, size, tight, spread, fits = _locate(sizes, groups, rows, down * TILE, True, GROUPS)
        out_row, height = tight + down * TILE - spread, size - (down * TILE - spread)
        if height <= 0:
            return
        first_row = out_row if A_SCALING == _NONE else down * TILE
        claimed = group < groups
        group = tl.where(claimed, group, 0)
        begin, end = 0, tl.where(claimed, k, 0)
        b = _matrix_of(b, addresses, group, tl.cast(b_rows, tl.int64) * k, ALIGNED)
        if B_SCALING > _CURRENT:
            b_scales += group.to(tl.int64) * b_scales_size

    row, column = first_row.to(tl.int64) + lane, first_column.to(tl.int64) + lane
    a += row[:, None] * a_row_stride + depth.to(tl.int64)[None, :] * a_k_stride
    b += column[:, None] * b_row_stride + depth.to(tl.int64)[None, :] * b_k_stride
    total = tl.full((TILE, TILE), 0, tl.float32)
    for start in range(begin, end, STEP):
        inside, offset = (depth < end - start)[None, :], tl.cast(start, tl.int64)
        x = tl.load(a + offset * a_k_stride, (lane < height)[:, None] & inside, other=0.0)
        y = tl.load(b + offset * b_k_stride, (column < n)[:, None] & inside, other=0.0)
        total = _add_step(
            total, x, y, a_scales, b_scales, first_row, first_column, row, column, a_rows, b_rows,
            k, start, depth,
            A_SCALING, B_SCALING, A_FORMAT, B_FORMAT, WIDE, BY_BITS, FAST, TILE, STEP,
        )  # fmt: skip

    if A_SCALING != _NONE and A_SCALING <= _CURRENT:
        summed = end > begin  # an empty group has no scale
        total *= tl.load(a_scales + group, summed, other=0.0)
        total *= tl.load(b_scales + group, summed, other=0.0)
    total += tl.where(fits, 0.0, float("nan"))
    if bias is not None:
        own = bias + group.to(tl.int64) * n + column
        total += tl.load(own, column < tl.where(claimed, n, 0), other=0.0).to(tl.float32)[None, :]
    out += (out_row.to(tl.int64) + lane)[:, None] * n + column[None, :]
    mask = (lane < height)[:, None] & (column < n)[None, :]
    if ACCUMULATE:
        total += tl.load(out, mask).to(tl.float32)
    tl.store(out, total.to(out.dtype.element_ty), mask)


@triton.jit
def _encode(value: tl.tensor, FORMAT: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """Float32 to the nearest FP8 byte, saturating. With integers, since each card converts to only
    some of the formats. FORMAT is the value of an `Fp8`."""
    MANTISSA: tl.constexpr = 3 - FORMAT % 2
    BIAS: tl.constexpr = 7 + 8 * (FORMAT % 2) + FORMAT // 2
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = value.to(tl.int32, bitcast=True)
    size = tl.minimum(tl.abs(value), LARGEST)
    # Adding a number whose last place is FP8's at this size rounds, and leaves the steps counted.
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    coarse = (exponent + DROPPED) << 23
    steps = (size + coarse.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - coarse
    code = steps + ((exponent - (128 - BIAS)) << MANTISSA)
    nan = (0x7F800000 - (bits & 0x7FFFFFFF)) >> 31  # all ones, or none
    sign = (bits >> 24) & 0x80
    if FORMAT >= 2:  # no negative zero: that is the NaN
        code = ((code | (sign & (code + 0x7F))) & ~nan) | (nan & 0x80)
    else:
        code |= sign | (nan & 0x7F)
    return code.to(tl.uint8)


@triton.jit
def _scale_for(
    amax: tl.tensor, epsilon: tl.tensor, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    """`scale_from_amax` of the reference."""
    amax = tl.where(amax < epsilon, epsilon, amax)
    usable = (amax > 0) & (amax < float("inf"))
    ratio = tl.div_rn(tl.cast(LARGEST, tl.float32), tl.where(usable, amax, LARGEST))
    scale = tl.minimum(ratio, 3.4028234663852886e38)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit(do_not_specialize=["rows", "groups", "slot", "slots"])
def spread_kernel(
    x: tl.tensor, sizes: tl.tensor, out: tl.tensor, data: tl.tensor, data_t: tl.tensor,
    scale_inv: tl.tensor, amax: tl.tensor, scale: tl.tensor, slot: tl.tensor, slots: tl.tensor,
    groups: tl.tensor, rows: tl.tensor, room: tl.tensor, n: tl.tensor, padded_n: tl.tensor,
    epsilon: tl.tensor,
    SCALING: tl.constexpr, FORMAT: tl.constexpr, LARGEST: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    GROUPS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `spread`. Under Scaling.CURRENT, `scale` holds the amaxes of a first launch."""
    across = tl.cdiv(padded_n, TILE)
    first_row, first_column = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    group, size, tight, spread, _ = _locate(sizes, groups, rows, first_row, True, GROUPS)
    height = tl.where(group < groups, size - (first_row - spread), 0)
    row = first_row.to(tl.int64) + tl.arange(0, TILE)
    column = first_column + tl.arange(0, TILE)
    mask = (tl.arange(0, TILE) < height)[:, None] & (column < n)[None, :]
    tile = tl.load(x + (row + (tight - spread))[:, None] * n + column[None, :], mask, other=0.0)
    if out is not None:
        tl.store(out + row[:, None] * n + column[None, :], tile, (column < n)[None, :])
    value, own = tile.to(tl.float32), group * slots + slot
    if amax is not None:  # as integers, among which a NaN is the largest
        largest = tl.max(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        tl.atomic_max(amax + own, largest, height > 0, sem="relaxed")
    if SCALING != _NONE:
        factor = tl.load(scale + own, height > 0, other=1.0)
        if SCALING == _CURRENT:
            factor = _scale_for(factor, epsilon, LARGEST, POWER_OF_TWO)
        first = (height > 0) & (first_row == spread) & (first_column == 0)
        tl.store(scale_inv + group, tl.div_rn(tl.cast(1.0, tl.float32), factor), first)
        code, inside = _encode(value * factor, FORMAT, LARGEST), column < padded_n
        if data is not None:
            tl.store(data + row[:, None] * padded_n + column[None, :], code, inside[None, :])
        if data_t is not None:
            place = column.to(tl.int64)[:, None] * room + row[None, :]
            tl.store(data_t + place, tl.trans(code), inside[:, None])
