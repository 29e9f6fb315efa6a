"""Set up .venv, with the PyTorch that suits the machine. It builds nothing.

Usage: python -m build_tools.make_venv EXTRAS, where EXTRAS is as in `pip install .[EXTRAS]`.
"""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

from . import machine

VENV = Path(".venv")
PYTHON = str(VENV / "bin/python")
CPU_TORCH = "torch==2.13.0+cpu"
MEGATRON = "megatron-core==0.19.2"
TORCH_INDEX = "https://download.pytorch.org/whl"


def pip_install(*arguments: str, quietly: bool = False) -> bool:
    command = [PYTHON, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=quietly).returncode == 0


def must_install(*arguments: str) -> None:
    if not pip_install(*arguments):
        sys.exit(f"This failed: {PYTHON} -m pip install {' '.join(arguments)}")


def venv_has(module: str) -> bool:
    script = f"import importlib.util; print(importlib.util.find_spec({module!r}) is not None)"
    return machine.output_of(PYTHON, "-c", script) == "True"


def site_packages() -> str:
    return machine.output_of(PYTHON, "-c", "import site; print(site.getsitepackages()[0])")


def add_to_path(name: str, line: str) -> None:
    Path(site_packages(), f"{name}.pth").write_text(f"{line}\n")


def share_callers_torch() -> bool:
    """Let .venv see the packages of this interpreter, if they hold a GPU build of PyTorch.

    `--system-site-packages` would miss them when this interpreter is a virtual environment too.
    """
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin) or machine.torch_platform() == "host":
        return False
    shared = str(Path(spec.origin).parents[1])
    add_to_path("shared_torch", f"import site; site.addsitedir({shared!r})")
    return True


def install_torch() -> None:
    print("Installing PyTorch", flush=True)
    if machine.nvidia_cards():
        must_install("torch")
        return
    if machine.amd_cards():
        release = ".".join(machine.rocm_version().split(".")[:2])
        if release and pip_install("torch", "--index-url", f"{TORCH_INDEX}/rocm{release}"):
            return
        print(
            "No PyTorch was found for this machine's ROCm, so the CPU build is installed. To use "
            "the AMD card, delete .venv and run make where a ROCm PyTorch is installed.",
            flush=True,
        )
    # PyPI has only the CUDA build. The user's own index or wheel folder is asked first.
    if not pip_install(CPU_TORCH, quietly=True):
        must_install("torch", "--index-url", f"{TORCH_INDEX}/cpu")


def install_megatron() -> None:
    """It asks for Python 3.12, but the part that the tests use runs on older ones too."""
    anyway = ("--python-version=3.12", "--only-binary=:all:", "--ignore-requires-python")
    must_install(
        MEGATRON, "--no-deps", "--no-compile", "--upgrade", f"--target={site_packages()}", *anyway
    )


def main(extras: str) -> None:
    if not venv_has("pip"):
        venv.create(VENV, with_pip=True, symlinks=True)
    if not venv_has("torch") and not share_callers_torch():
        install_torch()
    print(f"Installing the extras: {extras}", flush=True)
    # Metadata and a path entry only: `make build` puts the core into the source tree. An editable
    # install has an import hook, which would also win over the copies that have another core.
    settings = ("wheel.cmake=false", "wheel.exclude=/transformer_engine*")
    options = [f"--config-settings={s}" for s in settings]
    if extras == "clients":
        options.append("--no-compile")  # the tests import little of them
        install_megatron()
    must_install(f".[{extras}]", *options)
    add_to_path("source_tree", str(Path.cwd()))
    if "test" in extras.split(",") and not venv_has("triton"):  # a CPU PyTorch brings none
        must_install("triton")


if __name__ == "__main__":
    main(sys.argv[1])
