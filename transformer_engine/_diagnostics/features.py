"""What works on an architecture with this build, and why the rest does not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from ..common._arch import Arch
from ..common._attention_backends import ORDER, why_off
from ..common._attention_rules import NAMES, why_absent
from ..common._recipe_names import RECIPES
from .machine import Machine

_PACKAGES = ("aiter-triton", "flash-attn")  # the attention back ends that a user installs
_PLATFORMS = {"cudnn": ("cuda",), "triton": ("hip", "cuda")}  # of those that only some cards have
_LIBRARIES = {"hip": "hipBLASLt", "cuda": "cuBLASLt"}


class Feature(NamedTuple):
    name: str
    reason: str  # why it is off; empty if it is on
    detail: str = ""  # how it is served if it is on


def _unless_set(variable: str) -> str:
    return "" if os.getenv(variable) == "1" else f"{variable}=1 turns it on"


def _why_no_triton(machine: Machine, runs_on: Arch) -> str:
    return "Triton needs a GPU" if runs_on.platform == "host" else machine.no_triton


def _gemm(family: str, machine: Machine, runs_on: Arch) -> tuple[str, str]:
    """Why no GEMM has a family of scales, and else which does."""
    if runs_on.platform == "host":
        return "", "emulated on the CPU"
    library = _LIBRARIES[runs_on.platform]
    if family == "none" or family in runs_on.blaslt_scalings:
        return "", library + ("" if machine.no_triton else ", and Triton for what it declines")
    widened = family == "mx" and not runs_on.mxfp8
    reason = f"{library} has no kernels for {family} scaling on {runs_on.name}"
    detail = "Triton, in bfloat16 for want of MX instructions" if widened else "Triton"
    return machine.no_triton and f"{reason}, and {machine.no_triton}", detail


def _recipes(machine: Machine, arch: Arch, runs_on: Arch) -> Iterator[Feature]:
    yield Feature("gemm", *_gemm("none", machine, runs_on))
    tuning = "it needs a GPU" if runs_on.platform == "host" else _unless_set("NVTE_GEMM_AUTOTUNE")
    yield Feature("gemm.autotune", tuning)
    yield Feature("fp8", arch.why_no_fp8, f"{arch.fp8.upper()} formats")
    for kind, family in RECIPES.values():
        reason, detail = _gemm(family, machine, runs_on)
        yield Feature(f"recipe.{kind.__name__}", "no FP8" if arch.why_no_fp8 else reason, detail)


def _why_no_aiter_triton(machine: Machine, runs_on: Arch) -> str:
    if "aiter" not in runs_on.attention:
        return f"AITER has no tile sizes for {runs_on.name}"
    return _unless_set("NVTE_FLASH_ATTN_AITER") or machine.no_aiter


def attention_of(arch: Arch | None) -> list[str]:
    """The back ends that belong to an architecture, or to a card that the table lacks."""
    libraries, platform = (arch.attention, arch.platform) if arch else ((), "")
    own = [name for name in ORDER if name not in NAMES and name not in _PACKAGES]
    return [*libraries, *(name for name in own if platform in _PLATFORMS.get(name, (platform,)))]


def _why_no_attention(name: str, machine: Machine, arch: Arch, runs_on: Arch) -> str:
    if name == "aiter-triton":
        return _why_no_aiter_triton(machine, runs_on)
    if name in NAMES:
        return why_absent(name, arch)
    if name == "flash-attn":
        return "it needs a GPU" if runs_on.platform == "host" else machine.no_flash_attn
    if name not in attention_of(runs_on):
        return f"it does not cover {runs_on.name}"
    return machine.no_torch or (machine.no_triton if name == "triton" else "")


def _attention(machine: Machine, arch: Arch, runs_on: Arch) -> Iterator[Feature]:
    for name in ORDER:
        try:
            reason = why_off(name)
        except ValueError as error:
            reason = str(error)
        yield Feature(
            f"attention.{name}", reason or _why_no_attention(name, machine, arch, runs_on)
        )


def features(machine: Machine, arch: Arch, runs_on: Arch) -> Iterator[Feature]:
    """`runs_on` is `arch`, unless the CPU only follows that card's formats."""
    yield Feature("core", machine.why_no_core(runs_on))
    yield from _recipes(machine, arch, runs_on)
    no_triton = _why_no_triton(machine, runs_on)
    yield Feature("triton.gemm", no_triton)
    for norm in ("rmsnorm", "layernorm"):
        yield Feature(f"triton.{norm}", no_triton or _unless_set(f"NVTE_USE_{norm.upper()}_TRITON"))
    yield from _attention(machine, arch, runs_on)
