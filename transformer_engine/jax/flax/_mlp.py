"""A norm and a two-layer perceptron."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer

from ...common._activations import ACTIVATIONS
from ...common._checks import check_choice, check_finite, check_size
from .._core import Activate, Dense, chain
from ._base import TransformerEngineBase
from ._dense import leading_norm, product
from ._parameters import (
    TRUNCATED_NORMAL,
    Axes,
    dropout,
    drops,
    low_rank_update,
    parameter,
    side_by_side,
)

Function = Callable[[jax.Array], jax.Array]

_FUSED = {
    ("gelu",): "gelu",
    ("silu",): "silu",
    ("relu",): "relu",
    ("quick_gelu",): "qgelu",
    ("squared_relu",): "srelu",
    ("gelu", "linear"): "geglu",
    ("silu", "linear"): "swiglu",
    ("relu", "linear"): "reglu",
    ("quick_gelu", "linear"): "qgeglu",
    ("squared_relu", "linear"): "sreglu",
    ("clamped_silu", "clamped_linear"): "clamped_swiglu",
}
_CLAMPED_PARAMS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


class LayerNormMLP(TransformerEngineBase):
    """A norm, a linear map to `intermediate_dim`, an activation, dropout, and a linear map back.

    The first map makes one part for each of `activations`, and their results are multiplied, so
    ("silu", "linear") is SwiGLU. Each is a function, a name in `jax.nn`, "linear", "quick_gelu" or
    "squared_relu". ("clamped_silu", "clamped_linear") takes `limit`, `alpha` and
    `glu_linear_offset` from `activation_params`.

    Beside the norm's, the parameters are `wi_kernel` [hidden, parts, intermediate], `wi_bias`
    [parts, intermediate], `wo_kernel` [intermediate, hidden] and `wo_bias` [hidden]. The call takes
    [..., hidden], and returns the same shape and dtype, and the norm's result or, unless
    `return_layernorm_output`, None.
    """

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[str | Function] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Iterable[int] | int = -1
    dtype: Dtype = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_1_input_axes: Axes | None = None
    dot_2_input_axes: Axes | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool = False, *, _skip: bool = False
    ) -> tuple[jax.Array, jax.Array | None]:
        check_size("intermediate_dim", self.intermediate_dim)
        names = _ordered(self.activations)
        fused = _fused(names, self.activation_params or {})
        dropping = drops(self, "intermediate_dropout_rate", deterministic)
        x, norm = leading_norm(self, inputs)
        init = self.kernel_init or TRUNCATED_NORMAL
        parts_init = side_by_side(*[init] * len(names))
        parts, hidden = (len(names), self.intermediate_dim), x.shape[-1:]
        up = self._product(1, x, parts_init, (*hidden, *parts))
        down = self._product(2, x, init, (self.intermediate_dim, *hidden))
        joined = self.enable_layernorm and not self.return_layernorm_output
        if fused and joined and self.intermediate_dropout_rate < 1e-3:
            up, down = _with_gradient_scale(up, down), _with_gradient_scale(down, up)
        if fused and not dropping and not self.enable_low_rank_adaptation:
            y, taps = chain(x, *norm, up, fused, down, skip=_skip)
            return y, (taps[0] if taps else x) if self.return_layernorm_output else None

        wide, taps = chain(x, *norm, up)
        normed = taps[0] if taps else x
        if self.enable_low_rank_adaptation:
            wide += low_rank_update(self, "wi_", normed, "dot_1_input_axes", parts, parts_init)
        active = chain(wide, fused)[0] if fused else _composed(names, wide)
        if dropping:
            rate, dims = self.intermediate_dropout_rate, self.intermediate_hidden_dropout_dims
            rng = self.intermediate_dropout_rng_name
            active = dropout(active, rate, dims, "intermediate_hidden_dropout_dims", rng)
        y, _ = chain(active, replace(down, addend=x if _skip else None))
        if self.enable_low_rank_adaptation:
            y += low_rank_update(self, "wo_", active, "dot_2_input_axes", hidden, init)
        return y, normed if self.return_layernorm_output else None

    @nn.nowrap
    def _product(self, n: int, x: jax.Array, init: Initializer, shape: tuple[int, ...]) -> Dense:
        """The first or the second linear map."""
        prefix, bias = ("wi", "wo")[n - 1], None
        kernel = parameter(self, f"{prefix}_kernel", init, shape, f"kernel_axes_{n}")
        if self.use_bias:
            bias = parameter(self, f"{prefix}_bias", self.bias_init, shape[1:], f"bias_axes_{n}")
        fields = f"dot_{n}_input_axes", f"kernel_axes_{n}"
        name = getattr(self, f"ffn{n}_ckpt_name")
        return product(self, x, (kernel, bias), fields, f"_{n - 1}", output_name=name)


def _with_gradient_scale(stage: Dense, other: Dense) -> Dense:
    """Where NVIDIA's layer takes its fused path, `grad_0` is the second map's and `grad_1` the
    first's. Its checkpoints hold them so."""
    own, theirs = stage.quantizers.scales, other.quantizers.scales
    if own is None or theirs is None:
        return stage
    scales = jnp.concatenate([own[:2], theirs[2:]])
    return replace(stage, quantizers=replace(stage.quantizers, scales=scales))


def _ordered(activations: Sequence[str | Function]) -> tuple[Any, ...]:
    """A leading "linear" goes last, and so gets the last part of the kernel, as in NVIDIA's."""
    if isinstance(activations, str) or callable(activations) or not activations:
        raise ValueError(f"activations is {activations!r}, expected a tuple such as ('gelu',).")
    names = tuple(each.lower() if isinstance(each, str) else each for each in activations)
    return names[::-1] if names[0] in ("linear", "clamped_linear") else names


def _fused(names: tuple[Any, ...], params: Mapping[str, float]) -> Activate | None:
    """The stage for these activations, if a kernel has them."""
    name = _FUSED.get(names) if all(isinstance(each, str) for each in names) else None
    if params and name != "clamped_swiglu":
        raise ValueError(f"activation_params is {params}, but {names} takes none.")
    for key, value in params.items():
        check_choice("A key of activation_params", key, _CLAMPED_PARAMS)
        if key != "limit" or value != math.inf:
            check_finite(f"activation_params[{key!r}]", value)
    changes: Any = {_CLAMPED_PARAMS[key]: float(value) for key, value in params.items()}
    return Activate(ACTIVATIONS[name]._replace(**changes)) if name else None


def _composed(names: tuple[Any, ...], wide: jax.Array) -> jax.Array:
    results = (_one(name, wide[..., part : part + 1, :]) for part, name in enumerate(names))
    return functools.reduce(operator.mul, results).astype(wide.dtype)


def _one(name: Any, part: jax.Array) -> jax.Array:
    """Take [..., 1, width] to [..., width]."""
    if name == "linear":
        return part[..., 0, :]
    if isinstance(name, str) and (name,) in _FUSED:
        return chain(part, Activate(ACTIVATIONS[_FUSED[name,]]))[0]
    function = getattr(jax.nn, name, None) if isinstance(name, str) else name
    if not callable(function):
        raise ValueError(
            f"activations has {name!r}, expected a function, a name in jax.nn, 'linear', "
            "'quick_gelu', 'squared_relu', or the pair 'clamped_silu' and 'clamped_linear'."
        )
    return function(part[..., 0, :])
