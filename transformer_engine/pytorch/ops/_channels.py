"""Channels, which carry an operation's extra output to the extra inputs of later ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class Channels(NamedTuple):
    """An operation's bindings, by the index of the extra tensor."""

    inputs: dict[int, str]
    outputs: dict[int, tuple[str, bool]]  # and whether the caller gets it too


NO_CHANNELS = Channels({}, {})


def check_binding(op: Any, side: str, index: int, channel: object) -> None:
    count = getattr(op, f"num_extra_{side}s")
    if index not in range(count):
        raise IndexError(f"index is {index!r}, but {type(op).__name__} has {count} extra {side}s.")
    if channel is not None and not (isinstance(channel, str) and channel):
        raise ValueError(f"channel is {channel!r}, expected a name or None.")


def rebound(bindings: dict[int, Any], index: int, value: Any) -> dict[int, Any]:
    return {key: each for key, each in {**bindings, index: value}.items() if each is not None}


def count_checked(ops: Sequence[Any]) -> int:
    """The extra inputs that channels give. Each must have one writer, which comes earlier."""
    written, count = set(), 0
    for op in ops:
        inputs, outputs = op._channels or NO_CHANNELS
        for name in inputs.values():
            if name not in written:
                raise ValueError(
                    f"{type(op).__name__} reads the channel {name!r}, expected one that an earlier "
                    "operation of the same Sequential writes."
                )
        for name, _ in outputs.values():
            if name in written:
                raise ValueError(f"The channel {name!r} is written twice, expected once.")
            written.add(name)
        count += len(inputs)
    return count


class Router:
    """Hands out the extra tensors of one call. Unless `routed`, all are the caller's."""

    def __init__(self, given: list[Any], routed: bool) -> None:
        self._given, self._routed = given, routed
        self._written: dict[str, Any] = {}

    def _bindings(self, op: Any) -> Channels:
        return op._channels if self._routed and op._channels else NO_CHANNELS

    def connects(self, ops: Sequence[Any]) -> bool:
        """Whether, of the operations that are next, one waits for another."""
        read = (name for op in ops for name in self._bindings(op).inputs.values())
        return any(name not in self._written for name in read)

    def inputs_of(self, op: Any) -> list[Any]:
        bound = self._bindings(op).inputs
        return [
            self._written[bound[index]] if index in bound else self._given.pop(0)
            for index in range(op.num_extra_inputs)
        ]

    def collect(self, ops: Sequence[Any], outputs: list[Any]) -> None:
        """`outputs` ends with those of `ops`, and loses the ones that are not for the caller."""
        place = len(outputs)
        for op in reversed([op for op in ops if not op.is_fused_op]):
            bound = self._bindings(op).outputs
            for index in reversed(range(op.num_extra_outputs)):
                place -= 1
                if index in bound:
                    name, is_returned = bound[index]
                    self._written[name] = outputs[place] if is_returned else outputs.pop(place)
