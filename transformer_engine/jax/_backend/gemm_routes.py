"""A product of two matrices: around the library's faults, and by XLA where it does not serve."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ...common._formats import MX_ONE, Scaling, ceil_div, round_up
from ...common._gemm_faults import DECLINE, MX_DEPTH, WIDE_BIAS, Fault, Product, first_hit, pieces
from . import blaslt, reference
from .device import Target
from .quantized import Quantized
from .reference.scaling import padded

_ALL = slice(None)


class Gemm(NamedTuple):
    """a[m, k] @ b[n, k].T + bias + addend. The terms have the result's dtype."""

    target: Target
    a: Quantized
    b: Quantized
    dtype: jnp.dtype
    fast: bool
    bias: Array | None = None
    addend: Array | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.a.data), *self.b.data.shape


def described(a: Quantized, sizes: tuple[int, ...], dtype: jnp.dtype, bias: bool) -> Product:
    """For the table of faults."""
    inputs = str(a.data.dtype) if a.scale_inv is None else a.cast.scaling.family
    m, n, k = sizes
    return Product(m, n, k, inputs, str(dtype), str(dtype) if bias else "none")


def _fault(op: Gemm) -> Fault | None:
    step = 1 if op.a.scale_inv is None else op.target.arch.gemm_alignment
    sizes = tuple(round_up(size, step) for size in op.sizes)
    product = described(op.a, sizes, op.dtype, op.bias is not None)
    return first_hit(blaslt.known_faults(op.target), product)


def multiply(op: Gemm) -> Array:
    if 0 in op.sizes or not op.target.native:
        return _by_xla(op)
    fault = _fault(op)
    if fault is None:
        return _by_library(op)
    return _ROUTES[fault.route](op)


def _by_xla(op: Gemm) -> Array:
    return reference.gemm(op.target, op.a, op.b, op.dtype, op.bias, op.addend)


def _by_library(op: Gemm) -> Array:
    out = blaslt.gemm(*op[:5], bias=op.bias, addend=op.addend)
    if out is None and op.bias is not None:  # such as cuBLASLt's FP8 with a float32 bias
        out = blaslt.gemm(*op[:5], addend=op.addend)
        return _by_xla(op) if out is None else out + op.bias[None].astype(op.dtype)
    return _by_xla(op) if out is None else out


def _widened(op: Gemm) -> Array:
    """XLA calls the same library, so it gets another problem: one in float32."""
    if op.a.scale_inv is not None:
        return _by_xla(op)
    a, b = (Quantized(x.data.astype(jnp.float32)) for x in (op.a, op.b))
    return _by_xla(op._replace(a=a, b=b))


def _part(x: Quantized, rows: slice, depth: slice) -> Quantized:
    scales = x.scale_inv
    if scales is not None and x.cast.scaling > Scaling.CURRENT:
        blocks = (
            part if part is _ALL else slice(part.start // size, ceil_div(part.stop, size))
            for part, size in zip((rows, depth), x.cast.scaling.block)
        )
        scales = scales[tuple(blocks)]
    return Quantized(x.data[rows, depth], scales, x.cast)


def _cut(term: Array | None, *place: Any) -> Array | None:
    return None if term is None else term[place]


def _split(op: Gemm, axis: int) -> Array:
    parts = pieces(op.sizes[axis])
    if not parts:
        return _widened(op)
    if axis == 2:  # the sum stays in float32 until its end, as it does in one GEMM
        summing = op._replace(dtype=jnp.dtype(jnp.float32), bias=None, addend=None)
        factors = ((_part(op.a, _ALL, k), _part(op.b, _ALL, k)) for k in parts)
        terms = [multiply(summing._replace(a=a, b=b)) for a, b in factors]
        terms += [jnp.atleast_2d(term) for term in (op.bias, op.addend) if term is not None]
        return sum(terms[1:], terms[0]).astype(op.dtype)

    def compute(rows: slice, columns: slice) -> Array:
        a, b = _part(op.a, rows, _ALL), _part(op.b, columns, _ALL)
        bias, addend = _cut(op.bias, columns), _cut(op.addend, rows, columns)
        return multiply(op._replace(a=a, b=b, bias=bias, addend=addend))

    return jnp.concatenate([compute(_ALL, p) if axis else compute(p, _ALL) for p in parts], axis)


def _pad_k(op: Gemm) -> Array:
    k = round_up(op.sizes[2], MX_DEPTH)

    def longer(x: Any) -> Quantized:
        scales = padded(x.scale_inv, (len(x.scale_inv), k // x.cast.scaling.block[1]), MX_ONE)
        return replace(x, data=padded(x.data, (len(x.data), k)), scale_inv=scales)

    return multiply(op._replace(a=longer(op.a), b=longer(op.b)))


def _bias_as_addend(op: Any) -> Array:
    """Costs the same as adding it afterwards, and the product is rounded only once."""
    rows = jnp.broadcast_to(op.bias, op.sizes[:2])
    return multiply(op._replace(bias=None, addend=rows if op.addend is None else rows + op.addend))


def _wide_bias(op: Any) -> Array:
    return _by_library(op._replace(bias=op.bias.astype(jnp.float32)))


_ROUTES = {
    "split m": lambda op: _split(op, 0),
    "split n": lambda op: _split(op, 1),
    "split longest": lambda op: _split(op, op.sizes.index(max(op.sizes))),
    "pad k": _pad_k,
    "bias as addend": _bias_as_addend,
    WIDE_BIAS: _wide_bias,
    DECLINE: _widened,
}
