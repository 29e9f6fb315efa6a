"""A module's context-parallel groups, the checks of a call, and the way that it takes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_choice, divide
from ..._collectives import Group, all_reduce, differing_sizes, group_of
from ...constants import CPLoadBalancingStrategy
from .. import _backends
from .._dense import Result
from .._request import Extent, Request, Side
from . import heads, ring
from .split import Split, held, is_sound


def _member(group: Any, balanced: bool) -> tuple[Group | None, Split]:
    if group is None:
        return None, Split(1, 0, balanced)
    return group_of(group), Split(group.size(), group.rank(), balanced)


class Context:
    """The ranks of `by_heads` hold neighbouring chunks, and `by_ring` joins such groups."""

    def __init__(self, by_heads: Any, by_ring: Any, gathers: bool, balanced: bool) -> None:
        self._by_heads, inner = _member(by_heads, balanced)
        self._by_ring, outer = _member(by_ring, balanced)
        self._inner, self._outer, self._gathers = inner, outer, gathers
        self._groups: list[Group] = [g for g in (self._by_heads, self._by_ring) if g is not None]
        self.split = Split(
            inner.ranks * outer.ranks, outer.rank * inner.ranks + inner.rank, balanced
        )
        self._has_checked = False

    def _may_read(self, device: torch.device) -> bool:
        """On a GPU only the first call is checked, because the host has to wait for the answer."""
        if torch.compiler.is_compiling() or device.type == "meta":
            return False
        return device.type == "cpu" or not (
            self._has_checked or torch.cuda.is_current_stream_capturing()
        )

    def whole(self, extent: Extent, cache: object) -> Extent:
        """From the sizes of this rank's share. Bad ones raise on every rank."""
        if cache is not None:
            raise NotImplementedError(
                "context parallelism takes no inference_params; "
                "call set_context_parallel_group(None, None, None) first"
            )
        sizes = [extent.batch or 0, extent.queries, extent.keys]
        if self._may_read(extent.device) and (
            found := differing_sizes(sizes, extent.device, *self._groups)
        ):
            raise ValueError(
                f"The numbers of sequences, queries and keys are {found} on the ranks of cp_group, "
                f"expected the same on each. Pad the sequence to a multiple of {self.split.chunks}."
            )
        if self.split.balanced and (extent.queries % 2 or extent.keys % 2):
            raise ValueError(
                f"This rank has {extent.queries} queries and {extent.keys} keys, but needs two "
                f"equal chunks of each. Pad the sequence to a multiple of {self.split.chunks}."
            )
        ranks = self.split.ranks
        return Extent(
            extent.qkv_format, extent.batch, extent.queries * ranks, extent.keys * ranks,
            extent.heads, extent.self_attention, extent.device, ranks,
        )  # fmt: skip

    def check_starts(self, request: Request, device: torch.device) -> None:
        if request.qkv_format != "thd" or not self.split.balanced or not self._may_read(device):
            return
        for tag, side in (("q", request.queries), ("kv", request.keys)):
            if side.starts is not None and (side.starts % self.split.chunks).any():
                raise ValueError(
                    f"Sequences start at {side.starts}, expected multiples of {self.split.chunks}, "
                    f"twice the size of cp_group. Pad each, and give cu_seqlens_{tag}_padded."
                )

    def hides_the_past(self, mask: Tensor, shift: int) -> bool:
        """On any rank, so that all take the same way. `mask` is [..., our queries, all keys]."""
        queries = held(self.split, None, mask.shape[-2], mask.device)
        past = torch.arange(mask.shape[-1], device=mask.device) <= queries[:, None] + shift
        found = (mask & past).any().int()[None]
        for group in self._groups:
            found = all_reduce(found, group, "max")
        return bool(found)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
        if not torch.compiler.is_compiling():
            self._has_checked = True
        dim = 1 if request.qkv_format == "bshd" else 0
        request, sound = self._made_safe(request, q.shape[dim], k.shape[dim])
        if self._by_heads is None:
            out, largest = self._attend_to_all_keys(q, k, v, request)
        else:
            where = (self._by_heads, self._inner, self._outer.ranks)
            out, largest = heads.attend(q, k, v, request, *where, self._attend_to_all_keys)
        return out if sound is None else torch.where(sound, out, math.nan), largest

    def _attend_to_all_keys(self, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
        if self._by_ring is None:
            return _backends.attend(q, k, v, request)
        return ring.attend(q, k, v, request, self._by_ring, self._outer, self._gathers)

    def _made_safe(self, request: Request, *tokens: int) -> tuple[Request, Tensor | None]:
        """Offsets that only the device can see to be bad become empty sequences."""
        sides, sound = (request.queries, request.keys), None
        for side, count in zip(sides, tokens):
            if side.offsets is not None:
                good = is_sound(self.split, side, count * self.split.ranks)
                sound = good if sound is None else sound & good
        if sound is None:
            return request, None
        safe: list[tuple[Tensor, Tensor]] = []  # back ends go by which of these are one tensor

        def emptied(x: Tensor | None) -> Tensor | None:
            for given, result in safe:
                if x is given:
                    return result
            if x is not None:
                safe.append((x, x * sound))
            return x if x is None else safe[-1][1]

        packed = request.qkv_format == "thd"
        queries, keys = (
            Side(emptied(side.offsets), emptied(side.starts) if packed else None, side.longest)
            for side in sides
        )
        return dataclasses.replace(request, queries=queries, keys=keys), sound


def context_of(
    cp_group: Any, global_ranks: list[int] | None, comm_type: str, strategy: object, heads: int
) -> Context | None:
    """Check the arguments of `set_context_parallel_group`. None if one rank has it all."""
    check_choice("cp_comm_type", comm_type, ("p2p", "all_gather", "a2a", "a2a+p2p"))
    if not isinstance(strategy, CPLoadBalancingStrategy):
        raise TypeError(
            f"load_balancing_strategy is {strategy!r}, expected a CPLoadBalancingStrategy"
        )
    groups = list(cp_group) if isinstance(cp_group, (tuple, list)) else [cp_group]
    for group in groups:
        if group is not None and not hasattr(group, "size"):
            raise TypeError(
                f"cp_group is {cp_group!r}, expected a process group that has this rank"
            )
    ranks = math.prod(1 if group is None else group.size() for group in groups)
    if global_ranks and len(global_ranks) != ranks:
        raise ValueError(f"cp_global_ranks is {list(global_ranks)}, but cp_group has {ranks} ranks")
    if ranks == 1:
        return None
    if len(groups) != (2 if comm_type == "a2a+p2p" else 1):
        raise ValueError(
            f"cp_comm_type is {comm_type!r} and cp_group holds {len(groups)}, expected a pair of "
            "groups for 'a2a+p2p' and one group otherwise"
        )
    by_heads = groups[0] if comm_type.startswith("a2a") else None
    by_ring = groups[-1] if comm_type != "a2a" else None
    if by_heads is not None:
        divide(
            "the number of heads on a rank", heads, "the all-to-all group's size", by_heads.size()
        )
    balanced = strategy is CPLoadBalancingStrategy.DUAL_CHUNK_SWAP
    return Context(by_heads, by_ring, comm_type == "all_gather", balanced)
