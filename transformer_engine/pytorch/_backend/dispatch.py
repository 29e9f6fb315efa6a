"""The back end of each device."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...common._checks import check_choice, switch
from ...common._op_table import ALL_OPS
from . import reference, report
from .device import arch_of

_TRITON_NORMS = ("NVTE_USE_RMSNORM_TRITON", "NVTE_USE_LAYERNORM_TRITON")


@functools.cache
def ops_on(device: torch.device) -> Any:
    """The variables are read when a device is first used."""
    ops, asked = _default_ops(device), [name for name in _TRITON_NORMS if switch(name, False)]
    return _with_triton_norms(ops, asked, device) if asked else ops


def _default_ops(device: torch.device) -> Any:
    arch = arch_of(device)
    if device.type == "cpu":
        choice = os.getenv("NVTE_CPU_BACKEND", "reference")
        check_choice("NVTE_CPU_BACKEND", choice, ("reference", "native"))
        if choice == "reference":
            report.note("kernels", "PyTorch reference")
            report.note("GEMM", "PyTorch reference")
            return reference

    from . import gemm, native  # a missing or broken core matters only from here on

    native.prepare(device, arch)
    report.note("kernels", f"native {native.core.platform} core ({arch.name})")
    ops = {name: getattr(native.core, name) for name in (*ALL_OPS, "upload", "Sequence")}
    return SimpleNamespace(**{**ops, "gemm": gemm.gemm, "record": gemm.record})


def _with_triton_norms(ops: Any, asked: list[str], device: torch.device) -> Any:
    request = " and ".join(f"{name}=1" for name in asked)
    try:
        from . import triton_norm
    except ImportError as error:
        raise RuntimeError(
            f"Triton is needed for {request}, but it cannot be imported ({error}). "
            "Install the Triton that goes with your PyTorch, or unset the variable."
        ) from error
    if problem := triton_norm.why_not_on(device):
        warnings.warn(f"The usual norms run despite {request}: {problem}.", stacklevel=2)
        return ops

    def choosing(name: str) -> Callable[..., None]:
        rms, layer = (getattr(triton_norm if v in asked else ops, name) for v in _TRITON_NORMS)
        return lambda *operands: (rms if triton_norm.is_rms(name, operands) else layer)(*operands)

    norms = {name: choosing(name) for name in ("norm_forward", "norm_backward")}
    return SimpleNamespace(**{**vars(ops), **norms})
