"""Calls to `flash_attn_func` and `flash_attn_varlen_func`, which flash-attn and AITER both have."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._checks import prepared_input
from ._operands import aligned
from ._packing import Span, is_packed, is_square, pack, spans_of
from ._request import Request
from ._sequences import locate


def import_failure(name: str, error: Exception) -> str:
    """Log why a module cannot be imported, and return that as a reason to decline."""
    reason = f"{name} cannot be imported: {type(error).__name__}: {error}"
    logger = logging.getLogger("transformer_engine")
    logger.warning("%s. Attention uses another back end.", reason, exc_info=error)
    return reason


def why_not(q: Tensor, v: Tensor, request: Request, queries: Span, keys: Span) -> str | None:
    """What the two functions have no way to express."""
    if q.dtype == torch.float32 or q.shape[-1] != v.shape[-1] or q.shape[-1] > 256:
        return "it takes float16 and bfloat16, with one head size of up to 256"
    if request.bias is not None:
        return "it takes no bias"
    if queries.gaps or keys.gaps:
        return "it takes no padding between sequences"
    by_position = request.left >= 0 or request.right >= 0 or request.slopes is not None
    if by_position and not (request.bottom_right or is_square(request, queries, keys)):
        return "its masks and ALiBi line up the last query with the last key"
    return None


def call(
    module: ModuleType, q: Tensor, k: Tensor, v: Tensor, request: Request, **options: Any
) -> Tensor:
    """Return the output in the request's format, with the heads flattened."""
    options |= {"softmax_scale": request.scale, "causal": request.right == 0}
    if is_packed(request):
        return _call_packed(module, q, k, v, request, options)
    order = (0, 1, 2, 3) if request.qkv_format == "bshd" else (1, 0, 2, 3)
    out = module.flash_attn_func(*(aligned(x.permute(order)) for x in (q, k, v)), **options)
    return _with_gradient(out, _dense).permute(order).flatten(2)


def _with_gradient(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        x.register_hook(lambda grad: None if grad is None else change(grad))
    return x


def _dense(grad: Tensor) -> Tensor:
    """AITER 0.1.7 reads it with the strides of the output, and flash-attn trusts its address."""
    grad = prepared_input("grad", grad).contiguous()
    return grad.clone() if grad.storage_offset() % 8 else grad


def _idle(starts: Tensor, x: Tensor) -> Tensor:
    """[tokens, 1, 1]: those of no sequence, whose outputs and gradients are left uninitialized."""
    return locate(starts, starts.diff(), x.shape[0])[2][:, None, None]


def _operand(x: Tensor, idle: Tensor) -> Tensor:
    return _with_gradient(aligned(x[None]).squeeze(0), lambda grad: grad.masked_fill(idle, 0))


def _call_packed(
    module: ModuleType, q: Tensor, k: Tensor, v: Tensor, request: Request, options: dict[str, Any]
) -> Tensor:
    queries, keys = spans_of(q, k, request)
    (starts_q, starts_k, _, _), sound = pack(request, queries, keys, q.device)
    assert starts_q is not None
    idle_q = _idle(starts_q, q)
    starts_k, idle_k = (starts_q, idle_q) if starts_k is None else (starts_k, _idle(starts_k, k))
    operands = _operand(q, idle_q), _operand(k, idle_k), _operand(v, idle_k)
    # Told that the longest is 1, flash-attn takes it that each sequence has exactly one query.
    longest = max(queries.longest, 2), keys.longest
    out = module.flash_attn_varlen_func(*operands, starts_q, starts_k, *longest, **options)
    background = torch.where(sound, 0.0, math.nan).to(out.dtype)
    return torch.where(idle_q, background, _with_gradient(out, _dense)).flatten(1)
