"""The autocast in force on this thread, and the modules that have run under it."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch

from ...common._policy import Policy
from .._collectives import Group
from . import timeline
from .exchange import exchange_of
from .state import ScalingState
from .update import AfterBackward, discard, update


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether gradients are off because an autograd function is running, as under reentrant
    checkpointing, rather than by `no_grad`. Only the former turns forward-mode AD off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class Region:
    """Modules whose scales are updated together: those of an outermost enabled autocast."""

    def __init__(self, reused: bool = False) -> None:
        self.states: dict[ScalingState, None] = {}  # an ordered set
        self.trains = False  # some call in it is part of a training step
        self.differentiated: set[Group | None] = set()  # groups with a call that has a backward
        self.together: list[Group] = []  # those in which, as it ended, every rank had one
        self._reused, self._after_backward = reused, AfterBackward()

    def finish_after_backward(self) -> None:
        self._after_backward.request(self._finish_backward)

    def _finish_backward(self) -> None:
        states = self.states
        if self._reused:
            self.states = {}
        ready = [state for state in states if state.key[1] is None]
        for group in _groups_of(states) if len(ready) < len(states) else ():
            exchange_of(group).owes_backward = True
        for group in self.together:
            ready += exchange_of(group).backward()
        update(ready, forward=False)


COMPILED_BACKWARD = Region(reused=True)


def _groups_of(states: Iterable[ScalingState], *more: Group | None) -> list[Group]:
    """In the same order on every rank."""
    return sorted(filter(None, {*more, *[state.key[1] for state in states]}))


class Frame:
    """One `with autocast(...)`. `policy` is None if it neither quantizes nor calibrates."""

    def __init__(
        self,
        policy: Policy | None,
        enabled: bool,
        calibrating: bool,
        group: Group | None,
        recipe: Any = None,
        process_group: Any = None,
    ) -> None:
        self.policy, self.enabled, self.calibrating = policy, enabled, calibrating
        self.group = group
        self.recipe, self.process_group = recipe, process_group  # as the user gave them
        self.offered_group: Group | None = None  # for modules that a custom recipe makes delayed
        self.outer: Any = None
        self.region: Any = None  # a Region, from the outermost frame with a policy inwards
        self.trains = True  # it was not entered under no_grad
        self.recomputes = False  # it was entered during a backward pass
        self.in_graph = False  # its region began in code that is being compiled


OFF = Frame(None, False, False, None)


class _Thread:
    def __init__(self) -> None:
        self.frame = OFF
        self.compiled = Region()  # the modules that compiled code has run since the last update


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()  # the compiler loses what is written straight to a thread-local


local = _Local()


def frame_for_graph() -> Frame:
    """The frame that compiled code follows. A recomputation gets that of its first pass."""
    frame = local.thread.frame
    if frame.outer is None:
        setting = timeline.recomputed_setting
        return frame if setting is None else Frame(*setting)
    return frame


def enter(frame: Frame) -> None:
    frame.outer = outer = local.thread.frame
    frame.region, frame.in_graph = outer.region, outer.in_graph
    compiling = torch.compiler.is_compiling()
    if frame.policy is not None and outer.region is None:
        frame.region, frame.in_graph = Region(), compiling
    if not compiling:
        frame.trains = torch.is_grad_enabled() or (outer.trains and in_function_forward())
        frame.recomputes = in_backward()
        if not frame.recomputes:
            timeline.note(frame)
    local.thread.frame = frame


def leave(failed: bool) -> None:
    """After a failure the scales stay, since other ranks may never join the collective."""
    frame = local.thread.frame
    local.thread.frame = outer = frame.outer
    ends = not failed and frame.region is not None and outer.region is None
    if not torch.compiler.is_compiling():
        if not frame.recomputes:
            timeline.note(outer)
            if ends:
                finish_forward(
                    frame.region, frame.group if frame.trains or frame.calibrating else None
                )
    elif ends:
        from . import in_graph

        in_graph.end_autocast()


def finish_forward(region: Region | None, group: Group | None = None) -> None:
    """An evaluation leaves the scales alone. A module under `no_grad` beside others that train,
    such as a frozen trunk, is no evaluation. A rank that ran no module still joins `group`."""
    region = region or Region()
    states, trains = region.states, region.trains
    compiled = local.thread.compiled
    if compiled.states:
        states, trains = {**states, **compiled.states}, trains or compiled.trains
        local.thread.compiled = Region()
    if states and not trains:
        return discard(states)
    ready = [state for state in states if state.key[1] is None]
    if group is not None or len(ready) < len(states):
        differentiated = region.differentiated | compiled.differentiated
        for each in _groups_of(states, group):
            exchange, ran = exchange_of(each), [s for s in states if s.key[1] == each]
            shared, together = exchange.forward(ran, each in differentiated)
            ready += shared
            region.together += [each] * together
            if exchange.owes_backward:
                update(exchange.backward(), forward=False)
    if compiled.states:  # one region asks for the backward reduction, so that it runs once
        COMPILED_BACKWARD.together, region.together = region.together, []
    return update(ready, forward=True)
