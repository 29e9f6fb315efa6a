"""A process with one framework and one engine. It answers run.py, a line of JSON for each line."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import time
import traceback
from typing import Any

from rows import all_rows

OPTIONAL = ("torch", "jax", "flax", "triton", "torchao", "liger_kernel")


class Worker:
    def __init__(self, kind: str, tiny: bool) -> None:
        self.tools = importlib.import_module("flax_cases" if kind == "jax" else "torch_tools")
        self.rows, self.tiny = {row.name: row for row in all_rows(tiny)}, tiny
        self.cases: dict[str, Any] = {}
        if kind == "triton" and not self.tools.GPU:
            os.environ.setdefault("TRITON_INTERPRET", "1")
        # The CPU's rows have one thread. Its own time depends less on how busy the machine is.
        self.clock = time.process_time if kind == "cpu" else time.perf_counter
        gc.freeze()  # or each collection would go through all of the framework

    def case(self, row: str, contender: str) -> Any:
        """Built on first use, so a worker that follows a crashed one goes on where that was."""
        if contender not in self.cases:
            module, function = self.rows[row].builder.split(".")
            build = getattr(importlib.import_module(module), function)
            who, _, variant = contender.partition(" ")
            who = "te" if who in ("ours", "vendor") else who
            case = self.cases[contender] = build(who, variant, *self.rows[row].arguments)
            for _ in range(1 if case.seconds else 4):  # delayed scales take some steps to settle
                self.tools.wait(case.step())
        return self.cases[contender]

    def round(self, row: str, contender: str) -> dict[str, Any]:
        case, calls = self.case(row, contender), 1 if self.tiny else self.rows[row].calls
        if case.seconds:
            return {"us": case.seconds(case.step()) * 1e6}
        for count in (-(-calls // 5), calls):  # the first few wake the card and fill the caches
            start = self.clock()
            for _ in range(count):
                results = case.step()
            self.tools.wait(results)
        return {"us": (self.clock() - start) / calls / case.repeats * 1e6}

    def finish(self, row: str, contender: str, profile: bool) -> dict[str, Any]:
        """Check one more of the steps that were timed."""
        case = self.case(row, contender)
        expected = case.expected()
        pairs = zip(case.read(case.step()), expected, strict=True)
        errors = [self.tools.error(got, want) for got, want in pairs]
        for index, error in enumerate(errors):
            if not error <= case.tolerance:  # also NaN
                return {"wrong": f"result {index} is off by {error:.3g}, over {case.tolerance}"}
        del expected, pairs
        if profile:
            print(f"{row}, {contender}\n{self.tools.profile(case.step)}", flush=True)
        check = {"error": max(errors), "tolerance": case.tolerance}
        return {**check, "work": case.work, **case.memory()}

    def drop(self, contender: str) -> dict[str, Any]:
        self.cases.pop(contender, None)
        gc.collect()
        self.tools.release(everything=not self.cases)
        return {}

    def describe(self) -> dict[str, Any]:
        engine = importlib.import_module("transformer_engine")
        return {**self.tools.describe(), "engine": engine.__version__, "path": engine.__file__}


def problem(error: Exception) -> dict[str, str]:
    if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL:
        return {"skipped": f"{error.name} is not installed"}
    if type(error).__name__ == "Skip":  # by name, since case.py imports the engine, which may fail
        return {"skipped": str(error)}
    traceback.print_exc()
    return {"failed": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}


def serve(kind: str, tiny: bool, peers: list[str]) -> None:
    # Our kernels.py must not hide the package of that name, nor the peers' folder our engine.
    sys.path[:] = [*sys.path[1:], sys.path[0], *peers]
    replies, worker = os.fdopen(os.dup(1), "w"), None
    os.dup2(2, 1)  # libraries print
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        try:
            worker = worker or Worker(kind, tiny)
            reply = getattr(worker, verb)(*arguments)
        except Exception as error:
            reply = problem(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
