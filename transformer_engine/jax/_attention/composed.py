"""Attention from XLA's own ops, for every call. Long sequences go a block of scores at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...common._formats import ceil_div, round_up
from .call import (
    Band,
    Call,
    Gradients,
    Operands,
    Outcome,
    Partial,
    Record,
    add,
    by_token,
    cut,
    finite,
    merge,
    no_gradients,
    nothing_seen,
    paste,
    sum_to,
    wide,
)

BLOCK = 1024  # a head never holds many more scores than the square of this


def placed(x: Operands, band: Band) -> Operands:
    """With places for all tokens."""
    if x.query_places is not None:
        return x
    queries, keys = x.q.shape[1], x.k.shape[1]
    first = keys - queries if band.bottom_right else 0
    return x._replace(
        query_places=lax.iota(jnp.int32, queries)[None] + first,
        key_places=lax.iota(jnp.int32, keys)[None],
    )


def visible(x: Operands, band: Band) -> Array:
    """bool [b or 1, h or 1, q or 1, k or 1], for operands that have places."""
    parts = [jnp.ones((1, 1, 1, 1), bool) if x.hidden is None else ~x.hidden]
    if x.query_ids is not None:
        queries, keys = x.query_ids[:, None, :, None], x.key_ids[:, None, None]
        parts += [queries == keys, keys != 0]
    ahead = x.key_places[:, None, None] - x.query_places[:, None, :, None]
    if band.left >= 0:
        parts.append(ahead >= -band.left)
    if band.right >= 0:
        parts.append(ahead <= band.right)
    return functools.reduce(operator.and_, parts)


def without_padding(x: Array, ids: Array | None) -> Array:
    """Padding may hold anything, and a weight of 0 would not hide a NaN."""
    return x if ids is None else jnp.where((ids != 0)[..., None, None], x, 0)


# The heads of a group are stacked into one tall matrix, [b, g, h / g * q, n]. Each product is then
# a plain batched one, and XLA has no cause to transpose the scores.
def _stacked(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, -1, x.shape[3])


def _product(subscripts: str, one: Array, other: Array) -> Array:
    one = one.astype(other.dtype)
    return jnp.einsum(subscripts, one, other, preferred_element_type=wide(other.dtype))


def _against_keys(rows: Array, columns: Array) -> Array:
    """[b, q, h, d] by [b, k, g, d] gives [b, h, q, k]."""
    rows = rows.swapaxes(1, 2)
    product = _product("bgmd,bkgd->bgmk", _stacked(rows, columns.shape[2]), columns)
    return product.reshape(*rows.shape[:3], -1)


def _over_keys(weights: Array, columns: Array) -> Array:
    """[b, h, q, k] by [b, k, g, d] gives [b, q, h, d]."""
    product = _product("bgmk,bkgd->bgmd", _stacked(weights, columns.shape[2]), columns)
    return product.reshape(*weights.shape[:3], -1).swapaxes(1, 2)


def _over_queries(weights: Array, rows: Array, groups: int) -> Array:
    """[b, h, q, k] by [b, q, h, d] gives [b, k, g, d]."""
    stacks = _stacked(weights, groups), _stacked(rows.swapaxes(1, 2), groups)
    return _product("bgmk,bgmd->bgkd", *stacks).swapaxes(1, 2)


def _logits(x: Operands, call: Call, seen: Array) -> Array:
    logits = _against_keys(x.q, x.k) * call.scale
    return jnp.where(seen, logits if x.bias is None else logits + x.bias, -jnp.inf)


def _dropped(weights: Array, x: Operands, rate: float) -> Array:
    if rate in (0, 1):
        return weights * 0 if rate else weights
    bits = x.query_noise[..., None] ^ x.key_noise
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's avalanche
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return jnp.where(bits >= np.uint32(rate * 2**32), weights / (1 - rate), 0)


def _forward_block(x: Operands, call: Call, seen: Array) -> Partial:
    logits = _logits(x, call, seen)
    peak = logits.max(-1)
    weights = jnp.exp(logits - finite(peak)[..., None])
    total = weights.sum(-1)
    out = _over_keys(_dropped(weights, x, call.dropout), without_padding(x.v, x.key_ids))
    out /= by_token(jnp.where(total == 0, 1, total))
    return Partial(out, peak + jnp.log(total), peak if call.max_logit else None)


def _backward_block(x: Operands, call: Call, seen: Array, outcome: Outcome) -> Gradients:
    q, dout = (without_padding(each, x.query_ids) for each in (x.q, outcome.dout))
    k, groups = without_padding(x.k, x.key_ids), x.k.shape[2]
    weights = jnp.exp(_logits(x, call, seen) - outcome.lse[..., None])
    mean = (outcome.out.astype(weights.dtype) * dout).sum(-1).swapaxes(1, 2)[..., None]
    dweights = _dropped(_against_keys(dout, x.v), x, call.dropout)
    dlogits = jnp.where(seen, weights * (dweights - mean), 0)
    return Gradients(
        _over_keys(dlogits, k) * call.scale,
        _over_queries(dlogits, q, groups) * call.scale,
        _over_queries(_dropped(weights, x, call.dropout), dout, groups),
        sum_to(dlogits, x.bias) if call.bias_gradient else None,
    )


def _even_size(length: int, limit: int) -> int:
    return min(length, round_up(ceil_div(length, ceil_div(length, limit)), 16))


def _block_sizes(x: Operands) -> dict[str, int]:
    queries, keys = x.q.shape[1], x.k.shape[1]
    rows = _even_size(queries, max(BLOCK, BLOCK**2 // keys))
    return {"q": rows, "k": _even_size(keys, max(BLOCK, BLOCK**2 // rows))}


def _corners(x: Operands, band: Band, sizes: dict[str, int]) -> np.ndarray:
    """int32 [n, 2]: the first query and key of each block that may hold a visible score."""
    queries, keys = x.q.shape[1], x.k.shape[1]
    corners = np.mgrid[0 : queries : sizes["q"], 0 : keys : sizes["k"]].reshape(2, -1).T
    ahead = corners[:, 1] - corners[:, 0] - (keys - queries) * band.bottom_right
    needed = (band.left < 0) | (ahead + sizes["k"] > -band.left)
    needed &= (band.right < 0) | (ahead - sizes["q"] < band.right)
    return corners[needed | (x.query_places is not None)].astype(np.int32)


def _sweep(
    x: Operands,
    band: Band,
    total: Record,
    combine: Callable[[Record, Record], Record],
    visit: Callable[..., Record],
    *outcome: Outcome,
) -> Record:
    """Combine `visit(block, seen, *outcome)` over the blocks of scores, starting from `total`."""
    sizes, lengths = _block_sizes(x), {"q": x.q.shape[1], "k": x.k.shape[1]}
    whole = placed(x, band)
    if sizes == lengths:
        return visit(whole, visible(whole, band), *outcome)

    def step(total: Record, corner: Any) -> tuple[Record, None]:
        # The last block steps back to stay inside, and hides what the one before it had.
        firsts = dict(zip("qk", corner))
        starts = {a: jnp.minimum(firsts[a], lengths[a] - sizes[a]) for a in "qk"}
        rows, columns = (lax.iota(jnp.int32, sizes[a]) + starts[a] >= firsts[a] for a in "qk")
        block = cut(whole, starts, sizes)
        seen = visible(block, band) & rows[:, None] & columns

        def update(old: Any) -> Any:
            return combine(old, visit(block, seen, *(cut(o, starts, sizes) for o in outcome)))

        old = cut(total, starts, sizes)
        if x.hidden is None and x.query_ids is None:
            return paste(total, update(old), starts), None
        return paste(total, lax.cond(seen.any(), update, lambda same: same, old), starts), None

    return lax.scan(step, total, _corners(x, band, sizes))[0]


def forward(x: Operands, call: Call) -> Partial:
    def visit(block: Operands, seen: Array) -> Partial:
        return _forward_block(block, call, seen)

    return _sweep(x, call.band, nothing_seen(x, call), merge, visit)


def backward(x: Operands, call: Call, outcome: Outcome) -> Gradients:
    def visit(block: Operands, seen: Array, outcome: Outcome) -> Gradients:
        return _backward_block(block, call, seen, outcome)

    return _sweep(x, call.band, no_gradients(x, call), add, visit, outcome)
