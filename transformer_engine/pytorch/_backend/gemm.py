"""The `gemm` op: the first back end that has a kernel for the operands serves it.

What a device and a scaling rule out is cached here. What depends on sizes and addresses is cached
by the BLASLt adapter, with its plans, so that a call builds no key in Python. Only a card with
known faults, or autotuning, puts gemm_library.py in between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...common._arch import ARCHS, Arch
from ...common._checks import switch
from ...common._formats import Scaling
from . import native, report
from .device import arch_of
from .gemm_call import Call
from .gemm_library import Library

_BIAS, _OUT, _SCALING = map(Call._fields.index, ("bias", "out", "a_scaling"))


@dataclass
class _Backend:
    name: str
    # May raise Unsupported, before it writes anything. True if it gave the work back to `gemm`.
    run: Callable[..., bool | None]
    used: bool = False
    # Whether `run` hands these operands to the core's `gemm` as they are.
    is_direct: Callable[[tuple[Any, ...]], bool] = lambda operands: False


def _then_bias(run: Callable[..., bool | None], *operands: Any) -> bool | None:
    """For a bias that the library cannot take. In float32, adding it afterwards loses nothing."""
    bias, out = operands[_BIAS], operands[_OUT]
    if bias is None or out.dtype != torch.float32:
        raise native.core.Unsupported("there is no float32 bias to add separately")
    gave_back = run(*operands[:_BIAS], None, *operands[_BIAS + 1 :])
    out.detach().add_(bias.detach())
    return gave_back


def _blaslt(device: torch.device, arch: Arch, family: str) -> list[_Backend] | str:
    name = native.core.blas_name
    if family != "none" and family not in arch.blaslt_scalings:
        return f"{name}: it has no kernels for {family} scaling on {arch.name}"
    first = _Backend(name, native.core.gemm, is_direct=lambda operands: True)
    tuned = switch("NVTE_GEMM_AUTOTUNE", False)
    if tuned or arch.gemm_faults or arch.mx_layouts:
        library = Library(device, arch, family, tuned, gemm)
        first = _Backend(name, library.run, is_direct=library.is_direct)
    return [first, _Backend(name, functools.partial(_then_bias, first.run))]


def _triton(*operands: Any) -> None:
    kernel = _import_triton()
    if isinstance(kernel, str):
        raise native.core.Unsupported(kernel)
    kernel(*operands)


@functools.cache
def _import_triton() -> Callable[..., None] | str:
    """Triton is slow to import, so that waits until the library has declined."""
    try:
        from . import triton_gemm
    except ImportError as error:
        return f"it cannot be imported ({error})"
    return triton_gemm.gemm


@functools.lru_cache(maxsize=256)
def _candidates(device: torch.device, scaling: int) -> tuple[list[_Backend], list[str]]:
    """The back ends to try, in order, and the reasons of those that are ruled out."""
    # The CPU may follow a card's formats, but the host loop has none of that card's limits.
    arch = ARCHS["cpu"] if native.core.blas_name == "host loop" else arch_of(device)
    triton = [_Backend("Triton", _triton)] if arch.platform != "host" else "Triton: it needs a GPU"
    backends, reasons = [], []
    for answer in (_blaslt(device, arch, Scaling(scaling).family), triton):
        if isinstance(answer, str):
            reasons.append(answer)
        else:
            backends += answer
    return backends, reasons


def record(op: Callable[..., object], operands: tuple[Any, ...]) -> Any:
    """As `native.record`, also for a `gemm` that the library gets as it is."""
    if op is gemm:
        backends, _ = _candidates(operands[0].device, operands[_SCALING])
        if backends and backends[0].used and backends[0].is_direct(operands):
            op = native.core.gemm
    return native.record(op, operands)


def gemm(*operands: Any) -> None:
    """Run the op table's `gemm`."""
    backends, reasons = _candidates(operands[0].device, operands[_SCALING])
    for backend in backends:
        try:
            gave_back = backend.run(*operands)
        except native.core.Unsupported as error:
            reasons = [*reasons, f"{backend.name}: {error}"]
            continue
        if not backend.used and not gave_back:
            backend.used = True
            report.note("GEMM", backend.name)
        return
    a, b = operands[:2]
    problem = f"a {list(a.shape)} and b {list(b.shape)} of {a.dtype} on {a.device}"
    raise RuntimeError("\n- ".join([f"No back end has a GEMM for {problem}:", *reasons]))
