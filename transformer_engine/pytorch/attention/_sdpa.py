"""Attention by PyTorch's fused kernels, in PyTorch's own order, or that of a user's `sdpa_kernel`.

Its cuDNN and flash kernels take grouped K and V as they are, and lay the output out like q.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...common._checks import switch
from .._backend import report
from .._tracing import assume_constant
from ._dense import Result, heads_first, run_dense, tokens_first, without_autocast
from ._masks import Hidden, hidden_scores
from ._operands import aligned
from ._request import Request, why_not_fused
from ._stage import Passes

CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION.value, SDPBackend.FLASH_ATTENTION.value
_NAMES = {
    CUDNN: "sdpa-cudnn",
    _FLASH: "sdpa-flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "sdpa-efficient",
    SDPBackend.MATH.value: "sdpa-math",
}
_OTHERS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)


def others_enabled() -> tuple[bool, bool, bool]:
    """For each of _OTHERS."""
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()


def _is_enabled(index: int) -> bool:
    return others_enabled()[index]


def _is_less_strict_than_asked() -> bool:
    """PyTorch's backward kernels heed only its own switch, which is for the whole process."""
    strict = torch.are_deterministic_algorithms_enabled()
    strict = strict and not torch.is_deterministic_algorithms_warn_only_enabled()
    return not (strict or switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO", True))


assume_constant(_is_enabled, _is_less_strict_than_asked)


def cudnn_would_round(dropout: float) -> bool:
    return dropout * 16 % 1 != 0


def causal_flag(sq: int, skv: int, request: Request) -> bool | None:
    """The `is_causal` that gives the request's window, if either does."""
    if request.left < 0 and (request.right < 0 or (request.bottom_right and sq == 1)):
        return False
    if request.left < 0 and request.right == 0 and (sq == skv or not request.bottom_right):
        return True
    return None


def why_not_by_pytorch(q: Tensor, k: Tensor, request: Request) -> str | None:
    if request.bias_type != "no_bias":
        return "a bias would have to be rounded to the dtype of q"
    return why_not_fused(q, k, request)


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if q.is_cuda and _is_less_strict_than_asked():
        return "it is deterministic only under torch.use_deterministic_algorithms(True)"
    if q.is_cuda and cudnn_would_round(request.dropout) and not _for_dropout(q):
        return "sdpa_kernel leaves no kernel that keeps this dropout probability"
    return why_not_by_pytorch(q, k, request)


def _for_dropout(q: Tensor) -> list[SDPBackend]:
    """For heads over 192, some cards have the flash kernel only while gradients are off."""
    first = 1 if q.shape[-1] > 192 else 0
    return [_OTHERS[index] for index in range(first, 3) if _is_enabled(index)]


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    if q.is_cpu:  # most CPUs emulate 16-bit products, many times slower
        with without_autocast(q):
            out, _ = run_dense(_kernel, q.float(), k.float(), v.float(), request)
        return out.to(q.dtype), None
    if cudnn_would_round(request.dropout):
        with sdpa_kernel(_for_dropout(q)):
            return run_dense(_kernel, q, k, v, request)
    return run_dense(_kernel, q, k, v, request)


def _kernel(q: Tensor, k: Tensor, v: Tensor, request: Request, hidden: Hidden) -> Result:
    sq, skv = q.shape[2], k.shape[2]
    only_window = hidden.scores is None and hidden.queries is None and hidden.keys is None
    if only_window and (causal := causal_flag(sq, skv, request)) is not None:
        return _fused(q, k, v, None, causal, request), None
    mask = hidden_scores(q, k, request, hidden)
    assert mask is not None
    mask = mask.expand(torch.broadcast_shapes(mask.shape, (1, 1, sq, skv)))
    # The kernels disagree about a row with no key, so it sees them all and is cleared after.
    blind = mask.all(-1, keepdim=True)
    out = _fused(q, k, v, (~mask | blind).contiguous(), False, request)
    return torch.where(blind, 0, out), None


def _fused(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool, request: Request
) -> Tensor:
    dropout, scale = request.dropout, request.scale
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210 (not a symbolic bool)
    q, k, v = aligned(q), aligned(k), aligned(v)
    out = scaled_dot_product_attention(
        q, k, v, visible, dropout, causal, scale=scale, enable_gqa=grouped
    )
    if not torch.compiler.is_compiling():
        choice = torch._fused_sdp_choice(
            q, k, v, visible, dropout, causal, scale=scale, enable_gqa=grouped
        )
        report.note("attention", _NAMES.get(choice, "sdpa"))
        if choice == CUDNN:
            keep_strides(out)
    return out


def keep_strides(out: Tensor) -> None:
    """PyTorch caches cuDNN's backward graph under a key that lacks the gradient's strides."""
    if out.requires_grad:
        strides = out.stride()
        out.register_hook(lambda grad: None if grad is None else with_strides(grad, strides))


def with_strides(grad: Tensor, strides: tuple[int, ...]) -> Tensor:
    if grad.stride() == strides and grad.storage_offset() % 8 == 0:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


@dataclass(frozen=True)
class _CpuPasses:
    """In float32, as in `run`."""

    batch_first: bool
    causal: bool
    scale: float
    keeps = 5

    def widened(self, *tensors: Tensor) -> list[Tensor]:
        return [aligned(heads_first(x.float(), self.batch_first)) for x in tensors]

    def _result(self, x: Tensor, like: Tensor) -> Tensor:
        return tokens_first(x, self.batch_first).to(like.dtype).contiguous()

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        report.note("attention", _NAMES[_FLASH])
        out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            *self.widened(q, k, v), 0.0, self.causal, scale=self.scale
        )
        return self._result(out, q), q, k, v, out, log_sums

    def backward(self, dout: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *self.widened(dout, *kept[:3]), *kept[3:], 0.0, self.causal, scale=self.scale
        )
        return tuple(self._result(grad, dout) for grad in grads)


def passes(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Passes | None:
    length = q.shape[request.qkv_format.find("s")]
    if not q.is_cpu or (causal := causal_flag(length, length, request)) is None:
        return None
    own = _CpuPasses(request.qkv_format == "bshd", causal, request.scale)
    q, k, v = own.widened(q, k, v)
    choice = torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=q.shape != k.shape)
    return own if choice == _FLASH else None
