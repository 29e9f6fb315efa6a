"""Looks at what may be missing or broken. Each runs in the child process, and yields one answer."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from ..common import _cards

_CORE = "transformer_engine._native"


def pytorch() -> Iterator[tuple[str, str | None, str | None]]:
    """Its version, and those of the HIP and CUDA that it was built for."""
    import torch

    yield str(torch.__version__), torch.version.hip, torch.version.cuda


def triton() -> Iterator[str]:
    yield importlib.import_module("triton").__version__


def aiter() -> Iterator[str]:
    """Why its Triton attention cannot be imported; empty if it can."""
    from ..pytorch.attention._aiter_triton import _load

    yield reason if isinstance(reason := _load(), str) else ""


def flash_attn() -> Iterator[str]:
    """Why it cannot be used on the first card, or with no card cannot be imported."""
    import torch

    from ..pytorch.attention._flash_attn import _load, _why_absent

    reason = _why_absent(torch.device("cuda", 0)) if torch.cuda.is_available() else _load()
    yield reason if isinstance(reason, str) else ""


def gpus() -> Iterator[list[tuple[str, str, str]]]:
    """The device, architecture and description of each card that PyTorch sees."""
    import torch

    cards = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        arch = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        size = f"{card.multi_processor_count} compute units, {card.total_memory / 2**30:.0f} GiB"
        cards.append((f"cuda:{index}", arch, f"{card.name}, {size}"))
    yield cards


def drivers() -> Iterator[list[str]]:
    yield _cards.amd_cards() + _cards.nvidia_cards()


def core(after_torch: bool) -> Iterator[tuple[str, list[str], int, str]]:
    """Its platform, targets, major version of HIP or CUDA, and GEMM library."""
    if after_torch:  # as in use, where it shares PyTorch's libraries
        importlib.import_module("torch")
    module: Any = importlib.import_module(_CORE)
    yield module.platform, module.targets.split(","), module.runtime_major, module.blas_name


def blas_version() -> Iterator[tuple[int, ...]]:
    yield importlib.import_module(_CORE).blas_version()
