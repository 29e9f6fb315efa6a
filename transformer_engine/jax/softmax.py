"""The scaled softmax of attention scores: plain, masked or causal."""

from __future__ import annotations

from enum import Enum

import jax.numpy as jnp
from jax import Array, lax

from ._attention.call import finite, wide
from ._attention.options import member_of
from ._attention.request import as_floats, over_scores

__all__ = ["SoftmaxFusionType", "softmax"]


class SoftmaxFusionType(Enum):
    """What is hidden: nothing, what a mask says, or for query i the keys after i."""

    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


def softmax(
    logits: Array,
    mask: Array | None = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
    *,
    softmax_offset: Array | None = None,
) -> Array:
    """The softmax of `scale_factor · logits`, [b, h, sq, skv], over its last axis and in its dtype.

    `mask` has that shape, with 1 for any of its sizes, and hides where it is not zero. It applies
    under every type. A row that is all hidden gives zeros. `softmax_offset`, [1, h or 1, 1, 1], is
    one more logit in each row, which is not scaled and not returned.
    """
    kind = member_of(SoftmaxFusionType, "softmax_fusion_type", softmax_fusion_type)
    if (logits := as_floats("logits", logits)).ndim != 4:
        raise ValueError(
            f"logits has shape {list(logits.shape)}, expected [batch, heads, queries, keys]."
        )
    if mask is not None:
        mask = over_scores("mask", mask, logits.shape) != 0
    elif kind == SoftmaxFusionType.SCALED_MASKED:
        raise ValueError("softmax_fusion_type SCALED_MASKED needs a mask.")
    if softmax_offset is not None:
        softmax_offset = over_scores("softmax_offset", softmax_offset, (1, logits.shape[1], 1, 1))
    causal = kind == SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED
    return _reference(logits, mask, softmax_offset, float(scale_factor), causal)


def _reference(
    x: Array, mask: Array | None, sink: Array | None, scale: float, causal: bool
) -> Array:
    logits = x.astype(wide(x.dtype)) * scale
    if mask is not None:
        logits = jnp.where(mask, -jnp.inf, logits)
    if causal:
        logits = jnp.where(jnp.tri(x.shape[2], x.shape[3], dtype=bool), logits, -jnp.inf)
    peak = logits.max(-1, keepdims=True, initial=-jnp.inf)
    peak = lax.stop_gradient(finite(peak if sink is None else jnp.maximum(peak, sink)))
    powers = jnp.exp(logits - peak)
    total = powers.sum(-1, keepdims=True) + (0 if sink is None else jnp.exp(sink - peak))
    return (powers / jnp.where(total == 0, 1, total)).astype(x.dtype)
