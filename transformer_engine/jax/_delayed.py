"""Delayed scaling, whose next state is returned as the gradient of the current one.

JAX adds gradients: over the calls of a shared module, the steps of a scan, microbatches, devices.
So each new history holds a tiny constant, `_MARK`, in slot 0, which is otherwise zero between
steps. The next reader sees from it how many states were summed or averaged, and undoes that.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..common._policy import History
from ..common.recipe import Recipe

_MARK = 2.0**-100
_MOST_SUMMED = 2.0**30


class State(NamedTuple):
    """Of several tensors: float32 [tensors] and [length, tensors]. The newest amaxes are last."""

    scales: jax.Array
    history: jax.Array


@dataclass(frozen=True)
class Rule:
    """How amaxes give scales."""

    settings: History
    fp8_max: tuple[float, ...]  # of each tensor
    recipe: Recipe = field(compare=False)  # for `scaling_factor_compute_algo`

    def scales_for(self, amaxes: jax.Array, fallback: jax.Array) -> jax.Array:
        scales = jnp.float32(self.fp8_max) / amaxes / 2.0**self.settings.margin
        return jnp.where(amaxes > 0, scales.clip(2.0**-126, jnp.finfo(jnp.float32).max), fallback)

    def amaxes_of(self, newest: jax.Array, history: jax.Array) -> jax.Array:
        """A stored history may be longer than the recipe's. Its oldest entries do not count."""
        algorithm = self.settings.amax_algorithm
        older = history[max(len(history) - self.settings.length, 0) + 1 :]
        if callable(algorithm):
            return algorithm(jnp.concatenate([newest[None], older]))
        return (
            newest if algorithm == "most_recent" else jnp.maximum(newest, older.max(0, initial=0))
        )

    def usable(self, state: State) -> State:
        """The stored state, with any scale lowered that would overflow its history's amax.

        That happens after a sum, or after a move to a card whose FP8 has a smaller maximum.
        """
        scales, history = _undo_sum(state)
        is_custom = callable(self.settings.amax_algorithm) or self.settings.scale_algorithm
        if len(history) > 1 and not is_custom:
            largest = self.scales_for(self.amaxes_of(history[-1], history), scales)
            scales = jnp.minimum(scales, largest)
        return State(scales, history)

    def advance(self, state: State, seen: jax.Array) -> State:
        """The next state. An infinite or NaN amax is dropped."""
        old, history = state
        seen = jnp.where(jnp.isfinite(seen), seen, 0)
        amaxes, formula = self.amaxes_of(seen, history), self.settings.scale_algorithm
        if formula is None:
            scales = self.scales_for(amaxes, old)
        else:
            each = zip(amaxes[:, None], old[:, None], self.fp8_max)
            scales = jnp.hstack([formula(*arguments, self.recipe) for arguments in each])
        scales = jnp.where(_is_scale(scales) & (seen > 0), scales, old).astype(jnp.float32)
        rows = jnp.full_like(history[:1], _MARK), history[2:], seen[None]
        return State(scales, jnp.concatenate(rows)[: len(history)])


def _undo_sum(state: State) -> State:
    """The newest amax stays a sum, which bounds the largest of its terms."""
    scales, history = state
    count = history[0] / _MARK
    count = jnp.where((count > 0) & (count < _MOST_SUMMED), count, 1)
    is_newest = jnp.arange(len(history))[:, None] == len(history) - 1
    history /= jnp.where(is_newest, jnp.minimum(count, 1), count)
    scales = jnp.where(_is_scale(scales), scales / count, 1)
    return State(scales, jnp.where(jnp.isfinite(history), history, 0))


def _is_scale(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x) & (x > 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scales_of(rule: Rule, state: State) -> jax.Array:
    """The scales for this step. Given the amaxes as their gradient, it advances the state."""
    return rule.usable(state).scales


def _forward(rule: Rule, state: State) -> tuple[jax.Array, State]:
    state = rule.usable(state)
    return state.scales, state


scales_of.defvjp(_forward, lambda rule, state, amaxes: (rule.advance(state, amaxes),))


@jax.custom_vjp
def fork(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two copies, for two uses. The larger of their amaxes comes back, in place of the sum."""
    return scales, scales


fork.defvjp(lambda scales: (fork(scales), None), lambda _, amaxes: (jnp.maximum(*amaxes),))
