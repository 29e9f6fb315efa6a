"""A view has the sizes, strides and offset that it would have in a plain tensor, and keeps the
tensor that it looks into as `_whole`. These functions place it among that tensor's values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

Layout = tuple[Any, Any, Any]


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def extent(tensor: Tensor) -> int:
    """How many elements of its storage it reaches."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + last + 1 if tensor.numel() else 0


def stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor with its layout, on which PyTorch works out that of a view."""
    memory = torch.empty(extent(tensor), dtype=tensor.dtype, device="meta")
    return memory.as_strided(*layout_of(tensor))


def _values_of(whole: Any, columnwise: bool, dtype: torch.dtype) -> Tensor:
    values = whole._dequantized(columnwise, dtype)
    return values.new_zeros(extent(whole)).as_strided(*layout_of(whole)).copy_(values)


def read(view: Any, columnwise: bool, dtype: torch.dtype) -> Tensor:
    """The view's values."""
    window = _values_of(view._whole, columnwise, dtype).as_strided(*layout_of(view))
    return window.clone(memory_format=torch.contiguous_format)


def written(view: Any, values: Tensor) -> Tensor:
    """The whole tensor's values with `values` in the view's place. They are float32, so that only
    a change of scale can round the others."""
    whole = _values_of(view._whole, False, torch.float32)
    whole.as_strided(*layout_of(view)).copy_(values.detach())
    return whole
