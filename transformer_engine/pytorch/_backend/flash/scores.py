"""From products of queries and keys to scores, the same way in every kernel.

A tile of scores is [queries, keys], or with FLIP [keys, queries].
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Side, Tile, indices, inside

LOG2E = tl.constexpr(1.4426950408889634)


class Grid(NamedTuple):
    """[sequences, heads, queries, keys] with its strides, which are 0 where it broadcasts."""

    data: Any
    sequence: Any
    head: Any
    query: Any
    key: Any


class Rule(NamedTuple):
    """What a call asks for. An option that is off is None, and costs nothing.

    The last field has to be a constant. Otherwise Triton 3.6 loses those of the inner tuples.
    """

    queries: Side
    keys: Side
    heads: Any
    group: Any  # query heads for each key head
    left: Any  # the window; "no limit" is a large number
    right: Any
    bottom_right: Any
    shifts: Any  # [sequences], in place of `bottom_right` when these are chunks of longer ones
    scale: Any
    plain: Any  # the scale is positive and the only change, so it can wait for the exponential
    softcap: Any
    fine_cap: Any  # the error of a plain tanh, times the cap, would show
    bias: Any  # a Grid, as are the next two
    slopes: Any
    hidden: Any  # by token if packed, where the bias is by place
    bias_first: Any  # before the scale
    seeds: Any  # int32, one for each row of scores
    threshold: Any  # the share to drop, in 24 bits
    gain: Any  # of what is kept
    precision: Any  # of float32 products


@triton.jit
def by_query(x: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    return x[None, :] if FLIP else x[:, None]


@triton.jit
def shift_of(rule: Rule, q: Tile, k: Tile) -> tl.tensor:
    """The place of the key that lines up with the first query."""
    if rule.shifts is None:
        shift = (k.length - q.length) * rule.bottom_right
    else:
        shift = tl.load(rule.shifts + q.sequence)
    return shift


@triton.jit
def behind(rule: Rule, q: Tile, k: Tile, FLIP: tl.constexpr) -> tl.tensor:
    """How many places each key is before each query."""
    ahead = q.lane + (q.first + shift_of(rule, q, k) - k.first)
    return by_query(ahead, FLIP) - by_query(k.lane, not FLIP)


@triton.jit
def both_inside(q: Tile, k: Tile, FLIP: tl.constexpr) -> tl.tensor:
    return by_query(inside(q), FLIP) & by_query(inside(k), not FLIP)


@triton.jit
def cells(grid: Grid, rule: Rule, q: Tile, k: Tile, FLIP: tl.constexpr) -> tl.tensor:
    """The addresses of a tile."""
    rows = q.sequence * grid.sequence + q.head * grid.head + indices(rule.queries, q) * grid.query
    return by_query(grid.data + rows, FLIP) + by_query(indices(rule.keys, k) * grid.key, not FLIP)


@triton.jit
def _tanh(x: tl.tensor, factor: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """Of `x * factor`. Near zero the exponential cancels, which leaves an error of 2e-7."""
    result = 1 - tl.fdiv(2.0, 1 + tl.exp2(x * (factor * (2 * LOG2E))))
    if FINE:
        x *= factor
        square = x * x
        result = tl.where(square < 0.01, x * (1 + square * (-1 / 3 + square * (2 / 15))), result)
    return result


@triton.jit
def scores_of(
    products: tl.tensor, rule: Rule, q: Tile, k: Tile, EDGE: tl.constexpr, FLIP: tl.constexpr
) -> tl.tuple:
    """The scores, with -inf where hidden and unscaled if the rule is plain; and the cap's slope."""
    scores, slope = products, 1.0
    if rule.bias is not None:
        bias = tl.load(cells(rule.bias, rule, q, k, FLIP), both_inside(q, k, FLIP), 0.0)
        if rule.bias_first:
            scores += bias.to(tl.float32)
    if rule.softcap is not None:
        capped = _tanh(scores, rule.scale / rule.softcap, rule.fine_cap)
        scores, slope = capped * rule.softcap, 1 - capped * capped
    elif not rule.plain:
        scores *= rule.scale
    if rule.bias is not None and not rule.bias_first:
        scores += bias.to(tl.float32)
    if rule.slopes is not None:
        at = q.sequence * rule.slopes.sequence + (q.head + 0 * q.lane) * rule.slopes.head
        decay = by_query(tl.load(rule.slopes.data + at).to(tl.float32), FLIP)
        scores -= decay * tl.abs(behind(rule, q, k, FLIP).to(tl.float32))
    if rule.hidden is not None:
        start = q.start.to(tl.int64) * rule.hidden.query + k.start.to(tl.int64) * rule.hidden.key
        hidden = tl.load(cells(rule.hidden, rule, q, k, FLIP) + start, both_inside(q, k, FLIP), 0)
        scores = tl.where(hidden != 0, float("-inf"), scores)
    if EDGE:
        distance = behind(rule, q, k, FLIP)
        seen = (distance <= rule.left) & (distance >= -rule.right)
        scores = tl.where(seen & inside(q if FLIP else k)[None, :], scores, float("-inf"))
    return scores, slope


@triton.jit
def kept(rule: Rule, seeds: tl.tensor, k: Tile, FLIP: tl.constexpr) -> tl.tensor:
    """Which weights survive dropout. Each row is a SplitMix sequence, with MurmurHash3's mixer.

    A weight depends on its row's seed and its key's place alone, so any tiling drops the same.
    """
    steps = (k.first + k.lane).to(tl.uint32) * 0x9E3779B9
    bits = by_query(seeds.to(tl.uint32, bitcast=True), FLIP) + by_query(steps, not FLIP)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.int32) >= rule.threshold
