"""The stage that holds a dense layer's three products."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding, PartitionSpec

from .._backend import ops
from .._backend.gemm import product
from .._backend.quantized import Forms, Quantized, labelled, scales_labels, static, transposed
from .explicit import Spec, automatic, joined, spec_of
from .quantizers import GRADIENT, INPUT, WEIGHT, Quantizers
from .stages import Shape, Stage, Want, as_dtype, check_array

_FREE = PartitionSpec.UNCONSTRAINED


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Stage):
    """Contracts the input's last `contracted` axes with the kernel's first ones, and adds `bias`.

    The shardings of the input and the kernel hold for their quantized forms. `output_name` is for
    the policies of `jax.checkpoint`.
    """

    kernel: Array
    bias: Array | None = None
    quantizers: Quantizers = Quantizers()
    contracted: int = static(default=1)
    input_sharding: NamedSharding | None = static(default=None)
    kernel_sharding: NamedSharding | None = static(default=None)
    output_sharding: NamedSharding | None = static(default=None)
    output_name: str | None = static(default=None)
    kernel_grad_dtype: Any = static(default=None)

    @property
    def features(self) -> Shape:
        return self.kernel.shape[self.contracted :]

    def output_shape(self, shape: Shape) -> Shape:
        check_array("kernel", self.kernel)
        check_array("bias", self.bias, self.features)
        self.quantizers.check()
        kept = len(shape) - self.contracted
        if kept < 0 or shape[kept:] != self.kernel.shape[: self.contracted]:
            raise ValueError(
                f"The input has shape {list(shape)} and the kernel {list(self.kernel.shape)}, "
                f"expected the input to end in {list(self.kernel.shape[: self.contracted])}."
            )
        return shape[:kept] + self.features

    def output_spec(self, spec: Spec) -> Spec:
        rows = len(spec) - self.contracted
        if self.output_sharding is not None:
            wanted = _entries(self.output_sharding, rows + len(self.features))
            return tuple(None if entry is _FREE else entry for entry in wanted)
        if self.input_sharding is not None:
            spec = _entries(self.input_sharding, len(spec))
        return joined(spec[:rows], spec_of(self.kernel)[self.contracted :])

    def wants_input(self, training: bool) -> Want:
        return self.quantizers.want(INPUT, self.contracted, training)

    def wants_gradient(self, dtype: Any) -> Want:
        request, scale = self.quantizers.want(GRADIENT, len(self.features), True)
        return request._replace(column_sum=self.bias is not None or self._watches(dtype)), scale

    def _watches(self, dtype: Any) -> bool:
        """The cast saturates, which would hide an overflow from a loss scale. The sums show it."""
        return dtype == jnp.float16 and self.quantizers.backward == "fp8"

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        quantizers, width = self.quantizers, len(self.features)
        kernel = self.kernel.astype(dtype) if quantizers.policy is None else self.kernel
        kernel = _laid_out(kernel, self.kernel_sharding)
        w = ops.quantize(kernel, *quantizers.want(WEIGHT, width, training))
        x = _forms_laid_out(x, self.input_sharding, self.contracted)
        a, b = by_rows(x, self.contracted), by_columns(w, width)
        y = product(a, b, dtype, as_dtype(self.bias, dtype), quantizers.fast(0))
        y = _laid_out(y, self.output_sharding)
        if self.output_name is not None:
            y = checkpoint_name(y, self.output_name)

        return ops.quantize(y, *want), kept_for_backward(quantizers, x, w)

    def backward(self, dy: Forms, saved: Any, want: Want, dtype: Any) -> tuple[Forms, Stage]:
        quantizers, width = self.quantizers, len(self.features)
        x, w = (restored(quantizers, forms, dtype) for forms in saved)
        dx = product(by_rows(dy, width), by_rows(w, width), dtype, None, quantizers.fast(1), True)
        # A float32 master weight gets its gradient unrounded.
        grad_dtype = self.kernel_grad_dtype or self.kernel.dtype
        summed_as = jnp.float32 if grad_dtype == jnp.float32 else dtype
        factors = (by_columns(x, self.contracted), by_columns(dy, width))
        dw = product(*factors, summed_as, fast=quantizers.fast(2))
        if self._watches(dtype):
            dx, dw = (grad + (dy.column_sum * 0).sum().astype(grad.dtype) for grad in (dx, dw))
        dx = _laid_out(dx, _at_least(self.input_sharding, dx.ndim))
        grads = replace(
            self,
            kernel=_laid_out(dw.astype(grad_dtype), self.kernel_sharding),
            bias=None if self.bias is None else dy.column_sum.astype(self.bias.dtype),
            quantizers=quantizers.cotangent((x.amax, w.amax, dy.amax)),
        )
        return ops.quantize(dx, *want), grads


def kept_for_backward(
    quantizers: Quantizers, x: Forms, w: Forms, x_by_rows: bool = False
) -> tuple[Forms, Forms]:
    if quantizers.backward == "high_precision":
        return Forms(x.plain), Forms(w.plain)
    if quantizers.backward == "dequantized":
        return quantizers.named((Forms(rowwise=x.rowwise), Forms(columnwise=w.columnwise)))
    x = x._replace(plain=None, rowwise=x.rowwise if x_by_rows else None)
    return quantizers.named((x, w._replace(plain=None, columnwise=None)))


def restored(quantizers: Quantizers, kept: Forms, dtype: Any) -> Forms:
    """As the backward products take it."""
    if quantizers.backward == "fp8":
        return kept
    if kept.plain is not None:
        return Forms(kept.plain.astype(dtype))
    if kept.rowwise is not None:
        return Forms(ops.dequantize(kept.rowwise, dtype))
    return Forms(transposed(ops.dequantize(kept.columnwise, dtype), kept.columnwise.depth))


def by_rows(x: Forms, depth: int) -> Quantized:
    return x.rowwise or Quantized(x.plain, depth=depth)


def by_columns(x: Forms, depth: int) -> Quantized:
    return x.columnwise or Quantized(x.plain, depth=x.plain.ndim - depth, flipped=True)


def _entries(sharding: NamedSharding, rank: int) -> Spec:
    if len(sharding.spec) > rank:
        raise ValueError(f"{sharding.spec} has more entries than its array has axes: {rank}.")
    return (*sharding.spec, *[None] * (rank - len(sharding.spec)))


def permuted(sharding: NamedSharding | None, order: list[int]) -> NamedSharding | None:
    """For its array after `transpose(order)`."""
    if sharding is None:
        return None
    spec = _entries(sharding, len(order))
    return automatic(sharding, [spec[axis] for axis in order])


def _at_least(sharding: NamedSharding | None, rank: int) -> NamedSharding | None:
    """Lets XLA split the other axes too, so that a gathered input's gradient is scattered."""
    if sharding is None:
        return None
    return automatic(sharding, [entry or _FREE for entry in _entries(sharding, rank)])


def _laid_out(x: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None or x is None:
        return x
    return lax.with_sharding_constraint(x, automatic(sharding, _entries(sharding, x.ndim)))


def _quantized_laid_out(x: Quantized | None, sharding: NamedSharding, moved: int) -> Any:
    """`x` has the last `moved` axes of the sharding's array first. Its scales are split alike."""
    if x is None:
        return None
    outer, inner = labelled("r", x.outer), labelled("c", x.inner)
    spec = _entries(sharding, rank := x.data.ndim)
    entries = dict(zip(outer | inner, spec[rank - moved :] + spec[: rank - moved]))
    labels, _ = scales_labels(x.cast.scaling, outer, inner)
    data = _laid_out(x.data, automatic(sharding, [*entries.values()]))
    scales = _laid_out(x.scale_inv, automatic(sharding, [*map(entries.get, labels.split())]))
    return replace(x, data=data, scale_inv=scales)


def _forms_laid_out(x: Forms, sharding: NamedSharding | None, depth: int) -> Forms:
    if sharding is None:
        return x
    return x._replace(
        plain=_laid_out(x.plain, sharding),
        rowwise=_quantized_laid_out(x.rowwise, sharding, 0),
        columnwise=_quantized_laid_out(x.columnwise, sharding, depth),
    )
