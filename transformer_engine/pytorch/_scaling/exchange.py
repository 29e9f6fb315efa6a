"""Sharing amaxes between ranks that need not run the same modules.

The ranks of a group agree on a list of every module that any of them has run. Each reduction covers
the whole list, with zeros for what a rank lacks, so its size is the same everywhere. The forward
one also carries flags, and is read on the host: they say when the list must grow, and whether every
rank will have a backward pass in which to reduce again. If not, the backward amaxes wait for the
next forward reduction.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._policy import BY_KEY
from .._backend.device import current_device
from .._collectives import Group, all_reduce, gather_objects, process_group_of
from .._core.dense import BACKWARD_SLOTS, FORWARD_SLOTS
from . import registry
from .state import ScalingState

_PATIENCE_S = 60


class _Module(NamedTuple):
    """What the ranks tell each other about a module."""

    serial: int
    period: int  # in which it was built
    index_in_period: int
    gemms: int
    shapes: Any
    policy: str


class _Entry(NamedTuple):
    serial: int | None  # of this rank's module, if it has one
    gemms: int
    policy: str


class Exchange:
    """One group's list of modules."""

    def __init__(self, group: Group) -> None:
        self._group, self._device = group, current_device()
        self._entries: list[_Entry] = []
        self._known: set[int | None] = set()
        # Agreements cut time into periods. For each: the first serial that this rank gave out in
        # it, and whether all ranks built as many modules.
        self._starts = [0]
        self._alike: list[bool] = []
        self._together = self._has_met = False
        self.owes_backward = False  # this rank has backward amaxes that it has not shared

    def forward(
        self, ran: Sequence[ScalingState], differentiated: bool
    ) -> tuple[list[ScalingState], bool]:
        """The states that some rank ran, and whether all will call `backward`. Afterwards
        `owes_backward` is the same on all ranks."""
        if not self._has_met:
            self._has_met = True
            with _warning_of_a_deadlock():
                return self.forward(ran, differentiated)
        if ran:
            self._device = ran[0].device
        own = {state.serial: state for state in ran}
        flags = [not own.keys() <= self._known, not differentiated, self.owes_backward]
        states = [own.get(entry.serial) for entry in self._entries]  # type: ignore[arg-type]
        shared = self._reduced(states, True, [*flags, *(state is not None for state in states)])
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if flags[0]:
                raise RuntimeError("Run a step before capturing one whose ranks share amaxes.")
            return _written(states, shared[1:], True), self._together
        grows, someone_rests, owed, *active = shared[0].tolist()
        if grows:
            self._agree([state for state in ran if state.serial not in self._known])
            return self.forward(ran, differentiated)
        self._together, self.owes_backward = not someone_rests, bool(owed)
        for index, entry in enumerate(self._entries):
            if active[index] and states[index] is None:
                states[index] = self._idle_state(entry)
        return _written(states, shared[1:], True), self._together

    def backward(self) -> list[ScalingState]:
        """The states whose backward amaxes are now shared."""
        self.owes_backward = False
        states = [self._state(entry) for entry in self._entries]
        return _written(states, self._reduced(states, False, [])[1:], False)

    def _state(self, entry: _Entry) -> ScalingState | None:
        state = getattr(registry.find(entry.serial), "state", None)
        return state if state and state.key and state.key[1] == self._group else None

    def _idle_state(self, entry: _Entry) -> ScalingState | None:
        """A module that only other ranks ran keeps up with them."""
        scaler, policy = registry.find(entry.serial), BY_KEY.get(entry.policy)
        if scaler and policy and (scaler.state is None or scaler.state.key is None):
            scaler.state_for(policy, self._group, self._device, lasting=True)
        return self._state(entry)

    def _reduced(self, states: Sequence[Any], forward: bool, flags: list[bool]) -> Sequence[Tensor]:
        """The flags, then each entry's running amaxes, as their maximum over the ranks."""
        device, slots = self._device, FORWARD_SLOTS if forward else BACKWARD_SLOTS
        rows = [_on_device(tuple(flags), device)]
        for state, entry in zip(states, self._entries, strict=True):
            absent = (False,) * (slots * entry.gemms)
            rows.append(_row(state, forward).to(device) if state else _on_device(absent, device))
        # A maximum over ranks may drop a NaN on some of them; infinity has the same effect on all.
        amaxes = torch.cat(rows).nan_to_num(torch.inf, torch.inf)
        return all_reduce(amaxes, self._group, "max").split([len(row) for row in rows])

    def _agree(self, new: Sequence[ScalingState]) -> None:
        """Add the modules that are new to any rank, and drop those that no rank still has."""
        self._starts.append(registry.count())
        modules = [self._described(state) for state in sorted(new, key=lambda s: s.serial)]
        alive = [registry.find(entry.serial) is not None for entry in self._entries]
        mine = (self._starts[-1] - self._starts[-2], alive, modules)
        counts, all_alive, all_modules = zip(*gather_objects(mine, self._group))
        self._alike.append(len(set(counts)) == 1)
        kept = [entry for entry, *flags in zip(self._entries, *all_alive) if any(flags)]
        own, added = self._named(modules), {}
        for theirs in all_modules:
            for name, module in self._named(theirs).items():
                serial = own[name].serial if name in own else self._twin(module)
                added[name] = _Entry(serial, module.gemms, module.policy)
        self._entries = [*kept, *added.values()]
        self._known = {entry.serial for entry in self._entries}

    def _described(self, state: ScalingState) -> _Module:
        period = bisect.bisect_right(self._starts, state.serial) - 1
        place = (period, state.serial - self._starts[period])
        gemms = len(state.forward.scale) // FORWARD_SLOTS
        shapes = getattr(registry.find(state.serial), "shapes", None)
        return _Module(state.serial, *place, gemms, shapes, state.key[0].key)

    def _named(self, modules: Sequence[_Module]) -> dict[Any, _Module]:
        """Modules of one name are one module. Where the ranks built different numbers of modules,
        places mean nothing, and those of each shape are paired in order."""
        names, earlier = {}, collections.Counter[Any]()
        for module in modules:
            kind = (module.gemms, module.shapes)
            place: Any = (module.period, module.index_in_period)
            if not self._alike[module.period]:
                place = earlier[kind] = earlier[kind] + 1
            names[place, kind] = module
        return names

    def _twin(self, module: _Module) -> int | None:
        """The serial of this rank's copy of a module that it has not run."""
        serial = self._starts[module.period] + module.index_in_period
        twin = registry.find(serial)
        if not self._alike[module.period] or twin is None or serial in self._known:
            return None
        return serial if (twin.gemms, twin.shapes) == (module.gemms, module.shapes) else None


@contextlib.contextmanager
def _warning_of_a_deadlock() -> Iterator[None]:
    """Only a warning, since a rank that waits for this one looks like one that is slow."""
    message = (
        f"te.autocast has waited {_PATIENCE_S} s for the other ranks of amax_reduction_group, "
        "which by default is all ranks. If they are pipeline stages that wait for this rank's "
        "output, that is a deadlock: give each stage a group of its own ranks, or set "
        "reduce_amax=False in the recipe."
    )
    timer = threading.Timer(_PATIENCE_S, lambda: warnings.warn(message, stacklevel=1))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@functools.lru_cache(maxsize=1024)
def _on_device(flags: tuple[bool, ...], device: torch.device) -> Tensor:
    return torch.tensor(flags, dtype=torch.float32, device=device)


def _row(state: ScalingState, forward: bool) -> Tensor:
    return (state.forward if forward else state.backward).amax_history.data[0]


def _written(states: Sequence[Any], rows: Sequence[Tensor], forward: bool) -> list[ScalingState]:
    pairs = [(state, row) for state, row in zip(states, rows, strict=True) if state is not None]
    if pairs:
        torch._foreach_copy_(
            [_row(state, forward) for state, _ in pairs], [row for _, row in pairs]
        )
    return [state for state, _ in pairs]


# By process group, since a later one may take the name of one that was destroyed.
_BY_GROUP: weakref.WeakKeyDictionary[Any, Exchange] = weakref.WeakKeyDictionary()


def exchange_of(group: Group) -> Exchange:
    key = process_group_of(group)
    return _BY_GROUP.get(key) or _BY_GROUP.setdefault(key, Exchange(group))


def forget_groups() -> None:
    """The ranks of each group agree on a list anew when they next meet."""
    _BY_GROUP.clear()
