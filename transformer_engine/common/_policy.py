"""A recipe, reduced to what the engine needs and frozen."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._formats import Cast


class History(NamedTuple):
    """The settings of delayed scaling."""

    length: int
    margin: float
    amax_algorithm: str | Callable[..., Any]
    scale_algorithm: Callable[..., Any] | None
    reduce: bool


@dataclass(frozen=True, eq=False)
class Policy:
    """Equal recipes share one policy, so caches can go by its identity. Formats are OCP's."""

    key: str  # names the policy inside a compiled graph
    input: Cast
    weight: Cast
    gradient: Cast
    fast_accumulation: tuple[bool, bool, bool]  # in the forward, input- and weight-gradient GEMMs
    history: History | None
    backward_override: str | None
    fp8_attention: bool

    def accumulating(self, fast: tuple[bool, ...]) -> Policy:
        rest = self.history, self.backward_override, self.fp8_attention
        return intern(self.input, self.weight, self.gradient, fast, *rest)


BY_KEY: weakref.WeakValueDictionary[str, Policy] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=64)
def intern(*fields: Any) -> Policy:
    """The policy with these fields, which are those of `Policy` after its key."""
    key = repr(fields)
    return BY_KEY.setdefault(key, Policy(key, *fields))
