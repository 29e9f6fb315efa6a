"""The ops on matrices, by the core's kernels. The functions match those of `reference`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from ...common._activations import Nonlinearity
from ...common._formats import MX_ONE, Scaling, ceil_div, round_up, scale_shape
from ...common._op_table import norm_teams
from . import ffi
from .quantized import Quantized, scales_shape
from .reference.producers import Results, Sink
from .reference.scaling import padded


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _from_kernel(scales: Array, scaling: Scaling, rows: int, columns: int) -> Array:
    if scaling <= Scaling.CURRENT:
        return scales
    if scaling == Scaling.BLOCK_1D:
        scales = scales.T
    elif scaling == Scaling.MX_2D:
        scales = scales[:: scaling.block[0]]
    down, across = scales_shape(scaling, (rows,), (columns,))
    return scales[:down, :across]


def for_kernel(x: Quantized, shape: tuple[int, int]) -> tuple[Array, Array | None]:
    """A matrix padded to `shape`, and its scales in the layout of the op table."""
    scaling, scales = x.cast.scaling, x.scale_inv
    if scales is not None and scaling > Scaling.CURRENT:
        if scaling == Scaling.BLOCK_1D:
            scales = scales.T
        elif scaling == Scaling.MX_2D:
            scales = scales.repeat(scaling.block[0], axis=0)
        one = MX_ONE if scaling >= Scaling.MX_1D else 1
        scales = padded(scales, scale_shape(scaling, *shape), one)
    return padded(x.data, shape), scales


def _sink_operands(sink: Sink, m: int, n: int, dtype: jnp.dtype) -> dict[str, Any]:
    request, scaling = sink.request, sink.request.cast.scaling
    rows, columns = (round_up(size, sink.target.arch.gemm_alignment) for size in (m, n))
    operands: dict[str, Any] = {**request.cast._asdict(), "scale": sink.scale}
    if request.plain:
        operands["out"] = ShapeDtypeStruct((m, n), dtype)
    scales_dtype = jnp.uint8 if scaling >= Scaling.MX_1D else jnp.float32
    forms = (("", request.rowwise, (rows, columns)), ("_t", request.columnwise, (columns, rows)))
    for suffix, wanted, shape in forms:
        if wanted:
            operands[f"data{suffix}"] = ShapeDtypeStruct(shape, jnp.uint8)
            name = f"scale_inv{suffix}" if scaling > Scaling.CURRENT else "scale_inv"
            operands[name] = ShapeDtypeStruct(scale_shape(scaling, *shape), scales_dtype)
    if scaling == Scaling.CURRENT:
        operands["amax"] = _floats(1)
    elif request.amax:
        operands["amax"] = jnp.zeros(1, jnp.float32)
    if request.column_sum:
        operands |= {"column_sum": _floats(n), "partial_sums": _floats(ceil_div(m, 128), n)}
    return operands


def _produce(op: str, sink: Sink, n: int, x: Array, **operands: Any) -> Results:
    """The result is [m, n]. Where that is not aligned, its padding is cut off again."""
    m, scaling = len(x), sink.request.cast.scaling
    made = ffi.call(op, x=x, **operands, **_sink_operands(sink, m, n, x.dtype))
    for suffix, (rows, columns) in (("", (m, n)), ("_t", (n, m))):
        if (name := f"data{suffix}") in made:
            made[name] = made[name][:rows, :columns]
        if (name := f"scale_inv{suffix}") in made:
            made[name] = _from_kernel(made[name], scaling, rows, columns)
    return made


def quantize(sink: Sink, x: Array) -> Results:
    return _produce("quantize", sink, x.shape[1], x)


def norm_forward(
    sink: Sink, eps: float, zero_centered: bool, x: Array, gamma: Array, beta: Array | None = None
) -> Results:
    m, n = x.shape
    statistics = {"rstd": _floats(m), "mean": None if beta is None else _floats(m)}
    options = {"gamma": gamma, "beta": beta, "eps": eps, "zero_centered": zero_centered}
    return _produce("norm_forward", sink, n, x, **statistics, **options)


def norm_backward(
    sink: Sink, zero_centered: bool, x: Array, mean: Array | None = None, **arrays: Array
) -> Results:
    (m, n), centered = x.shape, mean is not None
    teams = norm_teams(n * x.dtype.itemsize, centered, sink.target.compute_units)
    sums = {"dgamma": _floats(n), "dbeta": _floats(n) if centered else None}
    sums["team_sums"] = _floats(1 + centered, max(min(teams, m), 1), n)
    return _produce(
        "norm_backward", sink, n, x, mean=mean, zero_centered=zero_centered, **arrays, **sums
    )


def activation_forward(sink: Sink, function: Nonlinearity, x: Array) -> Results:
    n = x.shape[1] // (1 + function.gated)
    return _produce("activation_forward", sink, n, x, **function._asdict())


def activation_backward(sink: Sink, function: Nonlinearity, dy: Array, x: Array) -> Results:
    return _produce("activation_backward", sink, x.shape[1], x, dy=dy, **function._asdict())
