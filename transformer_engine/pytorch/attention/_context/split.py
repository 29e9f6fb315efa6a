"""Which tokens of each sequence a rank holds.

A balanced split cuts each sequence into two chunks for each rank, and gives a rank one from the
front and one from the back, so that all have the same work under a causal mask. The other kind
cuts the whole token dimension into one chunk for each rank.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._request import Side
from .._sequences import in_whole_sequence, locate


class Split(NamedTuple):
    ranks: int
    rank: int
    balanced: bool

    @property
    def chunks(self) -> int:
        return self.ranks * (2 if self.balanced else 1)

    def chunks_of(self, rank: int) -> tuple[int, ...]:
        return (rank, self.chunks - 1 - rank) if self.balanced else (rank,)


def _local(
    starts: Tensor | None, tokens: int, ranks: int, device: torch.device
) -> tuple[Tensor | int, Tensor, Tensor | int]:
    """For each token of a rank: where its sequence starts there, its place, and a chunk's length.

    Tokens before the first packed sequence, or after the last, count as one more sequence.
    """
    if starts is None:
        return 0, torch.arange(tokens, device=device), tokens // 2
    bounds = torch.cat((starts.new_zeros(1), starts // ranks, starts.new_full((1,), tokens)))
    rooms = bounds.diff()
    sequence, place, _ = locate(bounds, rooms, tokens)
    return bounds[sequence], place, rooms[sequence] // 2


def held(split: Split, starts: Tensor | None, tokens: int, device: torch.device) -> Tensor:
    """[tokens], the index in the whole of each token of this rank. `starts` is for "thd"."""
    if not split.balanced:
        return torch.arange(tokens, device=device) + split.rank * tokens
    start, place, chunk = _local(starts, tokens, split.ranks, device)
    return start * split.ranks + in_whole_sequence(place, chunk, split.ranks, split.rank)


def held_by_all(ranks: int, starts: Tensor | None, tokens: int, device: torch.device) -> Tensor:
    """[ranks * tokens], as `held` for one rank of a balanced split after another."""
    start, place, chunk = _local(starts, tokens, ranks, device)
    rank = torch.arange(ranks, device=device)[:, None]
    return (start * ranks + in_whole_sequence(place, chunk, ranks, rank)).flatten()


def front_chunks_first(ranks: int, starts: Tensor, tokens: int) -> Tensor:
    """[tokens], an order of a rank's packed tokens in which each half is one chunk number."""
    _, place, chunk = _local(starts, tokens, ranks, starts.device)
    return (place >= chunk).to(torch.uint8).argsort(stable=True)


def chunk_tables(
    split: Split, side: Side, width: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Where each chunk begins in each sequence, [chunks, sequences or 1], and the chunks' spans.

    A chunk is `width` tokens, after `front_chunks_first`. Spans are as the flash kernels take them.
    """
    number = torch.arange(split.chunks, device=device)[:, None]
    room: Tensor | int
    if side.starts is None:
        starts, room, first = torch.zeros_like(number), width, number * width
    elif split.balanced:
        bounds = side.starts // split.chunks
        starts, room, first = bounds[:-1], bounds.diff(), number * bounds.diff()
    else:
        bounds = side.starts - number * width
        inside = bounds.clamp(0, width)
        starts, room, first = inside[:, :-1], inside.diff(), (-bounds[:, :-1]).clamp(min=0)
    if side.offsets is None:
        return first, None
    lengths = (side.offsets.diff() - first).clamp(min=0).clamp(max=room)
    return first, torch.stack(torch.broadcast_tensors(starts, lengths), -1).int()


def is_sound(split: Split, side: Side, tokens: int) -> Tensor:
    """Whether the offsets fit `tokens` in all, and the split. The host does not wait for it."""
    assert side.offsets is not None
    lengths = side.offsets.diff()
    if side.starts is None:
        return (lengths == lengths.clamp(0, tokens)).all()
    starts = side.starts
    sound = [starts == starts.clamp(0, tokens), lengths >= 0, lengths <= starts.diff()]
    if side.longest is not None:
        sound.append(lengths <= side.longest)
    if split.balanced:
        sound.append(starts % split.chunks == 0)
    return torch.cat(sound).all()
