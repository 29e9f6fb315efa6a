"""How Adam's states are stored: as they are, scaled into a narrow range, or as remainders."""

from __future__ import annotations

import torch
from torch import Tensor

from ...common._formats import Fp8
from .._backend.reference.scaling import FP8_DTYPES, encode, scale_from_amax

# What the largest magnitude is scaled up to. uint8 holds OCP's E4M3, on every card.
SCALED = {torch.float16: 2.0**15, torch.uint8: Fp8.E4M3.max}


def narrowed(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A dense copy in `dtype`, and its inverse scale if it has one. That is a power of two, so
    that values which have been stored once can be stored again without a change."""
    if dtype not in SCALED:
        return values.to(dtype, memory_format=torch.contiguous_format, copy=True), None
    values = values.float().contiguous()
    amax = values.abs().amax() if values.numel() else values.new_zeros(())
    scale = scale_from_amax(amax, SCALED[dtype], True, 0.0)
    scaled = values * scale
    return scaled.half() if dtype == torch.float16 else encode(scaled, Fp8.E4M3), 1 / scale


def widened(stored: Tensor, scale_inv: Tensor | None) -> Tensor:
    """The float32 values. Remainders stay as they are."""
    if stored.dtype == torch.int16:
        return stored
    values = (stored.view(FP8_DTYPES[Fp8.E4M3]) if stored.dtype == torch.uint8 else stored).float()
    return values if scale_inv is None else values * scale_inv


def remainder_of(master: Tensor) -> Tensor:
    """What a float32 has beyond `master.bfloat16()`. A tie rounded down loses its last bit."""
    exact, rounded = (x.float().view(torch.int32) for x in (master, master.bfloat16()))
    return (exact - rounded).clamp_(-0x8000, 0x7FFF).short()
