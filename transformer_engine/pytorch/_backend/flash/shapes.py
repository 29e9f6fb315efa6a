"""Tile sizes and compiler options, from the architecture table."""

from __future__ import annotations

from typing import Any

from ....common._arch import Arch
from .ops import Problem

_ROW_BYTES = 256  # the table's tiles are for heads of up to this
_LEAST = 16  # of a matrix instruction


def width_of(size: int) -> int:
    return max(_LEAST, 1 << (size - 1).bit_length())


def _has_grids(problem: Problem) -> bool:
    return problem.bias is not None or problem.hidden is not None


def constants(kernel: str, problem: Problem, arch: Arch, rows: int | None = None) -> dict[str, Any]:
    """For "forward", "queries" or "keys". `rows` is the most that a sequence gives a program."""
    held, step, waves, stages = arch.attention_tiles[kernel]
    size = problem.q.element_size()
    row_bytes = width_of(max(problem.q.shape[3], problem.v.shape[3])) * size
    grids = _has_grids(problem)
    extras = problem.slopes is not None or problem.seeds is not None or problem.softcap > 0
    if row_bytes > _ROW_BYTES or grids or (extras and kernel != "forward"):
        step //= 2
    if row_bytes > _ROW_BYTES:
        stages = min(stages, 2)
    if size == 4:
        held, step, waves, stages = 32, 32 if row_bytes <= _ROW_BYTES else 16, 4, 1
    if rows is not None and rows <= held // 2:
        held, step, waves = _LEAST if rows <= _LEAST else held // 2, min(step, 64), min(waves, 4)
    return {
        "HELD": held,
        "STEP": max(step, _LEAST * (2 if size == 1 else 1)),
        # A second loop, for tiles that need no mask, doubles the code. It pays where all else is cheap.
        "SPLIT": not grids and size < 4 and held > _LEAST,
        "num_warps": waves,
        "num_stages": stages,
    }


def shrunk(constants: dict[str, Any]) -> dict[str, Any] | None:
    """The same grid in less shared memory, if that is possible."""
    if constants["num_stages"] > 1:
        return constants | {"num_stages": min(constants["num_stages"] - 1, 3)}
    return constants | {"STEP": constants["STEP"] // 2} if constants["STEP"] > _LEAST else None


def splits_keys_kernel(problem: Problem) -> bool:
    """Whether dk and dv are too wide to be summed in registers together."""
    return width_of(problem.q.shape[3]) + width_of(problem.v.shape[3]) > 256
