"""Sequences that are packed end to end, located on the device without synchronization."""

from __future__ import annotations

import torch
from torch import Tensor

FORMATS = ("sbhd", "bshd", "thd")


def free_to_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a GPU or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}; move it")


def check_indices(name: str, value: Tensor, size: int | None, device: torch.device) -> None:
    """Require an integer vector on `device`, of `size` values if that is known."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} is {found}, expected an int32 or int64 tensor")
    if value.ndim != 1 or (size is not None and value.shape[0] != size):
        expected = "one dimension" if size is None else f"[{size}]"
        raise ValueError(f"{name} has shape {list(value.shape)}, expected {expected}")
    check_device(name, value, device)


def check_offsets(
    name: str, offsets: Tensor, batch: int | None, tokens: int, device: torch.device
) -> None:
    """Require the running total of the lengths of `batch` sequences, within `tokens`."""
    check_indices(name, offsets, None if batch is None else batch + 1, device)
    if batch is None and offsets.shape[0] < 2:
        raise ValueError(f"{name} has shape {list(offsets.shape)}, expected [sequences + 1]")
    if free_to_read(offsets):
        values = offsets.tolist()
        if values[0] < 0 or values[-1] > tokens or values != sorted(values):
            raise ValueError(
                f"{name} is {offsets}, expected offsets that rise from 0 to at most {tokens}"
            )


def in_whole_sequence(place: Tensor, chunk: Tensor | int, ranks: int, rank: Tensor | int) -> Tensor:
    """From a place in the two chunks of a sequence that one of its context-parallel ranks holds."""
    return place + torch.where(place < chunk, rank, 2 * ranks - rank - 2) * chunk


def locate(starts: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's sequence, its place in it and whether it is padding, each [tokens].

    `starts` is [sequences + 1] and `lengths` is [sequences]. Padding is given place 0.
    """
    token = torch.arange(tokens, device=starts.device)
    starts = starts.long()
    sequence = torch.searchsorted(starts[1:].contiguous(), token, right=True)
    sequence = sequence.clamp(max=lengths.shape[0] - 1)
    place = token - starts[sequence]
    padding = (place < 0) | (place >= lengths[sequence])
    return sequence, place.masked_fill(padding, 0), padding
