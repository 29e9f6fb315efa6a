"""Where the sequences of a batch lie, and the ids and places of tokens that follow from it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair = tuple[Array, Array]  # for the queries and for the keys
_FIELDS = ("seqlens", "seq_offsets", "segment_ids", "segment_pos")


def _pair(name: str, value: Any) -> Pair | None:
    if not isinstance(value, (tuple, list)):
        return None if value is None else (value, value)
    if len(value) != 2 or not all(hasattr(side, "shape") for side in value):
        raise TypeError(f"{name} is {value!r}, expected an array, or a pair of them for q and kv.")
    return value[0], value[1]


def _check_not_negative(name: str, sides: tuple[Any, ...]) -> None:
    """Only on the host: reading an array would wait for its device."""
    for side in sides:
        if isinstance(side, np.ndarray) and side.dtype.kind == "i" and (side < -1).any():
            raise ValueError(f"{name} holds {side.min()}, expected zero or more, or -1 for none.")


@jax.tree_util.register_pytree_node_class
class SequenceDescriptor:
    """A pytree that says which tokens belong to which sequence. Make it with a `from_*` method.

    Each argument is an integer array for queries and keys alike, or a pair with one for each.
    Tokens of no sequence are padding: their outputs and gradients are zero.
    """

    def __init__(
        self,
        seqlens: Array | Pair | None = None,
        seq_offsets: Array | Pair | None = None,
        segment_ids: Array | Pair | None = None,
        segment_pos: Array | Pair | None = None,
    ) -> None:
        pairs = list(map(_pair, _FIELDS, (seqlens, seq_offsets, segment_ids, segment_pos)))
        self.seqlens, self.seq_offsets, self.segment_ids, self.segment_pos = pairs
        for name, pair in zip(_FIELDS[:2], pairs):
            _check_not_negative(name, pair or ())
        self._same = all(pair[0] is pair[1] for pair in pairs if pair)

    @classmethod
    def from_seqlens(cls, seqlens: Array | Pair) -> SequenceDescriptor:
        """One sequence at the start of each row. `seqlens` is [batch]."""
        return cls(seqlens=seqlens)

    @classmethod
    def from_seqlens_and_offsets(
        cls, seqlens: Array | Pair, seq_offsets: Array | Pair
    ) -> SequenceDescriptor:
        """Up to n sequences in each row, with -1 for those that it lacks.

        `seqlens` is [batch, n]. `seq_offsets` is [batch, n + 1]: where each starts in its row.
        """
        return cls(seqlens=seqlens, seq_offsets=seq_offsets)

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: Array | Pair, segment_pos: Array | Pair | None = None
    ) -> SequenceDescriptor:
        """Both are [batch, length]: each token's sequence, or 0, and its position in that.

        Without positions, they follow the order of the tokens.
        """
        return cls(segment_ids=segment_ids, segment_pos=segment_pos)

    def tree_flatten(self) -> tuple[tuple[Any, ...], bool]:
        return tuple(getattr(self, field) for field in _FIELDS), self._same

    @classmethod
    def tree_unflatten(cls, same: bool, children: tuple[Any, ...]) -> SequenceDescriptor:
        descriptor = cls()
        vars(descriptor).update(zip(_FIELDS, children), _same=same)
        return descriptor


def _integers(name: str, value: Any, *shapes: tuple[int | None, ...]) -> Array:
    """As int32, if it has one of the shapes. In them, None is any size."""
    if not hasattr(value, "dtype") or not jnp.isdtype(value.dtype, ("integral", "bool")):
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} is {found}, expected an array of integers.")
    for shape in shapes:
        if len(shape) == value.ndim and all(n in (None, m) for n, m in zip(shape, value.shape)):
            return jnp.asarray(value, jnp.int32)
    expected = str(list(shapes[0])).replace("None", "n")
    raise ValueError(f"{name} has shape {list(value.shape)}, expected {expected}.")


def _from_lengths(
    descriptor: SequenceDescriptor, side: int, batch: int, index: Array, from_end: bool
) -> Pair:
    assert descriptor.seqlens is not None
    if descriptor.seq_offsets is None:
        lengths = _integers("seqlens", descriptor.seqlens[side], (batch,))[:, None]
        starts = jnp.zeros_like(lengths)
    else:
        count = _integers("seqlens", descriptor.seqlens[0], (batch, None)).shape[1]
        lengths = _integers("seqlens", descriptor.seqlens[side], (batch, count))
        shapes = (batch, count + 1), (batch, count)
        starts = _integers("seq_offsets", descriptor.seq_offsets[side], *shapes)[:, :count]
    ends = jnp.where(starts < 0, 0, starts + lengths)
    inside = (starts[:, None] <= index[:, None]) & (index[:, None] < ends[:, None])
    numbers = lax.iota(jnp.int32, starts.shape[1]) + 1
    origins = (ends if from_end else starts)[:, None]
    ids, origin = (jnp.where(inside, each, 0).max(-1, initial=0) for each in (numbers, origins))
    return ids, index - origin


@jax.vmap
def _counted(ids: Array) -> Pair:
    """For each token, how many with its id come before it, and how many there are."""
    order = ids.argsort(stable=True)
    first, end = (jnp.searchsorted(ids[order], ids, side) for side in ("left", "right"))
    return order.argsort().astype(jnp.int32) - first, end - first


def _from_ids(
    descriptor: SequenceDescriptor, side: int, batch: int, index: Array, from_end: bool
) -> Pair:
    assert descriptor.segment_ids is not None
    shapes = (batch, index.size), (1, index.size)
    ids = _integers("segment_ids", descriptor.segment_ids[side], *shapes)
    if descriptor.segment_pos is not None:
        places = _integers("segment_pos", descriptor.segment_pos[side], *shapes)
    else:  # in self-attention, where a sequence starts makes no difference
        places = index if descriptor._same else _counted(ids)[0]
    if from_end:
        places = places - _counted(ids)[1]
    return jnp.broadcast_to(ids, shapes[0]), jnp.broadcast_to(places, shapes[0])


def tokens_of(
    descriptor: SequenceDescriptor, side: int, batch: int, index: Array, from_end: bool
) -> Pair:
    """The ids and places, int32 [batch, length], of the queries (side 0) or of the keys (side 1).

    `index` is where each token was before any reordering. With `from_end`, places are counted
    back from the end of each sequence.
    """
    given = [field for field in _FIELDS if getattr(descriptor, field) is not None]
    if given in (["seqlens"], ["seqlens", "seq_offsets"]):
        return _from_lengths(descriptor, side, batch, index, from_end)
    if given in (["segment_ids"], ["segment_ids", "segment_pos"]):
        return _from_ids(descriptor, side, batch, index, from_end)
    raise ValueError(
        f"The SequenceDescriptor has {given}, expected either seqlens or segment_ids. "
        "Make it with one of its from_* methods."
    )


def needs_whole_rows(descriptor: SequenceDescriptor, from_end: bool) -> bool:
    """Whether a token's place depends on the ids of its neighbours."""
    counted = descriptor.segment_pos is None and not descriptor._same
    return descriptor.segment_ids is not None and (counted or from_end)
