"""Unpack a ROCm wheel, check what it holds, and import its core with every symbol bound.

Usage: python -m build_tools.check_wheel WHEEL FOLDER
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import machine
from .machine_code_reader import code_objects

IMPORT = """
import os, sys
sys.setdlopenflags(os.RTLD_NOW)
from transformer_engine import _native
print(_native.__file__, _native.platform, _native.targets, "gemm" in _native.xla_handlers())
"""
# The kernels that a target has if the record says that it has the library.
KERNELS = {
    "ck": ("FmhaFwdKernel", "FmhaBwdDQDKDVKernel"),
    "aiter": ("FmhaBwdOGradDotOKernel", "FmhaBwdConvertQGradKernel"),
}


def readelf(option: str, library: Path) -> str:
    return subprocess.check_output(["readelf", "--wide", option, library], text=True)


def missing_kernels(library: Path, target: str, names: tuple[str, ...]) -> Iterator[str]:
    code = b"".join(code for name, code in code_objects(library.read_bytes()) if name == target)
    yield from (f"{library.name} has no {n} for {target}" for n in names if n.encode() not in code)


def core_faults(core: Path, record: dict[str, Any]) -> Iterator[str]:
    for target in record["targets"]:
        yield from missing_kernels(core, target, ("_kernel",))
    dynamic = readelf("--dynamic", core)
    needed = ["libamdhip64", "libhipblaslt"] + ["libte_aiter"] * ("aiter" in record["versions"])
    yield from (f"the core does not link {name}" for name in needed if f"[{name}.so" not in dynamic)


def aiter_faults(library: Path, record: dict[str, Any]) -> Iterator[str]:
    exports = re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", readelf("--dyn-syms", library))
    if sorted(name[:17] for name in exports) != ["_ZN5aiter7mha_bwd", "_ZN5aiter7mha_fwd"]:
        yield f"{library.name} exports {exports}, expected mha_fwd and mha_bwd"
    for target, reasons in record["attention"].items():
        for name, kernels in KERNELS.items():
            if not reasons[name]:
                yield from missing_kernels(library, target, kernels)
        for way in ("fwd", "bwd"):
            files = list(library.parent.glob(f"_aiter/{target}/fmha_v3_{way}/**/*.co"))
            if bool(files) == bool(reasons["aiter"]):
                yield f"{len(files)} {way} assembly files for {target} do not fit the record"


def search_path_faults(library: Path) -> Iterator[str]:
    """Only the prefix of an installed ROCm may be searched, not the toolchain of a cross build."""
    root = machine.rocm_root()
    for path in re.findall(r"Library r(?:un)?path: \[(.*)\]", readelf("--dynamic", library)):
        for folder in path.split(":"):
            if Path(folder).is_relative_to(root) and not (root / ".info/version").exists():
                yield f"{library.name} looks for libraries in {folder}"


def import_faults(core: Path, record: dict[str, Any]) -> Iterator[str]:
    # The unpacked toolchain's libraries need its own loader. An installed ROCm has and needs none.
    command = [*filter(None, [shutil.which("hip-run")]), sys.executable, "-c", IMPORT]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(
        command, cwd=core.parents[1], env=environment, capture_output=True, text=True
    )
    if result.stdout.strip() != f"{core} hip {','.join(record['targets'])} True":
        yield f"importing the core gave: {result.stdout}{result.stderr}"


def faults(package: Path, record: dict[str, Any]) -> Iterator[str]:
    cores, aiter = list(package.glob("_native*.so")), package / "libte_aiter.so"
    libraries = sorted(package.rglob("*.so"))
    adapters = [package / f"libte_{n}.so" for n in ("aiter", "aotriton") if n in record["versions"]]
    if len(cores) != 1 or libraries != cores + adapters:
        yield f"its libraries do not fit its record: {[file.name for file in libraries]}"
        return
    yield from core_faults(cores[0], record)
    if aiter.exists():
        yield from aiter_faults(aiter, record)
    for library in libraries:
        yield from search_path_faults(library)
    yield from import_faults(cores[0], record)


def main(wheel: Path, folder: Path) -> None:
    package = folder / "transformer_engine"
    shutil.rmtree(package, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    record = json.loads((package / "_build.json").read_text())
    if found := list(faults(package, record)):
        sys.exit("\n".join(f"{wheel.name}: {fault}" for fault in found))
    print(f"{wheel.name} imports, and has machine code for {', '.join(record['targets'])}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
