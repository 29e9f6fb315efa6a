"""Facts about PyTorch's devices."""

from __future__ import annotations

import functools
import os

import torch

from ...common import _arch

Device = torch.device | str | int | None


def resolve_device(device: Device) -> torch.device:
    """Where parameters go. The API's default, "cuda", means the CPU on a machine with no GPU, and
    gives way to `with torch.device("meta")` as the default of torch.nn does."""
    default = torch.get_default_device()
    if device is None or (device == "cuda" and default.type == "meta"):
        device = "cuda" if default.type == "cpu" else default
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        return torch.device("cpu")
    return device


def current_device() -> torch.device:
    return _gpu(torch._C._cuda_getDevice()) if _has_gpu() else _CPU


_CPU = torch.device("cpu")
_has_gpu = functools.cache(torch.cuda.is_available)
_gpu = functools.cache(functools.partial(torch.device, "cuda"))


@functools.cache
def arch_of(device: torch.device) -> _arch.Arch:
    """The CPU follows the card that NVTE_CPU_ARCH names, if any, such as in its FP8 flavour."""
    if device.type in ("cpu", "meta"):
        return _arch.find(os.getenv("NVTE_CPU_ARCH") or "cpu")
    if device.type != "cuda":
        raise ValueError(f"A tensor is on {device}, expected an AMD or NVIDIA GPU, or the CPU.")
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return _arch.find(properties.gcnArchName)
    return _arch.find(f"sm_{properties.major}{properties.minor}")


@functools.cache
def compute_units(device: torch.device) -> int:
    if device.type != "cuda":
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count


def compute_dtype(tensor: torch.Tensor) -> tuple[torch.dtype, bool]:
    """The dtype of `torch.autocast` on its device and True, or else its own dtype and False."""
    kind = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind), True
    return tensor.dtype, False


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype:
    return compute_dtype(tensor)[0]


def concatenated(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """`torch.cat`, which under autocast to one 16-bit type would refuse the other."""
    first = parts[0]
    if first.is_meta or autocast_dtype(first) == first.dtype:
        return torch.cat(parts, dim)
    with torch.autocast(first.device.type, enabled=False):
        return torch.cat(parts, dim)
