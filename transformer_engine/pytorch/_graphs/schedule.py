"""The order in which passes are warmed up and captured, which is the order of their replays."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS, FINISH = "forward", "backward", "weight_gradients", "finish"


class Schedule(NamedTuple):
    callables: list[int]  # for each sample, the index of its callable
    actions: list[tuple[str, int]]  # what to do, and for which sample


def in_sequence(count: int) -> Schedule:
    """Each callable feeds the next."""
    return pipelined([1, -1], count, count)


def pipelined(order: Sequence[float], layers: int | Sequence[int] | None, count: int) -> Schedule:
    """In `order`, c is the next forward pass of chunk c, -c its next backward pass, and -c - 0.5
    the weight gradients that this left out. Samples go by chunk, then microbatch, then layer."""
    steps = [_parsed(entry) for entry in order]
    chunks, microbatches = _checked_counts(steps, order)
    sizes = _sizes(layers, chunks, count)
    starts = [0, *itertools.accumulate(sizes)]
    callables = [
        index
        for chunk in range(chunks)
        for _ in range(microbatches)
        for index in range(starts[chunk], starts[chunk + 1])
    ]
    actions: list[tuple[str, int]] = []
    done, late = Counter[tuple[str, int]](), {chunk for kind, chunk in steps if kind == WEIGHTS}
    for kind, chunk in steps:
        first = starts[chunk] * microbatches + done[kind, chunk] * sizes[chunk]
        done[kind, chunk] += 1
        samples = range(first, first + sizes[chunk])
        actions += [(kind, i) for i in (samples if kind == FORWARD else reversed(samples))]
        if kind == BACKWARD and chunk not in late:
            actions += [(WEIGHTS, i) for i in reversed(samples)]
        if kind == (WEIGHTS if chunk in late else BACKWARD):
            actions += [(FINISH, i) for i in samples]
    return Schedule(callables, actions)


def _parsed(entry: float) -> tuple[str, int]:
    if isinstance(entry, int | float) and abs(entry) >= 1:
        if entry % 1 == 0:
            return FORWARD if entry > 0 else BACKWARD, int(abs(entry)) - 1
        if entry < 0 and entry % 1 == 0.5:
            return WEIGHTS, int(-entry) - 1
    raise ValueError(f"_order has {entry!r}, expected c, -c or -c - 0.5 for a chunk c from 1 on.")


def _checked_counts(steps: list[tuple[str, int]], order: Sequence[float]) -> tuple[int, int]:
    """The numbers of chunks and of microbatches."""
    done, follows = Counter[tuple[str, int]](), {BACKWARD: FORWARD, WEIGHTS: BACKWARD}
    for place, (kind, chunk) in enumerate(steps):
        done[kind, chunk] += 1
        if kind in follows and done[kind, chunk] > done[follows[kind], chunk]:
            raise ValueError(
                f"_order[{place}] is {order[place]}, but no {follows[kind]} pass of that chunk "
                "is waiting for it."
            )
    chunks = 1 + max((chunk for _, chunk in steps), default=0)
    passes = {done[kind, chunk] for kind in (FORWARD, BACKWARD) for chunk in range(chunks)}
    if len({*passes, *done.values()}) != 1 or not steps:
        raise ValueError(
            f"_order is {list(order)}, expected the same number of each pass for every chunk."
        )
    return chunks, passes.pop()


def _sizes(layers: int | Sequence[int] | None, chunks: int, count: int) -> list[int]:
    layers = count // chunks if layers is None else layers
    sizes = [layers] * chunks if isinstance(layers, int) else list(layers)
    if len(sizes) != chunks or sum(sizes) != count or min(sizes) < 0:
        raise ValueError(
            f"_num_layers_per_chunk comes to {sizes}, expected {chunks} sizes that add up to the "
            f"{count} modules."
        )
    return sizes
