"""The `info` command."""

import json
from dataclasses import replace

import pytest
import torch
from commands import run, with_cards, without

import transformer_engine
from transformer_engine._diagnostics import info
from transformer_engine._diagnostics.machine import Card, Machine
from transformer_engine.common import _attention_rules
from transformer_engine.common._arch import KNOWN
from transformer_engine.common._build import Build
from transformer_engine.pytorch._backend import native
from transformer_engine.pytorch.attention._backends import BACKENDS

NO_FRAMEWORK = without("torch", "triton")
ROCM = Machine({"pytorch_hip": "7.2.1"}, platform="hip", targets=["gfx942"], runtime_major=7)


def facts_of(folder, *arguments, **options):
    result = run(folder, "info", "--json", *arguments, **options)
    assert result.returncode == 0
    return json.loads(result.stdout)


def features(name, machine=ROCM):
    found = info.collect(machine, name, on_cpu=False)["features"]
    return {k: f"on: {v['detail']}" if v["on"] else f"off: {v['reason']}" for k, v in found.items()}


def test_this_machine(tmp_path):
    facts = facts_of(tmp_path)
    assert facts["versions"]["transformer_engine"] == transformer_engine.__version__
    assert facts["versions"]["pytorch"] == torch.__version__
    assert facts["build"]["platform"] == native.core.platform
    assert sum(bool(card["device"]) for card in facts["cards"]) == torch.cuda.device_count()
    assert facts["features"]["core"]["on"] and not facts["problems"]
    attention = [name.partition(".")[2] for name in facts["features"] if "attention." in name]
    assert attention == [backend.name for backend in BACKENDS]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gfx90a", (64, "none", False, 32, ["ck", "aotriton"])),
        ("GFX942:sramecc+:xnack-", (64, "fnuz", False, 32, ["aiter", "ck", "aotriton"])),
        ("gfx950", (64, "ocp", True, 64, ["aiter", "ck", "aotriton"])),
        (" gfx1151", (32, "none", False, 32, ["aotriton"])),
        ("gfx1201", (32, "ocp", False, 32, ["aotriton"])),
    ],
)
def test_an_architecture_needs_no_framework(tmp_path, name, expected):
    facts = facts_of(tmp_path, "--arch", name, prelude=NO_FRAMEWORK)
    assert (
        tuple(facts[key] for key in ("wave_size", "fp8", "mxfp8", "workspace_mib")) == expected[:4]
    )
    assert facts["attention"] == [*expected[4], "triton", "sdpa", "unfused"]
    assert "PyTorch cannot be imported" in facts["features"]["attention.sdpa"]["reason"]


def test_the_text_gives_reasons(tmp_path):
    result = run(tmp_path, "info", "--arch", "gfx90a", prelude=NO_FRAMEWORK)
    assert result.returncode == 0
    assert "off  gfx90a (MI210, MI250, MI250X) has no FP8" in result.stdout


@pytest.mark.parametrize("name", ["gfx9000", ""])
def test_an_unknown_name_lists_the_known_ones(tmp_path, name):
    result = run(tmp_path, "info", "--json", "--arch", name)
    assert result.returncode == 2 and not result.stdout
    assert all(known in result.stderr for known in KNOWN)


def test_a_missing_core(tmp_path):
    prelude = without("torch", "triton", "transformer_engine._native")
    reason = facts_of(tmp_path, "--arch", "gfx950", prelude=prelude)["features"]["core"]["reason"]
    assert "cannot be loaded" in reason and "NVTE_ROCM_ARCH=gfx950" in reason


def test_a_framework_that_prints_and_aborts(tmp_path):
    (tmp_path / "torch.py").write_text("import os; print('noise', flush=True); os.abort()")
    facts = facts_of(tmp_path, prelude=without("triton"))
    assert "signal 6" in facts["problems"][0]
    assert facts["build"]["platform"] == native.core.platform


def test_cards_that_the_table_or_the_build_lacks(tmp_path):
    prelude = with_cards("gfx803:xnack-", "gfx1153") + without("triton")
    facts = facts_of(tmp_path, prelude=prelude)
    unknown, unbuilt = facts["cards"]
    assert facts["wave_size"] is None and facts["attention"] == ["sdpa", "unfused"]
    assert "Unknown architecture 'gfx803" in unknown["problem"]
    assert unbuilt["device"] == "cuda:1" and "gfx1153 make build" in unbuilt["problem"]
    assert "Unknown architecture" in info.render(facts)


def test_a_card_that_only_the_driver_sees(tmp_path):
    (tmp_path / "nodes/1").mkdir(parents=True)
    (tmp_path / "nodes/1/properties").write_text("simd_count 8\ngfx_target_version 90010\n")
    prelude = NO_FRAMEWORK + "from transformer_engine.common import _cards\n"
    facts = facts_of(tmp_path, prelude=prelude + "_cards.KFD_NODES = _cards.Path('nodes')")
    assert facts["arch"] == facts["cards"][0]["arch"] == "gfx90a"
    assert facts["cards"][0]["device"] is None


def test_the_rebuild_keeps_the_other_cards():
    machine = replace(
        ROCM, cards=[Card("cuda:0", "gfx942", ""), Card("cuda:1", "gfx90a:xnack-", "")]
    )
    built, unbuilt = info.collect(machine, "gfx942", on_cpu=False)["cards"]
    assert built["problem"] is None
    assert "`NVTE_PLATFORM=hip NVTE_ROCM_ARCH=gfx942,gfx90a make build`" in unbuilt["problem"]


@pytest.mark.parametrize(("hip", "reason"), [("6.4.1", "with 6.4.1"), (None, "without ROCm")])
def test_a_pytorch_for_another_runtime(hip, reason):
    assert reason in features("gfx942", replace(ROCM, versions={"pytorch_hip": hip}))["core"]


def test_which_gemm_serves_each_recipe():
    assert features("gfx942")["recipe.DelayedScaling"].startswith("on: hipBLASLt")
    assert features("gfx942")["recipe.Float8BlockScaling"] == "on: Triton"
    assert features("sm_90")["recipe.Float8BlockScaling"].startswith("on: cuBLASLt")
    assert features("gfx90a")["recipe.DelayedScaling"].startswith("off")
    lacking = features("gfx942", replace(ROCM, no_triton="Triton is missing"))
    assert lacking["recipe.DelayedScaling"] == "on: hipBLASLt"
    assert lacking["recipe.MXFP8BlockScaling"].endswith("and Triton is missing")


def test_faults_follow_the_version_of_the_library():
    def text(version):
        return info.render(info.collect(replace(ROCM, hipblaslt=version), "gfx950", on_cpu=False))

    assert "(2304, 768, 4096)" in text(()) and "(2304, 768, 4096)" in text((1, 1, 0))
    assert "(2304, 768, 4096)" not in text((1, 2, 2)) and "pad k" in text((1, 2, 2))


def test_attention_follows_the_record_of_the_build(monkeypatch):
    record = Build(attention={"gfx942": {"aiter": "", "ck": "", "aotriton": "it was not found"}})
    monkeypatch.setattr(_attention_rules, "build", lambda: record)
    assert features("gfx942")["attention.ck"] == "on: "
    assert features("gfx942")["attention.aotriton"] == "off: it was not found"
    assert features("gfx950")["attention.ck"] == "off: the core was not built for gfx950"


def test_attention_follows_the_card_and_the_variables(monkeypatch):
    assert features("sm_90")["attention.cudnn"] == "on: "
    assert features("gfx942")["attention.cudnn"] == "off: it does not cover gfx942"
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "no")
    assert features("sm_90")["attention.cudnn"] == "off: NVTE_FUSED_ATTN is 0"
    assert "NVTE_UNFUSED_ATTN is 'no'" in features("sm_90")["attention.unfused"]


def test_another_version_of_flash_attn_is_named(tmp_path):
    (tmp_path / "flash_attn.py").write_text("__version__ = '2.6.3'")
    facts = facts_of(tmp_path, "--arch", "gfx942", prelude=without("triton"))
    assert "flash-attn is 2.6.3" in facts["features"]["attention.flash-attn"]["reason"]


def test_a_variable_turns_a_triton_norm_on(monkeypatch):
    monkeypatch.setenv("NVTE_USE_RMSNORM_TRITON", "1")
    monkeypatch.delenv("NVTE_USE_LAYERNORM_TRITON", raising=False)
    assert features("gfx942")["triton.rmsnorm"] == "on: "
    assert features("gfx942")["triton.layernorm"] == "off: NVTE_USE_LAYERNORM_TRITON=1 turns it on"
