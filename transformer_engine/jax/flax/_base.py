"""The module that holds scaling state, and FP8 for the products of other people's modules."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import tracers

from ...common._checks import check_size
from ...common._policy import History
from ...common.recipe import Recipe
from .. import _core, _delayed
from .._backend.device import target
from .._mesh import current_mesh
from ..dense import dense
from ..quantize import (
    NVTE_FP8_COLLECTION_NAME,
    QuantizerSet,
    _check_recipe,
    _policy_of,
    get_global_quantize_recipe,
    noop_quantizer_set,
)
from ._parameters import is_differentiated

_ROLES = "x", "kernel", "grad"
_SPARES_BY_TRACER: dict[int, dict[Any, jax.Array]] = {}


class TransformerEngineBase(nn.Module):
    """A module whose matrix products can be quantized."""

    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """The quantizers of one product, under `fp8_recipe` or else the current `autocast`.

        Delayed scaling declares `{x,kernel,grad}{postfix}_scale`, float32 [1], and
        `..._amax_history`, float32 [length], in `variable_collection` or else "fp8_metas". Their
        gradients are their next values. The `n_groups` groups of a grouped product share them.
        `quantization_checkpoint_name` names the saved FP8 operands, for `jax.checkpoint` policies.
        """
        if n_groups is not None:
            check_size("n_groups", n_groups)
        recipe = get_global_quantize_recipe() if fp8_recipe is None else fp8_recipe
        if recipe is None:
            return noop_quantizer_set
        policy, scales = _policy_of("fp8_recipe", recipe), None
        if policy.history is not None:
            collection = variable_collection or NVTE_FP8_COLLECTION_NAME
            scales = _scales(self, collection, postfix, recipe, policy.history)
        return QuantizerSet(_core.Quantizers(policy, scales, quantization_checkpoint_name))


def _scales(
    module: nn.Module, collection: str, postfix: str, recipe: Recipe, settings: History
) -> jax.Array:
    """The three scales. Where it can be arranged, all their uses make one update between them."""
    if not settings.reduce and current_mesh().size > 1:
        raise ValueError("reduce_amax is False, expected True: a mesh shares one scaling state.")
    policy, flavour = recipe._policy, target().arch.fp8
    states = (_state(module, collection, role + postfix, settings.length) for role in _ROLES)
    scales, histories = zip(*states)
    spares, key = _spares(module, scales[0]), (module.path, collection, postfix, policy)
    if key not in spares:
        casts = policy.input, policy.weight, policy.gradient
        maxima = tuple(cast.format.in_flavour(flavour).max for cast in casts)
        state = _delayed.State(
            jnp.concatenate(scales, dtype=jnp.float32), jnp.stack(histories, 1, dtype=jnp.float32)
        )
        spares[key] = _delayed.scales_of(_delayed.Rule(settings, maxima, recipe), state)
    used, spares[key] = _delayed.fork(spares[key])
    return used


def _spares(module: Any, variable: jax.Array) -> dict[Any, jax.Array]:
    """Where copies of scales wait for the next call. They must not outlive their trace."""
    if is_differentiated(variable):  # this reaches over several calls of `apply`
        if id(variable) not in _SPARES_BY_TRACER:
            weakref.finalize(variable, _SPARES_BY_TRACER.pop, id(variable))
        return _SPARES_BY_TRACER.setdefault(id(variable), {})
    if module.scope.trace_level != tracers.current_trace():  # as in a raw `lax.scan`
        return {}
    return vars(module.scope.root).setdefault("_spare_fp8_scales", {})


def _state(module: nn.Module, collection: str, name: str, length: int) -> tuple[jax.Array, ...]:
    """The scale and the history of one tensor."""
    names = f"{name}_scale", f"{name}_amax_history"
    if not (module.has_variable(collection, names[0]) or module.is_mutable_collection(collection)):
        raise ValueError(
            f"The variables lack {'/'.join((collection, *module.path, names[0]))}, which delayed "
            f"scaling needs. Call init under the same recipe, and hand its {collection!r} to apply "
            "and to the variable_axes of any nn.scan or nn.vmap."
        )
    scale = module.variable(collection, names[0], jnp.ones, (1,), jnp.float32).value
    history = module.variable(collection, names[1], jnp.zeros, (length,), jnp.float32).value
    if scale.shape != (1,) or history.ndim != 1:
        raise ValueError(
            f"{' and '.join(names)} have shapes {scale.shape} and {history.shape}, expected (1,) "
            f"and (length,). Give {collection!r} the same variable_axes as 'params'."
        )
    return scale, history


def wrap_function_in_te_state_module(
    f: Callable[..., Any],
    quantization_recipe: Recipe | None,
    name: str | None = None,
    quantization_checkpoint_name: str | None = None,
) -> type[TransformerEngineBase]:
    """A module class whose call is `f(generate_quantizer_set, *args, **kwargs)`.

    `generate_quantizer_set(postfix="", n_groups=None)` gives the quantizers of one product under
    `quantization_recipe`, or under the current `autocast` if that is None. Delayed scaling keeps
    its state in the collection "_overwrite_with_gradient".
    """
    if quantization_recipe is not None:
        _check_recipe("quantization_recipe", quantization_recipe)

    class Wrapper(TransformerEngineBase):
        @nn.compact
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            def generate(postfix: str = "", n_groups: int | None = None) -> QuantizerSet:
                options = quantization_checkpoint_name, quantization_recipe, n_groups
                return self.generate_quantizer_set(postfix, "_overwrite_with_gradient", *options)

            return f(generate, *args, **kwargs)

    # Flax names an instance after its class, so this is part of the paths in a checkpoint.
    Wrapper.__name__ = f"TEWrapper_{name or getattr(f, '__name__', type(f).__name__)}"
    return Wrapper


def make_dot_general_cls(quantization_recipe: Recipe | None) -> type[TransformerEngineBase]:
    """A module class that stands in for `lax.dot_general`, with no batch dimensions.

    Use it as `nn.Dense(features, dot_general_cls=make_dot_general_cls(recipe))`. The recipe decides
    the precision of the product, so `precision` has no effect.
    """

    def dot_general(
        generate: Callable[[], QuantizerSet],
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        contracted, batch = dimension_numbers
        if any(map(len, batch)):
            raise ValueError(f"The batch dimensions are {batch}, expected none. Use jax.vmap.")
        y = dense(lhs, rhs, contracting_dims=contracted, quantizer_set=generate())
        y = y.astype(preferred_element_type or y.dtype)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    return wrap_function_in_te_state_module(dot_general, quantization_recipe)


def make_grouped_dense_cls(
    quantization_recipe: Recipe | None, quantization_checkpoint_name: str | None = None
) -> TransformerEngineBase:
    """A module instance that stands in for `lax.ragged_dot`.

    Its call takes [tokens, inputs], [groups, inputs, outputs] and integer [groups] sizes, and
    returns [tokens, outputs]. `precision` has no effect.
    """

    def ragged_dot(
        generate: Callable[..., QuantizerSet],
        x: jax.Array,
        kernel: jax.Array,
        group_sizes: jax.Array,
        precision: Any = None,
        preferred_element_type: Any = None,
    ) -> jax.Array:
        y = _core.grouped_dense(x, kernel, group_sizes, None, generate()._inner)
        return y.astype(preferred_element_type or y.dtype)

    name = quantization_checkpoint_name
    return wrap_function_in_te_state_module(ragged_dot, quantization_recipe, None, name)()
