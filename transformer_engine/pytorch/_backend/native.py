"""The compiled core, connected to PyTorch's tensors and streams."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from ...common import _rebuild
from ...common._arch import ARCHS, Arch

try:
    core = importlib.import_module("transformer_engine._native")
except ImportError as error:
    raise RuntimeError(_rebuild.why_unloadable(error)) from error


def _current_stream(index: int) -> int:
    return 0 if core.platform == "host" else torch.cuda.current_stream(index).cuda_stream


def queue_of(device: torch.device) -> tuple[int, int]:
    """A device's number and its current stream, as the core takes them."""
    return device.index or 0, _current_stream(device.index)


def connect(use_exchange_api: bool = True) -> None:
    """Older PyTorch lacks DLPack's exchange API; the core then reads a capsule for each tensor."""
    core.connect(torch.Tensor, torch.utils.dlpack.to_dlpack, _current_stream, use_exchange_api)


def record(op: Callable[..., object], operands: tuple[Any, ...]) -> Any:
    """Run one of the core's own ops so that a Sequence can repeat it. None, with nothing done, for
    another function, or for operands that an ordinary call has to decline or complain of."""
    if getattr(op, "__self__", None) is core:
        with contextlib.suppress(core.Unsupported, TypeError, ValueError):
            return core.record(op.__name__, operands)
    return None


def prepare(device: torch.device, arch: Arch) -> None:
    """Check that the core has code for a device."""
    runs_on = ARCHS["cpu"] if device.type == "cpu" else arch
    reason = _rebuild.why_not_built_for(runs_on, core.platform, core.targets.split(","))
    if not reason and core.platform == "hip":
        reason = _rebuild.why_other_rocm(core.runtime_major, "PyTorch", torch.version.hip)
    if reason:
        raise RuntimeError(reason)
    if core.platform == "host":
        core.set_wave_size(arch.wave_size)


connect()
