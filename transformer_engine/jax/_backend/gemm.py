"""Products of arrays with any axes and any sharding."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from ...common._formats import Cast, Scaling
from ...common._gemm_faults import first_hit
from . import blaslt
from .device import target
from .gemm_routes import Gemm, described, multiply
from .partition import Shard, partitioned
from .quantized import Quantized, labelled, scales_labels, transposed


def _product(
    shard: Shard,
    casts: tuple[Cast, Cast],
    depth: int,
    dtype: jnp.dtype,
    fast: bool,
    a: Array,
    b: Array,
    a_scale_inv: Array | None = None,
    b_scale_inv: Array | None = None,
    bias: Array | None = None,
    addend: Array | None = None,
) -> dict[str, Array]:
    left = Quantized(a, a_scale_inv, casts[0], depth)
    right = Quantized(b, b_scale_inv, casts[1], depth)
    if bias is not None:
        bias = bias.reshape(-1)
        if summed := shard.axes(labelled("k", left.inner)):  # one of the partial sums takes it
            bias = jnp.where(lax.axis_index(summed) == 0, bias, 0)
    if addend is not None:
        addend = addend.reshape(math.prod(left.outer), math.prod(right.outer))
    matrices = (left.as_matrix(), right.as_matrix())
    out = multiply(Gemm(shard.target, *matrices, dtype, fast, bias, addend))
    return {"out": out.reshape(left.outer + right.outer)}


def _plain_product(a: Quantized, b: Quantized, bias: Array | None, dtype: jnp.dtype) -> Array:
    """XLA's own, which it tunes, fuses and shards."""
    summed = (a.summed_axes, b.summed_axes)
    out = lax.dot_general(a.data, b.data, (summed, ((), ())), preferred_element_type=dtype)
    return out if bias is None else out + lax.broadcast(bias, a.outer)


def _suits_xla(a: Quantized, b: Quantized, dtype: jnp.dtype, bias: bool) -> bool:
    """XLA calls the same library, and knows nothing of its faults."""
    if (here := target()).native and not here.gpu:
        return False
    m, n, k = map(math.prod, (a.outer, b.outer, a.inner))
    shards = ((m, n, k), (m, n - 1, k))  # a shard's n need not be round
    known = blaslt.known_faults(here)
    return not any(first_hit(known, described(a, sizes, dtype, bias)) for sizes in shards)


def product(
    a: Quantized,
    b: Quantized,
    dtype: jnp.dtype,
    bias: Array | None = None,
    addend: Array | None = None,
    fast: bool = False,
    backward: bool = False,
) -> Array:
    """[*a.outer, *b.outer] in `dtype`, which the terms have too. `fast` allows fast accumulation.

    An input's gradient, `backward`, is laid out by its consumer, which has the input. If XLA could
    follow a large kernel instead, FSDP's split of that would spread to the activations.
    """
    dtype = jnp.dtype(dtype)
    if a.scale_inv is None and _suits_xla(a, b, dtype, bias is not None):
        y = _plain_product(a, b, bias, dtype)
        return y if addend is None else y + addend
    if a.cast.scaling >= Scaling.MX_1D:
        blaslt.mx_layout(target())  # it compiles, which it could not while XLA partitions
    m, n, k = labelled("m", a.outer), labelled("n", b.outer), labelled("k", a.inner)
    labels, whole = {"bias": " ".join(n), "addend": " ".join([*m, *n])}, []
    arrays = {"bias": bias, "addend": addend}
    for name, x, outer in (("a", a, m), ("b", b, n)):
        arrays[name] = transposed(x.data, len(outer)) if x.flipped else x.data
        labels[name], arrays[f"{name}_scale_inv"] = " ".join([*outer, *k]), x.scale_inv
        labels[f"{name}_scale_inv"], cut = scales_labels(x.cast.scaling, outer, k)
        whole += cut
    static, out = ((a.cast, b.cast), a.depth, dtype, fast), {"out": labels["addend"]}
    loose = n if backward else ()
    return partitioned(_product, static, arrays, labels, out, whole, out, loose=loose)["out"]
