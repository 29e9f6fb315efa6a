"""Checks of tensors, beside the common checks of options."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..common._checks import check_choice, check_size, divide
from ..common.recipe import Recipe

__all__ = ["FLOATS", "check_choice", "check_recipe", "check_size", "check_tensor", "divide"]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def prepared_input(name: str, x: Any) -> Tensor:
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, expected a tensor.")
        if hasattr(x, "_operand"):  # a quantized tensor
            return x.dequantize()
    return x


def check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(
            f"recipe is {recipe!r}, expected an instance of a class from "
            "transformer_engine.common.recipe."
        )


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor.")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {value.dtype}, expected float32, float16 or bfloat16.")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, expected a dense tensor.")
