"""Checks of options. An error names the argument, what it was and what was expected."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from numbers import Integral, Real


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        expected = " or ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} is {value!r}, expected {expected}.")


def switch(variable: str, default: bool) -> bool:
    """An environment variable that is 0 or 1."""
    if not (value := os.environ.get(variable)):
        return default
    check_choice(variable, value, ("0", "1"))
    return value == "1"


def check_size(name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, expected a positive integer.")
    if int(value) <= 0:
        raise ValueError(f"{name} is {value}, expected a positive integer.")


def divide(name: str, size: int, by_name: str, by: int) -> int:
    if size % by:
        raise ValueError(f"{name} is {size}, expected a multiple of {by_name}, which is {by}.")
    return size // by


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value}, expected a probability from 0 to 1")


def check_window(name: str, window: object) -> None:
    if window is not None and not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(isinstance(side, int) and side >= -1 for side in window)
    ):
        raise ValueError(f"{name} is {window!r}, expected (left, right), each -1 or a key count")


def check_length(name: str, value: object) -> None:
    """None and arrays pass, as in `check_finite`."""
    if isinstance(value, Real) and not (isinstance(value, Integral) and int(value) >= 0):
        raise ValueError(f"{name} is {value}, expected an integer, zero or more.")


def check_finite(name: str, value: object) -> None:
    """None passes, and so does an array, whose value may not be known yet."""
    if isinstance(value, Real) and not math.isfinite(value):
        raise ValueError(f"{name} is {value}, expected a finite number.")
