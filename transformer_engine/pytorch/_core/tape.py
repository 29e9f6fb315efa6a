"""A pass that keeps coming with the same shape is written down as straight-line code.

For a small layer, the host takes longer to go through the stages than the card takes for their
kernels. What the stages do depends only on the plan, the shape and the types of the tensors. So one
pass is watched, and its allocations and launches become a function that does nothing else. See
tape_code.py.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._backend.guards import guard_for
from .._backend.memory import PLAIN_TYPES, allocator, raw_allocator
from .tape_code import Allocation, Launch, Line, body_of

# From its tensors, the back end, an allocator and more, to tensors and Nones in tuples and lists.
Pass = Callable[..., Any]
Replay = Callable[[list[Any], Any, bool], Any]  # gives None, with nothing done, if they do not fit

_MOST_TAPES, _MOST_COUNTS = 32, 16
# Writing a tape costs what about ten replays save. Each one makes the next wait longer, so that
# shapes which do not return cost little.
_FIRST_WAIT, _LONGER_WAIT = 2, 8
_TYPES = {*PLAIN_TYPES, type(None)}


class _Tape(NamedTuple):
    replay: Replay
    fit: Callable[..., bool]  # of the first tensor
    kind: tuple[Any, ...]


class Tapes:
    """Those of one plan, in one direction.

    `given` has every tensor that the pass may use, and the first one's shape settles all the
    others'. `setting` is what else it depends on. The list is used up, to free them early.
    """

    def __init__(self) -> None:
        self._tapes: dict[Any, _Tape] = {}
        self._counts: dict[Any, int] = {}
        self._latest: _Tape | None = None

    def again(self, given: list[Any], ops: Any, setting: object, checked: bool) -> Any:
        """Replay the latest tape. None, with nothing done, unless all is as it was for that one.
        `checked`: the caller knows that the parameters are plain and dense."""
        if self._latest is not None and not torch._C._len_torch_dispatch_stack():
            replay, fit, kind = self._latest
            like = given[0]
            if fit(like) and not like.data_ptr() & 15 and kind == _kind(given, setting):
                return replay(given, ops, checked)
        return None

    def run(self, body: Pass, given: list[Any], ops: Any, setting: object, *more: Any) -> Any:
        """`given` starts with a tensor from `as_input`."""
        like = given[0]
        if raw := raw_allocator(like):
            key = (like.shape, kind := _kind(given, setting))
            tape = self._tapes.get(key)
            if tape is None and _TYPES.issuperset(map(type, given)) and self._is_due(key):
                fit = guard_for([like], [[*like.shape]], [[*like.stride()]])
                writer = _Writer(given, ops, raw)
                with writer:
                    result = body(given, writer, writer.empty, *more)
                self._tapes[key] = self._latest = _Tape(writer.finish(result), fit, kind)
                return result
            self._latest = tape
            if tape is not None and (result := tape.replay(given, ops, False)) is not None:
                return result
        return body(given, ops, allocator(like), *more)

    def _is_due(self, key: tuple[Any, ...]) -> bool:
        if len(self._tapes) >= _MOST_TAPES:
            return False
        if torch._C._is_torch_function_all_disabled():  # the writer would be blind
            return False
        count = self._counts.pop(key, 0) + 1
        if count >= _FIRST_WAIT + _LONGER_WAIT * len(self._tapes):
            return True
        if len(self._counts) >= _MOST_COUNTS:
            self._counts.clear()
        self._counts[key] = count
        return False


def _kind(given: list[Any], setting: object) -> tuple[Any, ...]:
    return setting, given[0].is_cuda and torch._C._cuda_getDevice(), *map(type, given)


def as_one(ops: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that a tape is not to look into. It may return a tuple of tensors."""
    return ops.whole(function, arguments) if type(ops) is _Writer else function(*arguments)


class _Writer(TorchFunctionMode):
    """Stands in for the back end and the allocator, and sees all else that is done to a tensor."""

    def __init__(self, given: Sequence[Any], ops: Any, raw: Callable[..., Tensor]) -> None:
        super().__init__()
        self._ops, self._raw, self._empty = ops, raw, allocator(given[0])
        self._given = self._count = len(given)
        self._places: dict[int, tuple[Any, int]] = {}  # by id; weak, or the peak would rise
        self._constants: dict[str, Any] = {}
        self._aliases: list[str] = []
        self._guards: list[str] = []  # that tensors are plain and dense
        self._lines: list[Line] = []
        self._mentioned: set[int] = set()
        self._watching = self._is_whole = True
        for place, tensor in enumerate(given):
            if (first := self._place(tensor)) >= 0:
                self._aliases.append(f"t[{place}] is t[{first}]")
            elif tensor is not None:
                self._places[id(tensor)] = weakref.ref(tensor), place

    def _place(self, value: Any) -> int:
        """Negative unless the pass was given it, or has made it."""
        reference, place = self._places.get(id(value), (None, -1))
        return place if reference and reference() is value else -1

    def __getattr__(self, op: str) -> Callable[..., None]:
        return functools.partial(self._launch, op)

    def _launch(self, op: str, *operands: Any) -> None:
        function, record = getattr(self._ops, op), getattr(self._ops, "record", None)
        found = record and self._unwatched(record, function, operands)
        if not found:
            self._unwatched(function, *operands)
        native = Launch(found[0], [self._place(tensor) for tensor in found[1]]) if found else None
        self._write(f"ops.{op}", operands, {}, None, native)

    def _unwatched(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._watching = False
        try:
            return function(*arguments)
        finally:
            self._watching = True

    def whole(self, function: Callable[..., Any], arguments: Any) -> Any:
        result = self._unwatched(function, *arguments)
        self._write(self._constant(function), arguments, {}, result)
        return result

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._empty(shape, dtype)
        native = Allocation(self._count, self._raw, shape, tensor.stride(), dtype)
        self._write(self._constant(self._raw), native[2:], {}, tensor, native)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._watching or all(self._place(each) < 0 for each in args):  # as in a finalizer
            return result
        first = result[0] if type(result) in (list, tuple) and result else result
        is_given = 0 <= (place := self._place(args[0])) < self._given
        if is_given and func is Tensor.contiguous and result is args[0]:
            self._guards.append(f"t[{place}].is_contiguous()")  # a line would part two launches
        elif result is None or isinstance(first, Tensor):
            self._write(self._constant(func), args, kwargs or {}, result)
        elif is_given and isinstance(result, bool):
            self._guards.append(f"{self._constant(func)}(t[{place}]) is {result}")
        else:
            assert not isinstance(result, (list, tuple)) or Tensor not in map(type, result), func
        return result

    def _write(
        self, function: str, args: Any, kwargs: dict[str, Any], made: Any, native: Any = None
    ) -> None:
        named = (f"{name}={self._spell(value)}" for name, value in kwargs.items())
        text = f"{function}({', '.join([*map(self._spell, args), *named])})"
        if isinstance(made, (list, tuple)):
            text = f"[{', '.join(map(self._christen, made))}] = {text}"
        elif made is not None:
            text = f"{self._christen(made)} = {text}"
        self._lines.append(Line(text, native, self._mentioned))
        self._mentioned = set()

    def _christen(self, made: Tensor | None) -> str:
        if made is None:
            return "_"
        self._places[id(made)] = weakref.ref(made), self._count
        self._count += 1
        return self._spell(made)

    def _spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self._mentioned.add(place := self._place(value))
            self._is_whole &= place >= 0
            return f"t[{place}]"
        if type(value) in (tuple, list):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        return repr(value) if type(value) in (type(None), bool, int) else self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def finish(self, result: Any) -> Replay:
        returned = self._spell(result)
        if not self._is_whole:  # a tensor came from elsewhere
            return lambda given, ops, checked: None
        lines = [
            "def replay(t, ops, checked):",
            f"if not ({' and '.join(self._aliases) or True}): return None",
            f"if not (checked or {' and '.join(self._guards) or True}): return None",
            f"t += {(None,) * (self._count + 1 - self._given)}",
            *body_of(self._lines, self._mentioned, self._count, self._ops, self._constant),
            f"return {returned}",
        ]
        exec(compile("\n    ".join(lines), "<tape>", "exec"), self._constants)
        replay: Replay = self._constants.pop("replay")
        return replay
