"""Recomputation, random numbers and collectives for parallel training."""

from ._checkpoint import (
    activation_recompute_forward,
    checkpoint,
    in_fp8_activation_recompute_phase,
    is_fp8_activation_recompute_enabled,
)
from ._first_dim import gather_along_first_dim, reduce_scatter_along_first_dim
from ._rng import CudaRNGStatesTracker, get_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "activation_recompute_forward",
    "checkpoint",
    "gather_along_first_dim",
    "get_all_rng_states",
    "in_fp8_activation_recompute_phase",
    "is_fp8_activation_recompute_enabled",
    "reduce_scatter_along_first_dim",
]
