"""How the build reads its options, the environment variables of docs/environment.md."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping


class PlanError(Exception):
    """The options cannot be met. The message is for the user."""


def words(option: str) -> list[str]:
    """The items of a list option, as people type it."""
    return re.findall(r"[^\s,;]+", os.environ.get(option, "").lower())


def switch(option: str) -> bool | None:
    """An option that is 0 or 1; None if it is not set."""
    value = os.environ.get(option, "")
    if value not in ("", "0", "1"):
        raise PlanError(f"{option} is {value!r}, expected 0 or 1.")
    return value == "1" if value else None


def count(option: str) -> int | None:
    """An option that is a positive number; None if it is not set."""
    value = os.environ.get(option, "").strip()
    if value and not (value.isdecimal() and int(value)):
        raise PlanError(f"{option} is {value!r}, expected a positive whole number.")
    return int(value) if value else None


def warn(message: str) -> None:
    print(message, file=sys.stderr)


def cmake_variables(variables: Mapping[str, object]) -> str:
    """CMake code that sets variables. A list or a tuple becomes one of CMake's lists."""
    lines = []
    for name, value in variables.items():
        items = value if isinstance(value, list | tuple) else [value]
        lines.append(f"set({name} [==[{';'.join(map(str, items))}]==])\n")
    return "".join(lines)
