"""Runs jobs so that one failure does not hide the others."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Mapping


class Failed(Exception):
    """A job has failed. The message is for the summary."""


def run_all(jobs: Mapping[str, Callable[[], str | None]]) -> int:
    """Run each job, which may return a remark, and print a summary. Return the exit status."""
    rows = []
    for name, job in jobs.items():
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            result, remark = "passed", job() or ""
        except (Failed, OSError, SystemExit, subprocess.SubprocessError) as error:
            result, remark = "FAILED", str(error)
        rows.append((name, result, f"{time.monotonic() - start:.0f} s", " ".join(remark.split())))
    lines = [("Job", "Result", "Time", "Remark"), ("---",) * 4, *rows]
    table = "".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |\n" for row in lines)
    print(f"\n{table}", end="")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a") as page:
            page.write(table)
    return int(any(row[1] != "passed" for row in rows))
