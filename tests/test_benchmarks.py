"""The benchmark suite at tiny sizes, beside a vendor's engine that has planted faults."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import transformer_engine

SUITE = Path(__file__).parents[1] / "benchmarks"
# Our engine from another folder. Its norm's forward pass is right, and its gradient is not.
FAULTY = f"""
__path__, __version__ = {list(transformer_engine.__path__)}, "faulty"
import os
from . import pytorch as te

norm = te.RMSNorm.forward
te.RMSNorm.forward = lambda self, x: norm(self, x + 0.05 * (x - x.detach()))
te.ops.SwiGLU = lambda: 1 / 0
te.Float8Quantizer = lambda *_, **__: os._exit(7)
"""
SELECTION = (
    "cast, delayed|RMSNorm 4096, .*vendor|SwiGLU, both ways, vendor"
    "|linear 128, delayed|llama8b layer, delayed rec|llama1b training, eager"
    "|SwiGLU backward, 1x128|softmax 2048, masked, bf16|remainders"
)


def command(script, *arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    env = {**os.environ, **hidden, "OMP_NUM_THREADS": "1"}
    line = [sys.executable, SUITE / script, *arguments]
    return subprocess.run(line, env=env, text=True, capture_output=True)


@pytest.fixture
def report():
    """Its folder leaves the path again, since kernels.py would hide the package of that name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SUITE)
        import report
    return report


def test_faults_mark_their_rows_and_hide_no_other(tmp_path):
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine/__init__.py").write_text(FAULTY)
    out = tmp_path / "results.json"
    options = (SELECTION, "--tiny", "--rounds=1", "--vendor", tmp_path, "--out", out)
    ran = command("run.py", *options)
    results = json.loads(out.read_text())
    cells = {(row, who): c for row, each in results["rows"].items() for who, c in each.items()}
    problems = {key: c.get("wrong") or c.get("failed") for key, c in cells.items() if "us" not in c}
    assert ran.returncode == 1
    assert problems.pop(("RMSNorm 4096, both ways", "vendor")).startswith("result 1 is off by 0.0")
    assert problems == {
        ("cast, delayed", "vendor"): "its process ended with 7",
        ("SwiGLU, both ways", "vendor"): "ZeroDivisionError: division by zero",
    }, ran.stderr
    listed = command("run.py", "--list", *options).stdout.splitlines()
    assert len(cells) == len(listed) + 3  # the limits

    assert 0 < cells["RMSNorm 4096, forward", "vendor"]["error"] < 0.01
    assert cells["linear 128", "ours delayed"]["error"] > 0.03  # in FP8
    assert cells["linear 128", "nn.Linear"]["held_mib"] == 128 * 128 * 2 / 2**20  # the output
    cast, copy = cells["cast, delayed", "ours"], cells["copy", "eager"]
    assert cast["share"] == pytest.approx((3 / cast["us"]) / (4 / copy["us"]))
    assert "| cast, delayed | µs over vendor |  | ≤ 1.02× |  | no figure for vendor" in (
        out.with_suffix(".md").read_text()
    )
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert not command("run.py", "--list", "--resume", *options).stdout


def test_a_ratio_takes_checked_figures_of_one_sitting(report, tmp_path):
    def verdict(**cells):
        results = report.Results(tmp_path / "results.json", tiny=False)
        results.add("Adam 268M, float32", cells, {})
        (target,) = json.loads(results.path.read_text())["targets"]
        return target["peer"], target["value"], target["met"]

    ours = {"us": 100}
    assert verdict(ours=ours, vendor={"us": 120}, eager={"us": 104}) == ("eager", 1.04, False)
    assert verdict(ours=ours) == (None, None, None)
    assert verdict(ours=ours, vendor={"us": 125}, eager={"wrong": "no"}) == ("vendor", 1.25, True)
    assert verdict(ours={"skipped": "no GPU"}) == ("vendor", 1.25, True)
    assert verdict(ours={"wrong": "no"}, vendor={"us": 125}) == (None, None, None)


def test_rows_add_up_in_a_file_and_upper_bounds_hold(report, tmp_path):
    path = tmp_path / "results.json"
    cells = {"ours bf16": {"us": 13}, "ours delayed": {"us": 21}, "nn.Linear": {"us": 10}}
    report.Results(path, tiny=False).add("linear 128", cells, {})
    report.Results(path, tiny=False).add("CPU import", {"ours": {"us": 4e5}}, {})
    found = [(t["value"], t["met"]) for t in json.loads(path.read_text())["targets"]]
    assert found == [(1.3, True), (2.1, False), (4e5, True)]
    with pytest.raises(SystemExit, match="it was made without --tiny"):
        report.Results(path, tiny=True)


def test_the_short_commands_keep_their_names():
    layers = command("layers.py", "--list", "8b layer, block|Linear|experts, bf16").stdout
    assert set(layers.splitlines()) >= {"llama8b layer, block", "linear 128, nn.Linear"}
    kernels = command("kernels.py", "--list", "RMSNorm 4096, both|copy|layer").stdout
    assert kernels.splitlines() == ["copy, eager", "RMSNorm 4096, both ways"]
