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
    """Of one tensor: float32 [1] and [length]. The newest amax is the last."""

    scale: jax.Array
    history: jax.Array


@dataclass(frozen=True)
class Rule:
    """How the amaxes of one tensor give its scale."""

    settings: History
    fp8_max: float
    recipe: Recipe = field(compare=False)  # for `scaling_factor_compute_algo`

    def scale_for(self, amax: jax.Array, fallback: jax.Array) -> jax.Array:
        scale = self.fp8_max / amax / 2.0**self.settings.margin
        return jnp.where(amax > 0, scale.clip(2.0**-126, jnp.finfo(jnp.float32).max), fallback)

    def amax_of(self, newest: jax.Array, history: jax.Array) -> jax.Array:
        """A stored history may be longer than the recipe's. Its oldest entries do not count."""
        algorithm, older = self.settings.amax_algorithm, history[1:]
        window = jnp.concatenate([newest, older[max(len(history) - self.settings.length, 0) :]])
        if callable(algorithm):
            return jnp.reshape(algorithm(window[:, None]), 1)
        return newest if algorithm == "most_recent" else window.max(keepdims=True)

    def scale_to_use(self, state: State) -> jax.Array:
        """The stored scale, lowered if it would overflow the history's amax.

        That happens after a sum, or after a move to a card whose FP8 has a smaller maximum.
        """
        scale, history = settle(state)
        if len(history) == 1 or self.settings.scale_algorithm:
            return scale
        if callable(self.settings.amax_algorithm):
            return scale
        return jnp.minimum(scale, self.scale_for(self.amax_of(history[-1:], history), scale))

    def advance(self, state: State, seen: jax.Array) -> State:
        """The next state. An infinite or NaN amax is dropped."""
        old, history = self.scale_to_use(state), settle(state).history
        seen = jnp.where(jnp.isfinite(seen), seen, 0)
        amax, formula = self.amax_of(seen, history), self.settings.scale_algorithm
        if formula is None:
            scale = self.scale_for(amax, old)
        else:
            scale = jnp.reshape(formula(amax, old, self.fp8_max, self.recipe), 1)
        scale = jnp.where(_usable(scale) & (seen > 0), scale, old)
        history = jnp.concatenate([history[1:], seen]).at[0].set(_MARK)
        return State(scale.astype(state.scale.dtype), history.astype(state.history.dtype))


def settle(state: State) -> State:
    """Undo a sum of states. The newest amax stays a sum, which bounds the largest of its terms."""
    scale, history = (part.astype(jnp.float32) for part in state)
    count = history[0] / _MARK
    count = jnp.where((count > 0) & (count < _MOST_SUMMED), count, 1)
    is_newest = jnp.arange(len(history)) == max(len(history) - 1, 1)
    history = history / jnp.where(is_newest, jnp.minimum(count, 1), count)
    return State(jnp.where(_usable(scale), scale / count, 1), jnp.nan_to_num(history, posinf=0))


def _usable(scale: jax.Array) -> jax.Array:
    return jnp.isfinite(scale) & (scale > 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scales_of(rules: tuple[Rule, ...], states: tuple[State, ...]) -> jax.Array:
    """A float32 scale for each state. Given their amaxes as its gradient, it advances them."""
    return jnp.concatenate([rule.scale_to_use(state) for rule, state in zip(rules, states)])


def _advance(
    rules: tuple[Rule, ...], states: tuple[State, ...], amaxes: jax.Array
) -> tuple[tuple[State, ...]]:
    return (tuple(map(Rule.advance, rules, states, amaxes[:, None])),)


scales_of.defvjp(lambda rules, states: (scales_of(rules, states), states), _advance)


@jax.custom_vjp
def fork(scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two copies, for two uses. The larger of their amaxes comes back, in place of the sum."""
    return scales, scales


fork.defvjp(lambda scales: (fork(scales), None), lambda _, amaxes: (jnp.maximum(*amaxes),))
