"""What a back end gets and gives, and how to cut that along the queries or the keys."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._backend.device import Target


class Band(NamedTuple):
    """The query at place i sees the keys from i - left to i + right; -1 is no limit."""

    left: int = -1
    right: int = -1
    bottom_right: bool = False  # the last query, not the first, lines up with its key

    @property
    def limited(self) -> bool:
        return self.left >= 0 or self.right >= 0


class Settings(NamedTuple):
    """What the environment variables say."""

    off: tuple[str, ...]  # for each back end, why it is turned off, or ""
    deterministic: bool
    debug_level: int


class Call(NamedTuple):
    """All that is known at trace time, besides shapes."""

    band: Band
    scale: float
    settings: Settings
    target: Target
    dropout: float = 0.0
    segments: int = 1  # how many sequences a library makes room for in each row
    same_tokens: bool = False  # the keys have the ids and places of the queries
    stored_band: Band | None = None  # for a library, if not `band`: it counts by index
    max_logit: bool = False
    training: bool = False  # a backward pass follows
    bias_gradient: bool = False

    @property
    def library_band(self) -> Band:
        """What a library should apply to each span of tokens."""
        return self.stored_band or self.band


class Operands(NamedTuple):
    """A query sees the keys that have its id, unless that is 0, and whose places are in its band.

    Without ids a row is one sequence, and a token's place is its index.
    """

    q: Any
    k: Any
    v: Any
    bias: Any = None  # added after the scale
    hidden: Any = None  # bool
    query_ids: Any = None
    query_places: Any = None
    key_ids: Any = None
    key_places: Any = None
    # Dropout mixes a random word of the query with one of the key. So it does not depend on how
    # the scores are cut into blocks and shards, and nothing quadratic is kept.
    query_noise: Any = None
    key_noise: Any = None


class Partial(NamedTuple):
    """Attention to some of the keys. A query that sees none has 0 in `out`, and -inf otherwise."""

    out: Any
    lse: Any  # the logarithm of the softmax's denominator
    peak: Any = None  # the largest logit, if the call asks for it


class Outcome(NamedTuple):
    """Of attention to all the keys. Against this, the gradients for any few of them are exact."""

    out: Any
    lse: Any  # finite, also for a query that sees no key
    dout: Any


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any = None


# A letter for each axis: batch, queries, keys, heads, groups of heads, and d within a head.
# An axis of size 1 broadcasts.
AXES: dict[type, Any] = {
    Operands: Operands("bqhd", "bkgd", "bkgd", "bhqk", "bhqk", "bq", "bq", "bk", "bk", "bhq", "k"),
    Partial: Partial("bqhd", "bhq", "bhq"),
    Outcome: Outcome("bqhd", "bhq", "bqhd"),
    Gradients: Gradients("bqhd", "bkgd", "bkgd", "bhqk"),
}

Record = TypeVar("Record", bound=Any)


def each(function: Any, record: Record, *others: Record) -> Record:
    """Apply `function(axes, array, *other_arrays)` to the fields that are present."""
    rows = zip(AXES[type(record)], record, *others)
    return type(record)(*(None if row[1] is None else function(*row) for row in rows))


def _corner(axes: str, x: Array, starts: dict[str, Any]) -> list[Array]:
    return [jnp.int32(starts.get(axis, 0) if n > 1 else 0) for axis, n in zip(axes, x.shape)]


def cut(record: Record, starts: dict[str, Any], sizes: dict[str, int]) -> Record:
    """The block with these starts and sizes along "q", "k" or both."""

    def block(axes: str, x: Array) -> Array:
        shape = [min(sizes.get(axis, n), n) for axis, n in zip(axes, x.shape)]
        return lax.dynamic_slice(x, _corner(axes, x, starts), shape)

    return each(block, record)


def paste(record: Record, block: Record, starts: dict[str, Any]) -> Record:
    """`record` with `block` where `cut` would take it from."""
    return each(
        lambda axes, x, part: lax.dynamic_update_slice(x, part, _corner(axes, x, starts)),
        record,
        block,
    )


def wide(dtype: Any) -> Any:
    """The dtype of sums."""
    return jnp.promote_types(dtype, jnp.float32)


def by_token(rows: Array) -> Array:
    """[b, h, q] as [b, q, h, 1], to go with an output."""
    return rows.swapaxes(1, 2)[..., None]


def finite(lse: Array) -> Array:
    """What to subtract from logits: where all are -inf, 0 makes their weights 0 and not NaN."""
    return jnp.where(lse == -jnp.inf, 0, lse)


def nothing_seen(x: Operands, call: Call) -> Partial:
    """What `merge` leaves unchanged."""
    batch, queries, heads, _ = x.q.shape
    out = jnp.zeros_like(x.q, wide(x.q.dtype), (batch, queries, heads, x.v.shape[3]))
    lse = jnp.full_like(out, -jnp.inf, shape=(batch, heads, queries))
    return Partial(out, lse, lse if call.max_logit else None)


def merge(one: Partial, other: Partial) -> Partial:
    """Attention to the keys of both."""
    lse = jnp.logaddexp(one.lse, other.lse)
    first, second = (part.out * by_token(jnp.exp(part.lse - finite(lse))) for part in (one, other))
    peak = None if one.peak is None else jnp.maximum(one.peak, other.peak)
    return Partial(first + second, lse, peak)


def no_gradients(x: Operands, call: Call) -> Gradients:
    wanted = Gradients(x.q, x.k, x.v, x.bias if call.bias_gradient else None)
    return each(lambda _, like: jnp.zeros_like(like, wide(like.dtype)), wanted)


def add(one: Gradients, other: Gradients) -> Gradients:
    return each(lambda _, a, b: a + b, one, other)


def widened(record: Record) -> Record:
    return each(lambda _, x: x.astype(wide(x.dtype)), record)


def rounded(record: Record, dtype: Any) -> Record:
    """With all but the statistics of rows in the operands' dtype."""
    return each(lambda axes, x: x if axes == "bhq" else x.astype(dtype), record)


def sum_to(full: Array, like: Array) -> Array:
    """The gradient of `like`, given that of its broadcast."""
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return full.sum(axes, wide(full.dtype), keepdims=True)
