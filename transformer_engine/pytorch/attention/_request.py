"""What one attention call asks for, checked without launching anything.

The check needs sizes and no operands, so a module can make it before its first projection.
"""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...common._attention_rules import Problem, why_no_library
from ...common._checks import check_window, switch
from .._checks import check_choice, check_tensor, prepared_input
from ._sequences import check_device, check_offsets, free_to_read

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")

Mask = Tensor | tuple[Tensor, Tensor]
Window = tuple[int, int]


class Extent(NamedTuple):
    """The sizes of a call. In "thd", `batch` is None and the lengths count all tokens."""

    qkv_format: str
    batch: int | None
    queries: int
    keys: int
    heads: int
    self_attention: bool
    device: torch.device
    ranks: int = 1  # that share the tokens. A bias or a mask has one rank's queries, and all keys


def extent_of(
    qkv_format: str,
    query: Sequence[int],
    key: Sequence[int],
    heads: int,
    self_attention: bool,
    device: torch.device,
) -> Extent:
    """Read the sizes from the leading dimensions of the shapes `query` and `key`."""
    if qkv_format == "thd":
        return Extent(qkv_format, None, query[0], key[0], heads, self_attention, device)
    s = 0 if qkv_format == "sbhd" else 1
    return Extent(qkv_format, query[1 - s], query[s], key[s], heads, self_attention, device)


@dataclass
class Side:
    """Which of the queries, or of the keys, are real."""

    offsets: Tensor | None  # [b + 1], the running total of the lengths
    starts: Tensor | None  # [b + 1], in "thd": `offsets`, unless there are gaps between sequences
    longest: int | None
    padding: Tensor | None = None  # bool [b or 1, 1, 1, s]; takes the place of `offsets`
    # int32 [b, pages for each], of keys in a cache. Then k and v are [pages, page size, h, d] in
    # every format, `longest` is set, `starts` means nothing, and what no sequence owns may be NaN.
    pages: Tensor | None = None


@dataclass
class Request:
    """Everything that a back end needs besides q, k and v."""

    qkv_format: str
    # Query i sees the keys from i - left to i + right; -1 is no limit. Causal is right = 0.
    left: int
    right: int
    bottom_right: bool  # the last query, not the first, lines up with its key
    queries: Side
    keys: Side
    softcap: float
    bias_type: str
    bias: Tensor | None
    slopes: Tensor | None
    hidden: Tensor | None = None  # bool, broadcasts to [b, h, sq, skv]
    padded: bool = False  # the mask type says that a mask differs from batch to batch
    scale: float = 1.0
    dropout: float = 0.0
    sinks: Tensor | None = None  # [h], a logit that competes with the keys
    max_logit: bool = False
    given_slopes: bool = False  # they are the caller's, not the default ones
    problem: Problem | None = None  # what _vendor.py has worked out, for its next library
    fp8: bool = False  # in the forward pass
    shifts: Tensor | None = None  # [b], added to the queries' places; for unfused chunks alone


def longest_of(side: Side, tokens: int) -> int:
    """At least the longest length in "thd". Unless the caller gave it, this waits for the GPU."""
    if side.longest is None:
        assert side.offsets is not None
        if torch.compiler.is_compiling() or side.offsets.is_meta:
            return tokens
        side.longest = int(side.offsets.diff().max())
    return side.longest


def why_not_fused(q: Tensor, k: Tensor, request: Request, has_softcap: bool = False) -> str | None:
    """What no outside library's fused attention does."""
    if request.fp8:
        return "it has no FP8 forward pass"
    if request.softcap > 0 and not has_softcap:
        return "it has no softcap"
    if request.sinks is not None:
        return "it has no softmax sinks"
    if reason := why_no_library(request.scale, request.dropout, request.max_logit):
        return reason
    if q.numel() == 0 or k.numel() == 0:
        return "there are no tokens"
    return None


def why_not_slopes(request: Request) -> str | None:
    """For a back end with no gradient for ALiBi's slopes."""
    if request.slopes is not None and request.slopes.requires_grad:
        return "it has no gradient for ALiBi's slopes"
    if request.given_slopes and request.dropout > 0:
        return (
            "a recomputation may want the gradient of alibi_slopes, and must drop the same weights"
        )
    return None


def wants_determinism() -> bool:
    allowed = switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO", True)
    return not allowed or torch.are_deterministic_algorithms_enabled()


def mask_type_of(name: str, value: str) -> str:
    """Return the mask type in its usual spelling."""
    if value in MASK_TYPES:
        return value
    if value in ("padding,causal", "causal,padding", "causal_padding"):
        return "padding_causal"
    spelled = value.replace(",", "_") if isinstance(value, str) else value
    check_choice(name, spelled, MASK_TYPES)
    return spelled


def check_softcap(softcap: float) -> None:
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, expected a finite positive number, or 0 for none")


def warn(message: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(message, stacklevel=2)


def length_of(name: str, value: Any) -> int | None:
    """Callers also give a NumPy integer, or a tensor such as `offsets.diff().max()`."""
    if value is None or isinstance(value, (int, torch.SymInt)):
        return cast("int | None", value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an integer") from None


def make_request(
    extent: Extent,
    *,
    attention_mask: Mask | None,
    attn_mask_type: str,
    window_size: Window | None,
    bottom_right_diagonal: bool | None,
    softcap: float,
    core_attention_bias_type: str,
    core_attention_bias: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_kv: int | None,
    thd_attention_policies: object,
    thd_attention_policy_dispatch: str,
) -> Request:
    """Check the arguments of `DotProductAttention.forward` that have these names."""
    _refuse_unimplemented(thd_attention_policies, thd_attention_policy_dispatch)
    if extent.ranks > 1:
        _refuse_for_shares(extent, attention_mask, attn_mask_type, core_attention_bias)
    check_softcap(softcap)
    mask_type = mask_type_of("attn_mask_type", attn_mask_type)
    queries = Side(cu_seqlens_q, cu_seqlens_q_padded, length_of("max_seqlen_q", max_seqlen_q))
    keys = Side(cu_seqlens_kv, cu_seqlens_kv_padded, length_of("max_seqlen_kv", max_seqlen_kv))
    left, right, bottom_right = _band(mask_type, window_size, bottom_right_diagonal)
    request = Request(
        extent.qkv_format,
        left,
        right,
        bottom_right,
        queries,
        keys,
        softcap,
        core_attention_bias_type,
        core_attention_bias,
        alibi_slopes,
        padded="padding" in mask_type,
        given_slopes=alibi_slopes is not None,
    )
    batch = _settle_sides(extent, queries, keys)
    if attention_mask is not None:
        _place_mask(request, extent, attention_mask, mask_type)
    elif "padding" in mask_type and queries.offsets is None and keys.offsets is None:
        raise ValueError(f"attn_mask_type {mask_type!r} needs attention_mask or cu_seqlens_q")
    if request.bias_type != "no_bias" or request.bias is not None or request.slopes is not None:
        _check_bias(request, extent, batch)
    return request


def _refuse_unimplemented(policies: object, dispatch: str) -> None:
    if policies is not None:
        raise NotImplementedError("thd_attention_policies is not implemented")
    if dispatch != "auto":
        check_choice("thd_attention_policy_dispatch", dispatch, ("auto", "grouped"))


def _refuse_for_shares(extent: Extent, mask: Mask | None, mask_type: str, bias: object) -> None:
    """What context parallelism does not take."""
    if extent.batch is None and (mask is not None or bias is not None):
        raise NotImplementedError(
            "context parallelism in 'thd' takes no attention_mask or core_attention_bias"
        )
    one_row = isinstance(mask, Tensor) and mask.shape[1:3] == (1, 1)
    if isinstance(mask, (tuple, list)) or (one_row and "padding" in str(mask_type)):
        raise NotImplementedError(
            "context parallelism takes no padding mask; give cu_seqlens_q and cu_seqlens_kv"
        )


def _band(mask_type: str, window: Window | None, diagonal: bool | None) -> tuple[int, int, bool]:
    check_window("window_size", window)
    left, right = (-1, -1) if window is None else window
    if "causal" in mask_type:
        return left, 0, mask_type.endswith("bottom_right")
    if left == -1 and right == 0:
        # Callers hold this as the default window of a causal module, and change only the type.
        warn(f"window_size (-1, 0) is taken as no window under attn_mask_type {mask_type!r}")
        right = -1
    return left, right, diagonal is None or diagonal


def _settle_sides(extent: Extent, queries: Side, keys: Side) -> int:
    """Check and complete both sides, and return the number of sequences."""
    if extent.self_attention and keys.offsets is None and extent.queries == extent.keys:
        keys.offsets = queries.offsets
        keys.starts = queries.starts if keys.starts is None else keys.starts
        keys.longest = queries.longest if keys.longest is None else keys.longest
    if extent.batch is None:
        batch = _settle_packed("q", queries, None, extent.queries, extent.device)
        return _settle_packed("kv", keys, batch, extent.keys, extent.device)
    for tag, side, length in (("q", queries, extent.queries), ("kv", keys, extent.keys)):
        if side.starts is not None and side.starts is not side.offsets:
            raise ValueError(f"cu_seqlens_{tag}_padded is for qkv_format 'thd' only")
        if side.offsets is not None:
            name, tokens = f"cu_seqlens_{tag}", extent.batch * length
            check_offsets(name, side.offsets, extent.batch, tokens, extent.device)
            _check_longest(name, side.offsets, "the sequence dimension", length)
    return extent.batch


def _settle_packed(
    tag: str, side: Side, batch: int | None, tokens: int, device: torch.device
) -> int:
    name = f"cu_seqlens_{tag}"
    if side.offsets is None:
        raise ValueError(f"qkv_format 'thd' needs {name}")
    check_offsets(name, side.offsets, batch, tokens, device)
    batch = side.offsets.shape[0] - 1
    if side.starts is None:
        side.starts = side.offsets
    else:
        check_offsets(f"{name}_padded", side.starts, batch, tokens, device)
        if free_to_read(side.starts) and (side.starts.diff() < side.offsets.diff()).any():
            raise ValueError(f"{name}_padded leaves less room for a sequence than {name} needs")
    if side.longest is not None:
        _check_longest(name, side.offsets, f"max_seqlen_{tag}", side.longest)
    return batch


def _check_longest(name: str, offsets: Tensor, limit_name: str, limit: int) -> None:
    if free_to_read(offsets) and (offsets.diff() > limit).any():
        longest = int(offsets.diff().max())
        raise ValueError(f"{name} has a sequence of {longest}, but {limit_name} is {limit}")


def _check_broadcast(name: str, tensor: Tensor, full: tuple[int, ...], extent: Extent) -> None:
    sizes = zip(reversed(tensor.shape), reversed(full))
    if tensor.ndim > len(full) or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, expected one that broadcasts to {list(full)}"
        )
    check_device(name, tensor, extent.device)


def check_mask(mask: Tensor, full: tuple[int, ...], extent: Extent, any_rank: bool) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask is {found}, expected a bool tensor in which True hides")
    # [b, s] would broadcast as [sq, skv] whenever the two sizes happen to be equal.
    if mask.ndim != 4 and not any_rank:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, expected 4 dimensions, "
            "such as [batch, 1, 1, keys] for padding"
        )
    _check_broadcast("attention_mask", mask, full, extent)


def _place_mask(request: Request, extent: Extent, mask: Mask, mask_type: str) -> None:
    """Record `mask` as padding or as hidden scores, whatever the mask type."""
    batch, sq, skv = extent.batch, extent.queries // extent.ranks, extent.keys
    if isinstance(mask, (tuple, list)):
        if batch is None:
            raise ValueError("attention_mask is a pair, but in 'thd' the offsets give the padding")
        if len(mask) != 2:
            raise ValueError(f"attention_mask has {len(mask)} items, expected (queries, keys)")
        check_mask(mask[0], (batch, 1, 1, sq), extent, False)
        check_mask(mask[1], (batch, 1, 1, skv), extent, False)
        request.queries.padding, request.keys.padding = mask
        return
    full = (1 if batch is None else batch, extent.heads, sq, skv)
    check_mask(mask, full, extent, mask_type == "arbitrary" and batch is not None)
    if batch is not None and "padding" in mask_type and mask.shape[1] == 1 and mask.shape[2] == 1:
        request.keys.padding = mask
        if extent.self_attention and sq == skv:
            request.queries.padding = mask
    else:
        request.hidden = mask


def _check_bias(request: Request, extent: Extent, batch: int) -> None:
    kind, bias, slopes = request.bias_type, request.bias, request.slopes
    check_choice("core_attention_bias_type", kind, BIAS_TYPES)
    if (bias is not None) != kind.endswith("scale_bias"):
        verb = "needs" if bias is None else "takes no"
        raise ValueError(f"core_attention_bias_type {kind!r} {verb} core_attention_bias")
    if slopes is not None:
        if kind != "alibi":
            raise ValueError(f"alibi_slopes needs core_attention_bias_type 'alibi', not {kind!r}")
        check_tensor("alibi_slopes", slopes)
        request.slopes = prepared_input("alibi_slopes", slopes)
        _check_broadcast("alibi_slopes", slopes, (batch, extent.heads), extent)
    if bias is not None:
        check_tensor("core_attention_bias", bias)
        request.bias = prepared_input("core_attention_bias", bias)
        sq = request.queries.longest if extent.batch is None else extent.queries // extent.ranks
        skv = request.keys.longest if extent.batch is None else extent.keys
        if sq is None or skv is None:
            raise ValueError("core_attention_bias in 'thd' needs max_seqlen_q and max_seqlen_kv")
        _check_broadcast("core_attention_bias", bias, (batch, extent.heads, sq, skv), extent)
