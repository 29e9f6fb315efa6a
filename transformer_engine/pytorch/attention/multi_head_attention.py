"""Attention with its input and output projections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._checks import check_window
from .._backend.device import autocast_dtype, resolve_device
from .._checks import check_choice, check_size, check_tensor, divide
from ..constants import CPLoadBalancingStrategy
from ..module import LayerNormLinear, Linear
from . import _joint
from ._cached_call import CachedCall, Options, StepQueries, cross_request
from ._context.context import Context
from ._context.split import held
from ._qk_norm import make_qk_norm
from ._request import Extent, Mask, Request, Side, Window, extent_of, make_request
from ._rotation import Packing, Rotation, angles_of, check_reach, rotate, split_and_rotate
from ._sequences import check_device, locate
from .dot_product_attention import DotProductAttention
from .inference import InferenceParams

__all__ = ["MultiheadAttention"]

_Rotary = Tensor | tuple[Tensor, Tensor]
_Rotations = tuple[Rotation, Rotation] | None
# Positions, unless they count from 0; and how many rows of a table they need, if the host knows.
_Places = tuple[Tensor | None, int | None]


class MultiheadAttention(torch.nn.Module):
    """An optional norm, the QKV projection, `DotProductAttention` and the output projection.

    Arguments that `DotProductAttention`, `Linear` or `LayerNormLinear` has mean what they do there.

    Args:
        hidden_size: The width of the input and of the output.
        kv_channels: The head size; by default `hidden_size / num_attention_heads`.
        init_method, output_layer_init_method: For the QKV weights, and for the output weight.
        return_bias: Return the output projection's bias instead of adding it.
        return_layernorm_output: With `input_layernorm`, also return the normalized input.
        input_layernorm: Normalize the input first, with `normalization`.
        attention_type: "self", or "cross" to take keys and values from `encoder_output`.
        set_parallel_mode: Divide the heads among the tensor-parallel ranks.
        fuse_qkv_params: One `weight` and `bias`, not `query_weight`, `key_weight` and so on.
        qkv_weight_interleaved: The rows of a fused weight go group by group, each with its queries,
            key and value. Otherwise all queries come first, then all keys, then all values.
        rotary_pos_interleaved: RoPE pairs are neighbours.
        qk_norm_type: None, "L2Normalization", "RMSNorm" or "LayerNorm", on each head of q and k.
        qk_norm_before_rope: Normalize q and k before RoPE, not after.
        ub_*: See `initialize_ub`.
        seq_length, micro_batch_size: Speed hints, with no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Callable[[Tensor], Any] | None = None,
        output_layer_init_method: Callable[[Tensor], Any] | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: torch.device | str | int = "cuda",
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        check_size("hidden_size", hidden_size)
        check_size("num_attention_heads", num_attention_heads)
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        if kv_channels is None:
            kv_channels = divide(
                "hidden_size", hidden_size, "num_attention_heads", num_attention_heads
            )
        check_size("kv_channels", kv_channels)
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation needs fuse_qkv_params=True")
        device = resolve_device(device)
        tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        if tp_size > 1 and not set_parallel_mode:
            raise ValueError(f"tp_size is {tp_size}, which needs set_parallel_mode=True")
        self.tp_group, self.tp_size = tp_group, tp_size
        self.sequence_parallel = sequence_parallel and tp_size > 1
        core = DotProductAttention(
            num_attention_heads,
            kv_channels,
            num_gqa_groups=num_gqa_groups,
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            softcap=softcap,
            sequence_parallel=self.sequence_parallel,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            tp_group=tp_group,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            name=name and f"{name}.core_attention",
        )
        check_window("window_size", window_size)
        self.hidden_size = hidden_size
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, core.num_gqa_groups
        self.hidden_size_per_attention_head = kv_channels
        self.qkv_format = qkv_format
        self.attn_mask_type = core.attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.layer_number = core.layer_number
        self.attention_type = attention_type
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope
        self.name = name
        self._local_heads = num_attention_heads // tp_size
        self._packing = self._make_packing()

        qk_norm = (qk_norm_type, kv_channels, qk_norm_eps, tp_size > 1, params_dtype, device)
        self.q_norm, self.k_norm = make_qk_norm(*qk_norm), make_qk_norm(*qk_norm)
        shared = {
            "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "sequence_parallel": self.sequence_parallel,
            "ub_overlap_ag": ub_overlap_ag,
            "ub_overlap_rs": ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_overlap_rs_dgrad,
            "ub_bulk_wgrad": ub_bulk_wgrad,
            "params_dtype": params_dtype,
            "device": device,
        }
        column = {"init_method": init_method, "parallel_mode": None, **shared}
        if set_parallel_mode:
            column["parallel_mode"] = "column"
        norm = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }
        self._add_input_projections(fuse_qkv_params, column, norm)
        self.core_attention = core.to(device)
        self.proj = Linear(
            num_attention_heads * kv_channels,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            name=name and f"{name}.proj",
            **shared,
        )

    def _make_packing(self) -> Packing:
        """The layout of the projection that holds the keys and values."""
        groups = self.num_gqa_groups // self.tp_size
        outer = groups if self.qkv_weight_interleaved else 1
        heads = (self._local_heads // outer, groups // outer, groups // outer)
        first = 0 if self.attention_type == "self" else 1
        return Packing(outer, heads[first:], self.hidden_size_per_attention_head)

    def _add_input_projections(
        self, fused: bool, column: dict[str, Any], norm: dict[str, Any]
    ) -> None:
        def add(attribute: str, parts: dict[str, int], normed: bool, split: bool) -> None:
            module = (LayerNormLinear if normed else Linear)(
                self.hidden_size,
                sum(parts.values()),
                parameters_split=parts if split else None,
                name=self.name and f"{self.name}.{attribute}",
                **column,
                **(norm if normed else {}),
            )
            self.add_module(attribute, module)

        head_size, normed = self.hidden_size_per_attention_head, self.input_layernorm
        query = {"query": self.num_attention_heads * head_size}
        key_value = dict.fromkeys(("key", "value"), self.num_gqa_groups * head_size)
        if self.attention_type == "self":
            add("layernorm_qkv" if normed else "qkv", query | key_value, normed, not fused)
        else:
            add("layernorm_query" if normed else "query_layer", query, normed, normed and not fused)
            add("key_value", key_value, False, not fused)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group to a module that was built with `tp_size` alone."""
        self.tp_group = tp_group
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
        """As `DotProductAttention`'s. `rotary_pos_emb` is then still that of the whole sequence."""
        self.core_attention.set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: _Rotary | None = None,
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
    ) -> Any:
        """Return a tensor like `hidden_states`; then, if asked for, the bias and the norm's output.

        Other arguments are those of `DotProductAttention.forward` and `Linear.forward`.

        Args:
            hidden_states: [s, b, hidden], [b, s, hidden] or [tokens, hidden], by `qkv_format`.
            encoder_output: Likewise, with a length of its own; for cross-attention only.
            rotary_pos_emb: A [length, 1, 1, r] table of angles, or one for q and one for k.
            inference_params: RoPE continues from each sequence's own position. Cross-attention
                caches nothing, and needs `encoder_output` at every step.
        """
        options = {
            "attention_mask": attention_mask,
            "attn_mask_type": attn_mask_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "softcap": softcap,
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
        cache, first = inference_params, is_first_microbatch
        apart = encoder_output is not None or checkpoint_core_attention
        if not (apart or torch.compiler.is_compiling()):
            result = _joint.run(self, hidden_states, rotary_pos_emb, options, first, cache)
            if result is not None:
                return result
        rotations = self._prepare(hidden_states, encoder_output, rotary_pos_emb, cache, options)
        projected, normed = self._project(hidden_states, first)
        q, k, v = self._operands(projected, encoder_output, rotations, first)
        context = self.core_attention(
            q,
            k,
            v,
            qkv_format=self.qkv_format,
            checkpoint_core_attention=checkpoint_core_attention,
            inference_params=cache if encoder_output is None else None,
            **options,
        )
        out = self.proj(context, is_first_microbatch=first)
        if normed is None:
            return out
        return (*out, normed) if self.return_bias else (out, normed)

    def _prepare(
        self,
        x: Tensor,
        memory: Tensor | None,
        tables: _Rotary | None,
        cache: InferenceParams | None,
        options: Options,
    ) -> _Rotations:
        """Fill in the defaults of `options`, and raise now whatever a later stage would."""
        for option in ("attn_mask_type", "window_size", "bottom_right_diagonal", "softcap"):
            if options[option] is None:
                options[option] = getattr(self, option)
        extent, context = self._extent(x, memory), self._context()
        if context is not None:
            extent = context.whole(extent, cache)
        step: StepQueries | None = None
        if cache is None:
            request = make_request(extent, **options)
            if context is not None:
                context.check_starts(request, extent.device)
        elif extent.self_attention:
            step = CachedCall(cache, self.core_attention, extent, autocast_dtype(x), options)
            request = step.request
        else:
            step = StepQueries(cache, extent, options)
            request = cross_request(step, options)
        return None if tables is None else self._rotations(tables, request, extent, step)

    def _context(self) -> Context | None:
        return getattr(self.core_attention, "_context", None)  # users put in modules of their own

    def _rotations(
        self, tables: _Rotary, request: Request, extent: Extent, step: StepQueries | None
    ) -> _Rotations:
        for_q, for_k = _pair(tables) if isinstance(tables, (tuple, list)) else (tables, tables)
        if step is None:
            places = _places(request.queries, extent.queries, extent, self._context())
            alike = request.queries.starts is request.keys.starts
        else:
            places, alike = (step.positions(), step.reach()), True
        query = self._rotation(for_q, places, extent)
        if not (extent.self_attention and alike):
            places = _places(request.keys, extent.keys, extent, self._context())
        elif for_q is for_k:
            return query, query
        return query, self._rotation(for_k, places, extent)

    def _extent(self, x: Tensor, memory: Tensor | None) -> Extent:
        is_self = self.attention_type == "self"
        queries = keys = self._gathered_shape("hidden_states", x)
        if is_self != (memory is None):
            verb = "takes no" if is_self else "needs"
            raise ValueError(f"attention_type {self.attention_type!r} {verb} encoder_output")
        if memory is not None:
            keys = self._gathered_shape("encoder_output", memory)
            check_device("encoder_output", memory, x.device)
            if autocast_dtype(memory) != autocast_dtype(x):
                raise TypeError(f"encoder_output is {memory.dtype}, but hidden_states is {x.dtype}")
            batch = self.qkv_format.find("b")
            if batch >= 0 and keys[batch] != queries[batch]:
                raise ValueError(
                    f"encoder_output has {keys[batch]} sequences, "
                    f"but hidden_states has {queries[batch]}"
                )
        return extent_of(self.qkv_format, queries, keys, self._local_heads, is_self, x.device)

    def _gathered_shape(self, name: str, x: Tensor) -> tuple[int, ...]:
        check_tensor(name, x)
        shape = x.shape
        if len(shape) != len(self.qkv_format) - 1 or shape[-1] != self.hidden_size:
            expected = ", ".join([*self.qkv_format[:-2], str(self.hidden_size)])
            raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}]")
        return (shape[0] * self.tp_size, *shape[1:]) if self.sequence_parallel else shape

    def _rotation(self, table: Tensor, places: _Places, extent: Extent) -> Rotation:
        head_size, batch_first = self.hidden_size_per_attention_head, self.qkv_format == "bshd"
        angles = angles_of("rotary_pos_emb", table, head_size, extent.device)
        positions, reach = places
        check_reach("rotary_pos_emb", angles, positions if reach is None else None, reach or 0)
        return Rotation(angles, positions, batch_first, self.rotary_pos_interleaved)

    def _project(self, x: Tensor, first: bool | None) -> tuple[Tensor, Tensor | None]:
        module: Any
        if self.attention_type == "self":
            module = self.layernorm_qkv if self.input_layernorm else self.qkv
        else:
            module = self.layernorm_query if self.input_layernorm else self.query_layer
        out = module(x, is_first_microbatch=first)
        return (out[0], out[1]) if self.return_layernorm_output else (out, None)

    def _operands(
        self, projected: Tensor, memory: Tensor | None, rotations: _Rotations, first: bool | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as [..., heads, d], rotated and normalized."""
        q_norm, k_norm = self.q_norm, self.k_norm
        norm_first = q_norm is not None and self.qk_norm_before_rope
        if memory is not None:
            key_value: Any = self.key_value
            q = projected.unflatten(-1, (self._local_heads, self.hidden_size_per_attention_head))
            k, v = self._packing.split(key_value(memory, is_first_microbatch=first))
        elif rotations is None or norm_first:
            q, k, v = self._packing.split(projected)
        else:
            q, k, v = split_and_rotate(projected, self._packing, *rotations)
            rotations = None
        if rotations is not None and not norm_first:
            q, k = rotate(q, rotations[0]), rotate(k, rotations[1])
        if q_norm is not None and k_norm is not None:
            q, k = q_norm(q), k_norm(k)
        if rotations is not None and norm_first:
            q, k = rotate(q, rotations[0]), rotate(k, rotations[1])
        return q, k, v


_joint.OWN_FORWARDS.add(MultiheadAttention.forward)


def _pair(tables: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(tables) != 2:
        raise ValueError(f"rotary_pos_emb has {len(tables)} items, expected (for q, for k)")
    return tables


def _places(side: Side, tokens: int, extent: Extent, context: Context | None) -> _Places:
    """`tokens` are those of all context-parallel ranks."""
    own, starts = None, side.starts if extent.batch is None else None
    if context is not None:  # a GPU's bad offsets end as NaN, but must not lead out of the table
        own = held(context.split, starts, tokens // extent.ranks, extent.device).clamp(
            0, tokens - 1
        )
    if extent.batch is None:
        assert starts is not None and side.offsets is not None
        places = locate(starts, side.offsets.diff(), tokens)[1]
        return (places if own is None else places[own])[:, None], None
    if own is None:
        return None, tokens
    own = own.expand(extent.batch, -1)
    return (own if extent.qkv_format == "bshd" else own.T).contiguous(), tokens
