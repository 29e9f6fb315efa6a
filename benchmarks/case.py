"""What a row's builder returns for one contender, in any framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformer_engine.common import recipe

RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}
# Of the worst result or gradient against float32, in the L2 norm. A lost tensor is off by 1.
ONE_OP, BF16_LAYERS, FP8_LAYERS = 0.01, 0.04, 0.25


class Skip(Exception):
    """This machine lacks what the contender needs."""


@dataclass
class Case:
    step: Callable[[], Any]
    expected: Callable[[], Sequence[Any]]  # what the next step must give
    tolerance: float = ONE_OP
    work: dict[str, float] = field(default_factory=dict)  # "bytes", "tokens", "bf16" or "fp8" FLOPs
    read: Callable[[Any], Sequence[Any]] = list  # a step's results, in the form of `expected`
    memory: Callable[[], dict[str, float]] = dict
    repeats: int = 1  # of the work in one step
    seconds: Callable[[Any], float] | None = None  # from the results, if a step times itself


def recipe_of(name: str) -> Any:
    """None for a name that is no recipe's."""
    return getattr(recipe, RECIPES[name])() if name in RECIPES else None
