"""Turning FP8 on, and carrying the state of delayed scaling from step to step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import jax
from flax.core import FrozenDict, unfreeze

from ..common._checks import check_choice, switch
from ..common._policy import Policy
from ..common.recipe import DelayedScaling, Recipe
from ._backend.device import target
from ._core import Quantizers
from .sharding import MeshResource, global_shard_guard

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "QuantizerSet",
    "ScalingMode",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]

NVTE_FP8_COLLECTION_NAME = "fp8_metas"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class QuantizerSet:
    """How one product is quantized: an opaque pytree, to be passed to `dense`.

    A module's `generate_quantizer_set` makes one. `QuantizerSet()` quantizes nothing.
    """

    _inner: Quantizers = field(default_factory=Quantizers)

    def __repr__(self) -> str:
        return "QuantizerSet()" if self._inner.policy is None else "QuantizerSet(<FP8>)"


noop_quantizer_set = QuantizerSet()


@dataclass(frozen=True)
class _Setting:
    """Equal for equal recipes, which then share their compiled functions."""

    policy: Policy
    recipe: Recipe = field(compare=False)


# Part of the key of JAX's caches, so that a jitted function is traced again for another recipe.
_SETTING = jax.make_user_context(None)


class ScalingMode(Enum):
    """The kinds of scaling that `is_scaling_mode_supported` is asked about."""

    NO_SCALING = auto()
    DELAYED_TENSOR_SCALING = auto()
    CURRENT_TENSOR_SCALING = auto()
    MXFP8_1D_SCALING = auto()
    NVFP4_1D_SCALING = auto()
    NVFP4_2D_SCALING = auto()


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """Whether it runs on that local device, or else the default one, and if not, why.

    A card with FP8 runs all four FP8 recipes, and the CPU emulates them.
    """
    check_choice("scaling_mode", scaling_mode, list(ScalingMode))
    if gpu_id is not None:
        check_choice("gpu_id", gpu_id, range(jax.local_device_count()))
        with jax.default_device(jax.local_devices()[gpu_id]):
            return is_scaling_mode_supported(scaling_mode)
    if scaling_mode in (ScalingMode.NVFP4_1D_SCALING, ScalingMode.NVFP4_2D_SCALING):
        return False, "This library cannot run NVFP4."
    try:
        reason = "" if scaling_mode is ScalingMode.NO_SCALING else target().arch.why_no_fp8
    except ValueError as error:  # a card that the architecture table lacks
        reason = str(error)
    return not reason, reason


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """`is_scaling_mode_supported`, by default for FP8."""
    return is_scaling_mode_supported(scaling_mode, gpu_id)


def _check_recipe(name: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{name} is {recipe!r}, expected an instance of a class from "
            "transformer_engine.common.recipe."
        )


def _policy_of(name: str, recipe: Recipe) -> Policy:
    """The policy of the argument `name`, if it can run here."""
    _check_recipe(name, recipe)
    if not recipe._policy.is_uniform:
        raise NotImplementedError(f"{name} is a {type(recipe).__name__}, which only PyTorch runs.")
    if recipe._policy.fp8_attention:
        raise NotImplementedError(f"{name} sets fp8_dpa or fp8_mha, but JAX attention has no FP8.")
    available, reason = is_fp8_available()
    if not available:
        raise RuntimeError(reason)
    exact = switch("NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION", False)
    fast = (gemm._is_open or not gemm.use_split_accumulator for gemm in recipe._gemms())
    return recipe._policy.accumulating(tuple(each and not exact for each in fast))


@contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """If `enabled`, run the layers inside with FP8 matrix products, by default `DelayedScaling()`.

    Both `init` and `apply` belong inside. It may be entered around a jitted function or within it.
    With no `mesh_resource`, the current one stays. The setting belongs to the current thread.
    """
    if isinstance(enabled, Recipe):
        raise TypeError("enabled is a recipe, expected a bool. Write autocast(True, recipe).")
    recipe = DelayedScaling(backward_override=None) if recipe is None else recipe
    _check_recipe("recipe", recipe)
    setting = _Setting(_policy_of("recipe", recipe), copy.copy(recipe)) if enabled else None
    with global_shard_guard(mesh_resource), _SETTING(setting):
        yield


def fp8_autocast(
    enabled: bool = False,
    fp8_recipe: Recipe | None = None,
    mesh_resource: MeshResource | None = None,
) -> AbstractContextManager[None]:
    """`autocast`, with the names that its arguments used to have."""
    return autocast(enabled, fp8_recipe, mesh_resource)


def get_global_quantize_recipe() -> Recipe | None:
    """A copy of the recipe of the innermost `autocast`, or None if that is not enabled."""
    setting = _SETTING.value
    return None if setting is None else copy.copy(setting.recipe)


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """The variables `original`, with each collection in `new` replaced whole. Frozen if it was."""
    for name, variables in ("new", new), ("original", original):
        if not isinstance(variables, Mapping):
            raise TypeError(
                f"{name} is a {type(variables).__name__}, expected a dict by collection."
            )
    merged: Any = FrozenDict({**original, **new})
    return merged if isinstance(original, FrozenDict) else unfreeze(merged)
