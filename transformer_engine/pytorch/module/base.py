"""What training frameworks import from beside the modules."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

from .._backend.device import current_device
from .._checks import check_size, divide
from .._core import overlap
from ._base import GemmModule as TransformerEngineBaseModule

__all__ = [
    "TransformerEngineBaseModule",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "get_dummy_wgrad",
    "initialize_ub",
]


class UserBufferQuantizationMode(Enum):
    """What overlapped collectives may carry. Here the recipe of each call decides."""

    NONE = "none"
    FP8 = "fp8"


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> None:
    """Let sequence-parallel modules overlap collectives with GEMMs. Call it on every rank.

    A module's `ub_overlap_ag` then overlaps its gathers, `ub_overlap_rs` the scatter of its output,
    and `ub_overlap_rs_dgrad` that of its input's gradient. Without the last, `ub_bulk_wgrad` runs
    that scatter beside the weight gradient's GEMM.

    `shape` is [tokens, hidden size] of the whole sequence. No buffer is set aside, so other shapes
    work too, and the remaining arguments are speed hints with no effect.
    """
    check_size("tp_size", tp_size)
    if len(shape) != 2:
        raise ValueError(f"shape is {list(shape)}, expected [tokens, hidden size].")
    divide("shape[0]", shape[0], "tp_size", tp_size)
    overlap.enabled = True


def destroy_ub() -> None:
    """Undo `initialize_ub`."""
    overlap.enabled = False


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> torch.Tensor:
    """A stand-in for a gradient that went to `main_grad`. It holds anything unless `zero`."""
    return (torch.zeros if zero else torch.empty)(
        tuple(shape), dtype=dtype, device=current_device()
    )
