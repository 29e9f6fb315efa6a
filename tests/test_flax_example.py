"""examples/train_flax.py, on a model small enough for a test."""

import importlib
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from flax_fixtures import exact_and_quick  # noqa: F401


def test_it_learns_and_a_stopped_run_resumes_bit_for_bit(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[1] / "examples")
    example, shared = map(importlib.import_module, ("train_flax", "llama_runs"))
    monkeypatch.setitem(shared.SIZES, "tiny", shared.Size(1, 32, 32, 2, 2, 16, 4, 2e-2, 2, 10))
    (tmp_path / "text").write_text("The quick fox jumps over the dog. " * 20)
    states, step, stops = [], example.Run._step, []

    def train(out):
        files = "--text", tmp_path / "text", "--out", tmp_path / out
        return example.main([str(x) for x in ("--size", "tiny", *files)])

    def watched(run):
        if run.recipe is not None and len(run.losses) in stops:
            os.kill(os.getpid(), signal.SIGINT)
        step(run)
        if run.recipe is not None and len(run.losses) == 10:
            states.append(run.state)

    monkeypatch.setattr(example.Run, "_step", watched)
    assert train("whole") == 0
    stops.append(3)
    assert (train("out"), train("out")) == (1, 0)
    assert "delayed: resumed after step 4 of 10" in capsys.readouterr().out
    whole, resumed = (
        json.loads((tmp_path / out / "tiny" / "summary.json").read_text())["runs"]
        for out in ("whole", "out")
    )
    for name, run in whole.items():
        assert run["held_out_loss"] < 0.6 * run["losses"][0]
        assert all(run[key] == resumed[name][key] for key in ("losses", "held_out_loss", "sample"))
    assert whole["delayed"]["losses"] != whole["bf16"]["losses"]
    assert whole["delayed"]["losses"][0] == pytest.approx(whole["bf16"]["losses"][0], rel=0.01)
    assert states[0]["variables"]["fp8_metas"]["TransformerLayer_0"]["mlp"]["x_0_scale"] > 1
    jax.tree.map(np.testing.assert_array_equal, *states)

    shutil.rmtree(next((tmp_path / "out" / "tiny" / "bf16.orbax").glob("*/arrays")))
    assert train("out") == 1
    assert "bf16.orbax is damaged" in capsys.readouterr().err
