"""Attention for queries that start part of the way through a sequence."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn


class Cache:
    """The keys and values so far, in the collection "cache". The first call sets its size."""

    def __init__(self, module: nn.Module, key: jax.Array, sequence_axis: int) -> None:
        self.is_new = not module.has_variable("cache", "cached_key")
        if not module.is_mutable_collection("cache"):
            raise ValueError(
                "decode is True, but the cache cannot be written. Call init with decode=True on an "
                "input of the greatest length, and then apply with mutable=['cache']."
            )
        self._axis = sequence_axis
        self._keys = module.variable("cache", "cached_key", jnp.zeros, key.shape, key.dtype)
        self._values = module.variable("cache", "cached_value", jnp.zeros, key.shape, key.dtype)
        self._index = module.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
        self.start = self._index.value
        self.progress = Progress(self.start, self._keys.value.shape[sequence_axis])

    def append(self, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Store the new tokens and return the whole cache."""
        shape, axis = self._keys.value.shape, self._axis
        length, count = shape[axis], key.shape[axis]
        if key.shape != (*shape[:axis], min(count, length), *shape[axis + 1 :]):
            raise ValueError(
                f"The new keys have shape {key.shape}, expected the cache's {shape}, "
                f"or shorter along axis {axis}."
            )
        self._fits = self.start + count <= length
        if not isinstance(self._fits, jax.core.Tracer) and not self._fits:
            raise ValueError(
                f"The cache holds {self.start} of {length} tokens: {count} do not fit."
            )
        for variable, new in (self._keys, key), (self._values, value):
            old = variable.value
            new = new.astype(old.dtype)
            variable.value = jax.lax.dynamic_update_slice_in_dim(old, new, self.start, axis)
        self._index.value = self.start + count
        return self._keys.value.astype(key.dtype), self._values.value.astype(key.dtype)

    def unless_full(self, result: jax.Array) -> jax.Array:
        """NaN if the tokens did not fit. A compiled function cannot raise."""
        return jnp.where(self._fits, result, jnp.nan)


def is_causal(mask_type: str | Enum) -> bool:
    return "causal" in str(getattr(mask_type, "name", mask_type)).lower()


class Progress(NamedTuple):
    """The position of the first new token, and the number of positions in the cache."""

    start: jax.Array
    length: int


def rows_from(name: str, table: jax.Array, progress: Progress, count: int) -> jax.Array:
    """The new queries' rows of a mask or bias, unless it has only those, or one row for all."""
    start, length = progress
    if getattr(table, "ndim", None) != 4 or (
        table.shape[2] not in (1, count) and table.shape[2] < length
    ):
        raise ValueError(
            f"{name} is {getattr(table, 'shape', table)}, expected an array of [batch, heads, "
            f"rows, keys] when decoding, with 1 row, or one for each of the {count} new tokens or "
            f"of the cache's {length} positions."
        )
    if table.shape[2] in (1, count):
        return table
    return jax.lax.dynamic_slice_in_dim(table, start, count, 2)


def hidden_keys(
    positions: jax.Array, keys: int, causal: bool, window: tuple[int, int] | None
) -> jax.Array:
    """[queries, keys], true where the query at that position may not look."""
    ahead = jnp.arange(keys) - positions[:, None]
    left, right = window or (-1, -1)
    hidden = (ahead > 0) & causal
    if left >= 0:
        hidden |= ahead < -left
    if right >= 0:
        hidden |= ahead > right
    return hidden
