"""The Triton kernels of LayerNorm and RMSNorm. triton_norm.py launches them.

A program holds ROWS rows of up to BLOCK values in registers. A WIDE row goes on beyond that, and
its further blocks are read again for each pass. `mean` is None for RMSNorm.

Nothing here hints at alignment: a row of odd width starts anywhere. Triton finds out by itself,
for each launch, whether the addresses and `n` allow 16-byte accesses.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _rounded(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To nearest even. The interpreter's own cast to bfloat16 truncates, so that one is by bits."""
    if tl.bfloat16 == DTYPE:
        bits = value.to(tl.uint32, bitcast=True)
        upper = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def _block(
    top: tl.tensor, left: tl.tensor, m: tl.tensor, n: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A block of an [m, n] matrix: its 64-bit start, 32-bit offsets from there, and a mask."""
    row, column = tl.arange(0, ROWS)[:, None], left + tl.arange(0, BLOCK)[None, :]
    return tl.cast(top, tl.int64) * n, row * n + column, (row < m - top) & (column < n)


@triton.jit
def _load(matrix: tl.tensor, block: tl.tuple) -> tl.tensor:
    return tl.load(matrix + block[0] + block[1], block[2], other=0.0).to(tl.float32)


@triton.jit
def _store(matrix: tl.tensor, block: tl.tuple, value: tl.tensor) -> None:
    tl.store(matrix + block[0] + block[1], _rounded(value, matrix.dtype.element_ty), block[2])


@triton.jit
def _input(x: tl.tensor, residual: tl.tensor, block: tl.tuple) -> tl.tensor:
    """What is normalized is the sum as it is stored, since the backward pass reads that."""
    value = _load(x, block)
    if residual is not None:
        value = _rounded(value + _load(residual, block), x.dtype.element_ty).to(tl.float32)
    return value


@triton.jit
def _sum_of_squares(value: tl.tensor, center: tl.tensor, block: tl.tuple) -> tl.tensor:
    deviation = tl.where(block[2], value - center, 0.0)
    return tl.sum(deviation * deviation, 1)[:, None]


@triton.jit
def _write_forward(
    value: tl.tensor, center: tl.tensor, scale: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    gamma_offset: tl.tensor, total: tl.tensor, out: tl.tensor, block: tl.tuple, columns: tl.tuple,
) -> None:  # fmt: skip
    if total is not None:
        _store(total, block, value)
    y = (value - center) * scale * (_load(gamma, columns) + gamma_offset)
    if beta is not None:
        y += _load(beta, columns)
    _store(out, block, y)


@triton.jit(do_not_specialize=["m"])
def forward_kernel(
    x: tl.tensor, residual: tl.tensor, total: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    mean: tl.tensor, rstd: tl.tensor, out: tl.tensor,
    m: tl.tensor, n: tl.tensor, eps: tl.tensor, gamma_offset: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    top = tl.program_id(0).to(tl.int64) * ROWS
    head, rows = _block(top, 0, m, n, ROWS, BLOCK), _block(top, 0, m, 1, ROWS, 1)
    held = _input(x, residual, head)

    center = tl.full((ROWS, 1), 0, tl.float32)
    if mean is not None:
        center = tl.sum(held, 1)[:, None]
        if WIDE:
            for left in range(BLOCK, n, BLOCK):
                block = _block(top, left, m, n, ROWS, BLOCK)
                center += tl.sum(_input(x, residual, block), 1)[:, None]
        center /= n
        _store(mean, rows, center)

    squares = _sum_of_squares(held, center, head)
    if WIDE:
        for left in range(BLOCK, n, BLOCK):
            block = _block(top, left, m, n, ROWS, BLOCK)
            squares += _sum_of_squares(_input(x, residual, block), center, block)
    scale = 1 / tl.sqrt_rn(squares / n + eps)
    _store(rstd, rows, scale)

    columns = _block(0, 0, 1, n, 1, BLOCK)
    _write_forward(held, center, scale, gamma, beta, gamma_offset, total, out, head, columns)
    if WIDE:
        for left in range(BLOCK, n, BLOCK):
            block, part = _block(top, left, m, n, ROWS, BLOCK), _block(0, left, 1, n, 1, BLOCK)
            value = _input(x, residual, block)
            _write_forward(value, center, scale, gamma, beta, gamma_offset, total, out, block, part)


@triton.jit
def _normalized(
    x: tl.tensor, mean: tl.tensor, rstd: tl.tensor, block: tl.tuple, rows: tl.tuple
) -> tl.tensor:
    value = _load(x, block)
    if mean is not None:
        value -= _load(mean, rows)
    return value * _load(rstd, rows)


@triton.jit
def _write_backward(
    g: tl.tensor, x_hat: tl.tensor, slope: tl.tensor, shift: tl.tensor, scale: tl.tensor,
    residual: tl.tensor, dx: tl.tensor, block: tl.tuple,
) -> None:  # fmt: skip
    value = tl.fma(g - x_hat * slope - shift, scale, 0.0)  # a product would be fused with the sum
    if residual is not None:
        value = _rounded(value, dx.dtype.element_ty).to(tl.float32) + _load(residual, block)
    _store(dx, block, value)


@triton.jit
def _write_sums(
    sums: tl.tensor, values: tl.tensor, left: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    if sums is not None:
        own_row = _block(tl.program_id(0), left, tl.num_programs(0), n, 1, BLOCK)
        _store(sums, own_row, tl.sum(values, 0)[None, :])


@triton.jit(do_not_specialize=["m", "turns"])
def backward_kernel(
    dy: tl.tensor, x: tl.tensor, residual: tl.tensor, gamma: tl.tensor,
    mean: tl.tensor, rstd: tl.tensor, dx: tl.tensor, gamma_sums: tl.tensor, beta_sums: tl.tensor,
    m: tl.tensor, n: tl.tensor, turns: tl.tensor, gamma_offset: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take turns at the rows. Each leaves its share of dgamma and dbeta in a row of sums.

    With g = dy * gamma, dx is (g - x_hat * mean(g * x_hat) - mean(g)) * rstd. RMSNorm lacks the
    last mean.
    """
    first, step = tl.program_id(0).to(tl.int64) * ROWS, tl.num_programs(0).to(tl.int64) * ROWS
    zeros = tl.full((ROWS, BLOCK), 0, tl.float32)

    # The further blocks are summed one at a time, so that no sum has to be updated in memory.
    if WIDE:
        for left in range(BLOCK, n, BLOCK):
            dgamma, dbeta = zeros, zeros
            for turn in range(turns):
                top = first + turn * step
                block, rows = _block(top, left, m, n, ROWS, BLOCK), _block(top, 0, m, 1, ROWS, 1)
                grad = _load(dy, block)
                dgamma += grad * _normalized(x, mean, rstd, block, rows)
                dbeta += grad
            _write_sums(gamma_sums, dgamma, left, n, BLOCK)
            _write_sums(beta_sums, dbeta, left, n, BLOCK)

    weight = _load(gamma, _block(0, 0, 1, n, 1, BLOCK)) + gamma_offset
    dgamma, dbeta = zeros, zeros
    for turn in range(turns):
        top = first + turn * step
        head, rows = _block(top, 0, m, n, ROWS, BLOCK), _block(top, 0, m, 1, ROWS, 1)
        grad, held_x_hat = _load(dy, head), _normalized(x, mean, rstd, head, rows)
        dgamma += grad * held_x_hat
        dbeta += grad
        held_g = grad * weight
        slope, shift = tl.sum(held_g * held_x_hat, 1)[:, None], tl.sum(held_g, 1)[:, None]
        if WIDE:
            for left in range(BLOCK, n, BLOCK):
                block, part = _block(top, left, m, n, ROWS, BLOCK), _block(0, left, 1, n, 1, BLOCK)
                g = _load(dy, block) * (_load(gamma, part) + gamma_offset)
                slope += tl.sum(g * _normalized(x, mean, rstd, block, rows), 1)[:, None]
                shift += tl.sum(g, 1)[:, None]
        slope, shift, scale = slope / n, 0.0 if mean is None else shift / n, _load(rstd, rows)

        _write_backward(held_g, held_x_hat, slope, shift, scale, residual, dx, head)
        if WIDE:
            for left in range(BLOCK, n, BLOCK):
                block, part = _block(top, left, m, n, ROWS, BLOCK), _block(0, left, 1, n, 1, BLOCK)
                g = _load(dy, block) * (_load(gamma, part) + gamma_offset)
                x_hat = _normalized(x, mean, rstd, block, rows)
                _write_backward(g, x_hat, slope, shift, scale, residual, dx, block)
    _write_sums(gamma_sums, dgamma, 0, n, BLOCK)
    _write_sums(beta_sums, dbeta, 0, n, BLOCK)


@triton.jit(do_not_specialize=["m"])
def sum_columns_kernel(
    sums: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[j] = the sum of sums[:m, j], in a fixed order."""
    left = tl.program_id(0) * BLOCK
    row, column = tl.arange(0, ROWS).to(tl.int64)[:, None], left + tl.arange(0, BLOCK)[None, :]
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    for top in range(0, m, ROWS):
        total += tl.load(sums + (top + row) * n + column, (top + row < m) & (column < n), other=0.0)
    _store(out, _block(0, left, 1, n, 1, BLOCK), tl.sum(total, 0)[None, :])
