"""Test other projects against this checkout, and it against them, each in a copy of its own.

A choice is NAME, NAME==VERSION, NAME@BRANCH or NAME@REPOSITORY@BRANCH. A tag or a whole commit hash
serves as a branch. With no choice, every project that this machine can test is tested.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .. import machine
from ..environment import NOISE, Environment
from ..tables import ROOT
from .downstream_table import PROJECTS, Project
from .jobs import Failed, run_all

CLONE = """git init -q "$SOURCE"; cd "$SOURCE"; git remote add origin "$REPOSITORY"
git fetch -q --depth 1 origin "$BRANCH"; git checkout -q FETCH_HEAD; git log -1 --format=%H
git submodule update -q --init --recursive --depth 1"""
NOT_COPIED = ("build", "dist", "runs")  # nor is anything whose name starts with a dot


@dataclass(frozen=True)
class Choice:
    """A release if `version` is set, and otherwise a branch."""

    text: str
    project: Project
    version: str = ""
    repository: str = ""
    branch: str = ""


def choose(text: str) -> Choice:
    found = re.fullmatch(r"([\w-]+)(?:==([\w.+]+)|@(?:(.+)@)?(\w[\w./-]*))?", text)
    if not found or found[1] not in PROJECTS:
        raise argparse.ArgumentTypeError(
            f"it is {text!r}, expected NAME, NAME==VERSION or NAME@BRANCH, "
            f"where NAME is one of {', '.join(PROJECTS)}"
        )
    name, version, repository, branch = found.groups("")
    project = PROJECTS[name]
    if text == name:
        return choose(name + project.default)
    if version and project.tag:
        version, branch = "", project.tag.format(version)
    if repository and os.path.isdir(repository):
        repository = os.path.abspath(repository)
    return Choice(text, project, version, repository or project.repository, branch)


def steps(choice: Choice, has_gpu: bool) -> dict[str, str]:
    project = choice.project
    tests = {"test": project.test, "GPU test": project.gpu_test if has_gpu else ""}
    if not any(tests.values()):
        raise Failed("it needs a GPU, and PyTorch sees none")
    listed = {
        "clone": CLONE if choice.branch else "",
        "install": project.branch if choice.branch else project.release,
        "version": project.version,
        **tests,
    }
    return {name: command for name, command in listed.items() if command}


def make_copy(tree: Path) -> None:
    """With the built core, and a .venv that sees this one's packages and counts as ready."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        top = Path(folder) == ROOT
        return [
            n for n in names if n == "__pycache__" or (top and (n[0] == "." or n in NOT_COPIED))
        ]

    shutil.copytree(ROOT, tree, ignore=ignored)
    environment = Environment(tree / ".venv").create(with_pip=False)
    environment.add_to_path("0_copy", str(tree))  # named so that it comes before the checkout
    environment.share("shared", Path(sysconfig.get_path("purelib")))
    for stamp in Path(sys.prefix).glob("ready-*"):
        (environment.folder / stamp.name).touch()


def variables(choice: Choice, tree: Path) -> dict[str, str]:
    path = [tree / ".venv/bin", Path(sys.executable).parent, os.environ["PATH"]]
    inherited = {
        n: v for n, v in os.environ.items() if n not in ("MAKEFLAGS", "ARGS", "PYTHONPATH")
    }
    return inherited | {
        "PATH": os.pathsep.join(map(str, path)),
        "HIP_TOOLCHAIN": str(ROOT / os.environ.get("HIP_TOOLCHAIN", ".toolchain")),
        "PIN": "" if choice.version in ("", "latest") else f"=={choice.version}",
        "VERSION": choice.version,
        "REPOSITORY": choice.repository,
        "BRANCH": choice.branch,
        "SOURCE": str(tree.parent / "source"),
    }


def shell(command: str, tree: Path, env: dict[str, str], log: Path, seconds: float) -> str:
    """Append a command's output to the log, and return its last line. Nothing outlives it."""
    with log.open("a") as output:
        print(f"$ {command}", file=output, flush=True)
        start = output.tell()
        process = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", command], cwd=tree, env=env, start_new_session=True,
            stdin=subprocess.DEVNULL, stdout=output, stderr=output,
        )  # fmt: skip
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise Failed(f"it did not end in {seconds:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log.read_bytes()[start:].decode(errors="replace").strip().splitlines()
    last = next((line for line in reversed(lines) if NOISE not in line), "")
    if status:
        raise Failed(last or f"exit status {status}")
    return last


def test(choice: Choice, has_gpu: bool, logs: Path, seconds: float) -> str:
    listed = steps(choice, has_gpu)
    remarks: list[str] = []
    log = logs / (re.sub(r"[^\w.@=-]", "_", choice.text) + ".log")
    log.write_text("")
    with tempfile.TemporaryDirectory(prefix="downstream-") as folder:
        make_copy(tree := Path(folder, "tree"))
        for name, command in listed.items():
            try:
                last = shell(command, tree, variables(choice, tree), log, seconds)
            except Failed as error:
                raise Failed("; ".join([*remarks, f"{name}: {error}", f"see {log}"])) from None
            remarks += [f"{name}: {last}"] if name != "install" else []
    return "; ".join(remarks)


def gpu_is_there() -> bool:
    script = "import torch; print(torch.cuda.is_available())"
    return machine.output_of(sys.executable, "-c", script) == "True"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("choices", nargs="*", type=choose, metavar="CHOICE", help=", ".join(PROJECTS))
    add("--logs", type=Path, default=Path("build/downstream"), help="default: %(default)s")
    add("--timeout", type=float, default=4 * 3600, help="seconds for a step; default: %(default)s")
    args, has_gpu = parser.parse_args(argv), gpu_is_there()
    choices = args.choices or [choose(n) for n, p in PROJECTS.items() if p.test or has_gpu]
    if (
        left_out := []
        if args.choices or has_gpu
        else [n for n, p in PROJECTS.items() if not p.test]
    ):
        print(f"Not tested, for want of a GPU: {', '.join(left_out)}")
    args.logs.mkdir(parents=True, exist_ok=True)
    one = functools.partial(test, has_gpu=has_gpu, logs=args.logs, seconds=args.timeout)
    return run_all({choice.text: functools.partial(one, choice) for choice in choices})


if __name__ == "__main__":
    sys.exit(main())
