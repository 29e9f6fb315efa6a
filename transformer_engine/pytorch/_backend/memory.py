"""Allocation at half the host time of `torch.empty`. A linear step makes a dozen tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Empty = Callable[[tuple[int, ...], torch.dtype], Tensor]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# What Inductor's code allocates with, on the current device, if this PyTorch has it.
_ON_CPU = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_ON_GPU = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def raw_allocator(like: Tensor) -> Callable[..., Tensor] | None:
    """From a shape, strides and a dtype to a tensor beside `like`, past the dispatcher."""
    if type(like) not in PLAIN_TYPES or torch._C._len_torch_dispatch_stack():
        return None
    if like.is_cuda:
        return _ON_GPU if like.get_device() == torch._C._cuda_getDevice() else None
    return _ON_CPU if like.is_cpu else None


def allocator(like: Tensor) -> Empty:
    """Makes dense tensors of one or more dimensions beside `like`, until the device changes."""
    raw = raw_allocator(like)
    if raw is None:
        return lambda shape, dtype: like.new_empty(shape, dtype=dtype)

    def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if len(shape) == 2:
            return raw(shape, (shape[1] or 1, 1), dtype)
        strides: tuple[int, ...] = (1,)
        for size in shape[:0:-1]:
            strides = (strides[0] * (size or 1), *strides)
        return raw(shape, strides, dtype)

    return empty
