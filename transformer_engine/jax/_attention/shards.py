"""Attention on a mesh. Each device runs its own batch and heads, however XLA has split those."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._backend.partition import Shard, partitioned
from . import backends, context
from .call import Call, Gradients, Operands, Outcome, Partial, Record, each, rounded
from .context import UNSPLIT, Context, Passes, bound_size, original_index


def _labels(record: Any, sequence: str) -> dict[str, str]:
    """An axis that may broadcast is never split."""
    names = {"q": sequence, "k": sequence, "d": "_"}

    def label(axes: str, x: Any) -> str:
        return " ".join(names.get(axis, axis) if n > 1 else "_" for axis, n in zip(axes, x.shape))

    return {name: text for name, text in each(label, record)._asdict().items() if text}


def _own_groups(shard: Shard, x: Operands) -> Array | None:
    """Which key and value heads serve this shard's queries, if it was given all of them."""
    axes, heads, groups = shard.axes(["h"]), x.q.shape[2], x.k.shape[2]
    if not axes or shard.axes(["g"]) or groups == 1:
        return None
    in_group = heads * lax.axis_size(axes) // groups
    step = math.gcd(heads, in_group)
    return (lax.axis_index(axes) * heads + step * lax.iota(jnp.int32, heads // step)) // in_group


def _local(shard: Shard, call: Call, split: Context, **arrays: Array) -> dict[str, Any]:
    x, call = Operands(*map(arrays.get, Operands._fields)), call._replace(target=shard.target)
    if split.size == 1 and bound_size(split.axis) > 1:
        raise ValueError(
            f"The tokens are load-balanced over axis {split.axis!r}, but no mesh was in force when "
            "attention was traced. Call it under jax.set_mesh."
        )
    if split.size > 1 and not shard.axes(["s"]):  # the sequence is whole after all
        x, split = _in_original_places(x, call, split), UNSPLIT
    if (own := _own_groups(shard, x)) is not None:
        x = x._replace(k=x.k[:, :, own], v=x.v[:, :, own])
    passes = Passes(backends.forward, backends.backward)
    if "dout" not in arrays:
        return rounded(context.forward(passes, x, call, split), x.q.dtype)._asdict()
    outcome = Outcome(*map(arrays.get, Outcome._fields))
    results = rounded(context.backward(passes, x, call, split, outcome), x.q.dtype)._asdict()
    if own is not None:  # a scatter would add in no fixed order
        match = (own[:, None] == jnp.arange(arrays["k"].shape[2]))[..., None]
        results |= {name: jnp.where(match, results[name][:, :, :, None], 0).sum(2) for name in "kv"}
    return results


def _in_original_places(x: Operands, call: Call, split: Context) -> Operands:
    if x.query_ids is not None or split.order is None or not call.band.limited:
        return x
    index = lax.broadcasted_iota(jnp.int32, x.q.shape[:2], 1)
    ids, places = jnp.ones_like(index), original_index(index, index.shape[1], split)
    return x._replace(query_ids=ids, query_places=places, key_ids=ids, key_places=places)


def _on_shards(call: Call, split: Context, like: Record, *records: Any) -> Record:
    """Run a pass whose results are split as the arrays in `like` are."""
    sequence = "s" if split.size > 1 else "_"
    results = partitioned(
        _local,
        (call, split),
        {name: array for record in records for name, array in record._asdict().items()},
        {name: text for record in records for name, text in _labels(record, sequence).items()},
        _labels(like, sequence),
        summed=("k", "v", "bias"),
        pinned={"s": (split.axis,)} if split.size > 1 else {},
        follows={"g": "h"},
    )
    return type(like)(*map(results.get, like._fields))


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
