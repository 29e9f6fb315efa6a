"""The Flax layers against results recorded from NVIDIA Transformer Engine 2.20.2 on an H100."""

import pytest
from flax_fixtures import exact_and_quick  # noqa: F401
from parity.flax_cases import CASES
from parity.flax_kinds import faults, recorded


@pytest.mark.parametrize("name", CASES)
def test_case_agrees(name):
    assert faults(name, CASES[name].run(), CASES[name].tolerance) == []


def test_every_case_has_a_record():
    assert set(CASES) == set(recorded()[0])


def test_a_wrong_result_is_a_fault():
    case = CASES["norm/rmsnorm"]
    results = case.run() | {"variables": {}}
    results["out"] *= 1.001
    del results["dx0"]
    found = faults("norm/rmsnorm", results, case.tolerance)
    assert [fault.split()[0] for fault in found] == ["variables", "out", "dx0"]
