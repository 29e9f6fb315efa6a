"""What the JAX package needs from a build."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

from transformer_engine.jax._backend import device, ffi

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


def card(capability, version):
    client = mock.Mock(platform_version=f"PJRT C API\n{version}")
    return mock.Mock(platform="gpu", compute_capability=capability, core_count=304, client=client)


@pytest.mark.parametrize(
    ("capability", "version", "error"),
    [
        ("gfx942", "rocm 70204", None),
        ("gfx942", "rocm 70253211", None),
        ("gfx942", "<unknown>", None),
        ("gfx942", "rocm 100100", "built with ROCm 7, but JAX with 10.1"),
        ("gfx942", "rocm 60342134", "built with ROCm 7, but JAX with 6.3"),
        ("gfx950", "rocm 70204", "not for gfx950"),
        ("9.0", "cuda 13000", "not for sm_90"),
    ],
)
def test_a_rocm_core_is_registered_only_where_it_can_run(monkeypatch, capability, version, error):
    core = mock.Mock(platform="hip", targets="gfx942", runtime_major=7)
    core.xla_handlers.return_value = {"gemm": "its handler"}
    monkeypatch.setitem(sys.modules, "transformer_engine._native", core)
    for module in (device, ffi):
        monkeypatch.setattr(module, "default_device", lambda: card(capability, version))
    monkeypatch.setattr(ffi, "_load", ffi._load.__wrapped__)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", register := mock.Mock())
    if error:
        with pytest.raises(RuntimeError, match=error):
            ffi.core()
    else:
        ffi.core()
        register.assert_called_once_with("transformer_engine_gemm", "its handler", "ROCM")
