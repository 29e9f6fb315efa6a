"""What the build decides, from its options and from the machine."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from build_tools import machine, plan

ROOT = Path(plan.__file__).parents[1]
OPTIONS = ("NVTE_PLATFORM", "NVTE_FRAMEWORK", "NVTE_SANITIZE", *plan.TARGET_OPTIONS.values())
ALL_AMD = "gfx90a;gfx942;gfx950;gfx1100;gfx1200;gfx1201;gfx1250"


@pytest.fixture
def decide(monkeypatch):
    def decide(
        amd=(),
        nvidia=(),
        torch="host",
        hip="clang++",
        cuda="nvcc",
        rocm="7.2",
        lacks=(),
        **environment,
    ):
        for name in (*OPTIONS, *plan.INHERITED_OPTIONS):
            monkeypatch.setenv(name, environment.get(name, ""))
        monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
        monkeypatch.setenv("NVTE_FUSED_ATTN_AOTRITON", "0")
        monkeypatch.setattr(machine, "amd_cards", lambda: list(amd))
        monkeypatch.setattr(machine, "nvidia_cards", lambda: list(nvidia))
        monkeypatch.setattr(machine, "torch_platform", lambda: torch)
        monkeypatch.setattr(machine, "hip_compiler", lambda: hip)
        monkeypatch.setattr(machine, "cuda_compiler", lambda: cuda)
        monkeypatch.setattr(machine, "can_compile_for", lambda _, target: target not in lacks)
        monkeypatch.setattr(machine, "rocm_version", lambda: rocm)
        _, record = plan.plan()
        return f"{record['platform']} {';'.join(record['targets'])}"

    return decide


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "host cpu"),
        ({"torch": "cuda"}, "host cpu"),
        ({"amd": ["gfx942"], "hip": ""}, "host cpu"),
        ({"amd": ["gfx942"], "NVTE_PLATFORM": "host"}, "host cpu"),
        ({"nvidia": ["sm_90"], "NVTE_SANITIZE": "1"}, "host cpu"),
        ({"amd": ["gfx1036", "gfx1100", "gfx1100"]}, "hip gfx1100"),
        ({"amd": ["gfx1036"], "nvidia": ["sm_89"]}, "cuda sm_89"),
        ({"torch": "hip"}, f"hip {ALL_AMD}"),
        ({"NVTE_ROCM_ARCH": "all"}, f"hip {ALL_AMD}"),
        ({"NVTE_ROCM_ARCH": "GFX950:xnack-, gfx90a;gfx950 gfx942;"}, "hip gfx950;gfx90a;gfx942"),
        ({"NVTE_ROCM_ARCH": "gfx90a", "PYTORCH_ROCM_ARCH": "gfx942"}, "hip gfx90a"),
        ({"PYTORCH_ROCM_ARCH": "gfx906;gfx942", "GPU_ARCHS": "gfx950"}, "hip gfx942"),
        ({"GPU_ARCHS": "gfx950", "amd": ["gfx942"]}, "hip gfx950"),
        ({"GPU_ARCHS": "native", "amd": ["gfx942"]}, "hip gfx942"),
        ({"NVTE_ROCM_ARCH": "gfx1151 gfx908"}, "hip gfx1151;gfx908"),
        ({"NVTE_ROCM_ARCH": "gfx908,all"}, f"hip {ALL_AMD};gfx908"),
        ({"amd": ["gfx1101"]}, "hip gfx1101"),
        ({"NVTE_ROCM_ARCH": "gfx942", "rocm": "6.4.0"}, "hip gfx942"),
        ({"NVTE_ROCM_ARCH": "gfx942", "rocm": "10.1"}, "hip gfx942"),
        (
            {"NVTE_ROCM_ARCH": "all", "lacks": ["gfx1250"]},
            f"hip {ALL_AMD.removesuffix(';gfx1250')}",
        ),
        ({"PYTORCH_ROCM_ARCH": "gfx942;gfx1250", "lacks": ["gfx1250"]}, "hip gfx942"),
        ({"NVTE_CUDA_ARCHS": "8.9;90a,sm_80 90"}, "cuda sm_89;sm_90;sm_80"),
        ({"NVTE_FRAMEWORK": "PyTorch,jax"}, "host cpu"),
        ({"NVTE_FRAMEWORK": "jax"}, "host cpu"),
    ],
)
def test_decisions(decide, given, expected):
    assert decide(**given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"NVTE_PLATFORM": "metal"}, "expected one of hip, cuda, host"),
        ({"NVTE_ROCM_ARCH": "gfx942;gfx999"}, "gfx999.*gfx90a, gfx942"),
        ({"NVTE_ROCM_ARCH": "gfx942", "hip": ""}, "ROCM_PATH"),
        ({"NVTE_ROCM_ARCH": "gfx942", "NVTE_CUDA_ARCHS": "90"}, "both set"),
        ({"PYTORCH_ROCM_ARCH": "gfx906"}, "PYTORCH_ROCM_ARCH has unknown"),
        ({"NVTE_ROCM_ARCH": "gfx942", "rocm": "6.3.3"}, "is 6.3.3, but 6.4 or later"),
        ({"NVTE_ROCM_ARCH": "gfx942 gfx1250", "lacks": ["gfx1250"]}, "cannot compile for gfx1250"),
        ({"amd": ["gfx1250"], "lacks": ["gfx1250"]}, "cannot compile for gfx1250"),
        ({"NVTE_FRAMEWORK": "paddle"}, "expected none"),
        ({"NVTE_FRAMEWORK": "none,pytorch"}, "expected none"),
        ({"NVTE_SANITIZE": "yes"}, "expected 0 or 1"),
        ({"NVTE_SANITIZE": "1", "NVTE_PLATFORM": "hip"}, "needs the host"),
    ],
)
def test_errors(decide, given, message):
    with pytest.raises(plan.PlanError, match=message):
        decide(**given)


def test_amd_cards_come_from_the_driver(monkeypatch, tmp_path):
    for node, version in enumerate((0, 90010, 90402, 120001)):  # the first is a CPU
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(
            f"simd_count 4\ngfx_target_version {version}\n"
        )
    monkeypatch.setattr(machine.CARDS, "KFD_NODES", tmp_path)
    assert machine.amd_cards() == ["gfx90a", "gfx942", "gfx1201"]


def test_hipify_translates_the_adapter(tmp_path):
    command = [sys.executable, "-m", "build_tools.hipify", "csrc/gemm/blaslt.cpp", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, check=True)
    text = (tmp_path / "out").read_text()
    assert "<hipblaslt/hipblaslt.h>" in text
    # What is left in CUDA's spelling is for the CUDA build alone.
    assert "cublasLt" not in re.sub(r"#else.*?#endif", "", text, flags=re.DOTALL)
