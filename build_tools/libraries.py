"""Find the attention libraries: AITER, which brings CK, and AOTriton. See 3rdparty/README.md.

Usage: python -m build_tools.libraries. It prints CMake variables for AITER's headers.
"""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from . import machine
from .cache import digest
from .options import cmake_variables
from .tables import PINS


class Unusable(Exception):
    """A library is missing, or is not one that the adapter can call. The message says why."""


@dataclass(frozen=True)
class Aiter:
    """AITER's sources: a checkout, or the `aiter_meta` folder of its package."""

    root: Path

    # The adapter and the library share CK's inline functions, so both are compiled with these.
    # Rounding mode 0 is to nearest even, as in PyTorch; CK's default truncates.
    DEFINITIONS = ("CK_TILE_FMHA_FWD_FAST_EXP2=1", "CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0")

    @property
    def ck(self) -> Path:
        return self.root / "3rdparty/composable_kernel"

    @property
    def fmha(self) -> Path:
        """CK's attention: its argument structs and the generator of its instances."""
        return self.ck / "example/ck_tile/01_fmha"

    @property
    def includes(self) -> list[Path]:
        return [self.root / "csrc/include", self.ck / "include", self.fmha]

    @property
    def version(self) -> str:
        top = self.root.parent if self.root.name == "aiter_meta" else self.root
        found = machine.search(top / "aiter/_version.py", r"__version__ = .*?['\"](.+?)['\"]")
        return found or "unversioned"

    def assembly(self, target: str, way: str) -> Path:
        """The folder of a target's "fwd" or "bwd" code objects, and of their dispatch."""
        return self.root / f"hsa/{target}/fmha_v3_{way}"

    def has_assembly(self, target: str) -> bool:
        return all((self.assembly(target, way) / "codegen.py").exists() for way in ("fwd", "bwd"))

    def has_ck(self, target: str) -> bool:
        """CK does not compile for a target that its configuration does not name."""
        return f"__{target}__" in (self.ck / "include/ck_tile/core/config.hpp").read_text()

    def interface(self) -> str:
        """A hash of what our code is written against: the entry points and CK's generator."""
        files = []
        for way in ("fwd", "bwd"):
            files += [self.root / f"csrc/include/mha_{way}.h", self.fmha / f"fmha_{way}.hpp"]
            files += [self.fmha / f"codegen/ops/fmha_{way}.py"]
        return digest(*(re.sub(r"//.*|\s", "", file.read_text()) for file in files))

    def content(self) -> str:
        """A hash of the headers, since a checkout can change under one version."""
        folders = (self.root / "csrc/include", self.ck / "include/ck_tile", self.fmha)
        headers = (header for folder in folders for header in sorted(folder.rglob("*.h*")))
        return digest(*(header.read_bytes() for header in headers))


_PIN = PINS["aiter"]
_ADVICE = f"Run `pip install --no-deps {_PIN['requirement']}`, or set NVTE_AITER_PATH"


def locate_aiter() -> Aiter:
    """The AITER at NVTE_AITER_PATH, or else the installed one, of whatever version."""
    header = "csrc/include/mha_fwd.h"
    if given := os.environ.get("NVTE_AITER_PATH"):
        roots = [Path(given).resolve() / folder for folder in ("", "aiter_meta")]
    else:  # an editable install has the checkout itself on the path
        roots = [top / folder for top in machine.package_path() for folder in ("aiter_meta", "")]
    root = next((root for root in roots if (root / header).exists()), None)
    if root is None:
        problem = f"{given} has no {header}" if given else "amd-aiter is not installed"
        raise Unusable(f"{problem}. {_ADVICE} to a checkout of {_PIN['releases']}")
    aiter = Aiter(root)
    if not (aiter.fmha / "generate.py").exists():
        raise Unusable(f"{root} lacks CK. Run `git submodule update --init` there")
    return aiter


def find_aiter() -> Aiter:
    """As `locate_aiter`, if it has the pinned interface."""
    aiter = locate_aiter()
    try:
        supported = aiter.interface() == _PIN["interface"]
    except FileNotFoundError:
        supported = False
    if not supported:
        raise Unusable(
            f"AITER ({aiter.version}) in {aiter.root} has another attention interface than "
            f"{_PIN['releases']}, which are supported. {_ADVICE} to one of those"
        )
    return aiter


@dataclass(frozen=True)
class Aotriton:
    """An installed AOTriton."""

    include: Path
    library: Path
    version: str

    def has_images(self, target: str) -> bool:
        """Whether it has kernels for a target.

        A folder such as `amd-gfx11xx` serves a family, whose members the library names.
        """
        folders = (self.library.parent / "aotriton.images").glob("amd-*")
        patterns = (folder.name.removeprefix("amd-gfx").replace("x", "?") for folder in folders)
        in_family = any(fnmatch.fnmatch(target, f"gfx{pattern}") for pattern in patterns)
        return in_family and target.encode() in self.library.read_bytes()


def aotriton_in(prefix: Path) -> Aotriton:
    config = prefix / "include/aotriton/config.h"
    parts = machine.header_version(config, "AOTRITON_VERSION")
    version, oldest = ".".join(map(str, parts)), PINS["aotriton"]["oldest"]
    if parts < machine.numbers(oldest):
        raise Unusable(f"AOTriton in {prefix} is {version}, but {oldest} or later is needed")
    suffix = machine.search(config, r"^#define AOTRITON_NAME_SUFFIX +(\w+)")
    libraries = sorted(prefix.glob(f"lib*/libaotriton{suffix}_v2.so*"))
    if not libraries:
        raise Unusable(f"{prefix} has AOTriton's headers, but no lib/libaotriton{suffix}_v2.so")
    return Aotriton(prefix / "include", libraries[0], version)


def find_aotriton() -> Aotriton:
    """The AOTriton at NVTE_AOTRITON_PATH, or else PyTorch's, or else ROCm's."""
    if given := os.environ.get("NVTE_AOTRITON_PATH"):
        prefixes = [Path(given).resolve()]
    else:
        torch, rocm = machine.find_installed("torch/version.py"), machine.rocm_root()
        prefixes = [*([torch.parent] if torch else []), rocm, rocm / "aotriton"]
    # Only the first is tried: PyTorch loads its own copy, whose symbols would shadow another's.
    for prefix in prefixes:
        if (prefix / "include/aotriton/flash.h").exists():
            return aotriton_in(prefix)
    raise Unusable(
        f"no include/aotriton/flash.h is in {' or '.join(map(str, prefixes))}. "
        "Install ROCm's PyTorch, or set NVTE_AOTRITON_PATH to AOTriton's prefix"
    )


if __name__ == "__main__":
    try:
        includes = find_aiter().includes
    except Unusable as problem:
        sys.exit(f"{problem}.")
    print(
        cmake_variables({"TE_AITER_INCLUDES": includes, "TE_AITER_DEFINITIONS": Aiter.DEFINITIONS})
    )
