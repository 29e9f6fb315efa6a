"""Masks and segment ids as a library takes them: a span of queries for each span of keys.

Only the device knows whether they can be put so. Here it finds the spans, and checks that they
show each query exactly the keys that it should see.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .call import Band, Operands
from .composed import placed, visible

_FAR = 2**31 - 1


class Side(NamedTuple):
    """int32 [b, n]. Spans rise and do not overlap. Unused ones are empty, at the end of the row."""

    starts: Array
    lengths: Array

    def _locate(self, length: int) -> tuple[Array, Array]:
        """For each token, [b, length]: the last span that starts by it, and its place there."""
        index = lax.iota(jnp.int32, length)
        slot = jnp.maximum((self.starts[:, None] <= index[:, None]).sum(2, jnp.int32) - 1, 0)
        place = index - pick(self.starts, slot)
        return slot, place

    def covers(self, length: int) -> Array:
        """bool [b, length]: which tokens are in a span."""
        slot, place = self._locate(length)
        return (place >= 0) & (place < pick(self.lengths, slot))

    def in_batch(self, length: int) -> Array:
        """The starts, [b * n], if the rows lie end to end."""
        return (self.starts + lax.iota(jnp.int32, len(self.starts))[:, None] * length).ravel()

    def rows_by_span(self, rows: Array) -> Array:
        """[b, h, length] as [b * n, h, length], where each span starts a row of its own."""
        index = self.starts[..., None, None] + lax.iota(jnp.int32, rows.shape[2])
        return lax.collapse(jnp.take_along_axis(rows[:, None], index, 3, mode="clip"), 0, 2)

    def rows_by_token(self, rows: Array) -> Array:
        """The inverse of `rows_by_span`, for the tokens that are in a span."""
        _, heads, length = rows.shape
        slot, place = self._locate(length)
        rows = lax.collapse(rows.reshape(*self.starts.shape, heads, length).swapaxes(1, 2), 2, 4)
        return jnp.take_along_axis(rows, (slot * length + place)[:, None], 2, mode="clip")


class Spans(NamedTuple):
    queries: Side
    keys: Side


def pick(rows: Array, index: Array) -> Array:
    return jnp.take_along_axis(rows, index, 1, mode="clip")


def is_ragged(x: Operands) -> bool:
    """Whether the band alone does not say what is visible."""
    return x.hidden is not None or x.query_ids is not None


def _intervals_of_mask(x: Operands, band: Band) -> tuple[Array, Array, Array]:
    """The first key that each query sees, the end of them, and whether it sees all in between."""
    (batch, queries), keys = x.q.shape[:2], x.k.shape[1]
    seen, index = visible(placed(x, band), band)[:, 0], lax.iota(jnp.int32, keys)
    seen = jnp.broadcast_to(seen, (*seen.shape[:2], keys))
    first, end = jnp.where(seen, index, keys).min(2), jnp.where(seen, index + 1, 0).max(2)
    solid = (seen.sum(2) >= end - first).all()
    return jnp.broadcast_to(first, (batch, queries)), jnp.broadcast_to(end, (batch, queries)), solid


def _count_before(ids: Array, places: Array, query_ids: Array, limits: Array | int) -> Array:
    """By bisection, how many of the sorted (ids, places) come before each (query id, limit)."""
    keys = ids.shape[1]

    def halve(count: Array, bit: Array) -> tuple[Array, None]:
        found, place = pick(ids, count + bit - 1), pick(places, count + bit - 1)
        before = (found < query_ids) | ((found == query_ids) & (place < limits))
        return count + jnp.where(before & (count + bit <= keys), bit, 0), None

    bits = 1 << lax.iota(jnp.int32, keys.bit_length())[::-1]
    return lax.scan(halve, jnp.zeros_like(query_ids), bits)[0]


def _intervals_of_ids(x: Operands, band: Band) -> tuple[Array, Array, Array]:
    """As `_intervals_of_mask`, without looking at every pair of tokens."""
    real = x.key_ids != 0
    latest = lax.cummax(jnp.where(real, lax.iota(jnp.int32, real.shape[1]), 0), 1)
    ids, places = pick(x.key_ids, latest), pick(x.key_places, latest)  # padding repeats a token
    steps = jnp.diff(ids)
    rising = (steps > 0) | ((steps == 0) & (jnp.diff(places) >= 0))
    lowest = x.query_places - band.left if band.left >= 0 else -_FAR
    beyond = x.query_places + band.right + 1 if band.right >= 0 else _FAR
    first, end = (_count_before(ids, places, x.query_ids, limit) for limit in (lowest, beyond))
    end = jnp.where((first < end) & (x.query_ids != 0), pick(latest, end - 1) + 1, 0)
    counts = real.cumsum(1)
    solid = (first >= end) | (pick(counts, end - 1) - pick(counts, first) == end - 1 - first)
    return first, end, rising.all() & solid.all()


def _hull(member: Array, first: Array, end: Array, length: int) -> Side:
    """For each slot, the span that holds the intervals of its members."""
    starts = jnp.where(member, first[..., None], length).min(1)
    return Side(starts, jnp.maximum(jnp.where(member, end[..., None], 0).max(1) - starts, 0))


def find(x: Operands, band: Band, stored: Band, slots: int) -> tuple[Spans, Array]:
    """Up to `slots` spans in each row, and whether they are exact under the band `stored`."""
    first, end, exact = (_intervals_of_ids if x.hidden is None else _intervals_of_mask)(x, band)
    index, sees = lax.iota(jnp.int32, x.q.shape[1]), first < end
    reached = lax.cummax(jnp.pad(jnp.where(sees, end, 0), ((0, 0), (1, 0)))[:, :-1], 1)
    slot = (sees & (first >= reached)).cumsum(1) - 1  # one begins where no key is shared
    member = sees[..., None] & (slot[..., None] == jnp.arange(slots))
    queries = _hull(member, index, index + 1, x.q.shape[1])
    keys = _hull(member, first, end, x.k.shape[1])

    query_start, query_count, start, count = (pick(each, slot) for each in (*queries, *keys))
    diagonal = index - query_start + (count - query_count) * stored.bottom_right
    low = jnp.maximum(diagonal - stored.left, 0) if stored.left >= 0 else 0
    high = jnp.minimum(diagonal + stored.right + 1, count) if stored.right >= 0 else count
    right = (slot < slots) & (first == start + low) & (end == start + high)
    exact &= (right | ~sees).all() & (queries.lengths.sum(1) == sees.sum(1)).all()
    return Spans(queries, keys), exact
