"""Attention by cuDNN through PyTorch, for the calls that need no dense mask and no copy.

PyTorch puts cuDNN first on the cards and versions where that is fast and sound (on the H100, from
cuDNN 9.15.1), and `torch.nn.attention.sdpa_kernel` overrides it. So PyTorch is asked.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from .._backend import report
from .._tracing import assume_constant
from . import _sdpa
from ._dense import Result, heads_first, tokens_first
from ._operands import is_aligned
from ._packing import is_packed, why_not_by_offsets
from ._request import Request, wants_determinism
from ._stage import Passes


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if not _is_nvidia(q.device):
        return "it needs an NVIDIA GPU"
    if wants_determinism():
        return "its backward pass is not deterministic"
    if reason := _sdpa.why_not_by_pytorch(q, k, request):
        return reason
    if is_packed(request) or why_not_by_offsets(request):
        return "padding, packed sequences and arbitrary masks would need a dense mask"
    axis = request.qkv_format.find("s")
    sq, skv = q.shape[axis], k.shape[axis]
    if _sdpa.causal_flag(sq, skv, request) is None:
        return "a window, or a causal mask from the bottom right, would need a dense mask"
    if _sdpa.cudnn_would_round(request.dropout):
        return "it would round the dropout probability to a sixteenth"
    if not (is_aligned(q) and is_aligned(k) and is_aligned(v)):
        return "an operand that is not aligned to 16 bytes would need a copy"
    # PyTorch's rules for the lengths single out 1. Each of these is a constant in compiled code.
    sizes = (
        2 if sq > 1 else 1,
        2 if skv > 1 else 1,
        *map(operator.index, (q.shape[3], v.shape[3])),
    )
    return _why_not_first(q.device, q.dtype, 0.5 if request.dropout > 0 else 0.0, *sizes) or None


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    batch_first = request.qkv_format == "bshd"
    q, k, v = (heads_first(x, batch_first) for x in (q, k, v))
    causal = bool(_sdpa.causal_flag(q.shape[2], k.shape[2], request))
    out = scaled_dot_product_attention(
        q, k, v, None, request.dropout, causal, scale=request.scale, enable_gqa=True
    )
    if not torch.compiler.is_compiling():
        report.note("attention", "sdpa-cudnn")
        _sdpa.keep_strides(out)
    return tokens_first(out, batch_first).flatten(2), None


@dataclass(frozen=True)
class _Passes:
    batch_first: bool
    causal: bool
    scale: float
    trains: bool
    keeps = 7

    def forward(self, *operands: Tensor) -> tuple[Tensor, ...]:
        report.note("attention", "sdpa-cudnn")
        q, k, v = [heads_first(x, self.batch_first) for x in operands]
        out, log_sums, *_, seed, offset, _ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, None, self.trains, 0.0, self.causal, False, scale=self.scale
        )
        result = tokens_first(out, self.batch_first).contiguous()
        return result, q, k, v, out, log_sums, seed, offset

    def backward(self, dout: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
        dout = _sdpa.with_strides(heads_first(dout, self.batch_first), kept[3].stride())
        length = dout.shape[2]
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            dout, *kept, None, None, None, length, length, 0.0, self.causal, scale=self.scale
        )
        return tuple([tokens_first(grad, self.batch_first).contiguous() for grad in grads])


def passes(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Passes:
    length = q.shape[request.qkv_format.find("s")]
    causal = bool(_sdpa.causal_flag(length, length, request))
    return _Passes(request.qkv_format == "bshd", causal, request.scale, q.requires_grad)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _why_not_first(device: torch.device, dtype: torch.dtype, dropout: float, *sizes: int) -> str:
    if not cuda.cudnn_sdp_enabled():
        return "it is turned off in PyTorch, as by sdpa_kernel"
    settings = (*_sdpa.others_enabled(), *torch._C._get_sdp_priority_order())
    return _ask_pytorch(settings, device, dtype, dropout, *sizes)


@functools.cache
def _ask_pytorch(
    settings: object, device: torch.device, dtype: torch.dtype, dropout: float, *sizes: int
) -> str:
    """With small stand-ins, since traced operands cannot be shown. `settings` is for the cache."""
    sq, skv, size, size_v = sizes
    shapes = (sq, size), (skv, size), (skv, size_v)
    q, k, v = (torch.empty((1, 1, *shape), dtype=dtype, device=device) for shape in shapes)
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, dropout, False, False)):
        return "it has no kernel for this card, dtype, head size and length"
    if torch._fused_sdp_choice(q, k, v, None, dropout) != _sdpa.CUDNN:
        return "PyTorch puts another kernel first, by sdpa_kernel or for this card and cuDNN"
    return ""


assume_constant(_is_nvidia, _why_not_first)
