"""A dense layer with a kernel for each group of rows, as in a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from ...common._formats import Scaling, round_up
from .._backend import ops
from .._backend.device import target
from .._backend.grouped_gemm import grouped_product
from .._backend.quantized import Forms, Quantized, Request
from .chain import chain
from .dense_stage import by_columns, by_rows, kept_for_backward, restored
from .explicit import joined, run_automatically, spec_of
from .quantizers import GRADIENT, INPUT, WEIGHT, Quantizers
from .stages import Stage, Want, check_array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GroupedDense(Stage):
    kernel: Array
    bounds: Any
    quantizers: Quantizers

    def wants_input(self, training: bool) -> Want:
        return _without_transpose(*self.quantizers.want(INPUT, 1, training))

    def wants_gradient(self, dtype: Any) -> Want:
        request, scale = _without_transpose(*self.quantizers.want(GRADIENT, 1, True))
        return request._replace(column_sum=self.quantizers.watches(dtype)), scale

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        quantizers = self.quantizers
        kernel = self.kernel.astype(dtype) if quantizers.policy is None else self.kernel
        w = jax.vmap(lambda one: ops.quantize(one, *quantizers.want(WEIGHT, 1, training)))(kernel)
        b = jax.vmap(lambda one: by_columns(one, 1))(w)
        y = grouped_product(by_rows(x, 1), b, self.bounds, dtype, quantizers.fast(0))
        w = w._replace(amax=None if w.amax is None else w.amax.max(0))
        return ops.quantize(y, *want), kept_for_backward(quantizers, x, w, x.columnwise is None)

    def backward(
        self, dy: Forms, saved: Any, want: Want, dtype: Any, extra: Array | None
    ) -> tuple[Forms, Stage]:
        quantizers, (x, w) = self.quantizers, saved
        amaxes = (x.amax, w.amax, dy.amax)
        x = restored(quantizers, x, dtype)
        w = jax.vmap(lambda one: restored(quantizers, one, dtype))(w._replace(amax=None))
        dx = grouped_product(by_rows(dy, 1), by_rows(w, 1), self.bounds, dtype, quantizers.fast(1))
        summed_as = jnp.float32 if self.kernel.dtype == jnp.float32 else dtype
        factors = (_by_columns(x), _by_columns(dy))
        dw = grouped_product(*factors, self.bounds, summed_as, quantizers.fast(2))
        dx, dw = quantizers.marked(dy, dtype, dx, dw)
        grads = _GroupedDense(dw.astype(self.kernel.dtype), None, quantizers.cotangent(amaxes))
        return ops.quantize(dx, *want), grads


def _without_transpose(request: Request, scale: Array | None) -> Want:
    """Under one scale the handler transposes each group's rows itself, to make them dense."""
    return request._replace(columnwise=request.columnwise and _is_blocked(request)), scale


def _is_blocked(request: Request) -> bool:
    return request.cast.scaling > Scaling.CURRENT


def _by_columns(x: Forms) -> Quantized:
    if x.columnwise is None and x.rowwise is not None:
        return replace(x.rowwise, data=x.rowwise.data.T)
    return by_columns(x, 1)


def _bounds(sizes: Array) -> Array:
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    return jnp.stack((ends - sizes, ends), axis=1)


def _group_of_rows(bounds: Array, rows: int) -> Array:
    """The number of groups for a row past the last of them."""
    return jnp.searchsorted(bounds[:, 1], jnp.arange(rows), side="right", method="compare_all")


def _in_whole_blocks(x: Array, kernel: Array, sizes: Array, quantizers: Quantizers) -> Array:
    """Pads each group with zeros, so that no block of scales and no tile holds rows of two."""
    request, _ = quantizers.want(INPUT, 1, True)
    step = request.cast.scaling.block[1] if _is_blocked(request) else target().arch.gemm_alignment
    rows, room = len(x), round_up(len(x) + len(sizes) * (step - 1), step)
    tight, loose = _bounds(sizes), _bounds((sizes + step - 1) // step * step)
    shifts = jnp.append(loose[:, 0] - tight[:, 0], room)  # rows of no group fall off the end
    places = jnp.arange(rows) + shifts[_group_of_rows(tight, rows)]
    spread = jnp.zeros((room, x.shape[1]), x.dtype)
    spread = spread.at[places].set(x, mode="drop", unique_indices=True)
    y, _ = chain(spread, _GroupedDense(kernel, loose, quantizers))
    return y.at[places].get(mode="fill", fill_value=0, unique_indices=True)


def _check(x: Array, kernel: Array, sizes: Array, bias: Array | None) -> None:
    check_array("The input", x)
    check_array("kernel", kernel)
    if x.ndim != 2 or kernel.ndim != 3 or x.shape[1] != kernel.shape[1] or not len(kernel):
        raise ValueError(
            f"The input has shape {list(x.shape)} and the kernel {list(kernel.shape)}, "
            "expected [rows, k] and [groups, k, n]."
        )
    check_array("bias", bias, (len(kernel), kernel.shape[2]))
    if sizes.shape != (len(kernel),) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(
            f"group_sizes is {sizes.dtype}{list(sizes.shape)}, expected {len(kernel)} integers."
        )


def _grouped_dense(
    x: Array, kernel: Array, sizes: Array, bias: Array | None, quantizers: Quantizers, valid: Array
) -> Array:
    if quantizers.policy is None:
        y, _ = chain(x, _GroupedDense(kernel, _bounds(sizes), quantizers))
    else:
        y = _in_whole_blocks(x, kernel, sizes, quantizers)
    if bias is not None:
        # In float32, because the gradient is a sum over rows.
        rows = bias.astype(jnp.float32).at[_group_of_rows(_bounds(sizes), len(x))]
        y += rows.get(mode="fill", fill_value=0).astype(y.dtype)
    return jnp.where(valid, y, jnp.nan)


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    bias: Array | None = None,
    quantizers: Quantizers = Quantizers(),
) -> Array:
    """x[rows, k], kernel[groups, k, n] and bias[groups, n] give [rows, n].

    The first group_sizes[0] rows take the first kernel, and so on. Rows past the last group give
    zeros. Sizes that are negative or exceed the rows are an error, or under `jit` give NaN.
    """
    sizes = jnp.asarray(group_sizes)
    _check(x, kernel, sizes, bias)
    quantizers.check()
    valid = (sizes >= 0).all() & (sizes <= len(x)).all() & (sizes.sum() <= len(x))
    if not isinstance(valid, jax.core.Tracer) and not valid:
        raise ValueError(
            f"group_sizes is {sizes.tolist()}, expected counts that add up to at most {len(x)}."
        )
    arguments = (x, kernel, jnp.where(valid, sizes, 0).astype(jnp.int32), bias, quantizers, valid)
    spec = PartitionSpec(*joined(spec_of(x)[:1], spec_of(kernel)[2:]))
    return run_automatically(_grouped_dense, jax.tree.map(jnp.asarray, arguments), lambda: spec)
