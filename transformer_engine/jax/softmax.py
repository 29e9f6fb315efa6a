"""The scaled softmax of attention scores: plain, masked or causal."""

from __future__ import annotations

from enum import Enum
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import PartitionSpec

from ..common._checks import check_finite
from ._attention.call import finite, wide
from ._attention.options import member_of
from ._attention.request import as_floats, over_scores
from ._backend import ffi, manual
from ._backend.device import target
from ._backend.partition import Shard, partitioned
from ._core.explicit import run_automatically, spec_of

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
    check_finite("scale_factor", scale := float(scale_factor))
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
    if softmax_offset is None and _kernels_serve(logits):
        return run_automatically(
            lambda x, mask: _by_kernels(x, mask, scale, causal),
            manual.vary((logits, mask), manual.varying((logits, mask))),
            lambda: PartitionSpec(*spec_of(logits)),
        )
    return _reference(logits, mask, softmax_offset, scale, causal)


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


def _kernels_serve(x: Array) -> bool:
    return target().native and x.size > 0 and x.dtype != jnp.float64


def _forward_shard(
    shard: Shard, scale: float, causal: bool, x: Array, mask: Array | None = None
) -> dict[str, Array]:
    if not shard.target.native:
        return {"out": _reference(x, mask, None, scale, causal)}
    if mask is not None:
        mask = jnp.broadcast_to(mask, (*mask.shape[:3], x.shape[3])).astype(jnp.uint8)
    out = ShapeDtypeStruct(x.shape, x.dtype)
    return ffi.call("softmax_forward", x=x, mask=mask, out=out, scale=scale, causal=causal)


def _backward_shard(shard: Shard, scale: float, dy: Array, y: Array) -> dict[str, Array]:
    if shard.target.native:
        dx = ShapeDtypeStruct(y.shape, y.dtype)
        return ffi.call("softmax_backward", dy=dy, y=y, dx=dx, scale=scale)
    terms = jnp.where(y == 0, 0, y.astype(jnp.float32) * dy)
    return {"dx": ((terms - y * terms.sum(-1, keepdims=True)) * scale).astype(y.dtype)}


def _labels(x: Array | None, causal: bool) -> str:
    """A causal mask has to know each query's index, and an axis that broadcasts is not split."""
    names = ("b", "h", "_" if causal else "q", "_")
    return "" if x is None else " ".join(a if n > 1 else "_" for a, n in zip(names, x.shape))


def _forward(x: Array, mask: Array | None, scale: float, causal: bool) -> tuple[Array, Array]:
    arrays = {"x": x, "mask": mask}
    labels = {name: _labels(array, causal) for name, array in arrays.items()}
    y = partitioned(_forward_shard, (scale, causal), arrays, labels, {"out": labels["x"]})["out"]
    return y, y


def _backward(scale: float, causal: bool, y: Array, dy: Array) -> tuple[Array, None]:
    arrays, text = {"dy": dy, "y": y}, _labels(y, causal)
    labels = dict.fromkeys(arrays, text)
    return partitioned(_backward_shard, (scale,), arrays, labels, {"dx": text})["dx"], None


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _by_kernels(x: Array, mask: Array | None, scale: float, causal: bool) -> Array:
    return _forward(x, mask, scale, causal)[0]


_by_kernels.defvjp(_forward, _backward)
