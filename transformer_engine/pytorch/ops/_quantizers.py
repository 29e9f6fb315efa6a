"""A recipe's quantizers, for operations whose passes are written in Python."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch

from ...common.recipe import Recipe
from .._backend.device import current_device
from .._scaling import custom
from .._scaling.custom import DelayedScalingRequest, QuantizerRole
from ..tensor import Quantizer
from ..tensor._edges import quantizer_for

TENSOR_TYPES = {"forward": ("input", "weight", "output"), "backward": ("grad_output", "grad_input")}
_CASTS = {"input": 0, "weight": 1, "output": 0, "grad_output": 2, "grad_input": 2}


def made_for(op: Any, recipe: Recipe) -> dict[str, list[Quantizer]]:
    policy, answers = recipe._policy, op._memory.answers
    with torch.inference_mode(False):  # they outlive an evaluation
        made = answers.get(policy) or {mode: _for_pass(op, recipe, mode) for mode in TENSOR_TYPES}
    if policy.factory is not None:
        custom.keep(answers, policy, made)
    return made


def _for_pass(op: Any, recipe: Recipe, mode: str) -> list[Quantizer]:
    count, roles = op.num_quantizers(mode), op.get_quantizer_roles(mode)
    if roles is not None and len(roles) != count:
        raise ValueError(f"{type(op).__name__} has {len(roles)} {mode} roles, expected {count}.")
    pairs = zip(roles or [None] * count, itertools.cycle(TENSOR_TYPES[mode]))
    return [_new(recipe, role or QuantizerRole(), usual) for role, usual in pairs]


def _new(recipe: Recipe, role: QuantizerRole, usual: str) -> Quantizer:
    role, policy = replace(role, tensor_type=role.tensor_type or usual), recipe._policy
    if policy.factory is not None:
        answer = policy.factory.function(role)
        if not isinstance(answer, DelayedScalingRequest):
            custom._rounding(answer, role)  # which refuses what is no quantizer
            return answer
        policy = custom._delayed(answer)
    cast = policy.casts[_CASTS.get(role.tensor_type, _CASTS[usual])]
    quantizer: Any = quantizer_for(cast, current_device())
    quantizer.set_usage(rowwise=True, columnwise=True)
    return quantizer
