"""A norm, a linear map, and the two fused."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer

from ...common._checks import check_finite, check_size
from .._core import Dense, Tap, chain
from .._core.stages import is_axis
from ._base import TransformerEngineBase
from ._kernel_gradient import taking_any_gradient
from ._parameters import (
    TRUNCATED_NORMAL,
    Axes,
    Shape,
    as_tuple,
    floating,
    laid_out,
    low_rank_update,
    norm_stage,
    parameter,
    sharding,
)


class LayerNorm(nn.Module):
    """LayerNorm, or with `layernorm_type="rmsnorm"` RMSNorm, over the last axis.

    The parameters `scale` and, for LayerNorm, `ln_bias` are [hidden] in `dtype`. With
    `zero_centered_gamma` the factor is `1 + scale`. The result has the shape and dtype of `x`.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = floating("x", x)
        return chain(x, norm_stage(self, x, "bias"))[0]


class DenseGeneral(TransformerEngineBase):
    """A linear map from the axes `axis` of the input to the axes `features`, which come last.

    The parameters are `kernel`, [*contracted, *features], and `bias`, [*features], in `dtype`. The
    product and the result have the input's dtype. The `*_axes` are logical axis names. Low-rank
    adaptation adds `x @ lora_a_kernel @ lora_b_kernel`, times `alpha / dim` if alpha is given.
    """

    features: Iterable[int] | int
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Dtype = jnp.float32
    input_axes: Axes = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array, *, _addend: jax.Array | None = None) -> jax.Array:
        x = floating("inputs", inputs)
        axes = contracted_axes(self.axis, x)
        last = tuple(range(x.ndim - len(axes), x.ndim))
        axes_field = "input_axes" if axes == last else None
        if axes != last:
            x = jnp.moveaxis(laid_out(self, "input_axes", x), axes, last)
        y, _ = chain(x, replace(_own_product(self, x, len(axes), axes_field), addend=_addend))
        return _with_low_rank(self, y, x, len(axes), axes_field)


class LayerNormDenseGeneral(TransformerEngineBase):
    """`LayerNorm` and then `DenseGeneral`, with their fields and parameters, over the last axis.

    The norm writes FP8 directly. The call takes [..., hidden], and returns [..., *features] divided
    by `depth_scaling`, and the norm's result or, unless `return_layernorm_output`, None.
    """

    features: Iterable[int] | int
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Dtype = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        check_finite("depth_scaling", self.depth_scaling)
        if self.depth_scaling == 0:
            raise ValueError("depth_scaling is 0, expected a divisor or None.")
        x, norm = leading_norm(self, inputs)
        y, taps = chain(x, *norm, _own_product(self, x, 1, "dot_input_axes"))
        normed = taps[0] if taps else x
        y = _with_low_rank(self, y, normed, 1, "dot_input_axes")
        if self.depth_scaling is not None:
            y = (y / self.depth_scaling).astype(y.dtype)
        return y, normed if self.return_layernorm_output else None


def contracted_axes(axis: Iterable[int] | int, x: jax.Array) -> Shape:
    axes = tuple(each % x.ndim for each in as_tuple(axis) if is_axis(each, x.ndim))
    if not axes or len(set(axes)) != len(as_tuple(axis)):
        raise ValueError(f"axis is {axis}, expected distinct axes of inputs of shape {x.shape}.")
    return axes


def leading_norm(module: Any, inputs: jax.Array) -> tuple[jax.Array, list[Any]]:
    """The input, and the stages before the first product. A tap is there if its value is needed."""
    x = floating("inputs", inputs)
    if contracted_axes(module.axis, x) != (x.ndim - 1,):
        raise ValueError(f"axis is {module.axis}, expected -1: a norm is over the last axis.")
    if not module.enable_layernorm:
        return x, []
    tapped = module.return_layernorm_output or module.enable_low_rank_adaptation
    return laid_out(module, "layernorm_input_axes", x), [norm_stage(module, x), *[Tap()] * tapped]


def product(
    module: Any,
    x: jax.Array,
    parameters: tuple[jax.Array, jax.Array | None],
    axes_fields: tuple[str | None, str],
    postfix: str = "",
    contracted: int = 1,
    output_name: str | None = None,
) -> Dense:
    """The stage for a kernel and its bias, on the tokens of `x`.

    The fields hold the logical axes of the product's input and of the kernel.
    """
    name = module.quantization_checkpoint_name
    quantizers = module.generate_quantizer_set(postfix, quantization_checkpoint_name=name)._inner
    kernel, bias = parameters
    shape = (*x.shape[:-contracted], *kernel.shape[:contracted])
    if quantizers.policy and kernel.dtype != x.dtype:
        kernel = taking_any_gradient(kernel)
    return Dense(
        kernel,
        bias,
        quantizers,
        contracted,
        input_sharding=sharding(module, axes_fields[0], shape),
        kernel_sharding=sharding(module, axes_fields[1], kernel.shape),
        kernel_grad_dtype=x.dtype if quantizers.policy else None,
        output_name=output_name,
    )


def _own_product(module: Any, x: jax.Array, contracted: int, input_axes_field: str | None) -> Dense:
    features = as_tuple(module.features)
    for size in features or (features,):
        check_size("features", size)
    shape, init = (*x.shape[-contracted:], *features), module.kernel_init or TRUNCATED_NORMAL
    kernel, bias = parameter(module, "kernel", init, shape, "kernel_axes"), None
    if module.use_bias:
        bias = parameter(module, "bias", module.bias_init, features, "bias_axes")
    fields = input_axes_field, "kernel_axes"
    return product(module, x, (kernel, bias), fields, contracted=contracted)


def _with_low_rank(
    module: Any, y: jax.Array, x: jax.Array, contracted: int, axes_field: str | None
) -> jax.Array:
    if not module.enable_low_rank_adaptation:
        return y
    init = module.kernel_init or TRUNCATED_NORMAL
    return y + low_rank_update(
        module, "", x, axes_field, as_tuple(module.features), init, contracted
    )
