"""The downstream runner, on projects that are a line of shell."""

import argparse
import dataclasses
import os
import subprocess
import time
from pathlib import Path

import pytest

from build_tools.ci import downstream
from build_tools.ci.downstream_table import PROJECTS, Project

GOOD = Project("unused", 'echo "v$PIN" >got', 'cp "$SOURCE/file" got', "cat got", "echo 3 passed")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Returns the exit status, and each job's result and remark. The checkout is one file."""
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "transformer_engine.py").touch()
    monkeypatch.setattr(downstream, "ROOT", checkout)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))

    def run(*arguments, gpu=False, **changes):
        table = {name: dataclasses.replace(GOOD, **fields) for name, fields in changes.items()}
        monkeypatch.setattr(downstream, "PROJECTS", table)
        monkeypatch.setattr(downstream, "gpu_is_there", lambda: gpu)
        status = downstream.main([*arguments, f"--logs={tmp_path}/logs"])
        summary = (tmp_path / "summary").read_text()
        assert capfd.readouterr().out.endswith(summary)
        assert [file.name for file in checkout.iterdir()] == ["transformer_engine.py"]
        (tmp_path / "summary").unlink()
        rows = [line.strip("| ").split(" | ") for line in summary.splitlines()[2:]]
        return status, {name: f"{result} {remark}" for name, result, _, remark in rows}

    return run


def test_one_failure_does_not_hide_the_others(run, tmp_path):
    status, results = run(
        install={"release": "echo no such package; false; echo goes on"},
        test={"test": "echo detail; echo 1 failed; exit 1"},
        crash={"test": "kill -SEGV $$"},
        good={},
    )
    assert status == 1 and [result.partition("; see")[0] for result in results.values()] == [
        "FAILED install: no such package",
        "FAILED version: v; test: 1 failed",
        "FAILED version: v; test: exit status -11",
        "passed version: v; test: 3 passed",
    ]
    assert "detail" in (tmp_path / "logs/test==latest.log").read_text()


def test_a_step_that_hangs_is_ended_with_its_children(run, tmp_path):
    hangs = {"release": f"sleep 60 & echo $! >{tmp_path}/child; wait"}
    status, results = run("--timeout=0.5", hangs=hangs)
    assert status == 1 and "did not end in 0.5 s" in results["hangs==latest"]
    state, deadline = Path(f"/proc/{(tmp_path / 'child').read_text().strip()}/cmdline"), 100
    while state.exists() and state.read_bytes() and (deadline := deadline - 1):
        time.sleep(0.05)
    assert deadline


def test_a_release_a_branch_and_a_tag(run, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    commit = "git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    script = f"""git init -qb main && echo tagged >file && {commit} && git tag v1
    git checkout -qb fix/it && echo branched >file && {commit} && git checkout -q main"""
    variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["bash", "-ec", script], cwd=repository, env=variables, check=True)
    choices = ("a==1.2", f"a@{repository}@fix/it", "b==1", "b@absent")
    _, results = run(*choices, a={}, b={"repository": str(repository), "tag": "v{}"})
    release, branch, tag, absent = results.values()
    assert "version: v==1.2;" in release and "version: branched;" in branch
    assert "version: tagged;" in tag and absent.startswith("FAILED clone: fatal")


def test_each_has_its_own_environment_and_copy(run):
    where = (
        "python -c 'import pytest, sys, transformer_engine as te; print(te.__file__, sys.prefix)'"
    )
    _, results = run(a={"test": f"cd /; {where}"}, b={"test": f"cd /; {where}"})
    places = [tuple(map(Path, result.split()[-2:])) for result in results.values()]
    assert len(set(places)) == 2 and all(te.parent == venv.parent for te, venv in places)


def test_what_needs_a_gpu_never_passes_without_one(run):
    table = {"a": {"test": "", "gpu_test": "echo on the card"}, "b": {"gpu_test": "false"}}
    assert run(**table) == (0, {"b==latest": "passed version: v; test: 3 passed"})
    assert run("a", **table) == (1, {"a==latest": "FAILED it needs a GPU, and PyTorch sees none"})
    status, results = run(gpu=True, **table)
    assert status == 1 and results["a==latest"].endswith("GPU test: on the card")


@pytest.mark.parametrize("text", ["pefT", "peft=1", "peft==", "peft==1;ls", "peft@", "peft@--help"])
def test_a_bad_choice(text):
    with pytest.raises(argparse.ArgumentTypeError, match=r"expected NAME.* megatron, accelerate"):
        downstream.choose(text)


@pytest.mark.parametrize("name", PROJECTS)
def test_every_row_is_valid_shell_for_a_release_and_a_branch(name):
    for text in (name, f"{name}==1.0", f"{name}@main"):
        steps = downstream.steps(downstream.choose(text), has_gpu=True)
        assert "install" in steps
        subprocess.run(["bash", "-nc", "\n".join(steps.values())], check=True)
