"""Variables change without a rebuild of the C environment, which would crash XLA's threads."""

import os
import re
from pathlib import Path
from unittest import mock

import jax_fixtures
import pytest
from conftest import cpu_as

from transformer_engine.common._environment import environment

ROOT = Path(__file__).parents[1]


def test_variables_are_as_before_after_an_error(monkeypatch):
    monkeypatch.setenv("WAS_SET", "old")
    monkeypatch.setenv("WAS_EMPTY", "")
    before = dict(os.environ)
    with pytest.raises(KeyError), environment(WAS_SET="a", WAS_EMPTY="b", WAS_UNSET="c"):
        assert os.environ == before | {"WAS_SET": "a", "WAS_EMPTY": "b", "WAS_UNSET": "c"}
        raise KeyError
    assert os.environ == before


@pytest.mark.parametrize("context", [cpu_as, jax_fixtures.cpu_as], ids=["pytorch", "jax"])
def test_posing_as_a_card_writes_no_other_variable(context):
    with (
        mock.patch("os.putenv", wraps=os.putenv) as put,
        mock.patch("os.unsetenv", wraps=os.unsetenv) as unset,
        context("gfx942"),
    ):
        pass
    written = {call.args[0] for call in put.mock_calls + unset.mock_calls}
    assert written == {b"NVTE_CPU_ARCH", b"NVTE_CPU_BACKEND"}


def test_nothing_refills_the_environment():
    refills = re.compile(r"patch\.dict\(\s*.?os\.environ|os\.environ\.clear")
    files = [
        path for name in ("tests", "transformer_engine") for path in (ROOT / name).rglob("*.py")
    ]
    assert [path.name for path in files if refills.search(path.read_text())] == []
