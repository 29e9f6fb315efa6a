"""A pass that keeps coming with the same shape is written down as straight-line code.

For a small layer, the host takes longer to go through the stages than the card takes for their
kernels. What the stages do depends only on the plan, the shape and the types of the tensors. So one
pass is watched, and its allocations and launches become a function that does nothing else:

    def replay(given, ops):
        t0, t1 = given
        t2 = c0(c1, c2, c3)
        ops.quantize(t0, None, t2, ...)
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .._backend.memory import PLAIN_TYPES, allocator, raw_allocator

# From its tensors, the back end, an allocator and more, to tensors and Nones in tuples and lists.
Pass = Callable[..., Any]
Replay = Callable[[list[Any], Any], Any]  # gives None, and does nothing, if the tensors do not fit

_MOST_TAPES, _MOST_COUNTS = 32, 16
# Writing a tape costs what about ten replays save. Each one makes the next wait longer, so that
# shapes which do not return cost little.
_FIRST_WAIT, _LONGER_WAIT = 2, 8
_TYPES = {*PLAIN_TYPES, type(None)}


class Tapes:
    """Those of one plan, in one direction."""

    def __init__(self) -> None:
        self._replays: dict[Any, Replay] = {}
        self._counts: dict[Any, int] = {}

    def run(self, body: Pass, given: list[Any], ops: Any, setting: object, *more: Any) -> Any:
        """`given` has every tensor that `body` may use, and the first one's shape settles all the
        others'. `setting` is what else it depends on. The list may be emptied, to free them early.
        """
        like = given[0]
        raw = None if is_compiling() else raw_allocator(like)
        if raw is not None:
            key = (setting, like.shape, *map(type, given))
            replay = self._replays.get(key)
            if replay is None and self._is_due(key):
                writer = _Writer(given, ops, raw)
                with writer:
                    result = body(given, writer, writer.empty, *more)
                self._replays[key] = writer.finish(result)
                return result
            if replay is not None and (result := replay(given, ops)) is not None:
                return result
        return body(given, ops, allocator(like), *more)

    def _is_due(self, key: tuple[Any, ...]) -> bool:
        if len(self._replays) >= _MOST_TAPES or not _TYPES.issuperset(key[2:]):
            return False
        if torch._C._is_torch_function_all_disabled():  # the writer would be blind
            return False
        count = self._counts.pop(key, 0) + 1
        if count >= _FIRST_WAIT + _LONGER_WAIT * len(self._replays):
            return True
        if len(self._counts) >= _MOST_COUNTS:
            self._counts.clear()
        self._counts[key] = count
        return False


def as_one(ops: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that a tape is not to look into. It may return a tuple of tensors."""
    return ops.whole(function, arguments) if type(ops) is _Writer else function(*arguments)


class _Writer(TorchFunctionMode):
    """Stands in for the back end and the allocator, and sees all else that is done to a tensor."""

    def __init__(self, given: Sequence[Any], ops: Any, raw: Callable[..., Tensor]) -> None:
        super().__init__()
        self._ops, self._raw, self._empty = ops, raw, allocator(given[0])
        self._inputs = [f"t{place}" for place in range(len(given))]
        self._count = len(given)
        self._names: dict[int, tuple[Any, str]] = {}  # by id; weak, or the peak would rise
        self._constants: dict[str, Any] = {}
        self._guards: list[str] = []
        self._lines: list[tuple[str, set[str]]] = []  # with the tensors that each mentions
        self._mentioned: set[str] = set()
        self._watching = self._is_whole = True
        for name, tensor in zip(self._inputs, given):
            if first := self._name(tensor):
                self._guards.append(f"{name} is {first}")
            elif tensor is not None:
                self._names[id(tensor)] = weakref.ref(tensor), name

    def _name(self, value: Any) -> str:
        """Empty unless the pass was given it, or has made it."""
        reference, name = self._names.get(id(value), (None, ""))
        return name if name and reference() is value else ""

    def __getattr__(self, op: str) -> Callable[..., None]:
        return functools.partial(self._launch, op)

    def _launch(self, op: str, *operands: Any) -> None:
        self.whole(getattr(self._ops, op), operands, f"ops.{op}")

    def whole(self, function: Callable[..., Any], arguments: Any, name: str = "") -> Any:
        self._watching = False
        try:
            result = function(*arguments)
        finally:
            self._watching = True
        self._write(name or self._constant(function), arguments, {}, None if name else result)
        return result

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._empty(shape, dtype)
        self._write(self._constant(self._raw), (shape, tensor.stride(), dtype), {}, tensor)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (self._watching and any(map(self._name, args))):  # such as a finalizer's call
            return result
        first = result[0] if type(result) in (list, tuple) and result else result
        if result is None or isinstance(first, Tensor):
            self._write(self._constant(func), args, kwargs or {}, result)
        elif isinstance(result, bool) and (name := self._name(args[0])) in self._inputs:
            self._guards.append(f"{self._constant(func)}({name}) is {result}")
        else:
            assert not isinstance(result, (list, tuple)) or Tensor not in map(type, result), func
        return result

    def _write(self, function: str, args: Any, kwargs: dict[str, Any], made: Any) -> None:
        named = (f"{name}={self._spell(value)}" for name, value in kwargs.items())
        line = f"{function}({', '.join([*map(self._spell, args), *named])})"
        if isinstance(made, (list, tuple)):
            line = f"[{', '.join(map(self._christen, made))}] = {line}"
        elif made is not None:
            line = f"{self._christen(made)} = {line}"
        self._lines.append((line, self._mentioned))
        self._mentioned = set()

    def _christen(self, made: Tensor | None) -> str:
        if made is None:
            return "_"
        self._names[id(made)] = weakref.ref(made), f"t{self._count}"
        self._count += 1
        return self._spell(made)

    def _spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            self._mentioned.add(name := self._name(value))
            self._is_whole &= bool(name)
            return name
        if type(value) in (tuple, list):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        return repr(value) if type(value) in (type(None), bool, int) else self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def finish(self, result: Any) -> Replay:
        """Each tensor is dropped after its last use."""
        lines, needed = [f"return {self._spell(result)}"], self._mentioned
        if not self._is_whole:  # a tensor came from elsewhere
            return lambda given, ops: None
        for line, mentioned in reversed(self._lines):
            lines += [*(f"del {name}" for name in mentioned - needed), line]
            needed |= mentioned
        lines += ["given.clear()", f"if not ({' and '.join(self._guards) or True}): return None"]
        lines += [f"{', '.join(self._inputs)}, = given", "def replay(given, ops):"]
        exec(compile("\n    ".join(reversed(lines)), "<tape>", "exec"), self._constants)
        replay: Replay = self._constants.pop("replay")
        return replay
