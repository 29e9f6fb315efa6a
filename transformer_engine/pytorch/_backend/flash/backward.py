"""The backward kernels. One holds queries and one holds keys, and both recompute the weights.

That costs seven products where five would do, but each gradient then has one writer. So it needs
no atomics and no float32 copy, and repeats bit for bit. Only a bias that is shared is summed
with atomics.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .scores import (
    LOG2E,
    Grid,
    Rule,
    behind,
    both_inside,
    by_query,
    cells,
    kept,
    scores_of,
    shift_of,
)
from .tiles import (
    Side,
    Tile,
    View,
    edge,
    find_work,
    indices,
    inside,
    load,
    moved,
    row_numbers,
    store,
    stream_of,
    tile_of,
)


class Saved(NamedTuple):
    """What both kernels read."""

    q: View
    k: View
    v: View
    dout: View
    log_sums: Any
    peaks: Any
    deltas: Any  # each row's product of the output and its gradient
    has_peaks: Any  # a constant, which has to come last; see `Rule`


class _Rows(NamedTuple):
    log_sum: Any
    peak: Any
    delta: Any
    seeds: Any


@triton.jit
def _rows_of(saved: Saved, rule: Rule, q: Tile, delta: tl.tensor, EDGE: tl.constexpr) -> _Rows:
    rows = row_numbers(rule.queries, q, rule.heads)
    real = inside(q) if EDGE else tl.full(q.lane.shape, True, tl.int1)
    log_sum = tl.load(saved.log_sums + rows, real, float("inf"))
    return _Rows(
        log_sum,
        tl.load(saved.peaks + rows, real, 0.0) if saved.has_peaks else log_sum,
        tl.load(saved.deltas + rows, real, 0.0) if delta is None else delta,
        log_sum if rule.seeds is None else tl.load(rule.seeds + rows, real, 0),
    )


@triton.jit
def _gradients(
    products: tl.tensor, dweights: tl.tensor, rows: _Rows, saved: Saved, rule: Rule,
    q: Tile, k: Tile, EDGE: tl.constexpr, FLIP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights, those that were kept, and the gradients of the scaled products and the bias."""
    scores, slope = scores_of(products, rule, q, k, EDGE, FLIP)
    if saved.has_peaks:
        scores -= by_query(rows.peak, FLIP)
    factor = rule.scale * LOG2E if rule.plain else LOG2E
    weights = tl.exp2(scores * factor - by_query(rows.log_sum, FLIP))
    survivors = weights
    if rule.seeds is not None:
        keep = kept(rule, rows.seeds, k, FLIP)
        survivors = tl.where(keep, weights, 0.0)
        dweights = tl.where(keep, dweights * rule.gain, 0.0)
    dscores = weights * (dweights - by_query(rows.delta, FLIP))
    dscaled = dscores * slope
    return weights, survivors, dscaled, dscaled * rule.scale if rule.bias_first else dscores


@triton.jit
def _sums_at(grid: Grid, stride: tl.tensor, side: Side, tile: Tile) -> tl.tensor:
    at = tile.sequence * grid.sequence + tile.head * grid.head + indices(side, tile) * stride
    return grid.data + at


@triton.jit
def _query_step(
    state: tl.tuple, held: tl.tuple, saved: Saved, dbias: Grid, rule: Rule,
    here: Tile, there: Tile, EDGE: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    total, sums, moments, means = state
    queries, douts, rows = held
    keys, values = load(saved.k, rule.keys, there, EDGE), load(saved.v, rule.keys, there, EDGE)
    products = tl.dot(queries, tl.trans(keys), None, rule.precision)
    dweights = tl.dot(douts, tl.trans(values), None, rule.precision)
    weights, _, dscaled, dadded = _gradients(
        products, dweights, rows, saved, rule, here, there, EDGE, False
    )
    if dbias is not None:
        addresses, real = cells(dbias, rule, here, there, False), both_inside(here, there, False)
        if SHARED:
            tl.atomic_add(addresses, dadded, real, sem="relaxed")
        else:
            tl.store(addresses, dadded.to(dbias.data.dtype.element_ty), real)
    if rule.slopes is not None:
        distances = tl.abs(behind(rule, here, there, False).to(tl.float32))
        moments += tl.sum(dadded * distances, 1)
        means += tl.sum(weights * distances, 1)
    total = tl.dot(dscaled.to(keys.dtype), keys, total, rule.precision)
    return total, sums + tl.sum(dadded, 1), moments, means


@triton.jit(do_not_specialize=["turn", "sequences", "slots"])
def queries_kernel(
    dq: View, out: View, saved: Saved, dbias: Grid, bias_sums: Grid, rule: Rule, turn: tl.tensor,
    sequences: tl.tensor, slots: tl.tensor,
    HELD: tl.constexpr, STEP: tl.constexpr, SPLIT: tl.constexpr, SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, `saved.deltas`, and a bias's gradient, whole or by query, or ALiBi's sums.

    With a `turn` of 0 or more, only one of the programs that share a tile of `dbias` runs.
    """
    sequence, head, slot = find_work(rule.queries, sequences, rule.heads, slots, HELD, 1, True)
    here = tile_of(rule.queries, sequence, head, slot * HELD, tl.arange(0, HELD))
    keys = tile_of(rule.keys, sequence, head // rule.group, 0, tl.arange(0, STEP))
    idle = (slot < 0) | (here.first >= here.length) | (keys.length < 0)
    if SHARED:
        mine = tl.where(dbias.sequence == 0, sequence, 0)
        mine = tl.where(dbias.head == 0, mine * rule.heads + head, mine)
        idle |= (turn >= 0) & (turn != mine)
    if idle:
        return

    douts = load(saved.dout, rule.queries, here, True)
    delta = tl.sum(douts.to(tl.float32) * load(out, rule.queries, here, True).to(tl.float32), 1)
    tl.store(saved.deltas + row_numbers(rule.queries, here, rule.heads), delta, inside(here))
    rows = _rows_of(saved, rule, here, delta, True)
    held = (load(saved.q, rule.queries, here, True), douts, rows)
    low = here.first + shift_of(rule, here, keys)
    high = low + tl.minimum(HELD, here.length - here.first) - 1
    stream = stream_of(low, high, rule.left, rule.right, keys.length, STEP, SPLIT)
    zeros = tl.zeros((HELD,), tl.float32)
    state = (tl.zeros((HELD, dq.width), tl.float32), zeros, zeros, zeros)
    if SPLIT:
        for place in range(stream.inner, stream.outer, STEP):
            there = moved(keys, keys.head, place)
            state = _query_step(state, held, saved, dbias, rule, here, there, False, SHARED)
    for number in range(stream.edges):
        there = moved(keys, keys.head, edge(stream, number, STEP))
        state = _query_step(state, held, saved, dbias, rule, here, there, True, SHARED)
    store(dq, rule.queries, here, state[0] * rule.scale)
    if bias_sums is not None:
        at = _sums_at(bias_sums, bias_sums.query, rule.queries, here)
        for i in tl.static_range(1 if rule.slopes is None else 3):
            tl.store(at + i, state[1 + i], inside(here))


@triton.jit
def _key_step(
    state: tl.tuple, held: tl.tuple, saved: Saved, rule: Rule, here: Tile, there: Tile,
    EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    dkeys, dvalues, sums = state
    keys, values = held
    queries = load(saved.q, rule.queries, there, EDGE)
    douts = load(saved.dout, rule.queries, there, EDGE)
    rows = _rows_of(saved, rule, there, None, EDGE)
    products = tl.dot(keys, tl.trans(queries), None, rule.precision)
    dweights = tl.dot(values, tl.trans(douts), None, rule.precision)
    _, weights, dscaled, dadded = _gradients(
        products, dweights, rows, saved, rule, there, here, EDGE, True
    )
    dvalues = tl.dot(weights.to(douts.dtype), douts, dvalues, rule.precision)
    dkeys = tl.dot(dscaled.to(queries.dtype), queries, dkeys, rule.precision)
    return dkeys, dvalues, sums + tl.sum(dadded, 1)


@triton.jit(do_not_specialize=["share", "sequences", "slots"])
def keys_kernel(
    dk: View, dv: View, saved: Saved, bias_sums: Grid, rule: Rule, share: tl.tensor,
    sequences: tl.tensor, slots: tl.tensor,
    HELD: tl.constexpr, STEP: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dk and dv, each summed over `share` query heads, and a bias's gradient for each key.

    Any of the three may be None, and the compiler then drops the work for it.
    """
    sequence, part, slot = find_work(
        rule.keys, sequences, rule.heads // share, slots, HELD, 1, False
    )
    key_head = part * share // rule.group
    here = tile_of(rule.keys, sequence, key_head, slot * HELD, tl.arange(0, HELD))
    queries = tile_of(rule.queries, sequence, part, 0, tl.arange(0, STEP))
    if (slot < 0) | (here.first >= here.length) | (queries.length < 0):
        return

    held = (load(saved.k, rule.keys, here, True), load(saved.v, rule.keys, here, True))
    low = here.first - shift_of(rule, queries, here)
    high = low + tl.minimum(HELD, here.length - here.first) - 1
    stream = stream_of(low, high, rule.right, rule.left, queries.length, STEP, SPLIT)
    dkeys = tl.zeros((HELD, saved.k.width), tl.float32)
    dvalues = tl.zeros((HELD, saved.v.width), tl.float32)
    for member in range(share):
        head = part * share + member
        state = (dkeys, dvalues, tl.zeros((HELD,), tl.float32))
        if SPLIT:
            for place in range(stream.inner, stream.outer, STEP):
                there = moved(queries, head, place)
                state = _key_step(state, held, saved, rule, here, there, False)
        for number in range(stream.edges):
            there = moved(queries, head, edge(stream, number, STEP))
            state = _key_step(state, held, saved, rule, here, there, True)
        dkeys, dvalues, sums = state
        if bias_sums is not None:
            at = _sums_at(bias_sums, bias_sums.key, rule.keys, moved(here, head, here.first))
            tl.store(at, sums, inside(here))
    if dk is not None:
        store(dk, rule.keys, moved(here, part, here.first), dkeys * rule.scale)
    if dv is not None:
        store(dv, rule.keys, moved(here, part, here.first), dvalues * rule.gain)
