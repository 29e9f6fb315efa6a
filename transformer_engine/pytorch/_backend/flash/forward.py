"""The forward kernel: a tile of queries goes past its keys, with a running softmax."""

from __future__ import annotations

import triton
import triton.language as tl

from .scores import LOG2E, Rule, kept, scores_of, shift_of
from .tiles import (
    Tile,
    View,
    edge,
    find_work,
    inside,
    load,
    moved,
    row_numbers,
    store,
    stream_of,
    tile_of,
)

_INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))
_FP8_GAIN = tl.constexpr(128.0)  # brings weights of up to 1 near the top of either E4M3


@triton.jit
def _to_fp8(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if _INTERPRETED:  # the interpreter drops the carry, so it gets values that are rounded already
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 << 20).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def _step(
    state: tl.tuple, queries: tl.tensor, seeds: tl.tensor, descale: tl.tensor, k: View, v: View,
    rule: Rule, here: Tile, there: Tile, EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Take in one tile of keys. The sums are relative to `peak`, the largest score so far."""
    peak, total, mixed = state
    products = tl.dot(queries, tl.trans(load(k, rule.keys, there, EDGE)), None, rule.precision)
    if rule.plain:
        scores, _ = scores_of(products, rule, here, there, EDGE, False)
        factor = rule.scale * descale
    else:
        scores, _ = scores_of(products * descale, rule, here, there, EDGE, False)
        factor = 1.0
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
    base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    if rule.plain:
        weights = tl.exp2(scores * (factor * LOG2E) - (base * LOG2E)[:, None])
    else:
        weights = tl.exp2((scores - base[:, None]) * LOG2E)
    fade = tl.exp2((peak - base) * LOG2E)
    total = total * fade + tl.sum(weights, 1)
    if rule.seeds is not None:
        weights = tl.where(kept(rule, seeds, there, False), weights, 0.0)
    values = load(v, rule.keys, there, EDGE)
    mixed *= fade[:, None]
    if values.dtype.is_fp8():  # Hopper sums FP8 products in few bits, too few for a long row
        weights = _to_fp8(weights * _FP8_GAIN, values.dtype)
        mixed = tl.dot(weights, values, mixed, max_num_imprecise_acc=values.shape[0])
    else:
        mixed = tl.dot(weights.to(values.dtype), values, mixed, rule.precision)
    return new_peak, total, mixed


@triton.jit(do_not_specialize=["sequences", "slots"])
def forward_kernel(
    log_sums: tl.tensor, peaks: tl.tensor, largest: tl.tensor, out: View, q: View, k: View, v: View,
    sinks: tl.tensor, scales: tl.tuple, rule: Rule, sequences: tl.tensor, slots: tl.tensor,
    HELD: tl.constexpr, STEP: tl.constexpr, SPLIT: tl.constexpr, PACK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A weight is `exp2((score - peak) * LOG2E - log_sum)`; a row with no key has an infinite sum.

    Without `peaks` they are 0. With a bias they are kept apart, as a huge one would swallow the
    sum. PACK heads share a tile, so that decoding reads each key once. `scales` are those of FP8.
    With PARTS, and no SPLIT, each part of the keys gives its own results, as further heads.
    """
    sequence, head, slot = find_work(
        rule.queries, sequences, rule.heads // PACK * PARTS, slots, HELD, PACK, True
    )
    part, head = (head % PARTS).to(tl.int32), head // PARTS
    first, lane = slot * HELD // PACK, tl.arange(0, HELD)
    key_head = head * PACK // rule.group
    if PACK > 1:
        head = head * PACK + (slot * HELD + lane) % PACK
        lane = (slot * HELD + lane) // PACK - first
    here = tile_of(rule.queries, sequence, head, first, lane)
    keys = tile_of(rule.keys, sequence, key_head, 0, tl.arange(0, STEP))
    if (slot < 0) | (first >= here.length) | (keys.length < 0):
        return

    queries, result = (
        load(q, rule.queries, here, True),
        moved(here, part * rule.heads + head, first),
    )
    rows = row_numbers(rule.queries, result, rule.heads * PARTS)
    seeds = 0 if rule.seeds is None else tl.load(rule.seeds + rows, inside(here), 0)
    descale = 1.0 if scales is None else tl.load(scales[0]) * tl.load(scales[1])
    shift = shift_of(rule, here, keys)
    last = tl.minimum((slot * HELD + HELD - 1) // PACK, here.length - 1)
    stream = stream_of(first + shift, last + shift, rule.left, rule.right, keys.length, STEP, SPLIT)
    state = (
        tl.full((HELD,), float("-inf"), tl.float32),
        tl.zeros((HELD,), tl.float32),
        tl.zeros((HELD, v.width), tl.float32),
    )
    if SPLIT:
        for place in range(stream.inner, stream.outer, STEP):
            there = moved(keys, key_head, place)
            state = _step(state, queries, seeds, descale, k, v, rule, here, there, False)
    share = tl.cdiv(stream.edges, PARTS)
    for number in range(part * share, tl.minimum(part * share + share, stream.edges)):
        there = moved(keys, key_head, edge(stream, number, STEP))
        state = _step(state, queries, seeds, descale, k, v, rule, here, there, True)

    peak, total, mixed = state
    if largest is not None:
        tl.store(largest + rows, tl.where(total == total, peak, total), inside(here))
    gain = rule.gain if scales is None else rule.gain * tl.load(scales[2]) / _FP8_GAIN
    if sinks is not None:
        sink = tl.where(part == 0, tl.load(sinks + head).to(tl.float32), float("-inf"))
        new_peak = tl.maximum(peak, sink)
        base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        fade = tl.exp2((peak - base) * LOG2E)
        peak, total, gain = new_peak, total * fade + tl.exp2((sink - base) * LOG2E), gain * fade
    blind = total == 0
    total, peak = tl.where(blind, 1.0, total), tl.where(blind, 0.0, peak)
    store(out, rule.queries, result, mixed * (gain / total)[:, None])
    log_sum = tl.where(blind, float("inf"), tl.log2(total))
    if peaks is None:
        log_sum += peak * LOG2E
    else:
        tl.store(peaks + rows, peak, inside(here))
    tl.store(log_sums + rows, log_sum, inside(here))
