"""How an op is split over a mesh, from labels for the dimensions of its arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

Axes = tuple[str, ...]
Labels = tuple[str, ...]
WHOLE = "_"  # the label of a dimension that is never split


class Dimension(NamedTuple):
    label: str
    size: int
    axes: Axes  # what XLA proposes to split it over


def dimensions(labels: Labels, array: Any) -> list[Dimension]:
    """`array` has a shape and a sharding."""
    spec = [*getattr(array.sharding, "spec", ()), *[None] * len(labels)]
    axes = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
    return list(map(Dimension, labels, array.shape, axes))


def choose_splits(
    mesh: Mesh,
    operands: Sequence[Dimension],
    results: Sequence[Dimension],
    pinned: Mapping[str, Axes],
    follows: Mapping[str, str],
) -> dict[str, Axes]:
    """The mesh axes of each label. An axis serves one label, and divides all its dimensions."""

    def usable(label: str, wish: Axes, allowed: Iterable[str]) -> Axes:
        size = math.gcd(*(d.size for d in (*operands, *results) if d.label == label))
        return _usable(mesh, wish, allowed, size)

    splits = {label: axes for label, axes in pinned.items() if set(axes) <= set(mesh.shape)}
    for label, wish in _wishes(operands, results):
        taken = {axis for axes in splits.values() for axis in axes}
        axes = usable(label, wish, set(wish) - taken)
        if axes and label != WHOLE and label not in follows:
            splits.setdefault(label, axes)
    for label, leader in follows.items():
        if (axes := splits.get(leader, ())) and usable(label, axes, axes) == axes:
            splits[label] = axes
    return splits


def _wishes(
    operands: Sequence[Dimension], results: Sequence[Dimension]
) -> Iterator[tuple[str, Axes]]:
    """Best first.

    A contraction stays split where its operands agree. Past that a product follows its result,
    which tells FSDP (gather the weight) from sequence parallelism (gather the input). Any other op
    runs where its operands are, so that what travels afterwards is FP8.
    """
    kept = {WHOLE, *(d.label for d in results)}
    contracted = dict.fromkeys(d.label for d in operands if d.label not in kept)
    for label in contracted:
        proposals = zip(*(d.axes for d in operands if d.label == label))
        agreed = itertools.takewhile(lambda axes: len(set(axes)) == 1, proposals)
        yield label, tuple(axes[0] for axes in agreed)
    for d in (*results, *operands) if contracted else (*operands, *results):
        yield d.label, d.axes


def _usable(mesh: Mesh, wish: Axes, allowed: Iterable[str], size: int) -> Axes:
    """The longest start of `wish` that is allowed and divides `size`."""
    while wish and (not set(wish) <= set(allowed) or size % math.prod(mesh.shape[a] for a in wish)):
        wish = wish[:-1]
    return wish


def scatters(
    mesh: Mesh, splits: dict[str, Axes], result: Sequence[Dimension], summed: Axes
) -> list[Axes]:
    """For each dimension of a sum, the axes of `summed` that a reduce-scatter can leave it on."""
    found: list[Axes] = []
    for label, size, wish in result:
        own = splits.get(label, ())
        free = set(summed).difference(*found)
        found.append(_usable(mesh, wish, {*own, *free}, size)[len(own) :])
        if wish[: len(own)] != own:
            found[-1] = ()
    return found
