"""One step of inference as the host knows it, and the tensors that tell the device."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Lengths = Mapping[Hashable, int]  # a count of tokens for each sequence, in the batch's order


class Step(NamedTuple):
    """The sizes of a step."""

    sequences: int
    tokens: int  # new ones, in all
    widest: int  # the most new tokens that a sequence has
    longest: int  # the most tokens that a sequence has, old and new
    has_past: bool
    even: bool  # all sequences have the same past and the same new length

    @classmethod
    def of(cls, past: list[int], new: list[int]) -> Step:
        pairs = set(zip(past, new))
        widest, longest = max(new, default=0), max(map(sum, pairs), default=0)
        return cls(len(new), sum(new), widest, longest, any(past), len(pairs) <= 1)


def checked_lengths(step_dict: Lengths) -> dict[Hashable, int]:
    if not isinstance(step_dict, Mapping):
        raise TypeError(
            f"step_dict is a {type(step_dict).__name__}, "
            "expected a dict from each sequence's id to its count of new tokens"
        )
    lengths = {}
    for name, count in step_dict.items():
        if isinstance(name, Tensor):  # it is hashed by its address, so no later step would find it
            raise TypeError("step_dict has a tensor for a sequence's id; convert it with tolist()")
        try:
            lengths[name] = operator.index(count)
        except TypeError:
            raise TypeError(f"step_dict[{name!r}] is {count!r}, expected an integer") from None
        if lengths[name] < 0:
            raise ValueError(f"step_dict[{name!r}] is {count}, expected 0 or more tokens")
    return lengths


def on_host(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def new_tokens(past: list[int], new: list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Number a step's tokens, and give each one's row, place in the step and position."""
    counts = on_host(new)
    row = torch.repeat_interleave(counts)
    token = torch.arange(len(row), device="cpu")
    place = token - (counts.cumsum(0) - counts)[row]
    return token, row, place, on_host(past)[row] + place


def is_capturing(device: torch.device) -> bool:
    if torch.compiler.is_compiling() or device.type != "cuda":
        return False
    return torch.cuda.is_current_stream_capturing()


def may_be_replayed(device: torch.device) -> bool:
    """Whether this call is becoming a graph, which later steps of other lengths will run."""
    return torch.compiler.is_compiling() or is_capturing(device)


def fixed_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """State that is only ever changed in place, in or out of inference mode."""
    if torch.compiler.is_compiling():
        return torch.zeros(shape, dtype=dtype, device=device)
    with torch.inference_mode(False):
        zeros = torch.zeros(shape, dtype=dtype, device=device)
    # What torch._dynamo.mark_static_address does, without the slow import of the compiler.
    vars(zeros)["_dynamo_static_input_type"] = "unguarded"
    return zeros


def moved(state: Tensor, device: torch.device) -> Tensor:
    return fixed_zeros(state.shape, state.dtype, device).copy_(state)


def move_attributes(owner: object, device: torch.device) -> None:
    for name, value in list(vars(owner).items()):
        if isinstance(value, Tensor):
            setattr(owner, name, moved(value, device))


def upload(state: Tensor, values: Tensor) -> Tensor:
    """Copy from the host without waiting, which a GPU does only from pinned memory."""
    return state.copy_(values.pin_memory() if state.is_cuda else values, non_blocking=True)
