"""A recipe, reduced to what the engine needs and frozen."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._formats import PLAIN, Cast


class History(NamedTuple):
    """The settings of delayed scaling."""

    length: int
    margin: float
    amax_algorithm: str | Callable[..., Any]
    scale_algorithm: Callable[..., Any] | None
    reduce: bool


class Factory:
    """A custom recipe's function. Frameworks build a recipe for each step, so these compare equal
    when their functions are the same object, or the same method of one."""

    def __init__(self, function: Callable[..., Any], alignment: int) -> None:
        self.function, self.alignment = function, alignment
        self.policies: dict[Any, Policy] = {}  # what its answers came to
        parts = getattr(function, "__self__", None), getattr(function, "__func__", function)
        self._identity = (*map(id, parts), alignment)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factory) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Factory{self._identity}"


@dataclass(frozen=True, eq=False)
class Policy:
    """Equal recipes share one policy, so caches can go by its identity. Formats are OCP's."""

    key: str  # names the policy inside a compiled graph; empty if it holds a user's quantizer
    input: Cast
    weight: Cast
    gradient: Cast
    fast_accumulation: tuple[bool, bool, bool]  # in the forward, input- and weight-gradient GEMMs
    history: History | None
    backward_override: str | None
    fp8_attention: bool
    # Under PyTorch alone, at most one of these. They take the place of the three casts.
    roundings: tuple[Any, ...] = ()  # that no FP8 GEMM takes: casts of any kind, or quantizers
    factory: Factory | None = None  # to be asked about each module
    per_gemm: tuple[Policy, ...] = ()  # where its answers differ. All have this history

    @property
    def is_uniform(self) -> bool:
        """Whether every GEMM is an FP8 one, with the three casts."""
        return not (self.roundings or self.factory or self.per_gemm)

    @property
    def casts(self) -> tuple[Any, ...]:
        """How the first GEMM's input, weight and output gradient are rounded."""
        own = self.of_gemm(0)
        return own.roundings or (own.input, own.weight, own.gradient)

    @property
    def needs_fp8(self) -> bool:
        """Whether the card must have FP8, as far as is known before a factory is asked."""
        if self.fp8_attention or self.per_gemm:
            return self.fp8_attention or any(gemm.needs_fp8 for gemm in self.per_gemm)
        return any(isinstance(cast, Cast) and cast != PLAIN for cast in self.casts)

    def of_gemm(self, index: int) -> Policy:
        return self.per_gemm[index] if self.per_gemm else self

    def accumulating(self, fast: tuple[bool, ...]) -> Policy:
        rest = self.history, self.backward_override, self.fp8_attention
        return intern(self.input, self.weight, self.gradient, fast, *rest)


BY_KEY: weakref.WeakValueDictionary[str, Policy] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=64)
def intern(*fields: Any) -> Policy:
    """The policy with these fields, which are those of `Policy` after its key."""
    key = repr(fields)
    return BY_KEY.setdefault(key, Policy(key, *fields))
