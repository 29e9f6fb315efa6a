"""A recipe's quantizers, for operations whose passes are written in Python."""

from __future__ import annotations

import itertools
from typing import Any

from ...common.recipe import Recipe
from .._backend.device import current_device
from ..tensor import Quantizer
from ..tensor._edges import quantizer_for

TENSOR_TYPES = {"forward": ("input", "weight", "output"), "backward": ("grad_output", "grad_input")}


def made_for(op: Any, recipe: Recipe) -> dict[str, list[Quantizer]]:
    return {mode: [_new(recipe, kind) for kind in _kinds(op, mode)] for mode in TENSOR_TYPES}


def _kinds(op: Any, mode: str) -> list[str]:
    count, roles = op.num_quantizers(mode), op.get_quantizer_roles(mode)
    if roles is not None and len(roles) != count:
        raise ValueError(f"{type(op).__name__} has {len(roles)} {mode} roles, expected {count}.")
    named = [getattr(role, "tensor_type", None) for role in roles or [None] * count]
    known = (*TENSOR_TYPES["forward"], *TENSOR_TYPES["backward"])
    usual = itertools.cycle(op._quantized_tensors(mode))
    return [str(kind if kind in known else default) for kind, default in zip(named, usual)]


def _new(recipe: Recipe, kind: str) -> Quantizer:
    policy = recipe._policy
    forward = policy.weight if kind == "weight" else policy.input
    cast = policy.gradient if kind in TENSOR_TYPES["backward"] else forward
    quantizer = quantizer_for(cast, current_device())
    quantizer.set_usage(rowwise=True, columnwise=True)
    return quantizer
