"""The numbers of rows in each group, as users give them."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ._backend.moe.layout import upload

Splits = Sequence[int] | Tensor

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_list(name: str, splits: Splits, count: int | None) -> list[int]:
    """Waits for the device, if they are there."""
    try:
        values = splits.tolist() if isinstance(splits, Tensor) else splits
        numbers = [n if isinstance(n, int) else operator.index(n) for n in values]
    except TypeError:
        raise TypeError(f"{name} is {splits!r}, expected a list or a tensor of integers.") from None
    if count is not None and len(numbers) != count:
        raise ValueError(f"{name} has {len(numbers)} entries, expected {count}.")
    if any(n < 0 for n in numbers):
        raise ValueError(f"{name} is {numbers}, expected no negative entry.")
    return numbers


def check_total(name: str, numbers: Sequence[int], rows: int) -> None:
    if sum(numbers) != rows:
        raise ValueError(f"{name} adds up to {sum(numbers)}, but inp has {rows} rows.")


def is_readable(splits: Splits) -> bool:
    """Whether the host can know the values at no cost."""
    return not isinstance(splits, Tensor) or (splits.is_cpu and not torch.compiler.is_compiling())


def unread(name: str, splits: Tensor, count: int | None, device: torch.device) -> Tensor:
    fits = splits.ndim == 1 and (count is None or splits.shape[0] == count)
    if splits.dtype not in INTEGERS or not fits:
        raise ValueError(
            f"{name} is {splits.dtype} {list(splits.shape)}, "
            f"expected {count or 'a vector of'} integers."
        )
    # A copy, since the backward pass needs them and the caller may use the tensor again.
    return splits.to(device, torch.int64, copy=True)


def on_device(name: str, splits: Splits, count: int | None, rows: int, like: Tensor) -> Tensor:
    """int64 [count], beside `like`. Their values are checked unless that would wait for a GPU."""
    if isinstance(splits, Tensor) and not is_readable(splits):
        return unread(name, splits, count, like.device)
    numbers = as_list(name, splits, count)
    check_total(name, numbers, rows)
    return upload(numbers, like)
