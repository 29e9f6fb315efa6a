"""Products by XLA, of FP8 that is widened first. On a GPU they serve where BLASLt does not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ....common._formats import Cast, Scaling
from ..device import Target
from ..quantized import Quantized
from .scaling import decoded, unscaled

Widen = Callable[[Quantized], tuple[Array, Any]]


def widener(target: Target, *casts: Cast) -> Widen:
    """Gives a factor's values as floats, with no rounding, and a scale that they still need."""
    exact = all(cast.scaling.family != "block" or cast.power_of_two for cast in casts)
    dtype = jnp.bfloat16 if exact and target.gpu else jnp.float32

    def widen(x: Quantized) -> tuple[Array, Any]:
        if x.cast.scaling > Scaling.CURRENT:
            return decoded(x).astype(dtype), None
        return (x.data, None) if x.scale_inv is None else (unscaled(x).astype(dtype), x.scale_inv)

    return widen


def precision_for(x: Quantized) -> lax.Precision | None:
    """Unquantized products follow `jax.default_matmul_precision`."""
    return None if x.scale_inv is None else lax.Precision.HIGHEST


def gemm(target: Target, a: Quantized, b: Quantized, bias: Array | None, dtype: jnp.dtype) -> Array:
    """a[m, k] @ b[n, k].T + bias."""
    (left, a_scale), (right, b_scale) = map(widener(target, a.cast, b.cast), (a, b))
    product = jnp.matmul(left, right.T, precision=precision_for(a), preferred_element_type="f4")
    if a_scale is not None:
        product *= a_scale[0] * b_scale[0]
    return (product if bias is None else product + bias.astype("f4")[None]).astype(dtype)


def grouped_gemm(a: Array, b: Array, bounds: Array, precision: lax.Precision | None) -> Array:
    """In float32. Group i has the rows from bounds[i, 0] to bounds[i, 1], and they adjoin.

    a[m, k] and b[groups, n, k] give [m, n]. a[m, k] and b[m, n] give [groups, k, n].
    """
    sizes, first, last = bounds[:, 1] - bounds[:, 0], bounds[0, 0], bounds[-1, 1]
    used = jnp.arange(a.shape[0])[:, None] < last - first

    def from_first(x: Array) -> Array:
        return jnp.where(used, jnp.roll(x, -first, axis=0), 0)

    options: Any = {"precision": precision, "preferred_element_type": jnp.float32}
    if b.ndim == 3:
        return jnp.roll(lax.ragged_dot(from_first(a), b.mT, sizes, **options), first, axis=0)
    over_rows = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return lax.ragged_dot_general(from_first(a), from_first(b), sizes, over_rows, **options)
