"""This library against results recorded from NVIDIA Transformer Engine 2.20.2 on an H100."""

import re

import pytest
import torch
from conftest import GPUS
from parity import DATA, checkpoints
from parity.cases import CASES
from parity.results import faults, recorded

from transformer_engine.pytorch.attention import _backends


@pytest.mark.parametrize("name", CASES)
def test_case_agrees(name, device):
    case = CASES[name]
    assert faults(name, case.run(device), case.tolerance) == []


@pytest.mark.parametrize("name", [name for name in CASES if re.match("(attention|layer)/", name)])
@pytest.mark.parametrize("backend", ["triton", "sdpa", "unfused"] if GPUS else ["unfused"])
def test_attention_agrees_under_the_later_back_ends(name, backend, monkeypatch):
    chosen = tuple(each for each in _backends.BACKENDS if each.name in (backend, "unfused"))
    monkeypatch.setattr(_backends, "BACKENDS", chosen[:1] if backend == "triton" else chosen)
    assert faults(name, CASES[name].run([*GPUS, "cpu"][0]), CASES[name].tolerance) == []


@pytest.mark.parametrize("name", checkpoints.MODULES)
def test_checkpoint_resumes(name, device):
    record = torch.load(DATA / "checkpoints.pt", map_location="cpu", weights_only=True)[name]
    module = checkpoints.build(name, device)
    module.load_state_dict(record["state_dict"])
    expected = record["next output"]
    error = (checkpoints.step(module, 3, device) - expected).norm() / expected.norm()
    assert error < checkpoints.TOLERANCES[name]


def test_every_case_has_a_record():
    assert set(CASES) == set(recorded()[0])


def test_a_wrong_result_is_a_fault():
    case = CASES["norm/RMSNorm"]
    results = case.run("cpu")
    results["out0"] = results["out0"] * 1.001
    del results["dx"]
    found = faults("norm/RMSNorm", results, case.tolerance)
    assert [fault.split()[0] for fault in found] == ["out0", "dx"]
