"""What all libraries share: padded heads, spans, and a way out for masks that spans cannot say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from ...common._attention_rules import DTYPES, VECTOR, why_no_library
from ...common._formats import round_up
from . import composed
from .call import Call, Gradients, Operands, Outcome, Partial, Record, each, rounded
from .spans import Spans, find, is_ragged


class Kernels(NamedTuple):
    """A library's answer to a call that it accepts. What they give outside the spans is unread."""

    forward: Callable[[Operands, Spans | None], Partial]
    backward: Callable[[Operands, Spans | None, Outcome], Gradients]
    slots: int  # spans in each row
    fits: Callable[[Spans], Array | bool]  # what else it needs of them


def head_size(x: Operands) -> int:
    """Of the q, k and v that a library gets. Zeros at the end of a head change no score."""
    return round_up(max(x.q.shape[3], x.v.shape[3]), VECTOR)


def slots_for(x: Operands, call: Call) -> int:
    """In a mask, padding that sees itself makes a second sequence."""
    return max(call.segments, 1 if x.hidden is None else 2)


def why_not_by_spans(x: Operands, call: Call) -> str:
    """What no library does."""
    if x.q.dtype.name not in DTYPES:
        return f"it has no {x.q.dtype}"
    if x.hidden is not None and x.hidden.shape[1] > 1:
        return "it takes no mask that differs between heads"
    return why_no_library(call.scale, call.dropout, call.max_logit)


def _with_heads(record: Record, sizes: list[int]) -> Record:
    """With the arrays that have heads, in their order, padded or cut to these sizes."""
    remaining = iter(sizes)

    def resize(axes: str, x: Array) -> Array:
        more = next(remaining) - x.shape[3] if "d" in axes else 0
        return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 3 + [(0, more, 0)]) if more else x

    return each(resize, record)


def _inside(record: Record, x: Operands, spans: Spans) -> Record:
    """With what is right for tokens outside the spans."""
    inside = {"q": spans.queries.covers(x.q.shape[1]), "k": spans.keys.covers(x.k.shape[1])}

    def fill(axes: str, array: Array) -> Array:
        if axes == "bhq":
            return jnp.where(inside["q"][:, None], array, -jnp.inf)
        return jnp.where(inside[axes[1]][..., None, None], array, 0) if "d" in axes else array

    return each(fill, record)


def _run(
    kernels: Kernels,
    call: Call,
    sizes: list[int],
    by_library: Callable[..., Any],
    by_composing: Callable[..., Any],
    x: Operands,
    *outcome: Outcome,
) -> Any:
    def library(spans: Spans | None) -> Any:
        padded = [_with_heads(record, [head_size(x)] * 3) for record in (x, *outcome)]
        result = _with_heads(by_library(padded[0], spans, *padded[1:]), sizes)
        return rounded(result if spans is None else _inside(result, x, spans), x.q.dtype)

    if not is_ragged(x):
        return library(None)
    spans, exact = find(x, call.band, call.library_band, kernels.slots)
    return lax.cond(
        exact & kernels.fits(spans),
        lambda: library(spans),
        lambda: rounded(by_composing(x, call, *outcome), x.q.dtype),
    )


def forward(kernels: Kernels, x: Operands, call: Call) -> Partial:
    def one(x: Operands) -> Partial:
        return _run(kernels, call, [x.v.shape[3]], kernels.forward, composed.forward, x)

    # Mapped as a whole, or vmap would turn the cond into running both of its branches.
    return sequential_vmap(one)(x)


def backward(kernels: Kernels, x: Operands, call: Call, outcome: Outcome) -> Gradients:
    def one(x: Operands, outcome: Outcome) -> Gradients:
        sizes = [x.q.shape[3], x.k.shape[3], x.v.shape[3]]
        return _run(kernels, call, sizes, kernels.backward, composed.backward, x, outcome)

    return sequential_vmap(one)(x, outcome)
