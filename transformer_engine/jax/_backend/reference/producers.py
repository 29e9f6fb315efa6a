"""The ops that make a matrix. Each returns the forms that its sink asks for, by name."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ....common._activations import Nonlinearity
from ....common._formats import Scaling
from ....common._op_table import Activation
from ..device import Target
from ..quantized import Request
from .scaling import encode, largest, quantize_blocks, rounded, scale_from_amax

Results = dict[str, Array]
_F32 = jnp.float32


class Sink(NamedTuple):
    target: Target
    request: Request
    scale: Array | None  # for Scaling.TENSOR


def _fill(sink: Sink, values: Array, dtype: jnp.dtype) -> Results:
    cast, scale = sink.request.cast, sink.scale
    if sink.request._replace(depth=1) == Request():
        return {"out": values.astype(dtype)}
    out = rounded(values, dtype)
    x = out.astype(_F32)
    results = {"out": out, "amax": largest(x)[None], "column_sum": x.sum(0)}
    if cast.scaling == Scaling.CURRENT:
        scale = scale_from_amax(results["amax"], cast)
    if scale is not None:
        data = encode(x * scale, cast.format)
        results.update(data=data, data_t=data.T, scale_inv=1 / scale)
    elif cast.scaling != Scaling.NONE:
        results["data"], results["scale_inv"] = quantize_blocks(x, cast)
        results["data_t"], results["scale_inv_t"] = quantize_blocks(x.T, cast)
    return results


def quantize(sink: Sink, x: Array) -> Results:
    return _fill(sink, x, x.dtype)


def norm_forward(
    sink: Sink, eps: float, zero_centered: bool, x: Array, gamma: Array, beta: Array | None = None
) -> Results:
    rows, statistics = x.astype(_F32), {}
    if beta is not None:
        statistics["mean"] = rows.mean(1)
        rows -= statistics["mean"][:, None]
    statistics["rstd"] = lax.rsqrt(jnp.square(rows).mean(1) + eps)
    y = rows * statistics["rstd"][:, None] * (gamma.astype(_F32)[None] + zero_centered)
    return statistics | _fill(sink, y if beta is None else y + beta.astype(_F32)[None], x.dtype)


def norm_backward(
    sink: Sink,
    zero_centered: bool,
    dy: Array,
    x: Array,
    gamma: Array,
    rstd: Array,
    mean: Array | None = None,
    residual: Array | None = None,
) -> Results:
    rows, grad = x.astype(_F32), dy.astype(_F32)
    x_hat = (rows if mean is None else rows - mean[:, None]) * rstd[:, None]
    g = grad * (gamma.astype(_F32)[None] + zero_centered)
    dx = g - x_hat * (g * x_hat).mean(1, keepdims=True)
    if mean is not None:
        dx -= g.mean(1, keepdims=True)
    sums = {"dgamma": (grad * x_hat).sum(0), "dbeta": grad.sum(0)}
    dx *= rstd[:, None]
    if residual is not None:
        dx = rounded(dx, x.dtype).astype(_F32) + residual.astype(_F32)
    return sums | _fill(sink, dx, x.dtype)


_FUNCTIONS = {
    Activation.GELU: lambda x, _: jax.nn.gelu(x),
    Activation.SWISH: lambda x, alpha: x * lax.logistic(alpha * x),
    Activation.RELU: lambda x, _: jax.nn.relu(x),
    Activation.SQUARED_RELU: lambda x, _: jnp.square(jax.nn.relu(x)),
    Activation.SIGMOID: lambda x, _: lax.logistic(x),
}


def _activate(function: Nonlinearity, x: Array) -> Array:
    kind, gated, alpha, limit, offset = function
    a, b = jnp.split(x, 2, axis=1) if gated else (x, x)
    if limit != math.inf:  # not `clip`, whose gradient at the limit is a half
        a = jnp.where(a > limit, limit, a)
        b = jnp.where(b > limit, limit, jnp.where(b < -limit, -limit, b))
    y = _FUNCTIONS[kind](a, alpha)
    return y * (b + offset if offset else b) if gated else y


def activation_forward(sink: Sink, function: Nonlinearity, x: Array) -> Results:
    return _fill(sink, _activate(function, x.astype(_F32)), x.dtype)


def activation_backward(sink: Sink, function: Nonlinearity, dy: Array, x: Array) -> Results:
    _, pull_back = jax.vjp(lambda x: _activate(function, x), x.astype(_F32))
    return _fill(sink, pull_back(dy.astype(_F32))[0], x.dtype)
