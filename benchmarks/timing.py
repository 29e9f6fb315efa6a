"""Timers. Each gives the median time of one call, in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], object]


def wall_us(step: Step, calls: int = 10, rounds: int = 5) -> float:
    """Includes the host's time, unless the GPU hides it."""
    for _ in range(4):
        step()
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def graph_us(step: Step) -> float:
    """Replayed from a graph, so the GPU's time alone. Needs a stream other than the default."""
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(5):
            step()
    return wall_us(graph.replay, 4) / 5
