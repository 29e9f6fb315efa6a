"""The Triton GEMM kernels. triton_gemm.py checks the operands, and launches one of them."""

from __future__ import annotations

import triton
import triton.language as tl

from ...common._formats import Scaling

_NONE = tl.constexpr(int(Scaling.NONE))
_BLOCK_1D = tl.constexpr(int(Scaling.BLOCK_1D))
_BLOCK_2D = tl.constexpr(int(Scaling.BLOCK_2D))
_MX_1D = tl.constexpr(int(Scaling.MX_1D))


@triton.jit
def _ceil_div(size: tl.tensor, step: tl.tensor) -> tl.tensor:
    return (size + (step - 1)) // step


@triton.jit
def _tile_origin(m: tl.tensor, n: tl.tensor, TILE: tl.constexpr, BAND: tl.constexpr) -> tl.tuple:
    """Neighbouring programs go down a band of rows, so that they share operands in the cache."""
    band_size = BAND * _ceil_div(n, TILE)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(_ceil_div(m, TILE) - band * BAND, BAND)
    row, column = band * BAND + place % height, place // height
    return row.to(tl.int64) * TILE, column.to(tl.int64) * TILE


@triton.jit
def _decode(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """An FP8 format that the card lacks, as float32. FORMAT is the value of an `Fp8`."""
    MANTISSA: tl.constexpr = 3 - FORMAT % 2
    BIAS: tl.constexpr = 7 + 8 * (FORMAT % 2) + FORMAT // 2
    code = byte.to(tl.int32) & 0x7F
    normal = ((code << (23 - MANTISSA)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
    subnormal = code.to(tl.float32) * (1.0 / (1 << (BIAS + MANTISSA - 1)))
    value = tl.where(code < (1 << MANTISSA), subnormal, normal)
    if FORMAT >= 2:
        value = tl.where(byte == 0x80, float("nan"), value)
    elif FORMAT == 1:
        value = tl.where(code > 0x7C, float("nan"), tl.where(code == 0x7C, float("inf"), value))
    else:
        value = tl.where(code == 0x7F, float("nan"), value)
    return tl.where(byte >= 0x80, -value, value)


@triton.jit
def _decode_by_bits(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """As `_decode`. A product moves the exponent, and makes subnormal values normal."""
    MANTISSA: tl.constexpr = 3 - FORMAT % 2
    BIAS: tl.constexpr = 7 + 8 * (FORMAT % 2) + FORMAT // 2
    word = byte.to(tl.int32)
    code = word & 0x7F
    bits = (word >> 7 << 31) | (code << (23 - MANTISSA))
    # The codes that are not finite carry into bit 7, which then fills the exponent.
    if FORMAT >= 2:
        bits |= ((word & ~(code + 0x7F)) >> 7) * 0x7FC00000
    else:
        bits |= ((code + (4 if FORMAT == 1 else 1)) >> 7) * 0x7F800000
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def _widen(tile: tl.tensor, FORMAT: tl.constexpr, BY_BITS: tl.constexpr) -> tl.tensor:
    if tile.dtype != tl.uint8:
        value = tile.to(tl.float32)
    elif BY_BITS:
        value = _decode_by_bits(tile, FORMAT)
    else:
        value = _decode(tile, FORMAT)
    return value


@triton.jit
def _narrow(tile: tl.tensor, WIDE: tl.constexpr, BY_BITS: tl.constexpr) -> tl.tensor:
    """Widened FP8 has nothing to round, so the upper half of a float32 is its bfloat16."""
    if BY_BITS and tl.bfloat16 == WIDE:
        value = (tile.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(WIDE, bitcast=True)
    else:
        value = tile.to(WIDE)
    return value


@triton.jit
def _block_scales(
    scales: tl.tensor, first: tl.tensor, rows: tl.tensor, k: tl.tensor, start: tl.tensor,
    SCALING: tl.constexpr, TILE: tl.constexpr, WHOLE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """A tile's float32 scales at `start`: [TILE], or [1] where its rows share one."""
    if SCALING == _BLOCK_2D:
        stride = _ceil_div(k, 512) * 4
        values = tl.load(scales + first // 128 * stride + start // 128 + tl.arange(0, 1))
    else:
        block = tl.cast(start // 128, tl.int64)
        if WHOLE:
            values = tl.load(scales + (block * rows + first) + tl.arange(0, TILE))
        else:
            row = first + tl.arange(0, TILE)
            values = tl.load(scales + block * (_ceil_div(rows, 4) * 4) + row, row < rows, other=0.0)
    return values


@triton.jit
def _mx_exponents(
    words: tl.tensor, row: tl.tensor, k: tl.tensor, start: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The E8M0 codes at [row, start + column], for columns within one 128-wide block.

    Four codes are read as one word, since loads of single bytes are not prefetched. The rows of
    the scales are padded to 128, so a tile needs no mask, but the padding may hold anything.
    """
    word = tl.load(words + row * _ceil_div(k, 128) + start // 128)
    first = start + column // 32 * 32
    code = (word[:, None] >> (first // 32 % 4 * 8).to(tl.int32)[None, :]) & 0xFF
    return tl.where((first < k)[None, :], code, 127)


@triton.jit
def _power_of_two(code: tl.tensor) -> tl.tensor:
    """The value of an E8M0 code. Code 0 is a subnormal and 255 is NaN: both need a mantissa bit."""
    bits = (code << 23) | tl.where((code == 0) | (code == 255), 0x00400000, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _add_step(
    total: tl.tensor, x: tl.tensor, y: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    first_row: tl.tensor, first_column: tl.tensor, row: tl.tensor, column: tl.tensor,
    a_rows: tl.tensor, b_rows: tl.tensor, k: tl.tensor, start: tl.tensor, depth: tl.tensor,
    A_SCALING: tl.constexpr, B_SCALING: tl.constexpr,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr,
    WIDE: tl.constexpr, BY_BITS: tl.constexpr, FAST: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total + x @ y.T` with the scales of blocks, for the tiles of `a` and `b` at `start`."""
    if WIDE is not None:
        x, y = _widen(x, A_FORMAT, BY_BITS), _widen(y, B_FORMAT, BY_BITS)
        if A_SCALING >= _MX_1D:
            x *= _power_of_two(_mx_exponents(a_scales, row, k, start, depth))
            y *= _power_of_two(_mx_exponents(b_scales, column, k, start, depth))
        x, y = _narrow(x, WIDE, BY_BITS), _narrow(y, WIDE, BY_BITS)

    if A_SCALING >= _MX_1D and WIDE is None:
        blocks = tl.arange(0, STEP // 32) * 32
        x_codes = _mx_exponents(a_scales, row, k, start, blocks).to(tl.uint8)
        y_codes = _mx_exponents(b_scales, column, k, start, blocks).to(tl.uint8)
        total = tl.dot_scaled(
            x, x_codes, "e5m2" if A_FORMAT else "e4m3",
            tl.trans(y), y_codes, "e5m2" if B_FORMAT else "e4m3", total,
        )  # fmt: skip
    elif A_SCALING >= _BLOCK_1D and A_SCALING <= _BLOCK_2D:
        x_scale = _block_scales(a_scales, first_row, a_rows, k, start, A_SCALING, TILE)
        y_scale = _block_scales(b_scales, first_column, b_rows, k, start, B_SCALING, TILE)
        total += tl.dot(x, tl.trans(y)) * (x_scale[:, None] * y_scale[None, :])
    elif FAST:
        total = tl.dot(x, tl.trans(y), total)
    else:
        total = tl.dot(x, tl.trans(y), total, "ieee", max_num_imprecise_acc=STEP)
    return total


@triton.jit
def _store(
    total: tl.tensor, bias: tl.tensor, addend: tl.tensor, out: tl.tensor,
    row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor,
) -> None:  # fmt: skip
    """`m` is None if the tile is whole."""
    place = row[:, None] * n + column[None, :]
    mask = None if m is None else (row < m)[:, None] & (column < n)[None, :]
    if bias is not None:
        total += tl.load(bias + column, column < n).to(tl.float32)[None, :]
    if addend is not None:
        total += tl.load(addend + place, mask).to(tl.float32)
    tl.store(out + place, total.to(out.dtype.element_ty), mask)


@triton.jit
def gemm_kernel(
    a: tl.tensor, b: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    bias: tl.tensor, addend: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    a_row_stride: tl.tensor, a_k_stride: tl.tensor, b_row_stride: tl.tensor, b_k_stride: tl.tensor,
    A_SCALING: tl.constexpr, B_SCALING: tl.constexpr,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr,
    WIDE: tl.constexpr, BY_BITS: tl.constexpr, FAST: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One TILE x TILE piece of `out`. TILE and STEP divide 128, so scale blocks are never crossed.

    WIDE is None if the matrix instructions take the operands as they are. Otherwise it is the type
    that they are widened to, with their MX scales applied; that is exact, as those are powers of 2.
    BY_BITS widens with no comparisons, whose results would overflow AMD's scalar registers.
    """
    first_row, first_column = _tile_origin(m, n, TILE, 8)
    row, column = first_row + tl.arange(0, TILE), first_column + tl.arange(0, TILE)
    depth = tl.arange(0, STEP)
    a += row[:, None] * a_row_stride + depth.to(tl.int64)[None, :] * a_k_stride
    b += column[:, None] * b_row_stride + depth.to(tl.int64)[None, :] * b_k_stride
    total = tl.full((TILE, TILE), 0, tl.float32)

    for start in range(0, k, STEP):
        inside = (depth < k - start)[None, :]
        offset = tl.cast(start, tl.int64)
        x = tl.load(a + offset * a_k_stride, (row < m)[:, None] & inside, other=0.0)
        y = tl.load(b + offset * b_k_stride, (column < n)[:, None] & inside, other=0.0)
        total = _add_step(
            total, x, y, a_scales, b_scales, first_row, first_column, row, column, m, n, k, start,
            depth, A_SCALING, B_SCALING, A_FORMAT, B_FORMAT, WIDE, BY_BITS, FAST, TILE, STEP,
        )  # fmt: skip

    if A_SCALING != _NONE and A_SCALING < _BLOCK_1D:
        total = total * tl.load(a_scales) * tl.load(b_scales)
    _store(total, bias, addend, out, row, column, m, n)


@triton.jit
def _add_scaled(total: tl.tensor, product: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A scale for each row times one for each column would take as many registers as `product`."""
    return total + (product * (x * y) if y.numel == 1 else product * x * y)


@triton.jit
def block_kernel(
    a: tl.tensor, b: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    bias: tl.tensor, addend: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    A_SCALING: tl.constexpr, B_SCALING: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """128 x 128 of `out` in two halves of ROWS x COLUMNS. All sizes are multiples of 128.

    A step's product is scaled before it is added, so both are held. By halves, that leaves enough
    registers for two programs on a unit, and one scales while the other multiplies.
    """
    top, left = _tile_origin(m, n, 128, BAND)
    bottom, right = top + (128 - ROWS), left + (128 - COLUMNS)
    down, across, depth = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, 128)
    in_a, in_b = down[:, None] * k + depth[None, :], across[:, None] * k + depth[None, :]
    first, second = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)

    for start in tl.range(0, k, 128, num_stages=STAGES):  # which prefetches the scales too
        if ROWS < 128:  # b has a scale for each row, and reading those would hold up the product
            x, y = tl.load(a + top * k + start + in_a), tl.load(b + left * k + start + in_b)
            product = tl.dot(x, tl.trans(y))
            x_scale = _block_scales(a_scales, top, m, k, start, A_SCALING, ROWS, True)[:, None]
            y_scale = _block_scales(b_scales, left, n, k, start, B_SCALING, COLUMNS, True)[None, :]
            first = _add_scaled(first, product, x_scale, y_scale)
            product = tl.dot(tl.load(a + bottom * k + start + in_a), tl.trans(y))
            x_scale = _block_scales(a_scales, bottom, m, k, start, A_SCALING, ROWS, True)[:, None]
        else:  # b has squares, so its scale serves both halves. In the order above this would spill
            x_scale = _block_scales(a_scales, top, m, k, start, A_SCALING, ROWS, True)[:, None]
            y_scale = _block_scales(b_scales, left, n, k, start, B_SCALING, COLUMNS, True)[None, :]
            x, y = tl.load(a + top * k + start + in_a), tl.load(b + left * k + start + in_b)
            first = _add_scaled(first, tl.dot(x, tl.trans(y)), x_scale, y_scale)
            product = tl.dot(x, tl.trans(tl.load(b + right * k + start + in_b)))
        second = _add_scaled(second, product, x_scale, y_scale)

    _store(first, bias, addend, out, top + down, left + across, None, n)
    _store(second, bias, addend, out, bottom + down, right + across, None, n)
