"""Tile sizes and compiler options, from the architecture table."""

from __future__ import annotations

from typing import Any

from ....common._arch import Arch
from .ops import Problem

_LEAST = 16  # of a matrix instruction


def width_of(size: int) -> int:
    return max(_LEAST, 1 << (size - 1).bit_length())


def _width(problem: Problem) -> int:
    return width_of(max(problem.q.shape[-1], problem.v.shape[-1]))


def tiles(problem: Problem, arch: Arch) -> dict[str, list[int]]:
    """By kernel, as in the architecture table."""
    width = _width(problem)
    if problem.q.element_size() == 4:
        tile = [32 if width <= 128 else 16, 32 if width <= 64 else 16, 4, 1]
        return dict.fromkeys(("forward", "queries", "keys", "values")[: 3 + (width > 128)], tile)
    return next(row for widest, row in arch.attention_tiles.items() if width <= int(widest))


def _tile(kernel: str, problem: Problem, arch: Arch) -> list[int]:
    held, step, waves, stages = tiles(problem, arch)[kernel]
    width, size = _width(problem), problem.q.element_size()
    if size == 1:
        step = max(step * (2 if width <= 128 else 1), 32)
    if problem.bias is not None or problem.hidden is not None:  # their tiles need room too
        step, stages = step // (1 if kernel == "forward" and size > 1 else 2), min(stages, 2)
    return [held, max(step, 32 if size == 1 else _LEAST), waves, stages]


def constants(kernel: str, problem: Problem, arch: Arch, rows: int | None = None) -> dict[str, Any]:
    """For a kernel that `tiles` names. `rows` is the most that a sequence has for the tiles."""
    held, step, waves, stages = _tile(kernel, problem, arch)
    if rows is not None and rows <= _LEAST:
        held, waves = _LEAST, min(waves, 4)
    # A second loop, for tiles that need no mask, pays where all else is cheap. It takes registers,
    # which AMD's cards with waves of 32 are short of.
    split = problem.bias is None and problem.hidden is None and problem.q.element_size() < 4
    split = split and not (arch.platform == "hip" and arch.wave_size == 32)
    options = {"num_warps": waves, "num_stages": stages}
    return {"HELD": held, "STEP": step, "SPLIT": split and held > _LEAST, **options}


def shrunk(constants: dict[str, Any]) -> dict[str, Any] | None:
    """The same grid in less shared memory, if that is possible."""
    if constants["num_stages"] > 1:
        return constants | {"num_stages": min(constants["num_stages"] - 1, 3)}
    return constants | {"STEP": constants["STEP"] // 2} if constants["STEP"] > _LEAST else None
