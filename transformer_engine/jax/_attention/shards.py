"""Attention on a mesh. Each device runs its own batch and heads, however XLA has split those."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._backend.partition import Shard, partitioned
from . import backends, context
from .call import Call, Gradients, Operands, Outcome, Partial, Record, each, rounded
from .context import UNSPLIT, Context, Passes, original_index


def _by_group(record: Record, groups: int) -> Record:
    """With each axis of heads as two: the groups, which the keys also have, and the rest."""

    def split(axes: str, x: Array) -> Array:
        if (axis := axes.find("h")) < 0:
            return x
        outer = min(groups, x.shape[axis])
        return x.reshape(*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :])

    return each(split, record)


def _by_head(kind: Any, arrays: dict[str, Any]) -> Any:
    def join(axes: str, x: Array) -> Array:
        return x if (axis := axes.find("h")) < 0 else lax.collapse(x, axis, axis + 2)

    return each(join, kind(*map(arrays.get, kind._fields)))


def _labels(record: Any, sequence: str) -> dict[str, str]:
    """For the fields of a record that is by group. An axis that may broadcast is never split."""
    names = {"q": sequence, "k": sequence, "d": "_"}

    def label(axes: str, x: Any) -> str:
        letters = zip(axes.replace("h", "gr"), x.shape)
        return " ".join(names.get(letter, letter) if n > 1 else "_" for letter, n in letters)

    return {name: text for name, text in each(label, record)._asdict().items() if text}


def _local(shard: Shard, call: Call, split: Context, **arrays: Array) -> dict[str, Array]:
    x, call = _by_head(Operands, arrays), call._replace(target=shard.target)
    if split.size > 1 and not shard.axes(["s"]):  # on one device after all
        x, split = _in_original_places(x, call, split), UNSPLIT
    passes = Passes(backends.forward, backends.backward)
    result: Any
    if "dout" in arrays:
        result = context.backward(passes, x, call, split, _by_head(Outcome, arrays))
    else:
        result = context.forward(passes, x, call, split)
    return _by_group(rounded(result, x.q.dtype), x.k.shape[2])._asdict()


def _in_original_places(x: Operands, call: Call, split: Context) -> Operands:
    if x.query_ids is not None or split.order is None or not call.band.limited:
        return x
    index = lax.broadcasted_iota(jnp.int32, x.q.shape[:2], 1)
    ids, places = jnp.ones_like(index), original_index(index, index.shape[1], split)
    return x._replace(query_ids=ids, query_places=places, key_ids=ids, key_places=places)


def _on_shards(call: Call, split: Context, like: Record, x: Operands, *outcome: Outcome) -> Record:
    """Run a pass whose results are split as the arrays in `like` are."""
    groups, sequence = x.k.shape[2], "s" if split.size > 1 else "_"
    records: list[Any] = [_by_group(record, groups) for record in (x, *outcome)]
    results = partitioned(
        _local,
        (call, split),
        {name: array for record in records for name, array in record._asdict().items()},
        {name: text for record in records for name, text in _labels(record, sequence).items()},
        _labels(_by_group(like, groups), sequence),
        summed=("k", "v", "bias"),
        pinned={"s": (split.axis,)} if split.size > 1 else {},
    )
    return _by_head(type(like), results)


def forward(x: Operands, call: Call, split: Context = UNSPLIT) -> Partial:
    if split.bound:
        return context.forward(Passes(forward, backward), x, call, split)
    rows = x.q[..., 0].swapaxes(1, 2)
    return _on_shards(call, split, Partial(x.q, rows, rows if call.max_logit else None), x)


def backward(x: Operands, call: Call, outcome: Outcome, split: Context = UNSPLIT) -> Gradients:
    if split.bound:
        return context.backward(Passes(forward, backward), x, call, split, outcome)
    like = Gradients(x.q, x.k, x.v, x.bias if call.bias_gradient else None)
    return _on_shards(call, split, like, x, outcome)
