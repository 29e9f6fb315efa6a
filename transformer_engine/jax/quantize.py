"""Turning FP8 on, and carrying the state of delayed scaling from step to step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from flax.core import FrozenDict, unfreeze

from ..common._policy import Policy
from ..common.recipe import DelayedScaling, Recipe
from ._backend.device import target
from ._core import Quantizers
from .sharding import MeshResource, global_shard_guard

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "QuantizerSet",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "is_fp8_available",
    "noop_quantizer_set",
    "update_collections",
]

NVTE_FP8_COLLECTION_NAME = "fp8_metas"

QuantizerSet = Quantizers
noop_quantizer_set = Quantizers()


@dataclass(frozen=True)
class _Setting:
    """Equal for equal recipes, which then share their compiled functions."""

    policy: Policy
    recipe: Recipe = field(compare=False)


# Part of the key of JAX's caches, so that a jitted function is traced again for another recipe.
_SETTING = jax.make_user_context(None)


def is_fp8_available() -> tuple[bool, str]:
    """Whether JAX's default device runs the FP8 recipes, and if not, why. The CPU emulates them."""
    try:
        reason = target().arch.why_no_fp8
    except ValueError as error:  # a card that the architecture table lacks
        reason = str(error)
    return not reason, reason


def _check_recipe(name: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{name} is {recipe!r}, expected an instance of a class from "
            "transformer_engine.common.recipe."
        )


def _policy_of(name: str, recipe: Recipe) -> Policy:
    """The policy of the argument `name`, if it can run here."""
    _check_recipe(name, recipe)
    if recipe._policy.fp8_attention:
        raise NotImplementedError(f"{name} sets fp8_dpa or fp8_mha, but JAX attention has no FP8.")
    available, reason = is_fp8_available()
    if not available:
        raise RuntimeError(reason)
    return recipe._policy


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
    merged = FrozenDict({**original, **new})
    return merged if isinstance(original, FrozenDict) else unfreeze(merged)
