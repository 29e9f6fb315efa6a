"""The `info` command."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ..common import _arch
from ..common._gemm_faults import faults
from .child import Child
from .features import Feature, attention_of, features
from .machine import Card, Machine, examine

_FACTS = ("wave_size", "lds_kib", "fp8", "mxfp8", "workspace_mib")
_VERSIONS = {
    "transformer_engine": "Transformer Engine",
    "python": "Python",
    "pytorch": "PyTorch",
    "pytorch_hip": "PyTorch's HIP",
    "pytorch_cuda": "PyTorch's CUDA",
    "triton": "Triton",
    "rocm": "ROCm, built with",
    "cuda": "CUDA, built with",
    "hipblaslt": "hipBLASLt, built with",
    "aiter": "AITER, built with",
    "aotriton": "AOTriton, built with",
    "compiler": "Compiler",
    "blaslt_loaded": "BLASLt, loaded",
    "aiter_installed": "AITER, installed",
    "flash_attn": "flash-attn",
}


def _card(card: Card, machine: Machine) -> dict[str, Any]:
    try:
        problem = machine.why_no_core(_arch.find(card.arch))
    except ValueError as error:
        problem = str(error)
    return {**card._asdict(), "device": card.device or None, "problem": problem or None}


def _feature(feature: Feature) -> dict[str, Any]:
    if feature.reason:
        return {"on": False, "reason": feature.reason}
    return {"on": True, "detail": feature.detail}


def collect(machine: Machine, name: str, on_cpu: bool) -> dict[str, Any]:
    """What `--json` prints. The facts of an architecture that the table lacks are None."""
    arch: _arch.Arch | None
    try:
        arch = _arch.find(name)
        name, found = arch.name, [*features(machine, arch, _arch.KNOWN["cpu"] if on_cpu else arch)]
    except ValueError as error:
        arch, found = None, [Feature("core", str(error))]
    return {
        "arch": name,
        **{fact: getattr(arch, fact, None) for fact in _FACTS},
        "attention": attention_of(arch),
        "versions": machine.versions,
        "build": {"platform": machine.platform or None, "targets": machine.targets},
        "cards": [_card(card, machine) for card in machine.cards],
        "features": {feature.name: _feature(feature) for feature in found},
        "gemm_faults": [
            {"problem": fault.problem, "route": fault.route, "fixed_in": fault.before or None}
            for fault in (faults(arch, machine.hipblaslt) if arch else ())
        ],
        "problems": [problem for problem in (machine.no_torch, machine.no_gpus) if problem],
    }


def section(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0) + 2
    lines = [f"  {name:{width}}{value}".rstrip() for name, value in rows.items()]
    return "\n".join([title, *(lines or ["  none"])])


def _faults(found: list[dict[str, Any]]) -> str:
    rows = {
        fault["problem"]: fault["route"] + f" (until {fault['fixed_in']})" * bool(fault["fixed_in"])
        for fault in found
    }
    return section("Faults of hipBLASLt, and the route around each", rows) if rows else ""


def render(facts: dict[str, Any]) -> str:
    versions = {_VERSIONS.get(name, name): v for name, v in facts["versions"].items() if v}
    build = {
        "platform": facts["build"]["platform"],
        "targets": ", ".join(facts["build"]["targets"]),
    }
    cards = {
        card["device"]
        or str(index): f"{card['arch']}: {card['description']}. {card['problem'] or ''}"
        for index, card in enumerate(facts["cards"])
    }
    known = {fact: facts[fact] for fact in _FACTS if facts[fact] is not None}
    states = {
        name: f"on   {state['detail']}" if state["on"] else f"off  {state['reason']}"
        for name, state in facts["features"].items()
    }
    parts = [
        section("Versions", versions),
        section("Build", build if build["platform"] else {}),
        section("Cards", cards),
        section(
            f"Architecture {facts['arch']}", known | {"attention": ", ".join(facts["attention"])}
        ),
        section("Features", states),
        _faults(facts["gemm_faults"]),
        *facts["problems"],
    ]
    return "\n\n".join(filter(None, parts))


def main(arch: str | None, as_json: bool) -> int:
    with contextlib.closing(Child()) as child:
        machine = examine(child)
    if arch is None and not machine.cards:
        facts = collect(machine, machine.arch_name("cpu"), on_cpu=True)
    else:
        facts = collect(machine, arch or machine.cards[0].arch, on_cpu=False)
    print(json.dumps(facts, indent=2) if as_json else render(facts))
    return 0
