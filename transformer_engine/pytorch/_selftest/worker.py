"""What the selftest calls in its child process."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator

import torch

from .._backend.device import arch_of
from .._backend.dispatch import ops_on
from . import attention, gemm, kernels, moe, training
from .check import Check, Declined


@functools.cache
def checks(device: torch.device) -> dict[str, Check]:
    kinds = (kernels.checks(), gemm.checks(device), attention.checks(), moe.checks())
    return dict(itertools.chain(*kinds, training.checks()))


def names(device: str) -> Iterator[str]:
    yield from checks(torch.device(device))


def prepare(name: str) -> Iterator[str]:
    """Make a device ready, or raise why it cannot run the core. Yields its architecture."""
    device = torch.device(name)
    if device.type == "cpu":
        os.environ["NVTE_CPU_BACKEND"] = "native"
    else:
        torch.cuda.set_device(device)
    # The references are small, and a container may see many more cores than it can use.
    torch.set_num_threads(min(torch.get_num_threads(), 1 if device.type == "cpu" else 2))
    ops_on(device)
    yield arch_of(device).name


def run(check: str, name: str, seed: int) -> Iterator[tuple[str, str]]:
    """Yields ("step", its description) before each step, and perhaps ("declined", the reason)."""
    device = torch.device(name)
    torch.manual_seed(seed)
    try:
        for step in checks(device)[check](device, seed):
            yield "step", step
    except Declined as reason:
        yield "declined", str(reason)
    yield from settle(name)


def settle(device: str) -> Iterator[tuple[str, str]]:
    """Wait for the device. After an illegal access this raises until the process ends."""
    torch.ones(1, device=device).add_(1).item()
    torch.cuda.empty_cache()  # for the other processes
    yield from ()
