"""Install the package in each way into a clean environment outside the checkout, and train.

The git URL gives the last commit. The others give the working tree.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import machine
from ..environment import Environment
from ..tables import ROOT
from .jobs import Failed, run_all

INSPECT = """
import importlib.metadata, pathlib, sys, torch
import transformer_engine, transformer_engine_torch, transformer_engine._native
for package in transformer_engine, transformer_engine_torch:
    folder = pathlib.Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix), f"{folder} was imported"
    assert (folder / "py.typed").exists(), f"{folder} has no py.typed"
assert "transformer_engine_guard" in sys.modules, "the .pth file did not run"
assert importlib.metadata.version("transformer-engine") == transformer_engine.__version__
print(torch.__version__)
"""
# On a CPU the examples take the reference, so these are what runs the core.
CORE_CHECKS = ("--only=core", "--only=kernels/quantize/bf16", "--only=training/delayed")


class Installs:
    def __init__(self, folder: Path) -> None:
        self.folder, self.wheels = folder, folder / "wheels"
        self.first_torch = ""
        shutil.copytree(ROOT / "examples", folder / "examples")

    def python(self, environment: Environment, *arguments: str) -> str:
        command = [environment.python, *arguments]
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout, result.stderr)
            raise Failed(f"python {' '.join(arguments)[:60]} ended with {result.returncode}")
        return result.stdout.strip()

    def train(self, environment: Environment, example: str) -> None:
        out = environment.folder / example
        self.python(
            environment, f"examples/{example}.py", "--size=tiny", "--steps=8", f"--out={out}"
        )
        runs = json.loads((out / "tiny/summary.json").read_text())["runs"]
        for name in ("bf16", "delayed"):
            first, *_, last = runs[name]["losses"]
            if not (math.isfinite(last) and last < first):
                raise Failed(f"{example} in {name} went from a loss of {first} to {last}")

    def check(self, environment: Environment) -> str:
        """Return the version of PyTorch."""
        version = self.python(environment, "-c", INSPECT)
        self.train(environment, "train_llama")
        report = f"--output={environment.folder}/selftest.txt"
        self.python(environment, "-m", "transformer_engine", "selftest", *CORE_CHECKS, report)
        return version

    def fresh(self, name: str, torch: str = "") -> Environment:
        environment = Environment(self.folder / name).create()
        environment.install_torch(torch)
        return environment

    def built_wheel(self) -> Path:
        for wheel in self.wheels.glob("*.whl"):
            return wheel
        raise Failed("no wheel was built")

    def wheel(self) -> str:
        environment = self.fresh("wheel")
        environment.pip("wheel", "--no-deps", f"--wheel-dir={self.wheels}", str(ROOT))
        environment.install(f"{self.built_wheel()}[pytorch,jax,examples]")
        self.first_torch = self.check(environment)
        self.train(environment, "train_flax")
        return f"PyTorch {self.first_torch} and JAX, from {self.built_wheel().name}"

    def sdist(self) -> str:
        """As on a cluster with no network: docs/install.md has the same steps."""
        environment, carried = self.fresh("sdist"), self.folder / "carried"
        script = f"from scikit_build_core import build; build.build_sdist({str(carried)!r})"
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)
        (sdist,) = carried.iterdir()
        needs = ("scikit-build-core", "pybind11", "cmake", "ninja", "matplotlib", "tqdm")
        if not environment.pip("download", f"--dest={carried}", *needs):
            raise Failed("the build's requirements could not be downloaded")
        environment.install("--no-index", f"--find-links={carried}", f"{sdist}[pytorch,examples]")
        return f"PyTorch {self.check(environment)}, from {sdist.name} with no index"

    def git(self) -> str:
        environment = self.fresh("git")
        url = ROOT.as_uri().replace("//", "//localhost", 1)  # pip 23 wants a host after a name
        environment.install(f"transformer-engine[pytorch,examples] @ git+{url}")
        return f"PyTorch {self.check(environment)}"

    def other_torch(self, other: str) -> str:
        wheel = self.built_wheel()
        if os.sep in other:
            environment = Environment(self.folder / "other")
            script = "import os, torch; print(os.path.dirname(torch.__path__[0]))"
            if not (packages := machine.output_of(other, "-c", script)):
                raise Failed(f"{other} cannot import torch")
            # By that interpreter, through which conda's PyTorch finds its libraries.
            subprocess.run([other, "-m", "venv", environment.folder], check=True)
            environment.share("shared_torch", Path(packages))
        else:
            environment = self.fresh("other", other)
        environment.install(f"{wheel}[pytorch,examples]")
        if (version := self.check(environment)) == self.first_torch:
            raise Failed(f"the other PyTorch is {version} too")
        return f"PyTorch {version}, from the same wheel"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--other-torch", default="2.8.0", metavar="VERSION_OR_PYTHON",
        help="a release, or an interpreter of this Python's version that has one; default: 2.8.0",
    )  # fmt: skip
    other = parser.parse_args().other_torch
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory(prefix="installs-") as folder:
        installs = Installs(Path(folder).resolve())
        return run_all(
            {
                "wheel": installs.wheel,
                "another PyTorch": functools.partial(installs.other_torch, other),
                "sdist": installs.sdist,
                "git URL": installs.git,
            }
        )


if __name__ == "__main__":
    sys.exit(main())
