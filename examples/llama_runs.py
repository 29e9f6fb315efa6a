"""The course of a training run, in any framework."""

from __future__ import annotations

import math
import signal
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from corpus import Corpus, Tokens, printable
from llama_checkpoint import Checkpoints, State, decay_start
from tqdm import tqdm  # type: ignore[import-untyped]

_SECONDS_BETWEEN_SAVES = 60
_SAMPLE_BYTES = 200


@dataclass(frozen=True)
class Size:
    """A model, with the training settings that suit it."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    sequence: int
    batch: int
    learning_rate: float
    warmup: int
    steps: int  # unless told otherwise


# Higher rates or shorter warm-ups give loss spikes, after which two runs differ by chance more than
# FP8 differs from bf16.
SIZES = {
    "tiny": Size(
        2, 128, 256, 4, 2, sequence=64, batch=16, learning_rate=1.5e-3, warmup=50, steps=300
    ),
    "small": Size(
        4, 256, 768, 4, 2, sequence=128, batch=32, learning_rate=7e-4, warmup=80, steps=500
    ),
    "large": Size(
        4, 2048, 8192, 16, 4, sequence=1024, batch=16, learning_rate=1e-4, warmup=40, steps=150
    ),
}


class Stopped(Exception):
    """The run ended early; the message says why and what was kept."""


@dataclass(frozen=True)
class Job:
    """What all the runs of one comparison share."""

    size: Size
    corpus: Corpus
    steps: int
    seed: int


@dataclass(frozen=True)
class Result:
    """A finished run. Losses are in nats a byte."""

    name: str
    held_out_loss: float
    tokens_per_second: float
    peak_bytes: int
    sample: str
    losses: list[float]


def learning_rate(size: Size, step: int, steps: int) -> float:
    """A linear warm-up, a constant, and a linear decay to zero."""
    warmup = (step + 1) / size.warmup
    decay = (steps - step) / (steps - decay_start(steps))
    return size.learning_rate * min(warmup, 1.0) * min(decay, 1.0)


class BaseRun(ABC):
    """A run in bf16 or under one recipe. Every run of a job starts from the same weights."""

    def __init__(self, job: Job, checkpoints: Checkpoints) -> None:
        self.job, self.checkpoints = job, checkpoints
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.peak_bytes = 0
        if (state := checkpoints.load()) is not None:
            self._restore(state)
            self.losses, self.seconds = state["losses"], state["seconds"]
            self.peak_bytes = state["peak_bytes"]

    def train(self) -> None:
        """Take the remaining steps. Ctrl-C or SIGTERM saves and raises `Stopped`."""
        steps, name, saved_at = self.job.steps, self.checkpoints.name, time.monotonic()
        if self.losses:
            print(f"{name}: resumed after step {len(self.losses)} of {steps}", flush=True)
        bar = tqdm(desc=f"{name:8}", total=steps, initial=len(self.losses), unit="step")
        with bar, _deferred_signals() as signals:
            for done in range(len(self.losses) + 1, steps + 1):
                self._step()
                bar.set_postfix_str(f"loss {self.losses[-1]:.3f}", refresh=False)
                bar.update()
                due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                if signals or due or done in (decay_start(steps), steps):
                    self._save()
                    saved_at = time.monotonic()
                if signals:
                    raise Stopped(f"{name} is saved after step {done}; the same command resumes it")

    def result(self) -> Result:
        """Measure the held-out loss, in the precision of training, and write a sample."""
        corpus, size = self.job.corpus, self.job.size
        batches = np.split(corpus.held_out, range(size.batch, len(corpus.held_out), size.batch))
        total = sum(self._evaluate(batch) * len(batch) for batch in batches)
        return Result(
            self.checkpoints.name,
            total / len(corpus.held_out),
            # The median leaves out the first steps, which compile kernels and make plans.
            size.batch * size.sequence / statistics.median(self.seconds),
            self.peak_bytes,
            printable(self._generate(corpus.prompt(), _SAMPLE_BYTES)),
            self.losses,
        )

    def _step(self) -> None:
        job, step, start = self.job, len(self.losses), time.perf_counter()
        batch = job.corpus.batch(job.size.batch, job.seed, step)
        self.losses.append(self._learn(batch, learning_rate(job.size, step, job.steps)))
        self.seconds.append(time.perf_counter() - start)
        if not math.isfinite(self.losses[-1]):
            raise Stopped(f"{self.checkpoints.name} has loss {self.losses[-1]} at step {step + 1}")

    def _save(self) -> None:
        log = {"losses": self.losses, "seconds": self.seconds, "peak_bytes": self.peak_bytes}
        self.checkpoints.save({**self._state(), **log}, len(self.losses))

    @abstractmethod
    def _learn(self, batch: Tokens, rate: float) -> float:
        """Take one step and return its loss. Sets `peak_bytes` by the last step."""

    @abstractmethod
    def _evaluate(self, batch: Tokens) -> float:
        """The mean loss of a batch. Changes no state."""

    @abstractmethod
    def _generate(self, prompt: bytes, count: int) -> bytes:
        """Return `prompt` and `count` more bytes."""

    @abstractmethod
    def _state(self) -> State:
        """The model, its FP8 scales and the optimizer."""

    @abstractmethod
    def _restore(self, state: State) -> None:
        """Take back what `_state` gave."""


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, since a state from mid-step could not be resumed."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
