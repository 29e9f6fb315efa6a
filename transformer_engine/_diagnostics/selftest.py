"""The `selftest` command. The checks themselves are in pytorch/_selftest/."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import tempfile
import time
from pathlib import Path
from typing import TextIO

from . import info, privacy
from .child import Child, Failure
from .machine import Machine, examine
from .report import BAD, Report, Result
from .run import WORKER, Run, results

_ALWAYS = "core"
_MOST_JOBS = 8  # each takes about a GiB of the card


class UsageError(Exception):
    """An argument is wrong, and nothing has been checked or written."""


def _device(asked: str | None, machine: Machine) -> str:
    gpus = [card.device for card in machine.cards if card.device]
    if asked is None:
        return gpus[0] if gpus else "cpu"
    device = re.sub(r"^(cuda:)?(?=\d+$)", "cuda:", "0" if asked == "cuda" else asked)
    if device not in (*gpus, "cpu"):
        expected = " or ".join([*gpus, "cpu"])
        raise UsageError(f"--device is {asked!r}, expected one that PyTorch sees: {expected}.")
    return device


def _selected(names: list[str], patterns: list[str]) -> list[str]:
    """A pattern stands for whole parts of a name: "gemm/triton", "rope" or "*-fp16-*"."""
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = {n for n in names if fnmatch.fnmatchcase(f"/{n}/", f"*/{pattern.strip('/')}/*")}
        if not matches:
            groups = ", ".join(dict.fromkeys(name.rpartition("/")[0] or name for name in names))
            raise UsageError(f"--only {pattern!r} matches no check. There are: {groups}.")
        chosen |= matches
    return [name for name in names if name in chosen]


def _open(path: str | None) -> TextIO:
    try:
        if path is None:
            descriptor, path = tempfile.mkstemp(".txt", "transformer-engine-selftest-")
            os.close(descriptor)
        Path(path).write_text("Transformer Engine selftest\n\n")  # opening would miss a full disk
        return open(path, "a", encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"--output {path} cannot be written: {error.strerror}.") from None


def _verdict(results: list[Result], wanted: list[str]) -> str:
    """Why the run has not passed; empty if it has."""
    if bad := [result.name for result in results if result.outcome in BAD]:
        return f"{len(bad)} of {len(results)} checks went wrong, first {bad[0]}."
    if not any(result.outcome == "passed" and result.name in wanted for result in results):
        return "Every check that was asked for was declined."
    return ""


def _run_checks(run: Run, names: list[str], wanted: list[str], report: Report, jobs: int) -> str:
    """Returns why the run has not passed."""
    try:
        arch = run.prepare()
    except Failure as failure:
        report.write(privacy.scrub(failure.details))
        return f"Nothing was checked. {privacy.scrub(str(failure))}"
    report.say(f"\nChecks of {run.device} as {arch}, with seed {run.seed}")
    try:
        with contextlib.closing(results(run, names, jobs)) as coming:
            for name in names:
                report.begin(name)
                report.add(next(coming))
    except KeyboardInterrupt:
        return f"Interrupted in {name}, after {len(report.results)} of {len(names)} checks."
    finally:
        report.summarize()
    return _verdict(report.results, wanted)


def _wanted(run: Run, machine: Machine, patterns: list[str]) -> tuple[list[str], str]:
    """The names of the checks, or why there are none."""
    if machine.no_torch:
        return [], machine.no_torch
    try:
        return _selected(list(run.child.call(f"{WORKER}:names", run.device)), patterns), ""
    except Failure as failure:
        return [], f"The checks cannot be loaded: {failure}"


def _why_not_the_cpu(machine: Machine) -> str:
    """With no --device, the CPU must not pass in the place of a card that was meant."""
    if any(card.device for card in machine.cards):
        return ""
    advice = "Check its build, the driver and the permissions of the device files."
    if machine.platform in ("hip", "cuda"):
        return f"The core was built for {machine.platform}, but PyTorch sees no GPU. {advice}"
    if machine.cards:
        arch = machine.cards[0].arch
        return f"PyTorch does not see this machine's {arch}. {advice} Or pass --device cpu."
    return ""


def main(
    device: str | None,
    patterns: list[str],
    output: str | None,
    seed: int,
    timeout: float,
    jobs: int | None,
) -> int:
    """Returns the exit status."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        child = stack.enter_context(contextlib.closing(Child()))
        machine = examine(child)
        run = Run(child, _device(device, machine), seed, timeout)
        facts = info.collect(machine, machine.arch_name(run.device), run.device == "cpu")
        wanted, obstacle = _wanted(run, machine, patterns)
        obstacle = obstacle or ("" if device else _why_not_the_cpu(machine))
        obstacle = obstacle or facts["features"]["core"].get("reason")
        names = list(dict.fromkeys([_ALWAYS, *wanted]))
        file = stack.enter_context(_open(output))
        report = Report(file, len(names))
        report.show(f"Writing the report to {file.name}")
        report.write(info.render(privacy.scrub_reasons(facts)))
        report.write("\n" + info.section("Variables", privacy.variables()))
        if obstacle:
            problem = f"Nothing was checked. {privacy.scrub(obstacle)}"
        else:
            cores = 1 if run.device == "cpu" else len(os.sched_getaffinity(0))
            problem = _run_checks(run, names, wanted, report, jobs or min(cores, _MOST_JOBS))
        where = "the CPU. No GPU was checked." if run.device == "cpu" else f"{run.device}."
        verdict = f"FAILED. {problem}" if problem else f"Passed on {where}"
        report.say(f"\n{verdict} ({time.monotonic() - started:.0f} s)")
        report.show(f"The report is in {file.name}")
    return 1 if problem else 0
