"""Attention by the Triton kernels of an installed AITER, if NVTE_FLASH_ATTN_AITER=1."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ...common._checks import switch
from .._backend import report
from .._backend.device import arch_of
from . import _flash_interface
from ._dense import Result
from ._packing import is_packed, spans_of, why_not_by_offsets
from ._request import Request, wants_determinism, why_not_fused

_MODULE = "aiter.ops.triton.mha"


@functools.cache
def _load() -> ModuleType | str:
    try:
        return importlib.import_module(_MODULE)
    except Exception as error:  # importing AITER runs its compiler, which fails in many ways
        return _flash_interface.import_failure(_MODULE, error)


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if torch.compiler.is_compiling():
        return "it cannot be traced"
    if not switch("NVTE_FLASH_ATTN_AITER", False):
        return "NVTE_FLASH_ATTN_AITER is not 1"
    if isinstance(module := _load(), str):
        return module
    if q.is_meta or "aiter" not in arch_of(q.device).attention:
        return f"AITER has no tile sizes for {arch_of(q.device).name}"
    return why_not_fused(q, k, request) or why_not_by_offsets(request) or _lacks(q, k, v, request)


def _lacks(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if request.bias_type != "no_bias" or request.left >= 0 or request.right > 0:
        return "it is called with no bias and no window"
    if request.dropout > 0:
        return "its dropout does not follow the device's generator"
    if wants_determinism() and getattr(_load(), "_USE_FUSED_BWD_KERNEL", True):
        return "its fused backward kernel is not deterministic, whatever it is told"
    return _flash_interface.why_not(q, v, request, *spans_of(q, k, request))


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    module = _load()
    assert not isinstance(module, str)
    report.note("attention", "aiter-triton")
    if is_packed(request):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    return _flash_interface.call(module, q, k, v, request), None
