"""Sharding constraints on an array in each of its forms."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .._backend.quantized import Forms, Quantized, labelled, scales_labels
from .explicit import Spec, automatic

FREE = PartitionSpec.UNCONSTRAINED


def entries(sharding: NamedSharding, rank: int) -> Spec:
    if len(sharding.spec) > rank:
        raise ValueError(f"{sharding.spec} has more entries than its array has axes: {rank}.")
    return (*sharding.spec, *[None] * (rank - len(sharding.spec)))


def permuted(sharding: NamedSharding | None, order: list[int]) -> NamedSharding | None:
    """For its array after `transpose(order)`."""
    if sharding is None:
        return None
    spec = entries(sharding, len(order))
    return automatic(sharding, [spec[axis] for axis in order])


def at_least(sharding: NamedSharding | None, rank: int) -> NamedSharding | None:
    """Lets XLA split the other axes too, so that a gathered input's gradient is scattered."""
    if sharding is None:
        return None
    return automatic(sharding, [entry or FREE for entry in entries(sharding, rank)])


def laid_out(x: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None or x is None:
        return x
    return lax.with_sharding_constraint(x, automatic(sharding, entries(sharding, x.ndim)))


def _quantized_laid_out(x: Quantized | None, sharding: NamedSharding, moved: int) -> Any:
    """`x` has the last `moved` axes of the sharding's array first. Its scales are split alike."""
    if x is None:
        return None
    outer, inner = labelled("r", x.outer), labelled("c", x.inner)
    spec = entries(sharding, rank := x.data.ndim)
    by_label = dict(zip(outer | inner, spec[rank - moved :] + spec[: rank - moved]))
    labels, _ = scales_labels(x.cast.scaling, outer, inner)
    data = laid_out(x.data, automatic(sharding, [*by_label.values()]))
    scales = laid_out(x.scale_inv, automatic(sharding, [*map(by_label.get, labels.split())]))
    return replace(x, data=data, scale_inv=scales)


def forms_laid_out(x: Forms, sharding: NamedSharding | None, depth: int) -> Forms:
    if sharding is None:
        return x
    return x._replace(
        plain=laid_out(x.plain, sharding),
        rowwise=_quantized_laid_out(x.rowwise, sharding, 0),
        columnwise=_quantized_laid_out(x.columnwise, sharding, depth),
    )
