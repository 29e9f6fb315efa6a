"""Attention by an installed flash-attn 2.8: its CUDA kernels, or on ROCm its CK or Triton ones."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from .._backend import report
from .._backend.device import arch_of
from . import _flash_interface
from ._dense import Result
from ._packing import Span, spans_of, why_not_by_offsets
from ._request import Request, wants_determinism, why_not_fused, why_not_slopes

_MODULE = "flash_attn"


@functools.cache
def _load() -> ModuleType | str:
    try:
        package = importlib.import_module(_MODULE)
        version = getattr(package, "__version__", "a version with no number")
        if not version.startswith("2.8."):
            return f"flash-attn is {version}, expected 2.8.x"
        return importlib.import_module(f"{_MODULE}.flash_attn_interface")
    except Exception as error:  # such as a build for another PyTorch
        if isinstance(error, ModuleNotFoundError) and error.name == _MODULE:
            return "flash-attn is not installed"
        return _flash_interface.import_failure(_MODULE, error)


def _build(module: ModuleType) -> str:
    return "Triton" if module.USE_TRITON_ROCM else "CK" if torch.version.hip else "CUDA"


@functools.cache
def _why_absent(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    if isinstance(module := _load(), str):
        return module
    if _build(module) == "CUDA":
        with torch.cuda.device(device):
            recent = torch.cuda.is_bf16_supported(including_emulation=False)
        return None if recent else "it needs a card with bfloat16 instructions"
    try:
        covered = _build(module) == "Triton" or "ck" in arch_of(device).attention
    except ValueError as error:
        return str(error)
    return None if covered else f"its CK kernels do not cover {arch_of(device).name}"


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if torch.compiler.is_compiling():
        return "it is not used in compiled code"
    reason = _why_absent(q.device) or why_not_fused(q, k, request, has_softcap=True)
    if reason := reason or why_not_by_offsets(request) or why_not_slopes(request):
        return reason
    module, (queries, keys) = _load(), spans_of(q, k, request)
    assert not isinstance(module, str)
    if reason := _flash_interface.why_not(q, v, request, queries, keys):
        return reason
    windowed = request.left >= 0 or request.right > 0
    if windowed and request.right != 0 and queries.longest > keys.longest:
        return "with more queries than keys, it misplaces the right edge of a window"
    if _build(module) == "CUDA":
        if request.dropout > 0 and (request.softcap > 0 or q.shape[-1] > 192):
            return "it has no dropout with softcap, nor on every card for heads over 192"
        return None
    if request.softcap > 0:
        return "its ROCm builds ignore softcap"
    if _build(module) == "CK":
        return _why_not_ck(q, k, v, request, queries, keys)
    if windowed or request.dropout > 0 or wants_determinism():
        return "its Triton build ignores windows, the generator of dropout, and determinism"
    return None


def _why_not_ck(
    q: Tensor, k: Tensor, v: Tensor, request: Request, queries: Span, keys: Span
) -> str | None:
    if request.slopes is not None and queries.longest + keys.longest > 1 << 16:
        return "CK's ALiBi counts positions in 16 bits"
    axis = 1 if request.qkv_format == "bshd" else 0
    stride = max(q.shape[-2] * q.shape[-1], q.stride(axis), k.stride(axis), v.stride(axis))
    if 2 * stride * max(queries.longest, keys.longest) >= 1 << 31:
        return "a sequence spans 2 GiB or more"
    if q.is_cuda and torch.cuda.current_stream(q.device) != torch.cuda.default_stream(q.device):
        if request.dropout > 0:
            return "its CK build seeds dropout on the default stream"
        if torch.is_grad_enabled() and torch.cuda.is_current_stream_capturing():
            return "CK's backward pass is not known to be safe in a HIP graph"
    return None


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    module, (queries, keys) = _load(), spans_of(q, k, request)
    assert not isinstance(module, str)
    report.note("attention", "flash-attn")
    slopes = request.slopes
    if slopes is not None:
        slopes = slopes.float().expand(queries.sequences, q.shape[-2]).contiguous()
    # An edge that is out of reach may not fit its 32-bit arguments.
    window = tuple(-1 if edge >= keys.longest else edge for edge in (request.left, request.right))
    options = {
        "dropout_p": request.dropout,
        "window_size": window,
        "softcap": request.softcap,
        "alibi_slopes": slopes,
        "deterministic": wants_determinism(),
    }
    return _flash_interface.call(module, q, k, v, request, **options), None
