"""Which replays may overwrite which.

Graphs that share a pool reuse each other's freed memory. So what a forward pass keeps for its
backward pass is safe only from the graphs that were captured between the two. The same goes for
what a backward pass keeps for postponed weight gradients.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

Span = tuple[int, float]  # the graphs whose places lie strictly between these

_places = itertools.count()
_pools: weakref.WeakValueDictionary[Any, Pool] = weakref.WeakValueDictionary()


class Graph(NamedTuple):
    graph: Any
    place: int  # in the order of captures


def next_place() -> int:
    return next(_places)


class Claim:
    """A replayed pass whose memory is still needed."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.waiting = 1  # for this many replays: the backward pass, then postponed gradients
        self.spent = False  # its backward pass has run
        self.overwritten = False

    def survives(self, graph: Graph) -> bool:
        return self.span[0] < graph.place < self.span[1]


class Pool:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.claims: weakref.WeakSet[Claim] = weakref.WeakSet()

    def is_free_for(self, graph: Graph) -> bool:
        return all(claim.survives(graph) or not claim.waiting for claim in self.claims)

    def note_replay(self, graph: Graph, own: Claim | None) -> None:
        for claim in list(self.claims):
            if claim is not own and not claim.survives(graph):
                claim.overwritten = True
                self.claims.discard(claim)


def pool_of(handle: Any) -> Pool:
    return _pools.setdefault(handle, Pool(handle))
