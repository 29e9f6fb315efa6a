"""Attention as a function, the description of packed sequences, and load-balancing orders."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from ..common._checks import check_choice, check_finite, check_probability, check_size, check_window
from ._attention import backends, request
from ._attention.call import Call, Operands, nothing_seen, rounded
from ._attention.context import Context, check_order, original_index
from ._attention.descriptor import SequenceDescriptor
from ._attention.function import Plan, attend
from ._attention.options import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    member_of,
)
from ._backend import manual
from ._backend.device import target
from ._core.explicit import run_automatically, spec_of

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    """The member for a spelling such as "no_mask" or "padding_causal"."""
    return member_of(AttnMaskType, "attn_mask_type", attn_mask_type)


def fused_attn(
    qkv: Sequence[Array],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bprop: Callable[..., Any] | None = None,
    score_mod_tensors: Mapping[str, Any] | None = None,
    score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    return_max_logit: bool = False,
) -> Any:
    """Return softmax(scaling_factor · QKᵀ + bias) V as [b, sq, h, dv], in the dtype of Q.

    `qkv` holds the arrays of `qkv_layout`. Dropout applies if `is_training`, and then needs a key
    as `seed`. `softmax_offset` is [1, h, 1, 1], for the learnable softmax. `stripe_size` is the one
    that `reorder_causal_load_balancing` got. The rest is as in `flax.DotProductAttention`.
    """
    modifiers = (score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors)
    if any(each is not None for each in modifiers):
        raise NotImplementedError(
            "score_mod and its companions build cuDNN graphs, which AMD's libraries cannot run. "
            "Express the change as a bias, a mask or a window."
        )
    check_window("window_size", window_size)
    check_probability("The attention dropout", dropout_probability)
    check_size("max_segments_per_seq", max_segments_per_seq)
    check_finite("The scale of attention", scale := float(scaling_factor))
    layout = member_of(QKVLayout, "qkv_layout", qkv_layout)
    mask_type = member_of(AttnMaskType, "attn_mask_type", attn_mask_type)
    bias_type = member_of(AttnBiasType, "attn_bias_type", attn_bias_type)
    strategy = member_of(CPStrategy, "context_parallel_strategy", context_parallel_strategy)
    softmax_type = member_of(AttnSoftmaxType, "softmax_type", softmax_type)

    x = request.with_bias(request.separate(qkv, layout), bias, bias_type, scale)
    sinks = request.sinks_of(softmax_type, softmax_offset, x.q.shape[2])
    balanced = context_parallel_causal_load_balanced
    context = request.context_of(
        x, context_parallel_axis, strategy, balanced, layout.is_thd(), stripe_size
    )
    call = Call(
        request.band_of(mask_type, window_size),
        scale,
        backends.settings(),
        target(),
        float(dropout_probability) if is_training else 0.0,
        max_segments_per_seq,
        max_logit=return_max_logit,
    )
    results = run_automatically(
        partial(_attend, Plan(call, context, context_checkpoint_name), mask_type),
        (x, sinks, sequence_descriptor, seed),
        lambda: (PartitionSpec(*spec_of(x.q)), PartitionSpec())[: 1 + return_max_logit],
    )
    return results if return_max_logit else results[0]


def _attend(
    plan: Plan, mask_type: AttnMaskType, x: Operands, sinks: Any, described: Any, seed: Any
) -> tuple[Array, ...]:
    """The output and, if the call asks for it, each head's largest logit."""
    x, call = request.with_sequences(x, plan.call, described, mask_type, plan.context)
    if call.dropout:
        x = request.with_noise(x, seed, plan.context)
    x, sinks = manual.vary((x, sinks), manual.varying((x, sinks)))
    if 0 in (*x.q.shape[:3], x.k.shape[1]):
        out, _, peaks = rounded(nothing_seen(x, call), x.q.dtype)
    else:
        out, peaks = attend(plan._replace(call=call), x, sinks)
    if peaks is None:
        return (out,)
    peak = lax.stop_gradient(peaks).max((0, 2), initial=-jnp.inf)
    if plan.context.bound:
        peak = lax.pmax(peak, plan.context.axis)
    return out, peak.astype(out.dtype)


def _order(
    tensor: Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None
) -> np.ndarray:
    check_choice("strategy", strategy, list(ReorderStrategy))
    check_size("cp_size", cp_size)
    check_choice("seq_dim", seq_dim, range(-tensor.ndim, tensor.ndim))
    index = np.arange(length := tensor.shape[seq_dim])
    if cp_size == 1 or length == 0:
        return index
    stripe = check_order(strategy, cp_size, stripe_size, length)
    return original_index(index, length, Context(size=cp_size, order=strategy, stripe=stripe))


def reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Reorder axis `seq_dim` so that each of `cp_size` shards has the same causal work.

    Attention expects `DualChunkSwap` for BSHD layouts, and `Striped` for THD ones. A stripe has 1
    token unless `stripe_size` says otherwise.
    """
    return jnp.take(tensor, _order(tensor, strategy, cp_size, seq_dim, stripe_size), seq_dim)


def inverse_reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Undo `reorder_causal_load_balancing`."""
    order = _order(tensor, strategy, cp_size, seq_dim, stripe_size)
    return jnp.take(tensor, order.argsort(), seq_dim)
