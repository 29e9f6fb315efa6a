"""Calls generators in a child process, where a crash, a hang or stray output does no harm."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

START_TIMEOUT = 300.0  # seconds; the first import of PyTorch from a network drive is slow
_GRACE = 5.0
_MOST_OUTPUT = 6000  # bytes


class Failure(Exception):
    """A call did not finish. `details` has the traceback, or what the process last printed."""

    def __init__(self, outcome: str, message: str, details: str) -> None:
        super().__init__(message)
        self.outcome, self.details = outcome, details  # "failed", "crashed" or "hung"


class Child:
    """The process starts with the first call, and again with the first after it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def call(self, function: str, *arguments: Any, timeout: float = START_TIMEOUT) -> Iterator[Any]:
        """Yield what "module:generator" yields, waiting at most `timeout` seconds for each item."""
        process = self._process or self._start()
        printed_before = os.fstat(self._output.fileno()).st_size
        try:
            self._connection.send((function, arguments))
            while self._connection.poll(timeout):
                kind, value = self._connection.recv()
                if kind == "raised":
                    raise Failure("failed", *value)
                if kind == "returned":
                    return
                yield value
            process.send_signal(signal.SIGABRT)  # faulthandler prints where it is
            outcome = "hung"
        except (EOFError, ConnectionError):
            outcome = "crashed"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        message = f"no answer in {timeout:g} s" if outcome == "hung" else _end(process.returncode)
        printed = self._printed(printed_before)
        self.close()
        raise Failure(outcome, message, printed)

    def kill(self) -> None:
        """From another thread. The call that is under way then fails."""
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
                process.wait(_GRACE)
            self._connection.close()
            self._output.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )
        return self._process

    def _printed(self, since: int) -> str:
        """Its end, without faulthandler's long list of extension modules."""
        size = os.fstat(self._output.fileno()).st_size
        text = os.pread(self._output.fileno(), size - since, since).decode(errors="replace")
        text = text.partition("\nExtension modules:")[0].strip()
        return text if len(text) < _MOST_OUTPUT else text[-_MOST_OUTPUT:].partition("\n")[2]


def _end(status: int | None) -> str:
    if status is not None and status < 0:
        return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the process ended with status {status}"


def _serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump of a GPU process takes minutes
    faulthandler.enable()
    while True:
        function, arguments = connection.recv()
        try:
            module, name = function.split(":")
            for value in getattr(importlib.import_module(module), name)(*arguments):
                connection.send(("yielded", value))
        except Exception as error:
            # A comparison's message says it all.
            details = "" if type(error) is AssertionError and error.args else traceback.format_exc()
            connection.send(("raised", (str(error) or type(error).__name__, details)))
        else:
            connection.send(("returned", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
