"""A quantized array, and the forms in which a producer can give its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from ...common._formats import PLAIN, Cast, Scaling, ceil_div
from .layout import WHOLE


def static(**options: Any) -> Any:
    """A field of a pytree that holds no array."""
    return field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A factor of a product, which sums over its last `depth` axes. Blocks run along those.

    `data` is uint8, or with no scaling a float array. `scale_inv` has the shape `scales_shape`.
    Unlike the kernels' operands neither is padded, so a shard of one is a Quantized too.
    An unquantized `data` that is `flipped` has those axes first, which saves a transpose.
    """

    data: Array
    scale_inv: Array | None = None
    cast: Cast = static(default=PLAIN)
    depth: int = static(default=1)
    flipped: bool = static(default=False)

    @property
    def summed_axes(self) -> range:
        first = 0 if self.flipped else self.data.ndim - self.depth
        return range(first, first + self.depth)

    @property
    def outer(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(self.data.shape) if axis not in self.summed_axes)

    @property
    def inner(self) -> tuple[int, ...]:
        return tuple(self.data.shape[axis] for axis in self.summed_axes)

    def as_matrix(self) -> Quantized:
        shape, scales = (math.prod(self.outer), math.prod(self.inner)), self.scale_inv
        if scales is not None:
            scales = scales.reshape(scales_shape(self.cast.scaling, shape[:1], shape[1:]))
        return Quantized(self.data.reshape(shape), scales, self.cast)


class Request(NamedTuple):
    """The forms in which a consumer wants an array, whose last `depth` axes are its columns."""

    cast: Cast = PLAIN
    plain: bool = True
    rowwise: bool = False
    columnwise: bool = False  # transposed, with blocks along the original rows
    amax: bool = False
    column_sum: bool = False  # in float32
    depth: int = 1


class Forms(NamedTuple):
    """Those that were not asked for are None."""

    plain: Any = None
    rowwise: Any = None
    columnwise: Any = None
    amax: Any = None
    column_sum: Any = None


def _first_blocked(sizes: Sequence[int], block: int) -> int | None:
    """Blocks run through the axes as if they were flat: the last axis that none of them leaves."""
    axes = reversed(range(len(sizes)))
    return next((i for i in axes if math.prod(sizes[i:]) % block == 0), None)


def scales_shape(scaling: Scaling, outer: Sequence[int], inner: Sequence[int]) -> tuple[int, ...]:
    if scaling <= Scaling.CURRENT:
        return (1,)
    shape: list[int] = []
    for sizes, block in zip((outer, inner), scaling.block):
        first = _first_blocked(sizes, block) or 0
        shape += [*sizes[:first], ceil_div(math.prod(sizes[first:]), block)]
    return tuple(shape)


def scales_labels(
    scaling: Scaling, outer: dict[str, int], inner: dict[str, int]
) -> tuple[str, list[str]]:
    """From the sizes by label: the scales' labels, and those that a split would cut a block in."""
    if scaling <= Scaling.CURRENT:
        return WHOLE, []
    kept: list[str] = []
    whole: list[str] = []
    for side, block in zip((outer, inner), scaling.block):
        first, labels = _first_blocked([*side.values()], block), [*side]
        kept += [WHOLE] if first is None else labels[: first + 1]
        whole += labels if first is None else labels[first + 1 :]
    return " ".join(kept), whole


def labelled(prefix: str, sizes: Sequence[int]) -> dict[str, int]:
    return {f"{prefix}{i}": size for i, size in enumerate(sizes)}


def transposed(x: Array, depth: int) -> Array:
    """With its last `depth` axes first."""
    return x.transpose([*range(x.ndim - depth, x.ndim), *range(x.ndim - depth)])
