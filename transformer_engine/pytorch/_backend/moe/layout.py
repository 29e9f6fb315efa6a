"""What the ops share with their callers, and how groups of rows lie in memory.

Plain matrices are *tight*: each group follows the last. FP8 matrices are *spread*: each starts
at a multiple of ALIGNMENT rows, with zeros between, so no block of scales holds rows of two groups.
Only the device knows the sizes, so a spread matrix has room for the worst case.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import ops_on
from ..memory import raw_allocator

ALIGNMENT = 128


def room_for(rows: int, groups: int) -> int:
    """The rows of a spread matrix. Those past the last group count as one more group."""
    return (rows + (groups + 1) * (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT


def moved(sizes: Tensor, starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each tight row's group, and its place if the groups began at `starts`.

    Rows past the last group extend it.
    """
    ends, row = sizes.cumsum(0), torch.arange(rows, device=sizes.device)
    group = torch.searchsorted(ends, row, right=True).clamp(max=len(sizes) - 1)
    return group, row + (starts - ends + sizes)[group]


def aligned_starts(sizes: Tensor, alignment: int) -> Tensor:
    padded = sizes + -sizes % alignment
    return padded.cumsum(0) - padded


def upload(numbers: list[int], like: Tensor) -> Tensor:
    """As int64 beside `like`, without waiting for the device."""
    device, count = like.device, len(numbers)
    if like.is_cuda and not torch.compiler.is_compiling():
        raw, dtype = raw_allocator(like), torch.int64
        out = raw((count,), (1,), dtype) if raw else torch.empty(count, dtype=dtype, device=device)
        if type(out) is Tensor and (write := _writer(device)):  # not a fake one
            write(out, numbers)
            return out
    return torch.tensor(numbers, dtype=torch.int64, device=device)


@functools.cache
def _writer(device: torch.device) -> Any:
    """None if the core was not built for this card. Routing needs only Triton."""
    try:
        return ops_on(device).upload
    except RuntimeError:
        return None


class Factors(NamedTuple):
    """What both grouped products read. With one scale for a tensor, each group has its own."""

    a: Tensor
    b: list[Tensor]
    a_scale_inv: Any
    b_scale_inv: Any
    sizes: Tensor  # int64 [groups]
    a_scaling: int
    b_scaling: int
    a_format: int
    b_format: int
    fast: bool


def each(matrices: Sequence[Any]) -> Sequence[Any]:
    """The groups' matrices, which come as a list of them or of their one stack."""
    return matrices[0].unbind() if is_stack(matrices) else matrices


def is_stack(matrices: Sequence[Any]) -> bool:
    return matrices[0] is not None and matrices[0].ndim == 3


SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
TINY = 1e-20  # added to a sum of scores, which may be 0


class Routing(NamedTuple):
    """What the router does."""

    score: str
    over: str  # whose scores are normalized to add up to 1: "all", "chosen" or "none"
    keep_all: bool  # the probabilities of experts that were not chosen stay
    scale: float
    topk: int
    groups: int
    group_topk: int
