"""Casts, norms and activations of arrays with any axes and any sharding."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...common._activations import Nonlinearity
from ...common._formats import Cast, Scaling
from . import native, reference
from .layout import WHOLE
from .partition import Shard, partitioned
from .quantized import Forms, Quantized, Request, labelled, scales_labels, scales_shape
from .reference.producers import Results, Sink
from .reference.scaling import decoded, scale_from_amax

_STATISTICS, _SUMS = ("mean", "rstd"), ("column_sum", "dgamma", "dbeta")


def largest_over(amax: Array, axes: Sequence[str]) -> Array:
    """A maximum over devices may drop a NaN; infinity has the same effect on a scale."""
    return lax.pmax(jnp.where(jnp.isnan(amax), jnp.inf, amax), tuple(axes)) if axes else amax


def _produce_shard(
    shard: Shard,
    op: str,
    options: tuple[Any, ...],
    request: Request,
    row_axes: int,
    gate: bool,
    scale: Array | None = None,
    **arrays: Array,
) -> Results:
    """The result has the shape of x, less its first axis after the rows if that is a `gate`."""
    rows, columns = arrays["x"].shape[:row_axes], arrays["x"].shape[row_axes + gate :]
    flat = {
        name: array.reshape(math.prod(rows), math.prod(array.shape[row_axes:]))
        if name in ("x", "dy", "residual")
        else array.reshape(-1)
        for name, array in arrays.items()
    }
    # The norm kernels share out a row's columns, and need at least one.
    function = getattr(native if shard.target.native and all(columns) else reference, op)
    cast = request.cast
    if cast.scaling == Scaling.CURRENT and shard.axes():  # all shards need the same scale
        measure = Sink(shard.target, Request(plain=False, amax=True), None)
        amax = largest_over(function(measure, *options, **flat)["amax"], shard.axes())
        scale = scale_from_amax(amax, cast)
        request = request._replace(cast=cast._replace(scaling=Scaling.TENSOR))
    results = function(Sink(shard.target, request, scale), *options, **flat)
    if request.amax:
        results["amax"] = largest_over(results["amax"], shard.axes())
    shapes = {
        "out": rows + columns,
        "data": rows + columns,
        "data_t": columns + rows,
        "scale_inv": scales_shape(cast.scaling, rows, columns),
        "scale_inv_t": scales_shape(cast.scaling, columns, rows),
        "column_sum": columns,
    } | dict.fromkeys(_STATISTICS, rows)
    return {name: x.reshape(shapes.get(name, x.shape)) for name, x in results.items()}


def _sink_labels(
    request: Request, rows: dict[str, int], columns: dict[str, int]
) -> tuple[dict[str, str], list[str]]:
    """The labels of the forms that are asked for, and the labels that must stay whole."""
    scaling, whole = request.cast.scaling, []
    labels = {"out": " ".join([*rows, *columns])} if request.plain else {}
    forms = (("", request.rowwise, rows, columns), ("_t", request.columnwise, columns, rows))
    for suffix, wanted, outer, inner in forms:
        if wanted:
            labels[f"data{suffix}"] = " ".join([*outer, *inner])
            scales = f"scale_inv{suffix}" if scaling > Scaling.CURRENT else "scale_inv"
            labels[scales], cut = scales_labels(scaling, outer, inner)
            whole += cut
    if request.amax:
        labels["amax"] = WHOLE
    if request.column_sum:
        labels["column_sum"] = " ".join(columns)
    return labels, whole


def _produce(
    op: str,
    options: tuple[Any, ...],
    request: Request,
    scale: Array | None,
    arrays: Mapping[str, Array | None],
    statistics: Sequence[str] = (),
) -> tuple[Forms, Results]:
    x: Any = arrays["x"]
    gate = op == "activation_forward"
    row_axes = x.ndim - request.depth - gate
    rows, columns = labelled("r", x.shape[:row_axes]), labelled("c", x.shape[row_axes + gate :])
    results, whole = _sink_labels(request, rows, columns)
    r, c = " ".join(rows), " ".join(columns)
    labels = {"x": f"{r} {WHOLE * gate} {c}", "dy": f"{r} {c}", "residual": f"{r} {c}"}
    labels["scale"] = WHOLE
    labels |= dict.fromkeys(_STATISTICS, r) | dict.fromkeys(("gamma", "beta", *_SUMS), c)
    if op.startswith("norm"):
        whole += columns
    if op == "activation_backward":  # the gate's axis is the first of the columns
        labels["dy"], whole = f"{r} c1", [*whole, "c0"]
    results |= {name: labels[name] for name in statistics}
    static = (op, options, request, row_axes, gate)
    made = partitioned(
        _produce_shard, static, {**arrays, "scale": scale}, labels, results, whole, _SUMS
    )

    def form(data: str, scales: str, depth: int) -> Quantized | None:
        scale_inv = made.get(scales, made.get("scale_inv"))
        return Quantized(made[data], scale_inv, request.cast, depth) if data in made else None

    rowwise, columnwise = form("data", "", request.depth), form("data_t", "scale_inv_t", row_axes)
    forms = Forms(made.get("out"), rowwise, columnwise, made.get("amax"), made.get("column_sum"))
    return forms, made


def quantize(x: Array, request: Request, scale: Array | None = None) -> Forms:
    if request.cast.scaling == Scaling.NONE:
        rows = tuple(range(x.ndim - request.depth))
        return Forms(x, column_sum=x.sum(rows, jnp.float32) if request.column_sum else None)
    forms, _ = _produce("quantize", (), request._replace(plain=False), scale, {"x": x})
    return forms._replace(plain=x)


def norm_forward(
    x: Array,
    gamma: Array,
    beta: Array | None,
    options: tuple[float, bool],
    request: Request,
    scale: Array | None = None,
) -> tuple[Forms, Array | None, Array]:
    """Over the last axis, with (eps, zero_centered). Also the mean, with `beta`, and rstd."""
    arrays = {"x": x, "gamma": gamma, "beta": beta}
    statistics = ("rstd",) if beta is None else _STATISTICS
    forms, made = _produce("norm_forward", options, request, scale, arrays, statistics)
    return forms, made.get("mean"), made["rstd"]


def norm_backward(
    dy: Array, saved: Mapping[str, Array | None], residual: Array | None, zero_centered: bool
) -> tuple[Array, Array, Array | None]:
    """The gradients of x, plus `residual`, and in float32 of gamma and beta."""
    arrays = {**saved, "dy": dy, "residual": residual}
    sums = ("dgamma",) if saved["mean"] is None else ("dgamma", "dbeta")
    _, made = _produce("norm_backward", (zero_centered,), Request(), None, arrays, sums)
    return made["out"], made["dgamma"], made.get("dbeta")


def activation_forward(
    x: Array, function: Nonlinearity, request: Request, scale: Array | None = None
) -> Forms:
    """[..., 2 if gated else 1, n] to [..., n]. The request's depth is 1."""
    return _produce("activation_forward", (function,), request, scale, {"x": x})[0]


def activation_backward(
    dy: Array, x: Array, function: Nonlinearity, request: Request, scale: Array | None = None
) -> Forms:
    """The request's depth is 2."""
    return _produce("activation_backward", (function,), request, scale, {"x": x, "dy": dy})[0]


def _dequantize_shard(
    _: Shard, cast: Cast, depth: int, dtype: jnp.dtype, data: Array, scale_inv: Array
) -> Results:
    matrix = Quantized(data, scale_inv, cast, depth).as_matrix()
    return {"out": decoded(matrix).astype(dtype).reshape(data.shape)}


def dequantize(x: Quantized, dtype: jnp.dtype) -> Array:
    outer, inner = labelled("r", x.outer), labelled("c", x.inner)
    scales, whole = scales_labels(x.cast.scaling, outer, inner)
    labels = {"data": " ".join([*outer, *inner]), "scale_inv": scales}
    static, arrays = (x.cast, x.depth, dtype), {"data": x.data, "scale_inv": x.scale_inv}
    made = partitioned(_dequantize_shard, static, arrays, labels, {"out": labels["data"]}, whole)
    return made["out"]
