"""The router's kernels. A program takes a few tokens, with all their experts."""

from __future__ import annotations

import triton
import triton.language as tl

from .layout import SCORES, TINY

_SOFTMAX = tl.constexpr(SCORES.index("softmax"))
_SIGMOID = tl.constexpr(SCORES.index("sigmoid"))
_TINY = tl.constexpr(TINY)


@triton.jit
def _row_sum(values: tl.tensor, pool: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(pool, values, 0.0), 1)[:, None]


@triton.jit
def _scores(logit: tl.tensor, pool: tl.tensor, SCORE: tl.constexpr) -> tl.tuple:
    """Before they are normalized over `pool`, and their derivatives."""
    if SCORE == _SOFTMAX:
        pooled = tl.where(pool, logit, -float("inf"))
        score = tl.exp(pooled - tl.max(pooled, 1)[:, None])
        slope = score
    else:
        small = tl.exp(-tl.abs(logit))
        sigmoid = tl.where(logit < 0, small, 1.0) / (1 + small)
        if SCORE == _SIGMOID:
            score, slope = sigmoid, small / ((1 + small) * (1 + small))
        else:
            # The logarithm of 1 + small would lose a small one's digits. This series is of atanh.
            z = small / (2 + small)
            series = 2 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z / 7)))
            log1p = tl.where(small < 0.25, series, tl.log(1 + small))
            score = tl.sqrt(tl.where(logit < 0, 0.0, logit) + log1p)
            slope = sigmoid / (2 * tl.maximum(score, _TINY))
    return score, slope


@triton.jit
def _first_best(key: tl.tensor, pool: tl.tensor, label: tl.tensor) -> tl.tensor:
    """Of each row's best in `pool`, those with the least label."""
    best = tl.max(tl.where(pool, key, -float("inf")), 1)[:, None]
    return label == tl.min(tl.where(pool & (key == best), label, 1 << 30), 1)[:, None]


@triton.jit
def _top(key: tl.tensor, pool: tl.tensor, label: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The members of `pool` with the `count` best labels. A NaN ranks first."""
    key, left = tl.where(key == key, key, float("inf")), pool
    for _ in range(count):
        left &= ~_first_best(key, left, label)
    return pool & ~left


@triton.jit
def _tile(
    tokens: tl.tensor, experts: tl.tensor, TOKENS: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tuple:
    """Each value's expert, its place, and whether it exists."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.broadcast_to(tl.arange(0, EXPERTS)[None, :], (TOKENS, EXPERTS))
    return expert, token * experts + expert, (token < tokens) & (expert < experts)


@triton.jit(do_not_specialize=["tokens", "topk", "groups", "group_topk"])
def route_kernel(
    probs: tl.tensor, chosen_out: tl.tensor, logits: tl.tensor, bias: tl.tensor, tokens: tl.tensor,
    experts: tl.tensor, topk: tl.tensor, groups: tl.tensor, group_topk: tl.tensor, scale: tl.tensor,
    SCORE: tl.constexpr, OVER: tl.constexpr, KEEP_ALL: tl.constexpr, GROUPED: tl.constexpr,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """`route`. The constants are the fields of a `Routing`."""
    expert, place, exists = _tile(tokens, experts, TOKENS, EXPERTS)
    logit, real = tl.load(logits + place, exists, other=0.0).to(tl.float32), expert < experts
    key = logit
    if SCORE != _SOFTMAX or OVER == "all":
        key, _ = _scores(logit, real, SCORE)
        if SCORE == _SOFTMAX:
            key /= _row_sum(key, real)
    if bias is not None:
        key += tl.load(bias + expert, real, other=0.0).to(tl.float32)
    allowed = real
    if GROUPED:
        group, merit = expert // (experts // groups), tl.zeros_like(key)
        for number in range(groups):
            best = _top(key, group == number, expert, topk // group_topk)
            merit = tl.where(group == number, _row_sum(key, best), merit)
        allowed = _top(merit, real, group, group_topk)
    chosen = _top(key, allowed, expert, topk)

    pool = real if OVER == "all" else chosen
    score, _ = _scores(logit, pool, SCORE)
    if OVER != "none":
        score /= _row_sum(score, pool) + _TINY
    score = tl.where(real if KEEP_ALL else chosen, score * scale, 0.0)
    tl.store(probs + place, score.to(probs.dtype.element_ty), exists)
    tl.store(chosen_out + place, chosen, exists)


@triton.jit(do_not_specialize=["tokens"])
def route_backward_kernel(
    dlogits: tl.tensor, dprobs: tl.tensor, chosen_in: tl.tensor, logits: tl.tensor,
    tokens: tl.tensor, experts: tl.tensor, scale: tl.tensor,
    SCORE: tl.constexpr, OVER: tl.constexpr, KEEP_ALL: tl.constexpr,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    expert, place, exists = _tile(tokens, experts, TOKENS, EXPERTS)
    logit = tl.load(logits + place, exists, other=0.0).to(tl.float32)
    chosen = tl.load(chosen_in + place, exists, other=1) != 0
    pool = expert < experts if OVER == "all" else chosen & (expert < experts)
    kept = exists if KEEP_ALL else exists & chosen
    grad = tl.load(dprobs + place, kept, other=0.0).to(tl.float32) * scale
    score, slope = _scores(logit, pool, SCORE)
    if OVER != "none":
        total = _row_sum(score, pool) + _TINY
        grad = (grad - _row_sum(grad * score, pool) / total) / total
    grad = tl.where(pool, grad * slope, 0.0)
    tl.store(dlogits + place, grad.to(dlogits.dtype.element_ty), exists)
