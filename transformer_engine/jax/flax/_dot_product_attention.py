"""Attention without projections, as a Flax module."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from ...common._checks import check_size
from .._attention.options import AttnBiasType, AttnSoftmaxType, QKVLayout, member_of
from .._attention.request import counts_of, separate
from ..attention import SequenceDescriptor, fused_attn
from ..sharding import HEAD_AXES

# NVIDIA's checkpoints have the offset under the name of whichever back end made them.
_OFFSET_OWNERS = ("_FusedDotProductAttention_0", "_UnfusedDotProductAttention_0")


class _SoftmaxOffset(nn.Module):
    @nn.compact
    def __call__(self, heads: int) -> Any:
        zeros = nn.with_logical_partitioning(nn.initializers.zeros, (None, HEAD_AXES, None, None))
        return self.param("softmax_offset", zeros, (1, heads, 1, 1), jnp.float32)


class DotProductAttention(nn.Module):
    """softmax(scale_factor · QKᵀ + bias) V, by the first back end that accepts the call.

    Attributes:
        head_dim, num_attention_heads: the last two sizes of the query.
        num_gqa_groups: the heads of the key and the value. None takes them as they come.
        attention_dropout, dropout_rng_name: the share of weights to drop, and the stream of keys.
        attn_mask_type: "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right" or
            "padding_causal_bottom_right". A `sequence_descriptor` applies under all of them.
        attn_bias_type: "no_bias", "pre_scale_bias" or "post_scale_bias". None is the last, if
            there is a bias.
        dtype: if given, the inputs must have it.
        float32_logits: has no effect, as the logits are always float32.
        qkv_layout: "bshd_bshd_bshd"; "bshd_bs2hd", where `key` is [b, s, 2, g, d] and `value` is
            not read; or "bs3hd", where `query` is [b, s, 3, h, d] and neither is. "thd_thd_thd",
            "thd_t2hd" and "t3hd" have the same shapes, with several sequences in a row.
        scale_factor: None is 1 / sqrt(head_dim).
        transpose_batch_sequence: the query, key, value and output start with [s, b].
        window_size: (left, right): query i sees the keys from i - left to i + right. -1 is no
            limit, and under a causal type right is 0.
        max_segments_per_seq: the sequences in a row that a library makes room for. A batch with
            more is right all the same, but slower.
        context_parallel_axis: the mesh axis that splits the sequence, or "".
        context_parallel_strategy: "ALL_GATHER", which "DEFAULT" also means, or "RING".
        context_parallel_causal_load_balanced: the tokens went through
            `attention.reorder_causal_load_balancing`.
        context_checkpoint_name: under this name, a `jax.checkpoint` policy can save all that the
            backward pass needs besides the inputs.
        softmax_type: "vanilla"; "off_by_one", which adds 1 to the denominator; or "learnable",
            which adds the exponential of the parameter `softmax_offset`, float32 [1, h, 1, 1].
        score_mod, score_mod_bprop: must be None. They are callbacks that build cuDNN graphs.
        return_max_logit: also return each head's largest visible logit, [h], with no gradient.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: Any = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: Any = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: Any = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None
    return_max_logit: bool = False

    @nn.compact
    def __call__(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        sequence_descriptor: SequenceDescriptor | Array | None = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: SequenceDescriptor | Array | None = None,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return [b, sq, h, dv] for query [b, sq, h, d], key [b, skv, g, d], value [b, skv, g, dv].

        `sequence_descriptor`, whose older name is `mask`, may also be an array in which non-zero
        hides. That and `bias` are [b, h, sq, skv], with 1 for any of these. A query that sees no
        key gives zeros. `deterministic` turns dropout off.
        """
        if mask is not None:
            if sequence_descriptor is not None:
                raise ValueError("Both sequence_descriptor and mask are given, expected one.")
            warnings.warn("Pass mask as sequence_descriptor.", DeprecationWarning, stacklevel=2)
        layout = member_of(QKVLayout, "qkv_layout", self.qkv_layout)
        given = (query, key, value)[: len(counts_of(layout))]
        qkv = separate([self._swap(x) for x in given], layout)[:3]
        self._check(*qkv[:2])
        implied = AttnBiasType.NO_BIAS if bias is None else AttnBiasType.POST_SCALE_BIAS
        drops = not deterministic and self.attention_dropout > 0
        result = fused_attn(
            qkv,
            bias,
            sequence_descriptor if mask is None else mask,
            self.make_rng(self.dropout_rng_name) if drops else None,
            self.attn_bias_type or implied,
            self.attn_mask_type,
            layout.to_separate(),
            self.softmax_type,
            qkv[0].shape[3] ** -0.5 if self.scale_factor is None else self.scale_factor,
            self.attention_dropout,
            not deterministic,
            1 if self.max_segments_per_seq is None else self.max_segments_per_seq,
            self.window_size,
            self.context_parallel_strategy,
            self.context_parallel_causal_load_balanced,
            self.context_parallel_axis,
            self.context_checkpoint_name,
            softmax_offset=self._offset(qkv[0].shape[2]),
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            return_max_logit=self.return_max_logit,
        )
        return (self._swap(result[0]), result[1]) if self.return_max_logit else self._swap(result)

    @nn.nowrap
    def _swap(self, x: Any) -> Any:
        return x.swapaxes(0, 1) if self.transpose_batch_sequence and jnp.ndim(x) > 1 else x

    @nn.nowrap
    def _check(self, q: Array, k: Array) -> None:
        manual = jax.sharding.get_abstract_mesh().manual_axes  # shard_map may split the heads
        groups = k.shape[2] if self.num_gqa_groups is None else self.num_gqa_groups
        for name, size, whose, found in (
            ("head_dim", self.head_dim, "query", q.shape[3]),
            ("num_attention_heads", self.num_attention_heads, "query", q.shape[2]),
            ("num_gqa_groups", groups, "key", k.shape[2]),
        ):
            check_size(name, size)
            shared_out = manual and name != "head_dim" and found and size % found == 0
            if size != found and not shared_out:
                raise ValueError(f"{name} is {size}, but the {whose} has {found}.")
        if self.dtype is not None and jnp.dtype(self.dtype) != q.dtype:
            raise TypeError(f"dtype is {jnp.dtype(self.dtype)}, but the query is {q.dtype}.")

    @nn.nowrap
    def _offset(self, heads: int) -> Array | None:
        if AttnSoftmaxType.from_str(self.softmax_type) != AttnSoftmaxType.LEARNABLE_SOFTMAX:
            return None
        owner = _OFFSET_OWNERS[self.has_variable("params", _OFFSET_OWNERS[1])]
        return _SoftmaxOffset(name=owner)(heads)
