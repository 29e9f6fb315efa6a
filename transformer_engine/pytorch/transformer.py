"""A whole Transformer block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common._checks import check_probability, check_window
from ._backend.device import autocast_dtype
from ._checks import check_choice, check_tensor
from ._core.dropout import bias_dropout_add
from ._tracing import fixed, never_compile
from .attention import InferenceParams, MultiheadAttention, _joint
from .attention._request import Mask, Window, mask_type_of
from .attention._sequences import FORMATS
from .constants import CPLoadBalancingStrategy
from .module import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm

__all__ = ["TransformerLayer"]


class TransformerLayer(torch.nn.Module):
    """Self-attention, cross-attention in a decoder, and an MLP, each added to its input.

    Arguments that `MultiheadAttention` or `LayerNormMLP` has mean what they do there.

    Args:
        hidden_dropout: The probability of dropping a value of a branch's output in training.
        self_attn_mask_type, window_size, bottom_right_diagonal: For self-attention.
        enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: For
            cross-attention.
        apply_residual_connection_post_layernorm: Add each branch to its normalized input.
        output_layernorm: Normalize the layer's output instead of self-attention's input.
        parallel_attention_mlp: Attention and the MLP both read the layer's input.
        layer_type: "encoder" (also for GPT and Llama), or "decoder" to add cross-attention.
        drop_path_rate: The probability of dropping self-attention, and the MLP, for a whole
            sequence in training; in "thd", for a token.
        attn_input_format: "sbhd", "bshd" or "thd".
        save_memory: Keep less for the backward pass, which repeats the activation and some casts.
            No result changes.
        ub_*: See `initialize_ub`. They count only with `ub_tp_comm_overlap`.
        seq_length, micro_batch_size: Speed hints, with no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, Any] | None = None,
        normalization: str = "LayerNorm",
        device: torch.device | str | int = "cuda",
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        save_memory: bool = False,
    ) -> None:
        super().__init__()
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        check_choice("attn_input_format", attn_input_format, FORMATS)
        check_probability("hidden_dropout", hidden_dropout)
        check_probability("drop_path_rate", drop_path_rate)
        check_window("enc_dec_window_size", enc_dec_window_size)
        post_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or post_norm or output_layernorm):
            raise ValueError(
                "parallel_attention_mlp excludes layer_type='decoder', output_layernorm "
                "and apply_residual_connection_post_layernorm"
            )
        self.self_attn_mask_type = mask_type_of("self_attn_mask_type", self_attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.enc_dec_attn_mask_type = mask_type_of("enc_dec_attn_mask_type", enc_dec_attn_mask_type)
        self.enc_dec_window_size = enc_dec_window_size
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.layer_type = layer_type
        self.layer_number = layer_number
        self.hidden_dropout = hidden_dropout
        self.drop_path_rate = drop_path_rate
        self.apply_residual_connection_post_layernorm = post_norm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self.attn_input_format = attn_input_format
        self.name = name

        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "bias": bias,
            "return_bias": not parallel_attention_mlp,
            "return_layernorm_output": post_norm,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "ub_overlap_ag": ub_tp_comm_overlap and ub_overlap_ag,
            "ub_overlap_rs": ub_tp_comm_overlap and ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_tp_comm_overlap and ub_overlap_rs_dgrad,
            "ub_bulk_wgrad": ub_tp_comm_overlap and ub_bulk_wgrad,
            "params_dtype": params_dtype,
            "device": device,
        }
        attention: dict[str, Any] = {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "kv_channels": kv_channels,
            "num_gqa_groups": num_gqa_groups,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "softcap": softcap,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
            **shared,
        }
        self.self_attention = MultiheadAttention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            input_layernorm=not output_layernorm,
            name=name and f"{name}.self_attention",
            **attention,
        )
        self.tp_size = self.self_attention.tp_size
        self.sequence_parallel = shared["sequence_parallel"] = self.self_attention.sequence_parallel
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                attn_mask_type=enc_dec_attn_mask_type,
                attention_type="cross",
                input_layernorm=True,
                name=name and f"{name}.inter_attention",
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps=layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            name=name and f"{name}.layernorm_mlp",
            **shared,
        )
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size,
                eps=layernorm_epsilon,
                sequence_parallel=self.sequence_parallel,
                params_dtype=params_dtype,
                zero_centered_gamma=zero_centered_gamma,
                device=device,
            )
        if save_memory:
            self._keep_less()

    def _keep_less(self) -> None:
        self.layernorm_mlp.recompute_activation = True
        for module in self.modules():
            if isinstance(module, (Linear, LayerNormLinear, LayerNormMLP)):
                module.keep_fp8_weight_transpose_cache = False
            elif isinstance(module, MultiheadAttention):
                module.proj.save_original_input = True  # attention keeps its output anyway

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group to a layer that was built with `tp_size` alone."""
        for child in self.children():
            if (setter := getattr(child, "set_tensor_parallel_group", None)) is not None:
                setter(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        """As `MultiheadAttention`'s. In a decoder, `encoder_output` is shared in the same way."""
        for child in self.children():
            if (setter := getattr(child, "set_context_parallel_group", None)) is not None:
                setter(cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: list[dict[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
    ) -> Tensor:
        """Return a tensor like `hidden_states`, in the dtype of `torch.autocast` if that is on.

        Other arguments are those of `MultiheadAttention.forward`. In a decoder, `rotary_pos_emb`,
        the bias and `softcap` apply to both attentions, and `*_kv` describes `encoder_output`.

        Args:
            hidden_states: [s, b, hidden], [b, s, hidden] or [tokens, hidden], by
                `attn_input_format`; float32, float16 or bfloat16.
            encoder_output: Likewise, with a length of its own; for a decoder only.
            enc_dec_attn_mask: The `attention_mask` of cross-attention.
        """
        check_tensor("hidden_states", hidden_states)
        own = {
            "attention_mask": attention_mask,
            "attn_mask_type": _given(self_attn_mask_type, self.self_attn_mask_type),
            "window_size": _given(window_size, self.window_size),
            "bottom_right_diagonal": _given(bottom_right_diagonal, self.bottom_right_diagonal),
            "softcap": _given(softcap, self.softcap),
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_kv": max_seqlen_kv,
            "thd_attention_policies": thd_attention_policies,
            "thd_attention_policy_dispatch": thd_attention_policy_dispatch,
        }
        cross = None
        if self.layer_type == "decoder":
            cross = {
                **own,
                "attention_mask": enc_dec_attn_mask,
                "attn_mask_type": _given(enc_dec_attn_mask_type, self.enc_dec_attn_mask_type),
                "window_size": _given(enc_dec_window_size, self.enc_dec_window_size),
                "bottom_right_diagonal": _given(
                    enc_dec_bottom_right_diagonal, self.enc_dec_bottom_right_diagonal
                ),
            }
            own.update(cu_seqlens_kv=None, cu_seqlens_kv_padded=None, max_seqlen_kv=None)
            # Self-attention would change its scaling state before cross-attention could object.
            self.inter_attention._prepare(
                hidden_states, encoder_output, rotary_pos_emb, inference_params, cross
            )
            if inference_params is not None and rotary_pos_emb is not None:
                _check_query_padding(attention_mask, enc_dec_attn_mask)
        elif encoder_output is not None or enc_dec_attn_mask is not None:
            raise ValueError("encoder_output and enc_dec_attn_mask need layer_type='decoder'")
        common = {
            "rotary_pos_emb": rotary_pos_emb,
            "inference_params": inference_params,
            "is_first_microbatch": is_first_microbatch,
            "checkpoint_core_attention": checkpoint_core_attention,
        }

        dtype = autocast_dtype(hidden_states)
        x = (
            hidden_states if hidden_states.dtype == dtype else hidden_states.to(dtype)
        ).contiguous()
        apart = cross is not None or checkpoint_core_attention
        if not (apart or torch.compiler.is_compiling()):
            y = self._as_one_chain(x, rotary_pos_emb, own, is_first_microbatch, inference_params)
            if y is not None:
                return y
        branch = self.self_attention(x, **own, **common)
        if self.parallel_attention_mlp:
            mlp = self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch)
            return self._join((branch + mlp, None), x, self.drop_path_rate)
        drop_path = self.drop_path_rate
        if cross is not None:
            x, drop_path = self._join(branch, x, drop_path), 0.0
            branch = self.inter_attention(x, encoder_output=encoder_output, **cross, **common)
        x = self._join_and_mlp(branch, x, drop_path, is_first_microbatch)
        return self.layernorm(x) if self.output_layernorm else x

    def _as_one_chain(
        self, x: Tensor, table: Any, options: dict[str, Any], first: bool | None, cache: Any
    ) -> Tensor | None:
        attention, mlp = self._modules["self_attention"], self._modules["layernorm_mlp"]
        if self.parallel_attention_mlp or self.output_layernorm or not self._fuses_residual(mlp):
            return None
        if type(attention) is not MultiheadAttention:
            return None
        y: Tensor | None = _joint.run(attention, x, table, options, first, cache, mlp)
        return y

    def _fuses_residual(self, mlp: Any) -> bool:
        drops = self.training and (self.hidden_dropout > 0 or self.drop_path_rate > 0)
        # A wrapper or a subclass has a `forward` of its own, which has to run.
        return not drops and type(mlp) is LayerNormMLP and mlp._can_fuse_residual()

    def _join_and_mlp(
        self, branch: tuple[Any, ...], x: Tensor, drop_path: float, first: bool | None
    ) -> Tensor:
        mlp = self.layernorm_mlp
        if self._fuses_residual(mlp) and not _joint.must_call(mlp):
            out, bias = branch[0], _bias_of(branch)
            if bias is not None and bias.shape != out.shape[-1:]:  # a hook may return any
                out, bias = out + bias, None
            return mlp._residual_block(out, x, first, bias)
        x = self._join(branch, x, drop_path)
        return self._join(mlp(x, is_first_microbatch=first), x, self.drop_path_rate)

    def _join(self, branch: tuple[Any, ...], x: Tensor, drop_path: float) -> Tensor:
        """Add (output, bias) to x, or (output, bias, normalized x) to its last item."""
        out, bias = branch[0], _bias_of(branch)
        residual = branch[2] if len(branch) == 3 else x
        dropout = fixed(self.hidden_dropout) if self.training else 0.0
        if drop_path == 0 or not self.training:
            return bias_dropout_add(out, bias, residual, dropout)
        shape = [1] * out.ndim
        batch = 1 if self.attn_input_format == "sbhd" else 0
        shape[batch] = out.shape[batch]
        kept = torch.nn.functional.dropout(out.new_ones(shape), drop_path)
        return bias_dropout_add(
            (out if bias is None else out + bias) * kept, None, residual, dropout
        )


never_compile(TransformerLayer._as_one_chain)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _check_query_padding(own: Mask | None, cross: Mask | None) -> None:
    """Under a KV cache, a token's position depends on the padding before it."""
    if own is not None and not isinstance(cross, (tuple, list)):
        raise ValueError(
            "With inference_params, rotary_pos_emb and attention_mask, a decoder needs "
            "enc_dec_attn_mask as (queries, keys), to place the queries of cross-attention"
        )


def _bias_of(branch: tuple[Any, ...]) -> Tensor | None:
    bias: Tensor | None = branch[1]
    return None if bias is None or bias.numel() == 0 else bias.to(branch[0].dtype)
