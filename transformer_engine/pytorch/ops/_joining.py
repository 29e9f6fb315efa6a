"""One chain from the stages of several operations."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from .._core.dense import Dense, numbered
from .._core.plan import BY_KEY, Chain, chain_of
from .._core.stage import Stage
from ._activation_stages import Scaled
from ._expert_stages import GroupedProduct


def piece_of(*stages: Stage) -> Chain:
    """An operation's stages, as a chain of no width. Compiled code knows them by its key."""
    return chain_of(0, *stages)


@functools.lru_cache(maxsize=1024)
def joined(width: int, pieces: tuple[str, ...]) -> Chain:
    stages: list[Stage] = []
    for stage in numbered(stage for key in pieces for stage in BY_KEY[key].stages):
        before = stages[-1] if stages else None
        if isinstance(stage, GroupedProduct) and isinstance(before, Scaled) and before.is_remade:
            stage = replace(stage, remakes=before, save_original_input=True)
        stages.append(stage)
    return chain_of(width, *stages)


@functools.lru_cache(maxsize=1024)
def by_gemm(pieces: tuple[str, ...]) -> list[tuple[tuple[str, ...], slice]]:
    """A chain's pieces in runs that each have one GEMM, and where each run's tensors are."""
    stages = [BY_KEY[key].stages for key in pieces]
    gemms = [i + 1 for i, own in enumerate(stages) if any(isinstance(s, Dense) for s in own)]
    counts = (sum(len(stage.parameters(0)) for stage in own) for own in stages)
    starts = list(itertools.accumulate(counts, initial=1))
    cuts = itertools.pairwise([0, *gemms[:-1], len(pieces)])
    return [(pieces[first:end], slice(starts[first], starts[end])) for first, end in cuts]
