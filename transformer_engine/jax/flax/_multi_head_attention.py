"""Attention with its projections."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Dtype, Initializer
from jax.ad_checkpoint import checkpoint_name

from ...common._checks import check_choice, check_size, divide
from .. import sharding as axes
from ..sharding import with_sharding_constraint_by_logical_axes as constrain
from ._decoding import Cache, Progress, hidden_keys, is_causal, rows_from
from ._dense import DenseGeneral, LayerNormDenseGeneral
from ._dot_product_attention import DotProductAttention
from ._parameters import floating, side_by_side
from ._positions import rotate

_NORMAL = nn.initializers.variance_scaling(1.0, "fan_in", "normal")
_ADAPTABLE = "qkv_proj", "output_proj", "mlp"
_SCOPES = "none", "all", *_ADAPTABLE, *(f"exclude_{part}" for part in _ADAPTABLE)
_RENAMED = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}


class MultiHeadAttention(nn.Module):
    """A norm, projections to queries, keys and values, attention, and a projection back.

    The projections are the submodules `qkv` for self-attention, `query` and `kv` for grouped-query
    or cross-attention, or `query`, `key` and `value` unless `fuse_qkv_params`; and `out`. The first
    holds the norm. Logits are divided by √head_dim if `scale_attn_logits`, and the initial query
    kernel is if `scaled_query_init`. Rotary pairs are neighbours ("consecutive") or half a head
    apart ("alternate"). `low_rank_adaptation_scope` is "none", "all", "qkv_proj", "output_proj",
    "mlp", or one of the last three after "exclude_". The last five fields are old names.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Dtype = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: tuple[int, int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    def __post_init__(self) -> None:
        if self.output_layernorm is not None:
            raise ValueError("output_layernorm is obsolete. Use input_layernorm, its opposite.")
        for old, new in _RENAMED.items():
            if getattr(self, old) is not None:
                warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)
                setattr(self, new, getattr(self, old))
                setattr(self, old, None)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array | None,
        mask: Any = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
        _progress: Progress | None = None,
        _skip: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Return the result, shaped like `inputs_q`, and the norm's result or None.

        The inputs are [batch, sequence, hidden], or sequence first if `transpose_batch_sequence`.
        It is self-attention if `inputs_kv` is None or is the very object `inputs_q`. `mask` and
        `bias` are those of `DotProductAttention`. With `decode`, the inputs are the next tokens
        after those in the collection "cache", which `init` makes as long as its input.
        """
        x, memory = self._checked(inputs_q, inputs_kv)
        query, key, value, normed = self._project(x, memory)
        sequence = 0 if self.transpose_batch_sequence else 1
        cache = Cache(self, key, sequence) if decode else None
        if cache and cache.is_new:
            cache = None
        progress = cache.progress if cache else _progress
        if self.enable_rotary_pos_emb:
            start = progress.start if progress else None
            query, key = self._rotate(query, start), self._rotate(key, start if cache else None)
        if cache:
            key, value = cache.append(key, value)
        masking = {"attn_mask_type": self.attn_mask_type, "window_size": self.window_size}
        if progress:
            masking = {"attn_mask_type": "padding", "window_size": None}
            mask = self._mask_from(progress, query, key, mask, cached=bool(cache))
            bias = None if bias is None else rows_from("bias", bias, progress, x.shape[sequence])
        by_head = (*token_axes(self, False), axes.HEAD_AXES, axes.HIDDEN_AXES)
        mixed: Any = self._attention(masking)(
            constrain(query, by_head),
            constrain(key, by_head),
            constrain(value, by_head),
            mask,
            bias,
            deterministic=deterministic,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
        )
        out = checkpoint_name(self._merge(mixed, x.shape[-1], x if _skip else None), "out_proj")
        return cache.unless_full(out) if cache else out, normed

    @property
    def _groups(self) -> int:
        return self.num_attention_heads if self.num_gqa_groups is None else self.num_gqa_groups

    @nn.nowrap
    def _checked(self, inputs_q: Any, inputs_kv: Any) -> tuple[jax.Array, jax.Array | None]:
        """The input of the queries, and that of the keys if it is another."""
        check_size("head_dim", self.head_dim)
        check_size("num_attention_heads", self.num_attention_heads)
        check_size("num_gqa_groups", self._groups)
        divide("num_attention_heads", self.num_attention_heads, "num_gqa_groups", self._groups)
        x = tokens("inputs_q", inputs_q)
        check_size("The width of inputs_q", x.shape[-1])
        if inputs_kv is None or inputs_kv is inputs_q:
            return x, None
        memory, batch = tokens("inputs_kv", inputs_kv), 1 if self.transpose_batch_sequence else 0
        if (memory.dtype, memory.shape[batch]) != (x.dtype, x.shape[batch]):
            raise ValueError(
                f"inputs_kv is {memory.dtype}{list(memory.shape)}, expected the dtype and the "
                f"batch size of inputs_q, which is {x.dtype}{list(x.shape)}."
            )
        if self.has_variable("params", "qkv"):
            raise ValueError(
                "The parameters are for self-attention, but inputs_kv is not the same object as "
                "inputs_q. A transformation such as jit makes two of it: pass inputs_kv=None."
            )
        return x, memory

    @nn.nowrap
    def _project(self, x: jax.Array, memory: jax.Array | None) -> tuple[Any, ...]:
        """Queries, keys and values by head, and the norm's result."""
        init = self.kernel_init or _NORMAL
        divisor = self.head_dim**0.5 if self.scaled_query_init else 1.0
        width, kv_width = self.num_attention_heads * self.head_dim, self._groups * self.head_dim

        def query_init(*args: Any) -> jax.Array:
            return init(*args) / divisor

        if self.fuse_qkv_params and memory is None and width == kv_width:
            first = self._normed("qkv", (3, width), side_by_side(query_init, init, init), False)
            joined, normed = first(x)
            parts = self._apart(joined, "combined_qkv_proj")
        else:
            tapped = memory is None or not self.fuse_qkv_params
            query, normed = self._normed("query", (width,), query_init, tapped)(x)
            source: Any = normed if memory is None else memory
            parts = (checkpoint_name(query, "query_proj"), *self._keys_and_values(source, init))
        by_head = (
            p.reshape(*p.shape[:2], p.shape[2] // self.head_dim, self.head_dim) for p in parts
        )
        return *by_head, normed

    @nn.nowrap
    def _keys_and_values(self, source: jax.Array, init: Initializer) -> tuple[jax.Array, ...]:
        width = self._groups * self.head_dim
        dense = functools.partial(DenseGeneral, input_axes=self._whole_tokens)
        if self.fuse_qkv_params:
            joined = dense(**self._inward("kv", (2, width), side_by_side(init, init)))(source)
            return self._apart(joined, "combined_kv_proj")
        return tuple(
            checkpoint_name(dense(**self._inward(name, (width,), init))(source), f"{name}_proj")
            for name in ("key", "value")
        )

    @nn.nowrap
    def _apart(self, joined: jax.Array, name: str) -> tuple[jax.Array, ...]:
        """Left open, the layout of the joined gradient would follow a split sequence."""
        names = *token_axes(self, False), axes.JOINED_AXES, axes.HIDDEN_TP_AXES
        return jnp.unstack(checkpoint_name(constrain(joined, names), name), axis=2)

    @property
    def _whole_tokens(self) -> tuple[str, ...]:
        return *token_axes(self, False), axes.HIDDEN_AXES

    @nn.nowrap
    def _inward(self, name: str, features: tuple[int, ...], init: Any) -> dict[str, Any]:
        """The fields of a projection whose outputs are split over the tensor axis."""
        outputs = (axes.W_JOINED_AXES, axes.W_TP_AXES)[-len(features) :]
        layout = {"kernel_axes": (axes.W_FSDP_AXES, *outputs), "bias_axes": outputs}
        own = {"name": name, "features": features, "kernel_init": init}
        return {**own, **layout, **linear_fields(self, "qkv_proj")}

    @nn.nowrap
    def _normed(
        self, name: str, features: tuple[int, ...], init: Any, tapped: bool
    ) -> LayerNormDenseGeneral:
        return LayerNormDenseGeneral(
            enable_layernorm=self.input_layernorm,
            return_layernorm_output=self.return_layernorm_output or tapped,
            ln_bias_axes=(axes.W_NO_SHARD_AXES,),
            layernorm_input_axes=(*token_axes(self, True), axes.HIDDEN_AXES),
            dot_input_axes=self._whole_tokens,
            **norm_fields(self),
            **self._inward(name, features, init),
        )

    @nn.nowrap
    def _merge(self, mixed: jax.Array, hidden: int, addend: jax.Array | None) -> jax.Array:
        return DenseGeneral(
            hidden,
            kernel_init=self.kernel_init or _NORMAL,
            kernel_axes=(axes.W_TP_AXES, axes.W_FSDP_AXES),
            bias_axes=(axes.W_NO_SHARD_AXES,),
            input_axes=(*token_axes(self, False), axes.HIDDEN_TP_AXES),
            name="out",
            **linear_fields(self, "output_proj"),
        )(mixed.reshape(*mixed.shape[:2], self.num_attention_heads * self.head_dim), _addend=addend)

    @nn.nowrap
    def _rotate(self, x: jax.Array, start: jax.Array | None) -> jax.Array:
        sequence = 0 if self.transpose_batch_sequence else 1
        positions = jnp.arange(x.shape[sequence]) + (0 if start is None else start)
        windows, method = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method
        return rotate(x, jnp.expand_dims(positions, 1 - sequence), windows, method)

    @nn.nowrap
    def _mask_from(
        self, progress: Progress, query: jax.Array, key: jax.Array, mask: Any, cached: bool
    ) -> jax.Array:
        """The whole mask for queries from `progress.start` on."""
        if self.score_mod is not None:
            raise ValueError("score_mod cannot be used with decode: it would not see the position.")
        sequence = 0 if self.transpose_batch_sequence else 1
        start, count, keys = progress.start, query.shape[sequence], key.shape[sequence]
        causal = is_causal(self.attn_mask_type)
        hidden = hidden_keys(start + jnp.arange(count), keys, causal, self.window_size)
        if cached:
            hidden |= jnp.arange(keys) >= start + count
        return hidden[None, None] | (
            mask is not None and rows_from("mask", mask, progress, count) != 0
        )

    @nn.nowrap
    def _attention(self, masking: dict[str, Any]) -> DotProductAttention:
        same = "attention_dropout", "attn_bias_type", "dropout_rng_name", "float32_logits"
        return DotProductAttention(
            self.head_dim,
            self.num_attention_heads,
            self._groups,
            scale_factor=self.head_dim**-0.5 if self.scale_attn_logits else 1.0,
            transpose_batch_sequence=bool(self.transpose_batch_sequence),
            **fields(self, *same, "softmax_type", "score_mod", "score_mod_bprop"),
            **masking,
        )


def tokens(name: str, x: Any) -> jax.Array:
    x = floating(name, x, 0)
    if x.ndim != 3:
        raise ValueError(f"{name} has shape {x.shape}, expected batch, sequence and hidden axes.")
    return x


def token_axes(module: Any, may_split: bool) -> tuple[str, str]:
    """The logical batch and sequence axes. Sequence parallelism splits what `may_split`."""
    split = may_split and module.enable_sequence_parallel
    sequence = axes.SEQLEN_TP_AXES if split else axes.SEQLEN_AXES
    if module.transpose_batch_sequence:
        return sequence, axes.BATCH_AXES
    return axes.BATCH_AXES, sequence


def fields(module: nn.Module, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def norm_fields(module: Any) -> dict[str, Any]:
    own = {"epsilon": module.layernorm_epsilon, "scale_axes": (axes.W_NO_SHARD_AXES,)}
    return own | fields(module, "layernorm_type", "zero_centered_gamma")


def linear_fields(module: Any, part: str) -> dict[str, Any]:
    """What a layer hands to the linear maps of one `part` of the low-rank scopes."""
    scope = (module.low_rank_adaptation_scope or "none").lower()
    check_choice("low_rank_adaptation_scope", scope, _SCOPES)
    adapted = scope in ("all", part) or (scope.startswith("exclude") and scope != f"exclude_{part}")
    same = "use_bias", "bias_init", "dtype", "low_rank_adaptation_dim", "low_rank_adaptation_alpha"
    return {"enable_low_rank_adaptation": adapted, **fields(module, *same)}
