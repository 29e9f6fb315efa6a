"""The kernels of the load-balancing loss. The shape alone fixes the order of its sum."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _counted_tile(
    number: tl.tensor, counts: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each value's place, whether it exists, and its column's count."""
    across = (columns + (COLUMNS - 1)) // COLUMNS
    token = ((number // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (number % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    count = tl.load(counts + column, column < columns, other=0)
    return token * columns + column, (token < tokens) & (column < columns), count


@triton.jit(do_not_specialize=["tokens", "steps"])
def load_kernel(
    shares: tl.tensor, probs: tl.tensor, counts: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    steps: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program's share of `sum(probs * counts)`: that of `steps` tiles."""
    load = tl.zeros((TOKENS, COLUMNS), shares.dtype.element_ty)
    for step in range(steps):
        number = tl.program_id(0) * steps + step
        place, exists, count = _counted_tile(number, counts, tokens, columns, TOKENS, COLUMNS)
        prob = tl.load(probs + place, exists, other=0.0)
        load += tl.where(exists, prob.to(load.dtype) * count.to(load.dtype), 0.0)
    tl.store(shares + tl.program_id(0), tl.sum(tl.sum(load, 1), 0))


@triton.jit(do_not_specialize=["filled"])
def loss_kernel(
    loss: tl.tensor, scale: tl.tensor, shares: tl.tensor, total: tl.tensor, filled: tl.tensor,
    factor: tl.float64, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """Ends `balance`, in one program. Without `total`, `factor` is the scale already."""
    share = tl.arange(0, SHARES)
    load = tl.sum(tl.load(shares + share, share < filled, other=0.0), 0)
    ratio = tl.full((), factor, load.dtype)
    if total is not None:
        size = tl.load(total).to(load.dtype)
        size = tl.where(size < 1, 1.0, size)
        ratio /= size * size
    tl.store(scale, ratio)
    tl.store(loss, (load * ratio).to(loss.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def loss_backward_kernel(
    dprobs: tl.tensor, dloss: tl.tensor, scale: tl.tensor, counts: tl.tensor, tokens: tl.tensor,
    columns: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place, exists, count = _counted_tile(tl.program_id(0), counts, tokens, columns, TOKENS, COLUMNS)
    ratio = tl.load(scale)
    grad = count.to(ratio.dtype) * (tl.load(dloss).to(ratio.dtype) * ratio)
    tl.store(dprobs + place, grad.to(dprobs.dtype.element_ty), exists)
