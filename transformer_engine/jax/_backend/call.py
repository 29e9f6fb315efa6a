"""A function of local shards, with labels for the dimensions of its arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from .device import Target
from .layout import Axes, Labels


class Shard(NamedTuple):
    """What a local function knows about where it runs."""

    target: Target
    splits: Mapping[str, Axes]  # the mesh axes of each label that is split

    def axes(self, labels: Collection[str] | None = None) -> Axes:
        """Those of some labels, or of all."""
        chosen = self.splits if labels is None else labels
        return tuple(dict.fromkeys(a for label in chosen for a in self.splits.get(label, ())))


@dataclass(frozen=True)
class Call:
    """The primitive's parameter."""

    local: Callable[..., Mapping[str, Array]]
    static: tuple[Any, ...]
    target: Target
    operands: tuple[tuple[str, Labels], ...]
    results: tuple[tuple[str, Labels], ...]
    summed: frozenset[str]
    pinned: tuple[tuple[str, Axes], ...]
    follows: tuple[tuple[str, str], ...]
    loose: frozenset[str]
    mapped: tuple[tuple[int | None, ...], ...] = ()  # the in_axes of each vmap, innermost first

    def __repr__(self) -> str:
        return self.local.__name__.strip("_")

    def run(self, splits: Mapping[str, Axes], *arrays: Array | None) -> list[Array]:
        def function(*arrays: Array | None) -> list[Array]:
            named = {name: array for (name, _), array in zip(self.operands, arrays)}
            results = self.local(Shard(self.target, splits), *self.static, **named)
            return [results[name] for name, _ in self.results]

        return functools.reduce(jax.vmap, self.mapped, function)(*arrays)
