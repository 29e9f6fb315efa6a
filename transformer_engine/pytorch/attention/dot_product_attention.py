"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...common._checks import check_probability, check_window
from .._backend.device import resolve_device
from .._checks import check_choice, check_size, divide
from ..constants import CPLoadBalancingStrategy
from ..module._base import StatelessModule
from . import _fp8, _operands
from ._backends import attend
from ._cached_call import CachedCall, Options
from ._context.context import context_of
from ._dense import Attend, Result
from ._masks import alibi_slopes as default_slopes
from ._request import (
    Extent,
    Mask,
    Request,
    Window,
    check_softcap,
    extent_of,
    make_request,
    mask_type_of,
    warn,
)
from ._sequences import FORMATS, check_device, free_to_read
from .inference import InferenceParams

__all__ = ["DotProductAttention"]


class DotProductAttention(StatelessModule):
    """Computes `dropout(softmax(mask(q @ k.T * scale + bias))) @ v` for each head.

    Args:
        num_attention_heads: Query heads, over all tensor-parallel ranks.
        kv_channels: The head size, or (that of q and k, that of v).
        num_gqa_groups: Key and value heads; by default one for each query head.
        attention_dropout: The probability of dropping a weight in training.
        qkv_format: "sbhd", "bshd", or "thd" for sequences packed end to end.
        attn_mask_type: "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right",
            "padding_causal_bottom_right" or "arbitrary".
        window_size: (left, right): query i sees keys i - left to i + right; -1 is no limit.
        bottom_right_diagonal: Whether a window and ALiBi line up the last query with the last key
            (the default) or the first with the first. A causal type decides this by its name.
        softcap: If positive, scaled scores become `softcap * tanh(score / softcap)`.
        sequence_parallel: Each rank's own generator differs already, so dropout uses it.
        tp_size, tp_group: The heads are divided among this many ranks, or among this group.
        get_rng_state_tracker: Returns a tracker under whose `fork()` dropout runs.
        attention_type: "self" or "cross". In "self", one padding mask pads queries and keys.
        cp_group, cp_global_ranks, cp_stream, cp_comm_type: See `set_context_parallel_group`.
        softmax_scale: By default `1 / sqrt(head size of q)`.
        softmax_type: "vanilla"; "off-by-one" adds 1 to the denominator; "learnable" adds
            `exp(softmax_offset)`, a float32 parameter of [heads].
        return_max_logit: Also return [heads], the largest visible score of each.
        layer_number: Which of the caches of `inference_params` is this module's; by default 1.
        name: A label.
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        check_probability("attention_dropout", attention_dropout)
        check_window("window_size", window_size)
        check_softcap(softcap)
        if softmax_scale is not None and not math.isfinite(softmax_scale):
            raise ValueError(f"softmax_scale is {softmax_scale}, expected a finite number")

        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        heads, groups = _local_heads(num_attention_heads, self.num_gqa_groups, self.tp_size)
        size, size_v = _head_sizes(kv_channels)
        self._heads = ((heads, size), (groups, size), (groups, size_v))
        self.softmax_scale = size**-0.5 if softmax_scale is None else softmax_scale
        self.attention_dropout = attention_dropout
        self.qkv_format = qkv_format
        self.attn_mask_type = mask_type_of("attn_mask_type", attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number = 1 if layer_number is None else layer_number
        self.attention_type = attention_type
        self.softmax_type = softmax_type
        self.return_max_logit = return_max_logit
        self.name = name
        self.softmax_offset = _sinks(heads, self.tp_size) if softmax_type == "learnable" else None
        self._masks_are_causal: bool | None = None
        self._fp8 = _fp8.Switch()
        DotProductAttention.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A whole pickle may lack these.
        super().__setstate__({"_fp8": _fp8.Switch(), "_context": None, **state})

    def reset_parameters(self) -> None:
        """Set `softmax_offset`, if there is one, to zero."""
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group to a module that was built with `tp_size` alone."""
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        """Share each sequence among the ranks of a group; None stops that. See docs/distributed.md.

        Operands and results are then this rank's tokens. Offsets and lengths are still the whole's.

        Args:
            cp_group: A process group, or for "a2a+p2p" the pair (all-to-all group, ring).
            cp_global_ranks: Its ranks, or None. Only their number is checked.
            cp_stream: A speed hint, with no effect: collectives run on their own stream.
            cp_comm_type: "p2p" passes keys and values round a ring, "all_gather" gathers them,
                and "a2a" trades tokens for heads. "a2a+p2p" is a ring of all-to-all groups.
            load_balancing_strategy: Which tokens each rank holds.
        """
        self._context = context_of(
            cp_group, cp_global_ranks, cp_comm_type, load_balancing_strategy, self._heads[0][0]
        )
        self.cp_group, self.cp_global_ranks, self.cp_stream = cp_group, cp_global_ranks, cp_stream
        self.cp_comm_type, self.load_balancing_strategy = cp_comm_type, load_balancing_strategy

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: Callable[..., Any] | None = None,
        score_mod_bprop: Callable[..., Any] | None = None,
        score_mod_tensors: dict[str, Tensor] | None = None,
        score_mod_bprop_tensors: dict[str, Tensor] | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: list[dict[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Any:
        """Return [s, b, h * d], [b, s, h * d] or [tokens, h * d], in the dtype of the operands.

        A query that is padding, or that sees no key, gives zeros. An argument that the constructor
        also has overrides it. `score_mod*` and `thd_attention_policies` raise NotImplementedError.
        Under a recipe with `fp8_dpa` or `fp8_mha`, a forward pass with no cache runs in FP8.

        Args:
            query_layer, key_layer, value_layer: [s, b, heads, d], [b, s, heads, d] or
                [tokens, heads, d] with any strides; float32, float16 or bfloat16.
            qkv_layer, kv_layer, qkv_interleave_dim: The operands stacked along that dimension.
            attention_mask: Bool, True hides. [b, 1, 1, skv] pads on either side; a pair of such
                masks is for queries and keys; any other broadcasts to [b, heads, sq, skv], or in
                "thd" to [1, heads, query tokens, key tokens].
                It applies under every mask type, with one exception that spares a GPU a wait on
                each call: if the first [sq, skv] mask given with a causal type hides nothing more
                than that type does, later ones are taken to be the same.
            cu_seqlens_q, cu_seqlens_kv: [b + 1] integers, the running total of the lengths.
                Needed in "thd"; otherwise they pad on the right, where no mask gives the padding.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: Where each sequence starts in "thd".
            max_seqlen_q, max_seqlen_kv: At least the longest length in "thd", which saves a wait
                for the GPU. There, a sequence that is longer gives NaN.
            checkpoint_core_attention: Recompute attention in the backward pass.
            core_attention_bias_type: "no_bias", "pre_scale_bias", "post_scale_bias" or "alibi".
            core_attention_bias: Broadcasts to [b, heads, sq, skv]; may require a gradient.
            alibi_slopes: [heads] or [b, heads]; by default those of the ALiBi paper.
            inference_params: A KV cache. The operands are the new tokens that its `pre_step`
                announced, and the queries also see the earlier ones. See docs/inference.md.
            fast_zero_fill, pad_between_seqs, num_splits: Speed hints, with no effect.
            fp8_output: If the forward pass runs in FP8, return a `Float8Tensor`.
            bf16_backward: Always so: the backward pass never runs in FP8.
        """
        _refuse(score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors)
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        check_choice("qkv_format", qkv_format, FORMATS)
        operands = _operands.unpack(
            query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim
        )
        q, k, v = _operands.checked(operands, qkv_format, self._heads)
        is_self = self.attention_type == "self"
        extent = extent_of(qkv_format, q.shape, k.shape, self._heads[0][0], is_self, q.device)
        if self._context is not None:
            extent = self._context.whole(extent, inference_params)
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        options: Options = {
            "attention_mask": attention_mask,
            "attn_mask_type": self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            "window_size": self.window_size if window_size is None else window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "softcap": self.softcap if softcap is None else softcap,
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
        if inference_params is None:
            request = make_request(extent, **options)
            if self._context is not None:
                self._context.check_starts(request, extent.device)
            self._complete(request, extent)
            request.fp8 = self._fp8.is_on()
            out, max_logit = self._attend(q, k, v, request, checkpoint_core_attention)
            if fp8_output and request.fp8:
                out = _fp8.quantized_output(out)
        else:
            call = CachedCall(inference_params, self, extent, k.dtype, options)
            self._complete(call.request, extent)
            out, max_logit = call.run(self._attend, q, k, v)
        return out if max_logit is None else (out, max_logit)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, request: Request, recompute: bool = False
    ) -> Result:
        run = attend if self._context is None else self._context.attend
        if request.dropout > 0 and self.get_rng_state_tracker and not self.sequence_parallel:
            # Around the checkpoint, which then saves and replays the tracker's generator.
            with self.get_rng_state_tracker().fork():
                return _attend(run, q, k, v, request, recompute)
        return _attend(run, q, k, v, request, recompute)

    def _complete(self, request: Request, extent: Extent) -> None:
        """Add what the module knows and the caller does not."""
        request.scale = self.softmax_scale
        request.dropout = self.attention_dropout if self.training else 0.0
        request.max_logit = bool(self.return_max_logit)
        if self.softmax_offset is not None:
            check_device("softmax_offset", self.softmax_offset, extent.device)
            request.sinks = self.softmax_offset
        elif self.softmax_type == "off-by-one":
            request.sinks = torch.zeros(extent.heads, device=extent.device)
        if request.bias_type == "alibi" and request.slopes is None:
            request.slopes = self._default_slopes(extent)
        if request.hidden is not None and self._repeats_causality(request.hidden, request, extent):
            request.hidden = None

    def _default_slopes(self, extent: Extent) -> Tensor:
        first = 0
        if self.tp_size > 1:
            if self.tp_group is None:
                raise ValueError("ALiBi with tp_size > 1 needs tp_group or alibi_slopes")
            first = torch.distributed.get_rank(self.tp_group) * extent.heads
        return default_slopes(self.num_attention_heads, extent.device)[first : first + extent.heads]

    def _repeats_causality(self, mask: Tensor, request: Request, extent: Extent) -> bool:
        """Whether `mask` adds nothing to a causal type, as with Megatron, which passes both."""
        sq, skv, rows = extent.queries, extent.keys, extent.queries // extent.ranks
        if request.right != 0 or request.padded or sq == 1 or mask.shape[-2:] != (rows, skv):
            return False
        if request.queries.offsets is not request.keys.offsets:
            return False
        if request.queries.starts is not request.keys.starts:
            return False
        if self._masks_are_causal is not None and not free_to_read(mask):
            return self._masks_are_causal
        if torch.compiler.is_compiling() or mask.is_meta:
            return False
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        shift = skv - sq if request.bottom_right else 0
        if self._context is None:
            self._masks_are_causal = not mask.tril(shift).any()
        else:
            self._masks_are_causal = not self._context.hides_the_past(mask, shift)
        if not self._masks_are_causal:
            warn(
                "attention_mask is not causal: it hides more than the causal attn_mask_type does. "
                "Both apply, which is slower; attn_mask_type='arbitrary' says so without a warning"
            )
        return self._masks_are_causal


def _attend(
    run: Attend, q: Tensor, k: Tensor, v: Tensor, request: Request, recompute: bool
) -> Result:
    if not recompute:
        return run(q, k, v, request)

    def outputs(*operands: Tensor) -> tuple[Tensor, ...]:
        out, max_logit = run(operands[0], operands[1], operands[2], request)
        return (out,) if max_logit is None else (out, max_logit)

    results = checkpoint(outputs, q, k, v, use_reentrant=False)
    return results[0], results[1] if request.max_logit else None


def _local_heads(heads: int, groups: int, tp_size: int) -> tuple[int, int]:
    check_size("num_attention_heads", heads)
    check_size("num_gqa_groups", groups)
    check_size("tp_size", tp_size)
    heads_in_group = divide("num_attention_heads", heads, "num_gqa_groups", groups)
    local_groups = divide("num_gqa_groups", groups, "tp_size", tp_size)
    return local_groups * heads_in_group, local_groups


def _head_sizes(kv_channels: int | tuple[int, int]) -> tuple[int, int]:
    sizes = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels, kv_channels)
    if len(sizes) != 2:
        raise ValueError(f"kv_channels is {kv_channels}, expected one head size or two")
    for size in sizes:
        check_size("kv_channels", size)
    return sizes[0], sizes[1]


def _sinks(heads: int, tp_size: int) -> torch.nn.Parameter:
    sinks = torch.nn.Parameter(
        torch.zeros(heads, dtype=torch.float32, device=resolve_device("cuda"))
    )
    if tp_size > 1:
        vars(sinks).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
    return sinks


def _refuse(*score_mods: object) -> None:
    for value in score_mods:
        if value is not None:
            raise NotImplementedError(
                "score_mod, score_mod_bprop, score_mod_tensors and score_mod_bprop_tensors "
                "are not implemented"
            )
