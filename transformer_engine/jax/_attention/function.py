"""Attention's differentiation rule. Sinks are added here, so that every back end has them."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from . import shards
from .call import Call, Operands, Outcome, Partial, by_token, finite
from .context import Context


class Plan(NamedTuple):
    call: Call
    context: Context
    checkpoint_name: str


def _run(plan: Plan, call: Call, x: Operands, sinks: Array | None) -> Partial:
    out, lse, peak = shards.forward(x, call, plan.context)
    if sinks is not None:
        total = jnp.logaddexp(lse, sinks[..., 0])
        out, lse = out * by_token(jnp.exp(lse - finite(total))), total
    return Partial(out.astype(x.q.dtype), finite(lse), peak)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(plan: Plan, x: Operands, sinks: Array | None) -> tuple[Array, Array | None]:
    """The output and each query's largest logit, which has no gradient."""
    # Libraries drop differently, so with dropout the choice must not depend on a backward pass.
    out, _, peak = _run(plan, plan.call._replace(training=plan.call.dropout > 0), x, sinks)
    return out, peak


def _forward(plan: Plan, x: Operands, sinks: Any) -> tuple[Any, Any]:
    # Only the structure of a residual is static: () says that the bias needs a gradient.
    wanted = () if x.bias is not None and x.bias.perturbed else None
    x, sinks = custom_vjp_primal_tree_values((x, sinks))
    call = plan.call._replace(training=True, bias_gradient=wanted is not None)
    out, lse, peak = _run(plan, call, x, sinks)
    out, lse = (checkpoint_name(each, plan.checkpoint_name) for each in (out, lse))
    return (out, peak), (x, sinks, out, lse, wanted)


def _backward(plan: Plan, saved: Any, cotangents: Any) -> tuple[Operands, Array | None]:
    (x, sinks, out, lse, wanted), dout = saved, cotangents[0]
    if isinstance(dout, SymbolicZero):
        return Operands(None, None, None), None
    call = plan.call._replace(training=True, bias_gradient=wanted is not None)
    gradients = shards.backward(x, call, Outcome(out, lse, dout), plan.context)
    dsinks = None
    if sinks is not None:
        real = True if x.query_ids is None else x.query_ids[..., None, None] != 0
        terms = by_token(jnp.exp(sinks[..., 0] - lse)) * out * dout
        dsinks = -jnp.where(real, terms, 0).sum((0, 1, 3)).reshape(sinks.shape)
    return Operands(*(g if g is None else g.astype(x.q.dtype) for g in gradients)), dsinks


attend.defvjp(_forward, _backward, symbolic_zeros=True)
