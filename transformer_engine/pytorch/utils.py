"""Small helpers, at the import path that programs know."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from ..common._formats import round_up
from ._backend.device import current_device
from ._backend.memory import PLAIN_TYPES
from ._checks import check_size, divide
from ._tracing import assume_constant

__all__ = [
    "deinterleave_glu_tensor",
    "get_cudnn_version",
    "get_device_compute_capability",
    "interleave_glu_tensor",
    "make_weak_ref",
    "nvtx_range_pop",
    "nvtx_range_push",
    "round_up_to_nearest_multiple",
]


def get_device_compute_capability() -> tuple[int, int]:
    """The current GPU's major and minor version as PyTorch gives them, or (0, 0) with no GPU.

    On an AMD card they come from its architecture's name, such as (9, 4) for gfx942, and do not
    compare with NVIDIA's. To ask about a feature, use `is_fp8_available` and its relatives.
    """
    device = current_device()
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """The major, minor and patch version of PyTorch's cuDNN. Where there is none, as on ROCm, it
    is (0, 0, 0), which passes no test for a feature of cuDNN."""
    # On ROCm PyTorch would answer with the version of MIOpen.
    number = 0 if torch.version.hip else torch.backends.cudnn.version() or 0
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, rest // 100, rest % 100


assume_constant(get_device_compute_capability, get_cudnn_version)


def interleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Reorders dimension 0 from two halves to alternating blocks of `interleave_size` from each.

    That turns the weight or bias before a gated activation into the one for the same activation
    with `glu_interleave_size`. The result is a new tensor of the same shape and dtype.
    """
    return _swapped(tensor, (2, _pairs(tensor, interleave_size), interleave_size))


def deinterleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Undoes `interleave_glu_tensor`."""
    return _swapped(tensor, (_pairs(tensor, interleave_size), 2, interleave_size))


def _pairs(tensor: Tensor, size: int) -> int:
    check_size("interleave_size", size)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor is a {type(tensor).__name__}, expected a tensor.")
    if tensor.ndim == 0:
        raise ValueError("tensor has shape [], expected at least one dimension.")
    return divide("Dimension 0 of tensor", tensor.shape[0], "2 * interleave_size", 2 * size)


def _swapped(tensor: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    blocks = tensor.unflatten(0, sizes).transpose(0, 1)
    return blocks.clone(memory_format=torch.contiguous_format).view(tensor.shape)


def round_up_to_nearest_multiple(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `value`."""
    check_size("multiple", multiple)
    return round_up(value, multiple)


def nvtx_range_push(msg: str) -> None:
    """Open a named range for the GPU's profiler: NVTX, or ROCTX on ROCm. It needs no GPU."""
    if current_device().type == "cuda":
        torch.cuda.nvtx.range_push(msg)
    _open_ranges.names += (msg,)


def nvtx_range_pop(msg: str | None = None) -> None:
    """Close this thread's latest range. `msg`, if given, must be its name."""
    if not (names := _open_ranges.names):
        raise RuntimeError("No range is open. Call nvtx_range_push first.")
    if msg not in (None, names[-1]):
        raise ValueError(f"msg is {msg!r}, expected {names[-1]!r}, the latest range.")
    _open_ranges.names = names[:-1]
    if current_device().type == "cuda":
        torch.cuda.nvtx.range_pop()


class _Ranges(threading.local):
    names: tuple[str, ...] = ()


_open_ranges = _Ranges()


def make_weak_ref(x: Any) -> Any:
    """`x` with each GPU tensor replaced by one that has its memory but does not keep it alive.

    This is for the pool of a captured graph, whose memory stays mapped after it is freed. `x` is a
    tensor, a number, None, or tuples, lists and dicts of them.
    """
    if isinstance(x, Tensor):
        # Pointing into a subclass would miss its data.
        return _unowned(x) if x.is_cuda and type(x) in PLAIN_TYPES else x
    if isinstance(x, (tuple, list)):
        return (tuple if isinstance(x, tuple) else list)(map(make_weak_ref, x))
    if isinstance(x, dict):
        return {key: make_weak_ref(value) for key, value in x.items()}
    if x is None or isinstance(x, (int, float)):
        return x
    raise TypeError(
        f"x holds a {type(x).__name__}, expected tensors, numbers or None, in tuples, lists or "
        "dicts."
    )


def _unowned(x: Tensor) -> Tensor:
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
