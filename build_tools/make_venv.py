"""Set up .venv, with the PyTorch that suits the machine. It builds nothing.

Usage: python -m build_tools.make_venv EXTRAS, where EXTRAS is as in `pip install .[EXTRAS]`.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

from . import machine
from .environment import Environment

VENV = Environment(Path(".venv"))
MEGATRON = "megatron-core==0.19.2"


def share_callers_torch() -> bool:
    """Let .venv see the packages of this interpreter, if they hold a GPU build of PyTorch."""
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin) or machine.torch_platform() == "host":
        return False
    VENV.share("shared_torch", Path(spec.origin).parents[1])
    return True


def install_megatron() -> None:
    """It asks for Python 3.12, but the part that the tests use runs on older ones too."""
    anyway = ("--python-version=3.12", "--only-binary=:all:", "--ignore-requires-python")
    VENV.install(MEGATRON, "--no-deps", "--upgrade", f"--target={VENV.site_packages()}", *anyway)


def main(extras: str) -> None:
    if not VENV.has("pip"):
        VENV.create()
    if not VENV.has("torch") and not share_callers_torch():
        VENV.install_torch()
    print(f"Installing the extras: {extras}", flush=True)
    if "clients" in extras.split(","):
        install_megatron()
    # Metadata and a path entry only: `make build` puts the core into the source tree. An editable
    # install has an import hook, which would also win over the copies that have another core.
    settings = ("wheel.cmake=false", "wheel.exclude=/transformer_engine*")
    VENV.install(f".[{extras}]", *(f"--config-settings={setting}" for setting in settings))
    VENV.add_to_path("source_tree", str(Path.cwd()))
    if "test" in extras.split(",") and not VENV.has("triton"):  # a CPU PyTorch brings none
        VENV.install("triton")


if __name__ == "__main__":
    main(sys.argv[1])
