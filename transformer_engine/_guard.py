"""Says so when NVIDIA's or AMD's packages share our folder, where a mix of both would be imported.

Theirs overwrite `__init__.py`. So a wheel also has this file beside the package, with a .pth file
that calls `watch` when Python starts. It imports nothing that Python has not loaded by then.
"""

import os
import sys

_NAME = "transformer_engine"
_THEIRS = tuple(f"{_NAME}_{part}" for part in ("cu1", "rocm", "torch-", "jax-"))


def _damage(site: str) -> str:
    """What is wrong with the package in this folder; empty if nothing is."""
    try:
        entries = os.listdir(site)
    except OSError:  # a zip file, or a folder that may be entered but not read
        return ""
    records = [entry for entry in entries if entry.endswith(".dist-info")]
    theirs = [record.partition("-")[0] for record in records if record.startswith(_THEIRS)]
    package = os.path.join(site, _NAME)
    if theirs:
        problem = "is mixed with the files of NVIDIA's or AMD's engine"
    elif os.path.exists(f"{package}/_guard.py") and not os.path.exists(f"{package}/__init__.py"):
        problem = "has lost files, as it does when NVIDIA's or AMD's engine is uninstalled"
    else:
        return ""
    return (
        f"Transformer Engine for ROCm in {package} {problem}. Run "
        f"`{sys.executable} -m pip uninstall {' '.join([_NAME, *sorted(theirs)])}`, "
        "then install the one engine that you want."
    )


def check() -> None:
    """For `__init__.py`. Clients would take an ImportError for an absence, and hide it."""
    if damage := _damage(os.path.dirname(os.path.dirname(__file__))):
        raise RuntimeError(damage)


def watch() -> None:
    """For the .pth file. Only a damaged package gets an import hook, and only its import fails."""
    site = os.path.dirname(__file__)
    if not (damage := _damage(site)):
        return
    from importlib.machinery import ModuleSpec, PathFinder

    class Refusal:
        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name) if name == _NAME else None
            if not spec or os.path.join(site, _NAME) not in (spec.submodule_search_locations or ()):
                return None
            spec.loader = self  # type: ignore[assignment]
            return spec

        def create_module(self, spec: ModuleSpec) -> None:
            raise RuntimeError(damage)

        exec_module = create_module

    sys.meta_path.insert(0, Refusal())
