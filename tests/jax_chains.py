"""The chain that the JAX tests of numerics and of sharding run."""

import jax
import numpy as np
from jax_fixtures import jit, normal

from transformer_engine.common._activations import ACTIVATIONS
from transformer_engine.jax._core import Activate, Dense, Norm, Quantizers, chain

SWIGLU = Activate(ACTIVATIONS["swiglu"])


def quantizers(recipe, scales):
    return Quantizers(recipe and recipe._policy, scales)


def scales_for(recipe):
    """Of both products, which share them."""
    return np.ones(3, np.float32) if recipe and recipe.delayed() else None


def mlp(recipe, x, gamma, beta, w1, b1, w2, b2, scales, first=None, second=None, skip=False):
    """`first` and `second` are options of the two Dense stages."""
    chosen = quantizers(recipe, scales)
    up, down = Dense(w1, b1, chosen, **first or {}), Dense(w2, b2, chosen, **second or {})
    return chain(x, Norm(gamma, beta), up, SWIGLU, down, skip=skip)[0]


def mlp_arguments(recipe, tokens, hidden, width):
    norm = normal(1, hidden), normal(2, hidden)
    up = normal(3, hidden, 2, width) / hidden**0.5, normal(4, 2, width)
    down = normal(5, width, hidden) / width**0.5, normal(6, hidden)
    return normal(0, *tokens, hidden), *norm, *up, *down, scales_for(recipe)


def results(function, **options):
    """Compiled to return its output, and then the gradient of each argument."""

    def run(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        # Adding to y gives the gradient the sharding that explicit mesh axes ask for.
        return y, *pull_back(y * 0 + normal(9, *y.shape).astype(y.dtype))

    return jit(run, **options)
