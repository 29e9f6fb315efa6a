"""Importing the package: without a framework, without the core, and beside another engine."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(code):
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_imports_without_a_framework():
    code = """
import sys
sys.modules["torch"] = None
import transformer_engine as te
from transformer_engine.common import recipe
print(hasattr(te, "pytorch"), recipe.DelayedScaling().delayed())
"""
    assert run(code) == "False True"


def test_the_cpu_needs_neither_the_core_nor_the_compiler():
    code = """
import sys, torch
sys.modules["transformer_engine._native"] = None
import transformer_engine
te = transformer_engine.pytorch
with te.autocast():
    te.Linear(4, 4, device="cpu")(torch.ones(4))
print(te.backends_used()["kernels"], "torch._dynamo" in sys.modules)
"""
    assert run(code) == "['PyTorch reference'] False"


def test_rarely_used_parts_load_on_first_use():
    code = """
import sys
import transformer_engine.pytorch as te
names = ("_convert", "_numerics", "_graphs", "ops", "optimizers")
parts = [f"{te.__name__}.{name}" for name in names]
print(any(part in sys.modules for part in parts), {*te.__all__} <= {*dir(te)}, hasattr(te, "other"))
graph, _ = te.graph, te.cpp_extensions.general_gemm
from transformer_engine.pytorch import *
print(all(part in sys.modules for part in parts))
print(graph.make_graphed_callables is make_graphed_callables)
"""
    assert run(code).split() == ["False", "True", "False", "True", "True"]


@pytest.fixture
def site(tmp_path):
    """A folder with the files of our wheel that the guard concerns."""
    package = tmp_path / "site/transformer_engine"
    package.mkdir(parents=True)
    for name in ("__init__.py", "_guard.py"):
        shutil.copy(ROOT / "transformer_engine" / name, package)
    shutil.copy(package / "_guard.py", package.parent / "transformer_engine_guard.py")
    shutil.copy(ROOT / "build_tools/transformer_engine_guard.pth", package.parent)
    for name in ("_torch", "-2.20.2+rocm.1.dist-info", "_contrib-1.dist-info"):
        (package.parent / f"transformer_engine{name}").mkdir()
    return package.parent


def import_from(site, add="site.addsitedir", first="."):
    """What importing the package says. Looking for it, as clients do, must never fail."""
    code = f"""
import importlib.util, site, sys
sys.path.insert(0, {str(first)!r})
hooks = len(sys.meta_path)
{add}({str(site)!r})
assert importlib.util.find_spec("transformer_engine")
try:
    import transformer_engine
    print("imported, with", len(sys.meta_path) - hooks, "hooks")
except RuntimeError as error:
    print(error)
"""
    command = [sys.executable, "-IS", "-c", code]
    return subprocess.check_output(command, cwd=site.parent, text=True).strip()


def test_a_sound_installation_gets_no_import_hook(site):
    assert import_from(site) == "imported, with 0 hooks"


@pytest.mark.parametrize("theirs", ["cu12", "cu13", "torch", "jax", "rocm", "rocm7", "rocm_torch"])
def test_another_engine_installed_over_ours(site, theirs):
    (site / f"transformer_engine_{theirs}-2.20.2.dist-info").mkdir()
    (site / "transformer_engine/__init__.py").write_text("raise OSError('their library')")
    said = import_from(site)
    assert "mixed with the files of NVIDIA's or AMD's engine" in said
    assert f"-m pip uninstall transformer_engine transformer_engine_{theirs}`" in said


def test_ours_installed_over_another_where_no_pth_file_runs(site):
    (site / "transformer_engine_cu13-2.20.2.dist-info").mkdir()
    assert "uninstall transformer_engine transformer_engine_cu13`" in import_from(
        site, add="sys.path.append"
    )


def test_another_engine_uninstalled_with_our_files(site):
    (site / "transformer_engine/__init__.py").unlink()
    assert "has lost files" in import_from(site)


def test_a_damaged_installation_does_not_stop_a_sound_one_before_it(site):
    (site / "transformer_engine_cu13-2.20.2.dist-info").mkdir()
    assert import_from(site, first=ROOT).startswith("imported")
