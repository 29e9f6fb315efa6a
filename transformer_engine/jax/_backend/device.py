"""The device that a trace is for."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

import jax

from ...common import _arch
from ...common._checks import check_choice


class Target(NamedTuple):
    arch: _arch.Arch
    native: bool  # the core's kernels serve, and not the reference
    gpu: bool = False
    compute_units: int = 8


def default_device() -> Any:
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def target() -> Target:
    """JAX's default device. The CPU follows the card that NVTE_CPU_ARCH names, if any."""
    device = default_device()
    if device.platform != "cpu":
        return _gpu(device)
    choice = os.getenv("NVTE_CPU_BACKEND", "reference")
    check_choice("NVTE_CPU_BACKEND", choice, ("reference", "native"))
    return Target(_arch.find(os.getenv("NVTE_CPU_ARCH") or "cpu"), choice == "native")


@functools.cache
def _gpu(device: Any) -> Target:
    name = getattr(device, "compute_capability", None)
    if name is None:
        raise ValueError(f"JAX's default device is {device}, expected a GPU or the CPU.")
    # A ROCm build reports the architecture's name, and a CUDA build a version such as "9.0".
    name = f"sm_{name.replace('.', '')}" if name[0].isdigit() else name
    return Target(_arch.find(name), True, True, device.core_count)
