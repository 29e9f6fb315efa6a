"""What the layers share: parameters with logical axes, norms, low-rank updates and dropout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Initializer
from jax.sharding import NamedSharding, PartitionSpec

from ...common._checks import check_choice, check_finite, check_size
from .._core import Norm
from .._core.stages import is_axis
from .._mesh import constrain, current_mesh, layout
from ..sharding import _spec_of

Axes = Sequence[str | None]
Shape = tuple[int, ...]

TRUNCATED_NORMAL = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def as_tuple(value: Iterable[int] | int) -> Shape:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def floating(name: str, x: Any, least_rank: int = 1) -> jax.Array:
    """The input `name` as an array."""
    if not hasattr(x, "dtype") or not jnp.issubdtype(x.dtype, jnp.floating):
        kind = f"has dtype {x.dtype}" if hasattr(x, "dtype") else f"is a {type(x).__name__}"
        raise TypeError(f"{name} {kind}, expected a floating-point array.")
    if x.ndim < least_rank:
        raise ValueError(f"{name} has shape {x.shape}, expected at least {least_rank} axes.")
    return jnp.asarray(x)


def spec(module: nn.Module, field: str | None, rank: int) -> PartitionSpec:
    """The mesh axes that the logical axes in a field of `module` ask for."""
    return PartitionSpec() if field is None else _spec_of(getattr(module, field), rank, field)


def sharding(module: nn.Module, field: str | None, shape: Shape) -> NamedSharding | None:
    return layout(spec(module, field, len(shape)), shape)


def laid_out(module: nn.Module, field: str, x: jax.Array) -> jax.Array:
    return constrain(x, spec(module, field, x.ndim))


class _Boxed(nn.LogicallyPartitioned):
    """Flax's box for a parameter with logical axes, mended for two places where that one fails."""

    def unbox(self, apply_constraint: bool = True) -> Any:
        """Flax's constraint is only for automatic mesh axes."""
        mesh, value = jax.sharding.get_abstract_mesh(), self.value
        if not mesh.explicit_axes and not mesh.manual_axes:
            return super().unbox(apply_constraint)
        if apply_constraint and isinstance(value, jax.Array) and len(self.names) == value.ndim:
            return constrain(value, _spec_of(self.names, value.ndim, "names"))
        return value

    def to_nnx_metadata(self) -> dict[str, Any]:
        """NNX shards a variable as it makes it, and fails on a name that the mesh cannot place."""
        known = {None, *current_mesh().axis_names, *dict(nn.get_logical_axis_rules())}
        placed = not current_mesh().empty and known.issuperset(self.names)
        return super().to_nnx_metadata() | ({} if placed else {"eager_sharding": False})


def parameter(
    module: Any, name: str, init: Initializer, shape: Shape, axes_field: str | None
) -> jax.Array:
    """A parameter in `module.dtype`, with the logical axes in its field `axes_field`."""
    axes: Axes = (None,) * len(shape)
    if axes_field is not None:
        axes = getattr(module, axes_field) or ()
        sharding(module, axes_field, shape)  # so that an error names the field
    if 0 in shape:  # an initializer would divide by its fan-in
        init = nn.initializers.zeros
    return module.param(name, lambda key: _Boxed(init(key, shape, module.dtype), tuple(axes)))


def side_by_side(*inits: Initializer) -> Initializer:
    """For [inputs, len(inits), outputs]: each part is drawn alone, so that its fan-in is right."""

    def init(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        keys, part = jax.random.split(key, len(inits)), (shape[0], shape[-1])
        return jnp.stack([each(key, part, dtype) for each, key in zip(inits, keys)], 1, dtype=dtype)

    return init


def norm_stage(module: Any, x: jax.Array, bias_prefix: str = "ln_bias") -> Norm:
    """The norm that the fields of `module` describe, over the last axis of `x`."""
    kind = str(module.layernorm_type).lower().strip().replace("-", "").replace("_", "")
    check_choice("layernorm_type", kind, ("layernorm", "rmsnorm"))
    check_finite("epsilon", module.epsilon)
    if not module.epsilon >= 0:
        raise ValueError(f"epsilon is {module.epsilon}, expected zero or more.")
    identity = nn.initializers.zeros if module.zero_centered_gamma else nn.initializers.ones
    gamma = parameter(module, "scale", module.scale_init or identity, x.shape[-1:], "scale_axes")
    beta = None
    if kind == "layernorm":
        init = getattr(module, f"{bias_prefix}_init")
        beta = parameter(module, "ln_bias", init, x.shape[-1:], f"{bias_prefix}_axes")
    return Norm(gamma, beta, float(module.epsilon), bool(module.zero_centered_gamma))


def low_rank_update(
    module: Any,
    prefix: str,
    x: jax.Array,
    axes_field: str | None,
    features: Shape,
    init: Initializer,
    contracted: int = 1,
) -> jax.Array:
    """LoRA's term for a product over the last `contracted` axes of `x`. It is never in FP8."""
    rank, alpha = module.low_rank_adaptation_dim, module.low_rank_adaptation_alpha
    check_size("low_rank_adaptation_dim", rank)
    check_finite("low_rank_adaptation_alpha", alpha)
    down_shape = (*x.shape[x.ndim - contracted :], *features[:-1], rank)
    up_shape = (*features[:-1], rank, features[-1])
    down = parameter(module, f"{prefix}lora_a_kernel", init, down_shape, None)
    up = parameter(module, f"{prefix}lora_b_kernel", nn.initializers.zeros, up_shape, None)
    narrow = jnp.tensordot(x, down.astype(x.dtype), contracted)
    # Left open, a split sequence would reach the wide result, and cost an all-to-all.
    tokens = tuple(spec(module, axes_field, x.ndim))[: x.ndim - contracted]
    narrow = constrain(narrow, PartitionSpec(*tokens))
    update = jnp.einsum("...r,...rf->...f", narrow, up.astype(x.dtype))
    return update if alpha is None else update * (alpha / rank)


def drops(module: nn.Module, rate_field: str, deterministic: bool) -> bool:
    """Whether the dropout whose rate is in that field does anything."""
    rate = getattr(module, rate_field)
    if not 0 <= rate <= 1:
        raise ValueError(f"{rate_field} is {rate}, expected 0 to 1.")
    return rate > 0 and not deterministic


def dropout(x: jax.Array, rate: float, shared: Sequence[int], source: str, rng: str) -> jax.Array:
    """Dropout with one draw along the axes `shared`, which the field `source` gave."""
    if not isinstance(shared, Iterable) or not all(is_axis(axis, x.ndim) for axis in shared):
        raise ValueError(f"{source} is {shared}, expected a tuple of axes of the shape {x.shape}.")
    ones = jnp.ones([1 if {i, i - x.ndim} & {*shared} else n for i, n in enumerate(x.shape)])
    # Not on `x` itself: Flax's dropout fails on an array that is split over explicit mesh axes.
    factors = nn.Dropout(rate, deterministic=False, rng_collection=rng)(ones)
    return jnp.where(factors > 0, x * factors, 0).astype(x.dtype)


def is_differentiated(x: jax.Array) -> bool:
    """Whether the innermost transformation is a gradient in `x`, and not a jit, scan or remat."""
    probe = jax.lax.neg(x) if isinstance(x, jax.core.Tracer) else x
    return type(probe).__name__ in ("JVPTracer", "LinearizeTracer")
