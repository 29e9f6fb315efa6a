"""Reads a pickle as plain data. Nothing is imported or called, and only short keys are hashed.

Python's own unpickler is not safe even with no names allowed: a deeply nested key overflows the
stack when it is hashed, and one that refers to itself through the memo takes exponential time.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_MOST_OPCODES = 10_000  # a state has a few hundred
_MOST_CHARACTERS = 200  # in a name or a key

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = frozenset(
    (
        *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
        *("SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"),
    )
)


@dataclass(eq=False, repr=False)
class Call:
    """What would have been made by calling `name`, and then given `fields` as its state."""

    name: str
    arguments: tuple[Any, ...]
    fields: Any = None


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(eq=False, repr=False)
class Outside:
    """Stands for what is stored beside the pickle, under a persistent ID."""

    id: Any


def opcodes(stream: io.BytesIO) -> Iterator[tuple[str, Any]]:
    """Those of one pickle, with their arguments. A length that overruns the stream is an error."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count == _MOST_OPCODES:
            raise ValueError(f"it has over {_MOST_OPCODES} opcodes")
        yield opcode.name, argument


def _is_short(text: Any) -> bool:
    return isinstance(text, str) and len(text) <= _MOST_CHARACTERS


class Reader:
    """`names` has those that the pickle has given so far, as "module.name", also after an error."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks below each mark
        self._memo: dict[int, Any] = {}

    def load(self, raw: bytes) -> Any:
        try:
            for opcode, argument in opcodes(io.BytesIO(raw)):
                if not (self._push(opcode, argument) or self._change(opcode, argument)):
                    raise ValueError(f"it has the opcode {opcode}, which no state needs")
            (content,) = self._stack
        except (IndexError, KeyError, AttributeError) as error:
            raise ValueError("its opcodes do not fit together") from error
        return content

    def _push(self, opcode: str, argument: Any) -> bool:
        value: Any
        if opcode in _LITERALS:
            value = argument
        elif opcode in _CONSTANTS:
            value = _CONSTANTS[opcode]
        elif opcode in ("EMPTY_DICT", "EMPTY_LIST"):
            value = {} if opcode == "EMPTY_DICT" else []
        elif opcode == "TUPLE" or opcode in _TUPLES:
            value = tuple(self._take(_TUPLES.get(opcode)))
        elif opcode in ("BINGET", "LONG_BINGET"):
            value = self._memo[argument]
        elif opcode in ("GLOBAL", "STACK_GLOBAL"):
            value = self._name(argument.split(" ") if opcode == "GLOBAL" else self._take(2))
        elif opcode in ("REDUCE", "NEWOBJ"):
            function, arguments = self._take(2)
            if not isinstance(function, Name) or not isinstance(arguments, tuple):
                raise ValueError("it calls something that is no name")
            value = Call(function.name, arguments)
        elif opcode == "BINPERSID":
            value = Outside(*self._take(1))
        else:
            return False
        self._stack.append(value)
        return True

    def _change(self, opcode: str, argument: Any) -> bool:
        if opcode == "MARK":
            self._outer.append(self._stack)
            self._stack = []
        elif opcode in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
        elif opcode in ("APPEND", "APPENDS"):
            items = self._take(1 if opcode == "APPEND" else None)
            self._stack[-1].extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._take(2 if opcode == "SETITEM" else None)
            if not all(map(_is_short, items[::2])):
                raise ValueError("it has a key that is no short string")
            self._stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif opcode == "BUILD":
            (fields,) = self._take(1)
            self._stack[-1].fields = fields
        else:
            return opcode in ("PROTO", "FRAME", "STOP")
        return True

    def _take(self, count: int | None) -> list[Any]:
        """That many values off the stack, or all since the last mark."""
        if count is None:
            values, self._stack = self._stack, self._outer.pop()
            return values
        return [self._stack.pop() for _ in range(count)][::-1]

    def _name(self, parts: list[Any]) -> Name:
        if len(parts) != 2 or not all(map(_is_short, parts)):
            raise ValueError("it has a name that is no short string")
        self.names.append(".".join(parts))
        return Name(self.names[-1])
