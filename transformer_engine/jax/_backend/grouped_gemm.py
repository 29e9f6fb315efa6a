"""Products for groups of rows whose sizes are on the device."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...common._formats import Cast, Scaling
from .layout import WHOLE
from .partition import Shard, partitioned
from .quantized import Quantized, scales_labels
from .reference.gemm import grouped_gemm, precision_for, widener


def _grouped_product(
    shard: Shard,
    casts: tuple[Cast, Cast],
    dtype: jnp.dtype,
    fast: bool,
    a: Array,
    b: Array,
    bounds: Array,
    a_scale_inv: Array | None = None,
    b_scale_inv: Array | None = None,
) -> dict[str, Array]:
    stacked = b.ndim == 3
    rows = a.shape[0 if stacked else 1]
    if axes := shard.axes("m"):
        bounds = (bounds - lax.axis_index(axes) * rows).clip(0, rows)
    left, right = Quantized(a, a_scale_inv, casts[0]), Quantized(b, b_scale_inv, casts[1])
    widen = widener(shard.target, *casts)
    a, a_factor = widen(left)
    b, b_factor = (jax.vmap(widen) if stacked else widen)(right)
    out = grouped_gemm(*((a, b) if stacked else (a.T, b.T)), bounds, precision_for(left))
    if a_factor is not None:
        if stacked:
            b_factor = b_factor[group_of_rows(bounds, rows).clip(max=len(b) - 1)]
        out *= a_factor[0] * b_factor.reshape(-1, *[1] * (out.ndim - 1))
    return {"out": out.astype(dtype)}


def group_of_rows(bounds: Array, rows: int) -> Array:
    """The number of groups for a row past the last of them."""
    return jnp.searchsorted(bounds[:, 1], jnp.arange(rows), side="right", method="compare_all")


def grouped_product(
    a: Quantized, b: Quantized, bounds: Array, dtype: jnp.dtype, fast: bool = False
) -> Array:
    """Group i has the rows from bounds[i, 0] to bounds[i, 1]. In FP8 they are whole blocks.

    a[m, k] and b[groups, n, k], a stack with scales of its own for each group, give [m, n], with
    zeros in the rows of no group. a[k, m] and b[n, m] give [groups, k, n].
    """
    stacked = b.data.ndim == 3
    labels = {"a": "m k", "b": "g n k"} if stacked else {"a": "k m", "b": "n m"}
    arrays: dict[str, Array | None] = {"a": a.data, "b": b.data, "bounds": bounds}
    whole: list[str] = []
    for name, x in (("a", a), ("b", b)):
        if x.cast.scaling != Scaling.NONE:
            *group, outer, inner = labels[name].split()
            rows, depth = x.data.shape[-2:]
            scales, cut = scales_labels(x.cast.scaling, {outer: rows}, {inner: depth})
            labels[f"{name}_scale_inv"] = " ".join([*group, scales])
            arrays[f"{name}_scale_inv"], whole = x.scale_inv, whole + cut
    labels["bounds"], out = f"g {WHOLE}", {"out": "m n" if stacked else "g k n"}
    static = ((a.cast, b.cast), jnp.dtype(dtype), fast)
    return partitioned(_grouped_product, static, arrays, labels, out, whole, summed=out)["out"]
