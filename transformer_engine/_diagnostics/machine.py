"""What this machine has. Any part may be missing, or may crash when it is asked."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import __version__
from ..common import _rebuild
from ..common._arch import Arch
from ..common._build import build
from .child import Child, Failure


class Card(NamedTuple):
    device: str  # such as "cuda:0"; empty if PyTorch does not see it
    arch: str  # as reported, with any suffixes
    description: str


@dataclass
class Machine:
    """Each `no_*` says why something cannot be imported, and is empty if it can."""

    versions: dict[str, str | None] = field(default_factory=dict)
    cards: list[Card] = field(default_factory=list)
    platform: str = ""  # of the core
    targets: list[str] = field(default_factory=list)
    runtime_major: int = 0
    hipblaslt: tuple[int, ...] = ()  # the version that the core has loaded
    no_torch: str = ""
    no_triton: str = ""
    no_core: str = ""
    no_aiter: str = ""  # of its Triton attention, which is tried only if it is turned on
    no_flash_attn: str = "flash-attn is not installed"
    no_gpus: str = ""  # why PyTorch could not list them

    def arch_name(self, device: str) -> str:
        if device == "cpu":
            return os.getenv("NVTE_CPU_ARCH") or "cpu"
        return next(card.arch for card in self.cards if card.device == device)

    def why_no_core(self, arch: Arch) -> str:
        """Why the core cannot run on an architecture; empty if it can."""
        if self.no_core:
            return _rebuild.why_unloadable(self.no_core, arch)
        if reason := _rebuild.why_not_built_for(arch, self.platform, self.targets):
            return reason
        if self.platform == "hip" and not self.no_torch:
            hip = self.versions["pytorch_hip"]
            return _rebuild.why_other_rocm(self.runtime_major, "PyTorch", hip)
        return ""


def _ask(child: Child, probe: str, *arguments: Any) -> tuple[Any, str]:
    """A probe's answer, or None and why there is none."""
    try:
        (answer,) = child.call(f"{__package__}.probes:{probe}", *arguments)
    except Failure as failure:
        return None, str(failure).strip().rstrip(".")
    return answer, ""


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _add_framework(machine: Machine, child: Child) -> None:
    versions, problem = _ask(child, "pytorch")
    machine.versions.update(zip(("pytorch", "pytorch_hip", "pytorch_cuda"), versions or [None] * 3))
    machine.no_torch = problem and f"PyTorch cannot be imported: {problem}."
    machine.versions["triton"], problem = _ask(child, "triton")
    machine.no_triton = problem and f"Triton cannot be imported: {problem}."
    if os.getenv("NVTE_FLASH_ATTN_AITER") == "1":
        reason, problem = _ask(child, "aiter")
        machine.no_aiter = reason or problem
    machine.versions["flash_attn"] = _installed("flash-attn")
    if importlib.util.find_spec("flash_attn"):
        reason, problem = _ask(child, "flash_attn")
        machine.no_flash_attn = reason or problem


def _add_cards(machine: Machine, child: Child) -> None:
    gpus, machine.no_gpus = ([], "") if machine.no_torch else _ask(child, "gpus")
    machine.cards = [Card(*card) for card in gpus or ()]
    if not gpus:
        archs, _ = _ask(child, "drivers")
        machine.cards = [Card("", arch, "PyTorch does not see it") for arch in archs or ()]


def _add_core(machine: Machine, child: Child) -> None:
    record = build()
    core, machine.no_core = _ask(child, "core", not machine.no_torch)
    machine.platform, machine.targets = record.platform, record.targets
    for name in ("rocm", "cuda", "hipblaslt", "aiter", "aotriton", *record.versions):
        machine.versions[name] = record.versions.get(name)
    machine.versions |= {"blaslt_loaded": None, "aiter_installed": _installed("amd-aiter")}
    if core is not None:
        machine.platform, machine.targets, machine.runtime_major, library = core
        version, _ = (None, "") if machine.platform == "host" else _ask(child, "blas_version")
        if version:
            machine.hipblaslt = version if library == "hipBLASLt" else ()
            machine.versions["blaslt_loaded"] = f"{library} {'.'.join(map(str, version))}"


def examine(child: Child) -> Machine:
    machine = Machine({"transformer_engine": __version__, "python": platform.python_version()})
    _add_framework(machine, child)
    _add_cards(machine, child)
    _add_core(machine, child)
    return machine
