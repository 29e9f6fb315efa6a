"""Attention by AMD's libraries, through the core's adapters: AITER's assembly, CK and AOTriton."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from ...common import _attention_rules as rules
from ...common._attention_rules import VECTOR, Problem
from ...common._op_table import AttentionLibrary
from .._backend import ffi
from .call import Call, Gradients, Operands, Outcome, Partial, sum_to
from .library import Kernels, head_size, slots_for, why_not_by_spans
from .spans import Side, Spans, is_ragged


def _problem(x: Operands, call: Call, gaps: bool) -> Problem:
    """Spans are packed sequences. Without `gaps`, what lies between them makes further ones."""
    (batch, queries, heads, _), keys, packed = x.q.shape, x.k.shape[1], is_ragged(x)
    slots = slots_for(x, call)
    return Problem(
        dtype=rules.DTYPES[x.q.dtype.name],
        head_size=head_size(x),
        heads=heads,
        grouped=x.k.shape[2] != heads,
        tokens=batch * queries,
        sequences=batch * ((slots if gaps else 2 * slots + 1) if packed else 1),
        queries=queries,
        keys=keys,
        token_stride=heads * head_size(x),
        packed=packed,
        gaps=gaps,
        square=queries == keys and not gaps,
        left=call.library_band.left,
        right=call.library_band.right,
        bottom_right=call.library_band.bottom_right,
        bias="nobias" if x.bias is None else "dbias" if call.bias_gradient else "bias",
        dropout=call.dropout > 0,
        training=call.training,
        deterministic=call.settings.deterministic,
        capturing=False,  # the handlers are kept out of XLA's command buffers
    )


def _gaps_to_try(library: str, x: Operands, call: Call) -> list[bool]:
    """Gaps cost no work. To do without them, the keys have to lie as the queries do."""
    if not is_ragged(x):
        return [False]
    hopeful = library == "aotriton" and x.q.shape[1] == x.k.shape[1]  # as it has no other way
    return [True, False] if call.same_tokens or hopeful else [True]


def accept(library: str, x: Operands, call: Call) -> Kernels | str:
    arch = call.target.arch
    if reason := rules.why_absent(library, arch):
        return reason
    if not call.target.native:
        return rules.NO_ADAPTERS
    if reason := why_not_by_spans(x, call):
        return reason
    assembly = rules.has_forward_assembly(arch, call.target.compute_units)
    for gaps in _gaps_to_try(library, x, call):
        problem = _problem(x, call, gaps)
        if not isinstance(passes := rules.choose(library, problem, assembly), str):
            forward = partial(_forward, problem, passes[0], call)
            backward = partial(_backward, problem, passes[1], call)
            return Kernels(forward, backward, slots_for(x, call), partial(_fits, problem))
        reason = passes
    return reason


def _fits(problem: Problem, spans: Spans) -> Array | bool:
    return problem.gaps or (jnp.stack(spans.queries) == jnp.stack(spans.keys)).all()


def _without_gaps(side: Side, length: int) -> Side:
    """With a span for what lies before each one, and for the rest of the row."""
    edges = lax.collapse(jnp.stack((side.starts, side.starts + side.lengths), 2), 1, 3)
    starts = jnp.pad(edges, ((0, 0), (1, 0)))
    return Side(starts, jnp.diff(starts, append=length))


def _bounds(problem: Problem, spans: Spans) -> dict[str, Array]:
    def starts(side: Side, length: int) -> Array:
        return jnp.append(side.in_batch(length), len(side.starts) * length)

    if not problem.gaps:
        return {"starts_q": starts(_without_gaps(spans.queries, problem.queries), problem.queries)}
    bounds = {}
    for tag, side, length in zip("qk", spans, (problem.queries, problem.keys)):
        bounds[f"starts_{tag}"] = starts(side, length)
        bounds[f"offsets_{tag}"] = jnp.pad(side.lengths.cumsum(), (1, 0))
    return {name: each.astype(jnp.int32) for name, each in bounds.items()}


def _bias(problem: Problem, bias: Array) -> ffi.View:
    """[b, h, sq, skv], where each row is dense and starts at a multiple of 16 bytes."""
    rows = problem.queries if problem.distinct_bias_rows else bias.shape[2]
    bias = jnp.broadcast_to(bias, (*bias.shape[:2], rows, problem.keys))
    bias = jnp.pad(bias, [(0, 0)] * 3 + [(0, -problem.keys % VECTOR)])
    batch, heads, _, width = bias.shape
    strides = (batch > 1) * heads * rows * width, (heads > 1) * rows * width, (rows > 1) * width, 1
    shape = problem.sequences, problem.heads, problem.queries, problem.keys
    return ffi.View(bias, shape, strides)


def _as_batch(problem: Problem, x: Array) -> Array:
    return lax.collapse(x, 0, 2)[None] if problem.packed else x


def _arguments(
    problem: Problem, library: AttentionLibrary, call: Call, x: Operands, spans: Spans | None
) -> dict[str, Any]:
    """Those that both ops have."""
    arguments: dict[str, Any] = {name: _as_batch(problem, each) for name, each in zip("qkv", x)}
    if x.bias is not None:
        arguments["bias"] = _bias(problem, x.bias)
    if spans is not None:
        arguments |= _bounds(problem, spans)
    if problem.dropout:  # so each shard, and each step around a ring, has its own seed
        seed = jnp.stack((x.query_noise[0, 0, 0], x.key_noise[0]))
        arguments["seed"] = jnp.stack((seed, jnp.zeros_like(seed)))
    return arguments | problem.attributes(library, call.scale, call.dropout)


def _rows_by_token(
    problem: Problem, library: AttentionLibrary, rows: Array, spans: Spans | None
) -> Array:
    """A library's `lse` as [b, h, q]."""
    heads, queries = problem.heads, problem.queries
    if spans is None:
        return rows.reshape(-1, heads, queries)
    if rules.has_row_for_each_sequence(library):
        side = _without_gaps(spans.queries, queries)
        return side.rows_by_token(rows.reshape(-1, heads, queries))
    return rows[: heads * problem.tokens].reshape(heads, -1, queries).swapaxes(0, 1)


def _rows_for_library(
    problem: Problem, library: AttentionLibrary, lse: Array, spans: Spans | None
) -> Array:
    if spans is None:
        return lse.ravel()
    if rules.has_row_for_each_sequence(library):
        return _without_gaps(spans.queries, problem.queries).rows_by_span(lse).ravel()
    return jnp.pad(lse.swapaxes(0, 1).ravel(), (0, problem.rows(library) - lse.size))


def _forward(
    problem: Problem, library: AttentionLibrary, call: Call, x: Operands, spans: Spans | None
) -> Partial:
    arguments = _arguments(problem, library, call, x, spans)
    results = ffi.call(
        "attention_forward",
        **arguments,
        out=ShapeDtypeStruct(arguments["q"].shape, x.q.dtype),
        lse=ShapeDtypeStruct((problem.rows(library),), jnp.float32),
        counter=ShapeDtypeStruct((1,), jnp.int32) if rules.needs_counter(library) else None,
    )
    lse = _rows_by_token(problem, library, results["lse"], spans)
    # For a query that sees no key, AOTriton writes +inf.
    return Partial(results["out"].reshape(x.q.shape), jnp.where(lse == jnp.inf, -jnp.inf, lse))


def _backward(
    problem: Problem,
    library: AttentionLibrary,
    call: Call,
    x: Operands,
    spans: Spans | None,
    outcome: Outcome,
) -> Gradients:
    arguments = _arguments(problem, library, call, x, spans)
    groups, size = x.k.shape[2:]
    of_keys = (*arguments["k"].shape[:2], problem.gradient_heads(library, groups), size)
    lse = _rows_for_library(problem, library, outcome.lse, spans)

    def room(shape: tuple[int, ...] | None, dtype: Any = x.q.dtype) -> ShapeDtypeStruct | None:
        return None if shape is None else ShapeDtypeStruct(shape, dtype)

    results = ffi.call(
        "attention_backward",
        **arguments,
        out=_as_batch(problem, outcome.out),
        lse=lse,
        dout=_as_batch(problem, outcome.dout),
        dq=room(arguments["q"].shape),
        dk=room(of_keys),
        dv=room(of_keys),
        dbias=room(problem.dbias_shape),
        delta=room(lse.shape, jnp.float32),
        dq_sums=room(problem.sums_shape(library), jnp.float32),
        deterministic=problem.deterministic,
    )
    dk, dv = (results[name].reshape(*x.k.shape[:3], -1, size).sum(3) for name in ("dk", "dv"))
    dbias = sum_to(results["dbias"][..., : problem.keys], x.bias) if "dbias" in results else None
    return Gradients(results["dq"].reshape(x.q.shape), dk, dv, dbias)
