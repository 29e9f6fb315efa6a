"""Context parallelism: each shard's queries meet the keys of every shard, one shard in each step.

The ring and the all-gather differ only in how the keys come, and how their gradients go home.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...common._checks import check_size, divide
from .call import (
    AXES,
    Band,
    Call,
    Gradients,
    Operands,
    Outcome,
    Partial,
    Record,
    add,
    cut,
    merge,
    no_gradients,
    paste,
    widened,
)
from .options import ReorderStrategy

_KEY_FIELDS = [name for name, axes in AXES[Operands]._asdict().items() if "q" not in axes]


class Context(NamedTuple):
    """How the sequence is split."""

    axis: str = ""
    size: int = 1
    ring: bool = False
    order: ReorderStrategy | None = None
    stripe: int = 1
    bound: bool = False  # the caller's shard_map or vmap has split the arrays already


UNSPLIT = Context()


class Passes(NamedTuple):
    """What runs each step."""

    forward: Callable[[Operands, Call], Partial]
    backward: Callable[[Operands, Call, Outcome], Gradients]


def bound_size(axis: str) -> int:
    """The size of an axis of an enclosing `shard_map` or `vmap`; otherwise 0."""
    try:
        return lax.axis_size(axis)
    except NameError:
        return 0


def check_order(order: ReorderStrategy, size: int, stripe: int | None, length: int) -> int:
    """Return the number of tokens in a stripe."""
    if order == ReorderStrategy.DualChunkSwap:
        if stripe is not None:
            raise ValueError(f"stripe_size is {stripe}, expected None under DualChunkSwap.")
        divide("The sequence length", length, "twice the number of shards", 2 * size)
        return 1
    stripe = 1 if stripe is None else stripe
    check_size("stripe_size", stripe)
    divide("The sequence length", length, "stripe_size times the shards", stripe * size)
    return stripe


def original_index(index: Any, length: int, context: Context) -> Any:
    """Where the tokens that are now at `index` were before they were reordered."""
    shards, stripe = context.size, context.stripe
    if context.order is None:
        return index
    shard, inner = divmod(index, length // shards)
    if context.order == ReorderStrategy.Striped:
        return (inner // stripe * shards + shard) * stripe + inner % stripe
    chunk = length // (2 * shards)
    return (shard + inner // chunk * (2 * shards - 1 - 2 * shard)) * chunk + inner % chunk


def _pass_on(arrays: Any, context: Context) -> Any:
    pairs = [(shard, (shard + 1) % context.size) for shard in range(context.size)]
    return lax.ppermute(arrays, context.axis, pairs)


def _visitors(x: Operands, context: Context) -> Iterator[tuple[int, Operands]]:
    """For each step from 1, the operands with the keys of the shard that many before this one."""
    keys = {name: getattr(x, name) for name in _KEY_FIELDS}
    gathered = None if context.ring else lax.all_gather(keys, context.axis)
    for step in range(1, context.size):
        if context.ring:
            keys = _pass_on(keys, context)
        else:
            source = (lax.axis_index(context.axis) - step) % context.size
            keys = jax.tree.map(lambda every, source=source: every[source], gathered)
        yield step, x._replace(**keys)


def _call_at(step: int, call: Call, context: Context) -> Call:
    """The call with the band that a library should try, if this step's tokens have places."""
    left, right, _ = stored = call.band
    if context.order == ReorderStrategy.Striped:
        left = max(left - step, 0) // context.size if left >= 0 else -1
        stored = stored._replace(left=left, right=min(right, 0))
    elif step:
        stored = Band()
    return call._replace(stored_band=stored, same_tokens=call.same_tokens and not step)


def _step(
    step: int,
    x: Operands,
    call: Call,
    context: Context,
    total: Record,
    combine: Callable[[Record, Record], Record],
    run: Callable[..., Record],
    *outcome: Outcome,
) -> Record:
    """Combine `total` with `run(x, call, *outcome)`, for keys from another shard."""
    if x.query_ids is not None or not call.band.limited:
        return combine(total, run(x, _call_at(step, call, context), *outcome))

    # Under a plain causal mask, all that is visible is one whole block.
    def block(starts: dict[str, int], sizes: dict[str, int]) -> Record:
        rest = (cut(each, starts, sizes) for each in outcome)
        part = run(cut(x, starts, sizes), call._replace(band=Band()), *rest)
        return paste(total, combine(cut(total, starts, sizes), part), starts)

    earlier, half = lax.axis_index(context.axis) >= step, x.q.shape[1] // 2
    if context.order is None:
        return lax.cond(earlier, lambda: block({}, {}), lambda: total)
    return lax.cond(
        earlier, lambda: block({}, {"k": half}), lambda: block({"q": half}, {"q": half})
    )


def forward(passes: Passes, x: Operands, call: Call, context: Context) -> Partial:
    """The attention of this shard's queries."""
    if context.size == 1:
        return passes.forward(x, call)
    total = widened(passes.forward(x, _call_at(0, call, context)))
    for step, visitor in _visitors(x, context):
        total = _step(step, visitor, call, context, total, merge, passes.forward)
    return total


def backward(
    passes: Passes, x: Operands, call: Call, context: Context, outcome: Outcome
) -> Gradients:
    """The gradients of this shard's tokens."""
    if context.size == 1:
        return passes.backward(x, call, outcome)
    own = widened(passes.backward(x, _call_at(0, call, context), outcome))
    total, owed = no_gradients(x, call)._replace(q=own.q), [(own.k, own.v)]
    for step, visitor in _visitors(x, context):
        total = _step(step, visitor, call, context, total, add, passes.backward, outcome)
        if context.ring:  # the gradients follow their keys, and the last step takes them home
            dk, dv = _pass_on((total.k, total.v), context)
            total = total._replace(k=dk, v=dv)
        else:
            owed.append((total.k, total.v))
            total = no_gradients(x, call)._replace(q=total.q)
    if context.ring:
        return total._replace(k=total.k + own.k, v=total.v + own.v)
    steps = (lax.axis_index(context.axis) - lax.iota(jnp.int32, context.size)) % context.size
    dk, dv = (lax.psum_scatter(jnp.stack(each)[steps], context.axis) for each in zip(*owed))
    return total._replace(k=dk, v=dv)
