"""A whole Transformer block, and the rules for its logical axes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer, LogicalRules

from ...common._checks import check_choice, check_length, check_size, divide
from .. import sharding as axes
from ..sharding import with_sharding_constraint_by_logical_axes as constrain
from ._decoding import Progress, is_causal
from ._dense import LayerNorm
from ._mlp import Function, LayerNormMLP
from ._multi_head_attention import (
    MultiHeadAttention,
    fields,
    linear_fields,
    norm_fields,
    token_axes,
    tokens,
)
from ._parameters import dropout, drops
from ._positions import RelativePositionBiases

_SAME_IN_ATTENTION = (
    *("num_attention_heads", "num_gqa_groups", "attention_dropout", "dropout_rng_name", "dtype"),
    *("layernorm_type", "layernorm_epsilon", "zero_centered_gamma", "use_bias", "bias_init"),
    *("enable_rotary_pos_emb", "rotary_pos_emb_windows", "rotary_pos_emb_group_method"),
    *("low_rank_adaptation_scope", "low_rank_adaptation_dim", "low_rank_adaptation_alpha"),
    *("fuse_qkv_params", "transpose_batch_sequence", "enable_sequence_parallel"),
    *("scale_attn_logits", "scaled_query_init", "window_size", "softmax_type"),
)


def extend_logical_axis_rules(rules: LogicalRules) -> LogicalRules:
    """Add to Flax's logical axis `rules` those of `TransformerLayer`, by the current resource.

    Call it inside `autocast` or `global_shard_guard`. A rule that disagrees with those is an error.
    """
    rules, ours = tuple(rules), axes.get_sharding_map_logic_axis_to_mesh_axis()
    if axes.global_mesh_resource() == axes.MeshResource():
        ours = {}
    for rule in rules:
        if isinstance(rule, str) or len(rule) != 2 or not isinstance(rule[0], str):
            raise ValueError(f"rules has {rule!r}, expected (logical axis, mesh axis or None).")
        own = ours.get(rule[0], rule[1])
        if rule[1] != own and not (isinstance(own, tuple) and rule[1] in own):
            raise ValueError(
                f"rules maps {rule[0]!r} to {rule[1]!r}, but the MeshResource maps it to "
                f"{own!r}. Remove the rule or change the resource."
            )
    given = {name for name, _ in rules}
    return *rules, *(rule for rule in ours.items() if rule[0] not in given)


class TransformerLayerType(Enum):
    """A decoder also attends to an encoder's output. A GPT or a Llama is made of encoders."""

    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(nn.Module):
    """`MultiHeadAttention` and `LayerNormMLP`, each with dropout and a residual connection.

    The submodules are `attention` and `mlp`. A decoder has `self_attention` and
    `encoder_decoder_attention` in place of the first. `enable_relative_embedding` adds the bias of
    `relative_embedding`, or else of a submodule `relpos_bias`. `output_layernorm` moves the first
    norm to the end. `drop_path` drops whole examples from self-attention and the MLP.
    """

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[str | Function] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Dtype = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: tuple[int, int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    ) -> jax.Array:
        """Return an array of the shape and dtype of `inputs`.

        That is [batch, sequence, hidden], or sequence first if `transpose_batch_sequence`; so is a
        decoder's `encoded`. A mask is [batch, 1, queries, keys], and hides where it is not
        zero. `decode` is `MultiHeadAttention`'s. `max_decode_length` must be the cache's length.
        """
        x = self._residual_layout(self._checked(inputs, encoded, encoder_decoder_mask, decode))
        name = "attention" if encoded is None else "self_attention"
        cache: Any = self.get_variable("cache", name, {}) if decode else {}
        start, length = cache.get("cache_index"), self._length(cache.get("cached_key", x))
        check_length("max_decode_length", max_decode_length)
        if decode and max_decode_length not in (None, length):
            raise ValueError(
                f"max_decode_length is {max_decode_length}, but the cache's is {length}."
            )
        # With nothing between a branch and its sum, its last product adds the residual stream.
        dropped = any(drops(self, rate, deterministic) for rate in ("hidden_dropout", "drop_path"))
        watched = self.is_mutable_collection("intermediates")  # a branch's own result is wanted
        skip = not (dropped or watched or self.apply_residual_connection_post_layernorm)

        def join(x: jax.Array, branch: tuple[jax.Array, Any], droppable: bool) -> jax.Array:
            total = branch[0] if skip else self._add(x, *branch, deterministic, droppable)
            return self._residual_layout(total)

        branch = self._attention(
            name,
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            **fields(self, "score_mod", "score_mod_bprop"),
        )(
            x,
            None,
            attention_mask,
            self._relative_bias(length),
            decode=decode,
            deterministic=deterministic,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            _skip=skip,
        )
        x = join(x, branch, True)
        if encoded is not None:
            cross = self._attention("encoder_decoder_attention", attn_mask_type="padding")
            branch = cross(
                x,
                encoded,
                encoder_decoder_mask,
                deterministic=deterministic,
                _progress=None if start is None else Progress(start, length),
                _skip=skip,
            )
            x = join(x, branch, False)
        x = join(x, self._mlp()(x, deterministic, _skip=skip), True)
        if self.output_layernorm:
            own: Any = {"bias_axes": (axes.W_NO_SHARD_AXES,), "name": "output_layernorm"}
            x = LayerNorm(dtype=self.dtype, **own, **norm_fields(self))(x)
        return x

    @nn.nowrap
    def _checked(self, inputs: Any, encoded: Any, cross_mask: Any, decode: bool) -> jax.Array:
        for name in "hidden_size", "mlp_hidden_size", "num_attention_heads":
            check_size(name, getattr(self, name))
        check_choice("layer_type", self.layer_type, list(TransformerLayerType))
        if self.relative_embedding is not None and not self.enable_relative_embedding:
            raise ValueError(
                "relative_embedding is given, but enable_relative_embedding is False. "
                "Enable it, or pass None."
            )
        x = tokens("inputs", inputs)
        if self.layer_type is TransformerLayerType.DECODER:
            if encoded is None:
                raise ValueError("encoded is None, but a decoder attends to it.")
        elif encoded is not None or cross_mask is not None:
            raise ValueError(
                "An encoder takes no encoded or encoder_decoder_mask. Pass a mask by the keyword "
                "attention_mask, or set layer_type to TransformerLayerType.DECODER."
            )
        elif decode and not is_causal(self.self_attn_mask_type):
            raise ValueError("decode is True, but an encoder decodes only with a causal mask type.")
        return x

    @nn.nowrap
    def _length(self, x: jax.Array) -> int:
        return x.shape[0 if self.transpose_batch_sequence else 1]

    @nn.nowrap
    def _residual_layout(self, x: jax.Array) -> jax.Array:
        return constrain(x, (*token_axes(self, True), axes.HIDDEN_AXES))

    @nn.nowrap
    def _relative_bias(self, length: int) -> jax.Array | None:
        if not self.enable_relative_embedding:
            return None
        module = self.relative_embedding
        if module is None:
            init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
            heads = self.num_attention_heads
            module = RelativePositionBiases(
                32, 128, heads, init, dtype=self.dtype, name="relpos_bias"
            )
        return module(length, length, self.layer_type is TransformerLayerType.ENCODER)

    @nn.nowrap
    def _attention(self, name: str, **own: Any) -> MultiHeadAttention:
        return MultiHeadAttention(
            divide(
                "hidden_size", self.hidden_size, "num_attention_heads", self.num_attention_heads
            ),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            kernel_init=self.mha_kernel_init,
            float32_logits=self.float32_attention_logits,
            name=name,
            **fields(self, *_SAME_IN_ATTENTION),
            **own,
        )

    @nn.nowrap
    def _mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            self.mlp_hidden_size,
            ln_bias_axes=(axes.W_NO_SHARD_AXES,),
            kernel_init=self.mlp_kernel_init,
            kernel_axes_1=(axes.W_FSDP_AXES, axes.W_JOINED_AXES, axes.W_TP_AXES),
            kernel_axes_2=(axes.W_TP_AXES, axes.W_FSDP_AXES),
            bias_axes_1=(axes.W_JOINED_AXES, axes.W_TP_AXES),
            bias_axes_2=(axes.W_NO_SHARD_AXES,),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            layernorm_input_axes=(*token_axes(self, True), axes.HIDDEN_AXES),
            dot_1_input_axes=(*token_axes(self, False), axes.HIDDEN_AXES),
            dot_2_input_axes=(*token_axes(self, False), axes.HIDDEN_TP_AXES),
            name="mlp",
            **norm_fields(self),
            **linear_fields(self, "mlp"),
        )

    @nn.nowrap
    def _add(
        self, x: jax.Array, y: jax.Array, normed: Any, deterministic: bool, droppable: bool
    ) -> jax.Array:
        """Join the branch `y` to the residual stream."""
        y, rng = self._residual_layout(y), self.dropout_rng_name
        if drops(self, "hidden_dropout", deterministic):
            y = dropout(
                y, self.hidden_dropout, self.hidden_dropout_dims, "hidden_dropout_dims", rng
            )
        if drops(self, "drop_path", deterministic) and droppable:
            within_example = (0, 2) if self.transpose_batch_sequence else (1, 2)
            y = dropout(y, self.drop_path, within_example, "drop_path", rng)
        residual = normed if self.apply_residual_connection_post_layernorm else x
        return y + residual
