"""What training frameworks import from beside the modules."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._backend.device import current_device

__all__ = ["get_dummy_wgrad"]


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> torch.Tensor:
    """A stand-in for a gradient that went to `main_grad`. It holds anything unless `zero`."""
    return (torch.zeros if zero else torch.empty)(
        tuple(shape), dtype=dtype, device=current_device()
    )
