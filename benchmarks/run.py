"""Time this library and each installed peer on the same card, and check what each computed.

Writes JSON, and beside it a Markdown table and a chart. A later run adds to the same files.
The status is 1 if a result is wrong or a contender fails; a missed target does not count.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import random
import re
import select
import signal
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from report import Cell, Results, is_measured, label, line
from rows import LIMITS, Row, all_rows

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1"}


class Process:
    """A worker.py, which is started when it is asked for something and is not running."""

    def __init__(self, kind: str, vendor: bool, args: argparse.Namespace) -> None:
        folders = [str(args.vendor)] if args.vendor and args.vendor.is_dir() else []
        python = args.vendor if vendor and not folders else sys.executable
        setting = json.dumps([kind, args.tiny, folders])
        self.command = [python, Path(__file__).with_name("worker.py"), setting]
        self.env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
        self.env |= NO_GPU if kind == "cpu" else {}
        if vendor:  # an interpreter of its own gets none of our paths
            paths = [*folders, self.env.get("PYTHONPATH")] if folders else []
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.child: Any = None
        self.timeout = args.timeout
        self.facts = self.ask("describe")
        path = self.facts.pop("path", None)
        if vendor and path and os.path.samefile(path, args.ours):
            self.facts = {"failed": f"{args.vendor} imports our engine, {args.ours}"}
        elif self.facts.get("gpu") is False and kind != "cpu" and not args.tiny:
            self.facts = {"skipped": "there is no GPU; --tiny runs without one"}
        elif "device" in self.facts and not vendor:
            print(self.facts["device"], flush=True)

    def ask(self, *request: Any) -> Cell:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        child: Any = self.child or subprocess.Popen(self.command, env=self.env, **pipes)
        self.child = child
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(request).encode() + b"\n")
        in_time = select.select([child.stdout], [], [], self.timeout)[0]
        if in_time and (reply := child.stdout.readline()):
            return json.loads(reply)
        self.close()
        late = f"no answer in {self.timeout} s"
        return {"failed": f"its process ended with {child.returncode}" if in_time else late}

    def close(self) -> None:
        if self.child:
            with self.child:
                self.child.kill()
        self.child = None


class Sitting:
    """The processes of one run. Only those of one kind are alive, and only one works at a time."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.kind = args, ""
        self.processes: dict[str, Process] = {}

    def process(self, row: Row, contender: str) -> Process:
        if row.kind != self.kind:
            self.close()
        self.kind, vendor = row.kind, contender.startswith("vendor")
        if (name := f"{'vendor' if vendor else 'ours'}, {row.kind}") not in self.processes:
            self.processes[name] = Process(row.kind, vendor, self.args)
        return self.processes[name]

    def measure(self, row: Row, contenders: list[str]) -> dict[str, Cell]:
        """They take turns, in a new order each round: a card that is hot lowers its clock."""
        processes = {each: self.process(row, each) for each in contenders}
        cells = {each: p.facts for each, p in processes.items() if not is_measured(p.facts)}
        times: dict[str, list[float]] = {each: [] for each in contenders}
        for turn in range(self.args.rounds + 1):
            for each in random.Random(turn).sample(contenders, len(contenders)):
                if each in cells:
                    continue
                process, last = processes[each], turn == self.args.rounds
                verb, more = ("finish", [self.args.profile]) if last else ("round", [])
                reply = process.ask(verb, row.name, each, *more)
                if "us" in reply:
                    times[each].append(round(reply["us"], 2))
                    continue
                if is_measured(reply):
                    reply |= {"us": statistics.median(times[each]), "rounds": times[each]}
                cells[each] = reply
                if process.child and not is_measured(process.ask("drop", each)):
                    process.close()  # a fault on the GPU would fail all that follows it
        return {each: cells[each] for each in contenders}

    def close(self) -> None:
        for process in self.processes.values():
            process.close()


def parse(argv: list[str] | None, group: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regex for the names that --list gives")
    add("--list", action="store_true", help="name what would run")
    add("--vendor", type=Path, help="the folder that holds NVIDIA's or AMD's engine, or its Python")
    add("--out", type=Path, help="the JSON file (default: runs/benchmarks/results.json)")
    add("--resume", action="store_true", help="leave out the rows that the file has")
    add("--tiny", action="store_true", help="tiny sizes, also on a CPU: tests the suite itself")
    add("--rounds", type=int, default=5, help="of which the median counts (default: 5)")
    add("--timeout", type=int, default=300, help="seconds that a round may take (default: 300)")
    add("--profile", action="store_true", help="list the kernels of each step")
    args = parser.parse_args(argv)
    try:
        re.compile(args.pattern)
    except re.error as error:
        parser.error(f"{args.pattern!r} is no regex: {error}")
    if min(args.rounds, args.timeout) < 1:
        parser.error("--rounds and --timeout must be at least 1")
    if args.vendor:
        args.vendor = Path(os.path.abspath(args.vendor))  # a venv's Python is a link
        is_python = args.vendor.is_file() and os.access(args.vendor, os.X_OK)
        if not is_python and not (args.vendor / "transformer_engine").is_dir():
            parser.error(f"{args.vendor} is no interpreter, nor a folder with transformer_engine")
    if not (ours := importlib.util.find_spec("transformer_engine")):
        parser.error(f"transformer_engine is not installed for {sys.executable}")
    args.ours = ours.origin
    if not args.out and not group:
        args.out = Path("runs/benchmarks", "tiny.json" if args.tiny else "results.json")
    return args


def choose(row: Row, args: argparse.Namespace, group: str) -> list[str]:
    """The contenders that the pattern names, and those that they are compared with."""
    found = re.compile(args.pattern).search
    named = {each for each in row.contenders if found(row.name) or found(label(row.name, each))}
    if group:
        alone = ("ours", "nn.Linear", *(["eager"] if row.name == "copy" else []))
        named = {each for each in named if row.group == group and each.startswith(alone)}
    else:
        named |= {peer for target in row.targets if target.ours in named for peer in target.peers}
    return [x for x in row.contenders if x in named and (args.vendor or "vendor" not in x)]


def main(argv: list[str] | None = None, group: str = "") -> int:
    """A `group` runs its rows with no peers, and writes files only if asked."""
    args = parse(argv, group)
    rows, results = all_rows(args.tiny), Results(args.out, args.tiny)
    chosen = {row.name: each for row in rows if (each := choose(row, args, group))}
    if not chosen:
        sys.exit(f"No row matches {args.pattern!r}. --list names them all.")
    if args.resume:
        chosen = {name: each for name, each in chosen.items() if not results.has(name, each)}
    if args.list:
        sys.stdout.writelines(f"{label(name, x)}\n" for name in chosen for x in chosen[name])
        return 0
    if not group and any(row.name in chosen and row.kind in ("torch", "triton") for row in rows):
        chosen |= {name: ["eager"] for name in LIMITS}

    sitting, outcomes = Sitting(args), list[Cell]()
    try:
        for row in (row for row in rows if row.name in chosen):
            everyone = chosen[row.name]
            for some in [everyone] if row.in_turns else [[each] for each in everyone]:
                cells = sitting.measure(row, some)
                results.add(row.name, cells, {k: p.facts for k, p in sitting.processes.items()})
                print(*(line(row.name, *each) for each in cells.items()), sep="\n", flush=True)
                outcomes += cells.values()
    finally:
        sitting.close()
        results.conclude()
    bad = any("wrong" in cell or "failed" in cell for cell in outcomes)
    return int(bad or (bool(outcomes) and not any(map(is_measured, outcomes))))


def stop(number: int, _: object) -> None:
    """Leaves through `finally`, which draws the chart."""
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice
    sys.exit(128 + number)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    sys.exit(main())
