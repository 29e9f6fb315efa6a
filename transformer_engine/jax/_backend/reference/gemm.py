"""Products by XLA, of FP8 that is widened first. On a GPU they serve where BLASLt does not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ....common._formats import Cast, Scaling
from .. import manual
from ..device import Target
from ..quantized import Quantized
from .scaling import decoded, unscaled

_F32 = jnp.dtype(jnp.float32)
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


def gemm(
    target: Target, a: Quantized, b: Quantized, dtype: jnp.dtype, *terms: Array | None
) -> Array:
    """a[m, k] @ b[n, k].T, plus terms that are [n] or [m, n]."""
    (left, a_scale), (right, b_scale) = map(widener(target, a.cast, b.cast), (a, b))
    # Unquantized products follow `jax.default_matmul_precision`.
    precision = None if a.scale_inv is None else lax.Precision.HIGHEST
    product = jnp.matmul(left, right.T, precision=precision, preferred_element_type=_F32)
    if a_scale is not None:
        product *= a_scale[0] * b_scale[0]
    given = (jnp.atleast_2d(term).astype(_F32) for term in terms if term is not None)
    return sum(given, product).astype(dtype)


def grouped_gemm(target: Target, a: Quantized, b: Quantized, bounds: Array) -> Array:
    """In float32. Group i has the rows from bounds[i, 0] to bounds[i, 1], but multiplies them all.

    a[m, k] and b[groups, n, k] give [m, n]. a[k, m] and b[n, m] give [groups, k, n].
    """
    stacked = b.data.ndim == 3
    rows = jnp.arange(a.data.shape[0 if stacked else 1])[None]
    members = (bounds[:, :1] <= rows) & (rows < bounds[:, 1:])

    def over_rows(own: Array) -> Array:
        left, right = (replace(x, data=jnp.where(own[None], x.data, 0)) for x in (a, b))
        return gemm(target, left, right, _F32)

    def fill_rows(out: Array, group: tuple[Array, Quantized]) -> tuple[Array, None]:
        return jnp.where(group[0][:, None], gemm(target, a, group[1], _F32), out), None

    if not stacked:
        return lax.map(over_rows, members)
    zeros = manual.vary(jnp.zeros((len(a.data), b.data.shape[1]), _F32), manual.varying(bounds))
    return lax.scan(fill_rows, zeros, (members, b))[0]
