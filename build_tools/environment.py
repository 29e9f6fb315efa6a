"""A virtual environment, and the PyTorch that suits the machine.

Usage: python -m build_tools.environment VERSION. It installs that PyTorch where it runs.
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from . import machine

TESTED_TORCH = "2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"
# An index in a local folder makes pip print this for each package that the folder lacks.
NOISE = "is ignored: it is neither a file nor a directory"


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self) -> str:
        return str(self.folder / "bin/python")

    def create(self, with_pip: bool = True) -> Environment:
        venv.create(self.folder, with_pip=with_pip, symlinks=True)
        return self

    def has(self, module: str) -> bool:
        script = f"import importlib.util; print(importlib.util.find_spec({module!r}) is not None)"
        return machine.output_of(self.python, "-c", script) == "True"

    def site_packages(self) -> Path:
        script = "import site; print(site.getsitepackages()[0])"
        return Path(machine.output_of(self.python, "-c", script))

    def add_to_path(self, name: str, line: str) -> None:
        (self.site_packages() / f"{name}.pth").write_text(f"{line}\n")

    def share(self, name: str, packages: Path) -> None:
        """See another environment's packages, behind our own.

        `--system-site-packages` would miss them when that is a virtual environment too.
        """
        self.add_to_path(name, f"import site; site.addsitedir({str(packages)!r})")

    def pip(self, *arguments: str, quietly: bool = False) -> bool:
        command = [self.python, "-m", "pip", "--quiet", *arguments]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if not quietly:
            lines = result.stderr.splitlines(keepends=True)
            sys.stderr.writelines(line for line in lines if NOISE not in line)
        return result.returncode == 0

    def try_install(self, *arguments: str, quietly: bool = False) -> bool:
        # Most files are never imported. Python compiles the others when they are, if it may.
        lazily = [] if sys.dont_write_bytecode else ["--no-compile"]
        return self.pip("install", *lazily, *arguments, quietly=quietly)

    def install(self, *arguments: str) -> None:
        if not self.try_install(*arguments):
            sys.exit(f"This failed: {self.python} -m pip install {' '.join(arguments)}")

    def install_torch(self, version: str = "") -> None:
        """`version` is a release, "latest" or "nightly". The default is any, or the tested one."""
        print(f"Installing PyTorch {version}".strip(), flush=True)
        flavour = torch_flavour()
        if flavour == "cpu" and version not in ("latest", "nightly"):
            # The user's own index or wheel folder is asked first.
            if self.try_install(f"torch=={version or TESTED_TORCH}+cpu", quietly=True):
                return
        elif flavour.startswith("rocm") and not version:
            if self.try_install(*torch_arguments(version, flavour)):
                return
            print(
                "No PyTorch was found for this machine's ROCm, so the CPU build is installed. To "
                "use the AMD card, delete .venv and run make where a ROCm PyTorch is installed.",
                flush=True,
            )
            flavour = "cpu"
        self.install(*torch_arguments(version, flavour))


def torch_flavour() -> str:
    """The folder of PyTorch's index that suits this machine."""
    if machine.nvidia_cards():
        return "cuda"
    if machine.amd_cards():
        return "rocm" + ".".join(machine.rocm_version().split(".")[:2])
    return "cpu"


def torch_arguments(version: str, flavour: str) -> list[str]:
    """For `pip install`. PyPI has only the releases for CUDA."""
    nightly = version == "nightly"
    asked = {"": ["torch"], "latest": ["--upgrade", "torch"], "nightly": ["-U", "--pre", "torch"]}
    arguments = asked.get(version, [f"torch=={version}"])
    index = os.environ.get("TORCH_INDEX_URL")
    if not index and flavour != "cuda":
        index = f"{TORCH_INDEX}/{'nightly/' * nightly}{flavour}"
    if not index and nightly:
        sys.exit("Set TORCH_INDEX_URL to the nightly index for this machine's CUDA.")
    return [*arguments, "--index-url", index] if index else arguments


if __name__ == "__main__":
    Environment(Path(sys.prefix)).install_torch(sys.argv[1])
