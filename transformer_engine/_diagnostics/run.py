"""Runs the selftest's checks in child processes."""

from __future__ import annotations

import itertools
import os
import queue
import shlex
import threading
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, replace

from .child import Child, Failure
from .report import Result

WORKER = "transformer_engine.pytorch._selftest.worker"


@dataclass
class Run:
    """The checks of one device, in a child process that is replaced whenever it is spoiled."""

    child: Child
    device: str
    seed: int
    timeout: float

    def prepare(self) -> str:
        (arch,) = self.child.call(f"{WORKER}:prepare", self.device)
        return arch

    def check(self, name: str) -> Result:
        said: dict[str, str] = {}
        try:
            if not self.child.running:
                self.prepare()
            arguments = (name, self.device, self.seed)
            said.update(self.child.call(f"{WORKER}:run", *arguments, timeout=self.timeout))
        except Failure as failure:
            self._replace_if_spoiled()
            step = f"{said.get('step', '')} seed={self.seed}"
            details = failure.details
            return Result(name, failure.outcome, str(failure), step, details, self._command(name))
        if "declined" in said:
            return Result(name, "declined", said["declined"])
        return Result(name, "passed")

    def _replace_if_spoiled(self) -> None:
        if self.child.running:
            try:
                list(self.child.call(f"{WORKER}:settle", self.device, timeout=self.timeout))
            except Failure:
                self.child.close()

    def _command(self, name: str) -> str:
        arch = os.getenv("NVTE_CPU_ARCH") if self.device == "cpu" else None
        prefix = f"NVTE_CPU_ARCH={shlex.quote(arch)} " if arch else ""
        options = f"--device {self.device} --seed {self.seed} --only {name}"
        return f"{prefix}python -m transformer_engine selftest {options}"


def results(run: Run, names: list[str], jobs: int) -> Generator[Result, None, None]:
    """In the order of `names`, from `jobs` processes, which on a GPU mostly compile."""
    if jobs == 1:
        yield from map(run.check, names)
        return
    futures: dict[str, Future[Result]] = {name: Future() for name in names}
    tasks: queue.SimpleQueue[list[str]] = queue.SimpleQueue()
    # Neighbours that end alike share a problem and its kernels.
    for _, task in itertools.groupby(names, lambda name: name.rpartition("/")[2]):
        tasks.put(list(task))
    runs = [run, *(replace(run, child=Child()) for _ in range(min(jobs, tasks.qsize()) - 1))]
    stop = threading.Event()

    def work(mine: Run) -> None:
        if mine is not run:
            try:
                mine.prepare()
            except Failure:  # the card may take one process only, or be short of memory
                return mine.child.close()
        for task in iter(tasks.get, []):
            for name in itertools.takewhile(lambda _: not stop.is_set(), task):
                try:
                    futures[name].set_result(mine.check(name))
                except Exception as error:
                    futures[name].set_exception(error)

    threads = [threading.Thread(target=work, args=(each,), daemon=True) for each in runs]
    for thread in threads:
        tasks.put([])
        thread.start()
    try:
        yield from (futures[name].result() for name in names)
    finally:
        stop.set()
        for each, thread in zip(runs, threads):
            while thread.is_alive():
                each.child.kill()
                thread.join(0.1)
            each.child.close()
