"""Weights that are kept only in FP8 or FP4."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast, Fp4Cast
from ...common.recipe import DelayedScaling, Recipe
from .._checks import check_recipe
from ._edges import quantizer_for


class WeightFormat(NamedTuple):
    cast: Cast | Fp4Cast
    keeps_initial_values: bool

    def parameter(self, values: Tensor, requires_grad: bool) -> Any:
        """Per-tensor scales are measured at each write, since a history would lag behind it."""
        quantized = quantizer_for(self.cast, values.device)(values.detach())
        weight: Any = torch.nn.Parameter(quantized, requires_grad)
        self.keep_initial_values(weight, values)
        return weight

    def keep_initial_values(self, weight: Any, values: Tensor) -> None:
        if self.keeps_initial_values and not values.is_meta:
            kept = {"values": values.detach().cpu()}
            weight.get_high_precision_init_val = lambda: kept.get("values")
            weight.clear_high_precision_init_val = kept.clear


class _Local(threading.local):
    format: WeightFormat | None = None


local = _Local()


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Linear layers built inside hold their weights as quantized tensors, in the recipe's format.

    That suits frozen weights, and optimizers with master weights. With
    `preserve_high_precision_init_val`, a weight's `get_high_precision_init_val()` gives its
    unquantized first values, on the CPU, until its `clear_high_precision_init_val()`.
    """
    check_recipe(recipe)
    policy = (recipe or DelayedScaling(backward_override=None))._policy
    if enabled and policy.factory is not None:
        raise NotImplementedError(
            "recipe is a CustomRecipe, which quantized_model_init does not support. Pass the "
            "recipe whose format the weights are to have, or leave them unquantized."
        )
    cast = policy.casts[1]
    outer = local.format
    local.format = WeightFormat(cast, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        local.format = outer
