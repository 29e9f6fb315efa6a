"""What the JAX package needs from a build."""

import os
import subprocess
import sys
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]


def test_the_declared_interface_is_jaxlibs():
    folders = (f"-I{folder}" for folder in (ROOT / "csrc", jax.ffi.include_dir()))
    source = Path(__file__).with_name("xla_abi_check.cpp")
    command = [os.getenv("CXX", "c++"), "-std=c++17", "-fsyntax-only", *folders, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_jax_needs_neither_pytorch_nor_on_the_cpu_the_core():
    code = """
import os, sys
sys.modules["transformer_engine._native"] = None
import numpy as np, transformer_engine.jax as te
x = np.ones((2, 2), "f4")
print(te.dense.dense(x, x).sum(), "torch" in sys.modules)
os.environ["NVTE_CPU_BACKEND"] = "native"
te.dense.dense(x, x)
"""
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "NVTE_CPU_BACKEND": "reference"}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.stdout == "8.0 False\n", result.stderr
    assert "RuntimeError: The native core cannot be loaded" in result.stderr
