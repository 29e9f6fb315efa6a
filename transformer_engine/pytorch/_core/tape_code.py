"""The code of a tape. Its tensors are in one list, and each is dropped after its last use.

Allocations and native launches that follow each other become one call of the core. Their lines stay
as well, for tensors whose layouts are not those that the core has checked:

    def replay(t, ops, checked):
        if not c3(t):
            t[2] = c0(c1, c2)
            ops.quantize(t[0], None, t[2], ...)
            t[0] = None
        t[3] = c4(t[2])
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...common._formats import round_up

# Small tensors that one call both makes and drops share an allocation, which lasts for all of it.
_MOST_CARVED_BYTES = 256 << 10
_ALIGNMENT = 256


class Allocation(NamedTuple):
    place: int
    function: Callable[..., Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return round_up(math.prod(self.shape) * self.dtype.itemsize, _ALIGNMENT)


class Launch(NamedTuple):
    recorded: Any
    places: list[int]


class Line(NamedTuple):
    text: str
    native: Allocation | Launch | None
    places: set[int]  # of the tensors that it mentions


def body_of(
    lines: Sequence[Line], kept: set[int], spare: int, ops: Any, constant: Callable[[Any], str]
) -> Iterator[str]:
    """`kept` are the places of the results, and `spare` one that no line uses."""
    needed, steps = set(kept), []
    for line in reversed(lines):
        steps.append((line, line.places - needed))
        needed |= line.places
    for _, group in itertools.groupby(reversed(steps), lambda step: step[0].native is None):
        own, indent = list(group), ""
        if any(isinstance(line.native, Launch) for line, _ in own):
            yield f"if ops is not {constant(ops)} or not {constant(_joined(own, spare, ops))}(t):"
            indent = "    "
        for line, last_used in own:
            yield indent + line.text
            yield from (f"{indent}t[{place}] = None" for place in last_used)


def _joined(steps: list[tuple[Line, set[int]]], spare: int, ops: Any) -> Any:
    sequence, dropped = ops.Sequence(), set().union(*(last_used for _, last_used in steps))
    made = [line.native for line, _ in steps if isinstance(line.native, Allocation)]
    small = [each for each in made if each.place in dropped and each.bytes <= _MOST_CARVED_BYTES]
    *offsets, size = itertools.accumulate((each.bytes for each in small), initial=0)
    carved = {each.place: offset for each, offset in zip(small, offsets)}
    if carved:
        sequence.allocate(spare, small[0].function, ((size,), (1,), torch.uint8))
    for (_, native, _), last_used in steps:
        if isinstance(native, Launch):
            sequence.launch(*native)
        elif native and native.place in carved:
            sequence.carve(native.place, spare, carved[native.place])
        elif native:
            sequence.allocate(native.place, native.function, native[2:])
        for place in last_used - carved.keys():
            sequence.drop(place)
    if carved:
        sequence.drop(spare)
    return sequence.run
