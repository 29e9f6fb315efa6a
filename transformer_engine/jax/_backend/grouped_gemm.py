"""Products for groups of rows whose sizes are on the device."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from ...common._formats import PLAIN, Cast, Scaling, round_up
from . import blaslt, ffi
from .device import Target
from .gemm_routes import described
from .layout import WHOLE
from .partition import Shard, partitioned
from .quantized import Quantized, scales_labels
from .reference.gemm import grouped_gemm, widener
from .reference.scaling import padded

_SCRATCH_ALIGNMENT, _SCALE_STRIDE = 256, 4  # as in csrc/gemm/grouped.cpp


def _serves(target: Target, a: Quantized, operands: dict[str, Any], sizes: list[int]) -> bool:
    """`sizes` are m, n and k if one group has all the rows. It may have any smaller number."""
    ragged, dtype = 2 * operands["a_transposed"], operands["out"].dtype
    for fault in blaslt.known_faults(target):
        named = [shape[ragged] for shape in fault.when.get("mnk", [])]
        counts = (1, *(n for n in named if n < sizes[ragged]), sizes[ragged])
        problems = ((*sizes[:ragged], rows, *sizes[ragged + 1 :]) for rows in counts)
        if any(fault.hits(described(a, problem, dtype, False)) for problem in problems):
            return False
    m, n, k = sizes
    shapes = {"a": (m, k), "b": (n, k), "out": (m, n), "a_scale_inv": (1,), "b_scale_inv": (1,)}
    one = {
        name: ShapeDtypeStruct(shape, operands[name].dtype)
        for name, shape in shapes.items()
        if operands[name] is not None
    }
    return not blaslt.declines(operands | one | {"a_transposed": False, "b_transposed": False})


def _by_library(
    target: Target, a: Quantized, b: Quantized, bounds: Array, dtype: Any, fast: bool, flip: bool
) -> Array | None:
    """Under one scale or none. With `flip`, `b` is a transpose, which need not be made."""
    stacked, scaled = b.data.ndim == 3, a.scale_inv is not None
    step = target.arch.gemm_alignment if scaled else 1
    shape = (len(a.data), *b.data.shape[-2:])
    m, n, k = (round_up(size, step) for size in shape)
    if 0 in shape or shape[0 if stacked else 2] % step:  # a shard's edge may cut a group's tile
        return None
    left, right = padded(a.data, (m, k)), padded(b.data, (*b.data.shape[:-2], n, k))
    flip = not stacked or flip
    operands: dict[str, Any] = blaslt.options(target, a.cast, b.cast, fast) | {
        "a": left if stacked else left.T,
        "b": right.mT if flip else right,
        "a_scale_inv": a.scale_inv,
        "b_scale_inv": b.scale_inv,
        "out": ShapeDtypeStruct((m, n) if stacked else (len(bounds), m, n), dtype),
        "a_transposed": not stacked,
        "b_transposed": flip,
    }
    if not _serves(target, a, operands, [m, n, k]):
        return None
    if scaled and stacked:
        operands["b_scale_inv"] = padded(operands["b_scale_inv"], (len(bounds), _SCALE_STRIDE))
    elif scaled:
        operands["transposes"] = ShapeDtypeStruct(((m + n) * k + _SCRATCH_ALIGNMENT,), jnp.uint8)
    return ffi.call("grouped_gemm", bounds=bounds, **operands)["out"][..., : shape[0], : shape[1]]


def _grouped_product(
    shard: Shard,
    casts: tuple[Cast, Cast],
    dtype: jnp.dtype,
    fast: bool,
    flip: bool,
    a: Array,
    b: Array,
    bounds: Array,
    a_scale_inv: Array | None = None,
    b_scale_inv: Array | None = None,
) -> dict[str, Array]:
    target, stacked = shard.target, b.ndim == 3
    rows = a.shape[0 if stacked else 1]
    if axes := shard.axes(["m"]):
        bounds = (bounds - lax.axis_index(axes) * rows).clip(0, rows)
    left, right = Quantized(a, a_scale_inv, casts[0]), Quantized(b, b_scale_inv, casts[1])
    out = None
    if casts[0].scaling > Scaling.CURRENT and target.native:  # the handler takes no block scales
        widen = widener(target, *casts)
        (a, _), (b, _) = widen(left), (jax.vmap(widen) if stacked else widen)(right)
        wide = dtype if dtype == a.dtype else jnp.dtype(jnp.float32)
        out = _by_library(target, Quantized(a), Quantized(b), bounds, wide, False, False)
    elif blaslt.has_scaling(target, casts[0].scaling):
        out = _by_library(target, left, right, bounds, dtype, fast, flip)
    if out is None:
        out = grouped_gemm(target, left, right, bounds)
    return {"out": out.astype(dtype)}


def grouped_product(
    a: Quantized, b: Quantized, bounds: Array, dtype: jnp.dtype, fast: bool
) -> Array:
    """Group i has the rows from bounds[i, 0] to bounds[i, 1]. In FP8 they are whole blocks.

    a[m, k] and b[groups, n, k], a stack with scales of its own for each group, give [m, n], with
    zeros in the rows of no group. a[k, m] and b[n, m] give [groups, k, n].
    """
    stacked = b.data.ndim == 3
    labels = {"a": "m k", "b": "g n k"} if stacked else {"a": "k m", "b": "n m"}
    arrays: dict[str, Array | None] = {"bounds": bounds}
    whole: list[str] = []
    for name, x in (("a", a), ("b", b)):
        arrays[name] = x.data.mT if x.flipped else x.data
        if x.cast != PLAIN:
            *group, outer, inner = labels[name].split()
            rows, depth = x.data.shape[-2:]
            scales, cut = scales_labels(x.cast.scaling, {outer: rows}, {inner: depth})
            labels[f"{name}_scale_inv"] = " ".join([*group, scales])
            arrays[f"{name}_scale_inv"], whole = x.scale_inv, whole + cut
    labels["bounds"], out = f"g {WHOLE}", {"out": "m n" if stacked else "g k n"}
    static = ((a.cast, b.cast), jnp.dtype(dtype), fast, b.flipped)
    return partitioned(_grouped_product, static, arrays, labels, out, whole, summed=out)["out"]
