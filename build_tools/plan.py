"""Decide what to build, from the options in the environment and from what the machine has.

Usage: python -m build_tools.plan FOLDER. It writes plan.cmake, a list of CMake variables, and
record.json, from which CMake makes the package's _build.json. See docs/environment.md.
"""

from __future__ import annotations

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

from . import machine
from .attention_plan import AttentionPlan, describe, plan_attention
from .options import PlanError, cmake_variables, switch, warn, words
from .tables import ARCHS, KNOWN, PINS

PLATFORMS = ("hip", "cuda", "host")
TARGET_OPTIONS = {"hip": "NVTE_ROCM_ARCH", "cuda": "NVTE_CUDA_ARCHS"}
INHERITED_OPTIONS = ("PYTORCH_ROCM_ARCH", "GPU_ARCHS")


def target_names(items: list[str]) -> list[str]:
    """Names as in the table: `gfx942:xnack-` loses its suffix, and `9.0` or `90a` is `sm_90`."""
    names = (item.partition(":")[0] for item in items)
    spelled = (re.sub(r"^(?:sm_?)?(\d+)\.?(\d)a?$", r"sm_\1\2", name) for name in names)
    return list(dict.fromkeys(spelled))


def sanitize() -> bool:
    return bool(switch("NVTE_SANITIZE"))


def choose_platform() -> tuple[str, str]:
    """The platform, and why."""
    if forced := " ".join(words("NVTE_PLATFORM")):
        if forced not in PLATFORMS:
            raise PlanError(f"NVTE_PLATFORM is {forced!r}, expected one of {', '.join(PLATFORMS)}.")
        return forced, "NVTE_PLATFORM says so"
    if sanitize():
        return "host", "NVTE_SANITIZE is set"
    asked = [platform for platform, option in TARGET_OPTIONS.items() if words(option)]
    if len(asked) > 1:
        raise PlanError("NVTE_ROCM_ARCH and NVTE_CUDA_ARCHS are both set. Set NVTE_PLATFORM too.")
    if asked:
        return asked[0], f"{TARGET_OPTIONS[asked[0]]} is set"
    return detect_platform()


def detect_platform() -> tuple[str, str]:
    torch, amd, nvidia = machine.torch_platform(), machine.amd_cards(), machine.nvidia_cards()
    # An NVIDIA card often sits beside the graphics of an AMD processor.
    if nvidia and torch != "hip" and machine.cuda_compiler():
        return "cuda", "the machine has an NVIDIA card and nvcc"
    if machine.hip_compiler() and (amd or torch == "hip" or any(map(words, INHERITED_OPTIONS))):
        return "hip", "the machine is set up for ROCm"
    if amd or nvidia:
        warn("The machine has a GPU but no compiler for it. Set ROCM_PATH or CUDA_HOME to use it.")
    return "host", "no GPU with a compiler for it was found"


def choose_targets(platform: str) -> list[str]:
    known = [name for name, arch in KNOWN.items() if arch.platform == platform]
    every = [name for name in known if name in ARCHS]  # "all" leaves out the relatives
    if platform == "host":
        return every
    option = TARGET_OPTIONS[platform]
    advice = f"Set {option} to some of: {', '.join(known)}."
    if asked := target_names(words(option)):
        if unknown := [name for name in asked if name not in (*known, "all")]:
            raise PlanError(f"{option} has unknown architectures: {', '.join(unknown)}. {advice}")
        return [name for name in dict.fromkeys(every * ("all" in asked) + asked) if name != "all"]
    # These lists were not written for this project, so a name that it lacks is only left out.
    source, found = fallback_targets(platform)
    if unknown := [name for name in found if name not in known]:
        problem = f"{source} has unknown architectures: {', '.join(unknown)}."
        if unknown == found:
            raise PlanError(f"{problem} {advice} NVTE_PLATFORM=host builds for the CPU.")
        warn(f"{problem} They are left out.")
    return [name for name in found if name in known] or every


def fallback_targets(platform: str) -> tuple[str, list[str]]:
    """Where the targets come from when no option of ours names them, and their names."""
    if platform == "cuda":
        return "The machine", target_names(machine.nvidia_cards())
    for option in INHERITED_OPTIONS:
        if (items := words(option)) and items != ["native"]:
            return option, target_names(items)
    return "The machine", target_names(machine.amd_cards())


def check_frameworks() -> None:
    """The core is the same for every framework. pyproject.toml picks the Python packages."""
    asked = words("NVTE_FRAMEWORK")
    if not set(asked) <= {"pytorch", "jax", "all"} and asked != ["none"]:
        raise PlanError(
            f"NVTE_FRAMEWORK is {','.join(asked)!r}, expected none, or some of: pytorch, jax, all."
        )


def choose_compiler(platform: str) -> str:
    if platform == "host":
        return ""
    compiler = machine.hip_compiler() if platform == "hip" else machine.cuda_compiler()
    if not compiler:
        hint = "ROCM_PATH or HIPCXX" if platform == "hip" else "CUDA_HOME or CUDACXX"
        raise PlanError(f"No compiler for the {platform} platform was found. Set {hint}.")
    return compiler


def check_rocm() -> None:
    version, oldest = machine.rocm_version(), PINS["rocm"]["oldest"]
    if version and machine.numbers(version) < machine.numbers(oldest):
        raise PlanError(
            f"ROCm in {machine.rocm_root()} is {version}, but {oldest} or later is needed. "
            "Set ROCM_PATH to a newer one."
        )


def compilable(compiler: str, targets: list[str]) -> list[str]:
    """The AMD targets that this ROCm can build. To have named another is an error."""
    lacking = [target for target in targets if not machine.can_compile_for(compiler, target)]
    problem = f"{compiler} (ROCm {machine.rocm_version()}) cannot compile for {', '.join(lacking)}."
    if lacking == targets or set(lacking) & set(target_names(words("NVTE_ROCM_ARCH"))):
        raise PlanError(f"{problem} Install a newer ROCm, or change NVTE_ROCM_ARCH.")
    if lacking:
        warn(f"{problem} That takes a newer ROCm, so the build goes on without.")
    return [target for target in targets if target not in lacking]


def versions(platform: str, attention: AttentionPlan) -> dict[str, str]:
    """CMake adds those of the compiler and of CUDA."""
    if platform != "hip":
        return {}
    found = {
        "rocm": machine.rocm_version(),
        "hipblaslt": machine.hipblaslt_version(),
        "aiter": attention.aiter.version if attention.aiter else "",
        "aotriton": attention.aotriton.version if attention.aotriton else "",
    }
    return {name: version for name, version in found.items() if version}


def plan() -> tuple[dict[str, object], dict[str, object]]:
    """The CMake variables, and the record that common/_build.py reads."""
    check_frameworks()
    platform, reason = choose_platform()
    if sanitize() and platform != "host":
        raise PlanError(f"NVTE_SANITIZE needs the host platform, but NVTE_PLATFORM is {platform}.")
    targets, compiler = choose_targets(platform), choose_compiler(platform)
    if platform == "hip":
        check_rocm()
        targets = compilable(compiler, targets)
    print(f"-- Platform: {platform} ({reason}). Targets: {', '.join(targets)}")
    attention = plan_attention(platform, targets)
    if platform == "hip":
        print(*(f"-- {line}" for line in describe(attention)), sep="\n")
    aiter, aotriton = attention.aiter, attention.aotriton
    variables = {
        "TE_PLATFORM": platform,
        "TE_TARGETS": targets,
        "TE_COMPILER": compiler,
        "TE_SANITIZE": int(sanitize()),
        "TE_ROCM": machine.rocm_root(),
        "TE_PACKAGE_PATH": machine.package_path(),
        "TE_AITER": aiter.root if aiter else "",
        "TE_AITER_ASSEMBLY": attention.targets("aiter"),
        "TE_AITER_REQUEST": json.dumps(asdict(attention.request)) if attention.request else "",
        "TE_AOTRITON_INCLUDE": aotriton.include if aotriton else "",
        "TE_AOTRITON_LIBRARY": aotriton.library if aotriton else "",
    }
    return variables, {
        "platform": platform,
        "targets": targets,
        "versions": versions(platform, attention),
        "attention": attention.reasons,
        "ck_kernels": attention.ck_kernels,
    }


def main(folder: Path) -> None:
    try:
        variables, record = plan()
    except PlanError as error:
        sys.exit(str(error))
    (folder / "plan.cmake").write_text(cmake_variables(variables))
    (folder / "record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
