"""What all libraries share: padded heads, spans, and a way out for masks that spans cannot say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from ...common._attention_rules import DTYPES, VECTOR, why_no_library
from ...common._formats import round_up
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


def run(
    kernels: Kernels, call: Call, otherwise: Callable[..., Any], x: Operands, *outcome: Outcome
) -> Any:
    """The forward pass or, given the outcome, the backward one. So does `otherwise`."""

    def by_library(spans: Spans | None, *records: Any) -> Any:
        padded, *rest = (_with_heads(record, [head_size(x)] * 3) for record in records)
        result = (kernels.backward if outcome else kernels.forward)(padded, spans, *rest)
        result = _with_heads(result, [a.shape[3] for a in (x[:3] if outcome else [x.v])])
        return rounded(result if spans is None else _inside(result, x, spans), x.q.dtype)

    # Mapped as a whole, or vmap would turn the cond into running both of its branches.
    @sequential_vmap
    def one(*records: Any) -> Any:
        if not is_ragged(x):
            return by_library(None, *records)
        spans, exact = find(records[0], call.band, call.library_band, kernels.slots)
        return lax.cond(
            exact & kernels.fits(spans),
            lambda: by_library(spans, *records),
            lambda: rounded(otherwise(*records), x.q.dtype),
        )

    return one(x, *outcome)
