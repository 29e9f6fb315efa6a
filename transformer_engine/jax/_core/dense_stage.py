"""The stage that holds a dense layer's three products."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from .._backend import ops
from .._backend.gemm import product
from .._backend.quantized import Forms, Quantized, static, transposed
from .constraints import FREE, at_least, entries, forms_laid_out, laid_out
from .explicit import Spec, joined, spec_of
from .quantizers import GRADIENT, INPUT, WEIGHT, Quantizers
from .stages import Shape, Stage, Want, as_dtype, check_array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Stage):
    """Contracts the input's last `contracted` axes with the kernel's first ones, and adds `bias`.

    `addend` has the result's shape and dtype, and is added too.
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
    addend: Array | None = None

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
        check_array("addend", self.addend, shape[:kept] + self.features)
        return shape[:kept] + self.features

    def output_spec(self, spec: Spec) -> Spec:
        rows = len(spec) - self.contracted
        if self.output_sharding is not None:
            wanted = entries(self.output_sharding, rows + len(self.features))
            return tuple(None if entry is FREE else entry for entry in wanted)
        if self.input_sharding is not None:
            spec = entries(self.input_sharding, len(spec))
        return joined(spec[:rows], spec_of(self.kernel)[self.contracted :])

    def wants_input(self, training: bool) -> Want:
        return self.quantizers.want(INPUT, self.contracted, training)

    def wants_gradient(self, dtype: Any) -> Want:
        request, scale = self.quantizers.want(GRADIENT, len(self.features), True)
        summed = self.bias is not None or self.quantizers.watches(dtype)
        plain = request.plain or self.addend is not None
        return request._replace(plain=plain, column_sum=summed), scale

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        quantizers, width = self.quantizers, len(self.features)
        kernel = self.kernel.astype(dtype) if quantizers.policy is None else self.kernel
        kernel = laid_out(kernel, self.kernel_sharding)
        w = ops.quantize(kernel, *quantizers.want(WEIGHT, width, training))
        x = forms_laid_out(x, self.input_sharding, self.contracted)
        a, b = by_rows(x, self.contracted), by_columns(w, width)
        y = product(a, b, dtype, as_dtype(self.bias, dtype), self.addend, quantizers.fast(0))
        y = laid_out(y, self.output_sharding)
        if self.output_name is not None:
            y = checkpoint_name(y, self.output_name)
        return ops.quantize(y, *want), kept_for_backward(quantizers, x, w)

    def backward(
        self, dy: Forms, saved: Any, want: Want, dtype: Any, extra: Array | None
    ) -> tuple[Forms, Stage]:
        quantizers, width = self.quantizers, len(self.features)
        x, w = (restored(quantizers, forms, dtype) for forms in saved)
        factors = (by_rows(dy, width), by_rows(w, width))
        dx = product(*factors, dtype, None, extra, quantizers.fast(1), backward=True)
        # A float32 master weight gets its gradient unrounded.
        grad_dtype = self.kernel_grad_dtype or self.kernel.dtype
        summed_as = jnp.float32 if grad_dtype == jnp.float32 else dtype
        factors = (by_columns(x, self.contracted), by_columns(dy, width))
        dw = product(*factors, summed_as, fast=quantizers.fast(2))
        dx, dw = quantizers.marked(dy, dtype, dx, dw)
        dx = laid_out(dx, at_least(self.input_sharding, dx.ndim))
        grads = replace(
            self,
            kernel=laid_out(dw.astype(grad_dtype), self.kernel_sharding),
            bias=None if self.bias is None else dy.column_sum.astype(self.bias.dtype),
            addend=None if self.addend is None else dy.plain,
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
