"""Weight gradients that wait for `backward_dw`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

# The place of a first weight among a chain's tensors, and what computes the gradients from there.
Job = tuple[int, Callable[[], Sequence[Any]]]


def results_of(tensors: Sequence[Any], jobs: list[Job]) -> tuple[list[Any], list[Any]]:
    """Runs the jobs. Gives the weights that got a gradient, and the gradients."""
    with torch.no_grad():
        found = [pair for first, job in jobs for pair in zip(tensors[first:], job())]
    found = [(weight, grad) for weight, grad in found if grad is not None]
    return [weight for weight, _ in found], [grad.to(weight.dtype) for weight, grad in found]


class Backlog:
    """A module's backward passes whose weight gradients are still owed, oldest first."""

    def __init__(self) -> None:
        self.passes: deque[tuple[Sequence[Any], list[Job]]] = deque()
        self.hooks: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Backlog, ()

    def finish_oldest(self) -> None:
        if not self.passes:
            raise RuntimeError("backward_dw has nothing to do. Call it once after each backward.")
        weights, grads = results_of(*self.passes.popleft())
        if weights:  # through autograd, which accumulates and reaches the parts of a joined weight
            torch.autograd.backward(weights, grads)
        for hook in self.hooks:
            hook()


class Postponed(NamedTuple):
    """Where one call leaves its jobs. `tensors` are the chain's, with None for the input."""

    backlog: Backlog
    tensors: Sequence[Any]

    def begin(self) -> list[Job]:
        jobs: list[Job] = []
        self.backlog.passes.append((self.tensors, jobs))
        return jobs
