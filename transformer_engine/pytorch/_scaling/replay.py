"""Lets a recomputed module run as it did the first time.

Checkpointing calls a module again during the backward pass, when its autocast has ended and its
scales have moved on. So a module logs each call that may be repeated. Autograd numbers its nodes
in order of creation, and the node that is running tells which calls are being repeated:

- A reentrant checkpoint is one node, made just before its calls.
- Otherwise the node is one of the segment's own, and the segment is known by its saved-tensor hook.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._tracing import under_compiled_autograd
from .region import Frame, in_backward, in_function_forward, local
from .timeline import NO_NODES

_MOST_PASSES = 256  # forward passes that may wait for their backward pass
_MOST_CALLS = 4096  # in one pass; further ones begin another

saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks


def may_be_repeated() -> bool:
    return saved_tensor_hooks(False) is not None or in_function_forward()


class Pass(NamedTuple):
    """How a module ran under one autocast, within which its scales do not change."""

    frame: Frame
    scales: Any  # a copy of the delayed forward scales, by slot
    modules: int = 1  # that ran in its chain


def frame_to_follow(frame: Frame, first: Pass | None) -> Frame:
    """In a recomputation: that of the first pass, unless the recomputation has entered its own."""
    return frame if first is None or frame.recomputes else first.frame


@dataclass(frozen=True, slots=True, eq=False)
class _Call:
    number: int  # autograd's sequence number
    segment: Callable[[], object] | None  # a weak reference to the hook; None if reentrant
    setting: Pass


@dataclass
class _Repeats:
    """The calls that one node repeats. The node owns this, so a kept graph can run again."""

    calls: list[_Call] = field(default_factory=list)
    task: int = -1
    done: int = 0


def _this_call(setting: Pass, in_graph: bool) -> _Call:
    number, hooks = torch.autograd._get_sequence_nr(), saved_tensor_hooks(False)
    if hooks is None or (in_function_forward() and not in_graph):
        return _Call(number, None, setting)
    try:
        segment: Callable[[], object] = weakref.ref(hooks[0])
    except TypeError:  # a built-in hook, which is no checkpoint's
        segment = type(None)
    return _Call(number - in_graph, segment, setting)  # a compiled function's node is made already


def _next_call(calls: list[_Call], node: int, earlier: list[_Call]) -> _Call | None:
    """The next call that a node repeats, after those in `earlier`."""
    waiting = [call for call in calls if call.segment is None and call.number > node]
    hooked = [call for call in calls if call.segment is not None and call.segment() is not None]
    if waiting and (saved_tensor_hooks(False) is None or not hooked):
        return waiting[0]
    if not hooked:
        return None
    latest = next((call for call in reversed(hooked) if call.number <= node), hooked[0])
    segment = [call for call in hooked if call.segment == latest.segment]
    return segment[min(len(earlier), len(segment) - 1)]


class CallLog:
    def __init__(self) -> None:
        self._passes: list[list[_Call]] = []
        self._lost = -1  # the sequence number of the last call that was dropped unrepeated
        # A checkpoint inside a reentrant one makes its nodes during the backward pass, perhaps on
        # another thread with numbers of its own. Its calls are kept apart until that pass ends.
        self._nested: dict[int, list[_Call]] = {}

    def frame_for(self, frame: Frame) -> Frame:
        """For a caller without scales: `frame`, or in a recomputation that of the first pass."""
        if in_backward():
            return frame_to_follow(frame, self.find())
        if may_be_repeated():
            self.record(frame, None, False)
        return frame

    def record(self, frame: Frame, scale: Any, in_graph: bool, modules: int = 1) -> None:
        """`in_graph`: the call is part of a compiled function that has a backward pass."""
        self._nested.clear()
        calls = self._passes[-1] if self._passes else []
        if calls and len(calls) < _MOST_CALLS and _alike(calls[-1].setting.frame, frame):
            return calls.append(_this_call(calls[-1].setting._replace(modules=modules), in_graph))
        alive = ([c for c in calls if c.segment is None or c.segment()] for calls in self._passes)
        self._passes = [calls for calls in alive if calls]
        if len(self._passes) == _MOST_PASSES:
            self._lost = self._passes.pop(0)[-1].number
        setting = Pass(frame, None if scale is None else scale.clone().split(1), modules)
        return self._passes.append([_this_call(setting, in_graph)])

    def find(self, in_graph: bool = False, peek: bool = False) -> Pass | None:
        """During a backward pass: how the call that is being repeated ran, if there is one.
        After a `peek`, the same call is found again."""
        if under_compiled_autograd() and self._passes:
            if calls := self._passes[-1]:
                _check_needs_no_log(calls[-1].setting)
            return None
        node: Any = torch._C._current_autograd_node()
        if node is None:
            return None
        task, repeats = (
            torch._C._current_graph_task_id(),
            node.metadata.setdefault(self, _Repeats()),
        )
        if repeats.task != task:
            repeats.task, repeats.done = task, 0
        if repeats.done == len(repeats.calls):
            call = self._search(node._sequence_nr(), task, repeats.calls)
            if call is None:
                return None
            repeats.calls.append(call)
        setting = repeats.calls[repeats.done].setting
        if peek:
            return setting
        repeats.done += 1
        if may_be_repeated():
            if task not in self._nested:
                engine: Any = torch.autograd.Variable._execution_engine
                engine.queue_callback(lambda: self._nested.pop(task, None))
            self._nested.setdefault(task, []).append(_this_call(setting, in_graph))
        return setting

    def _search(self, node: int, task: int, earlier: list[_Call]) -> _Call | None:
        for outer, calls in reversed(self._nested.items()):
            if outer < task and (call := _next_call(calls, node, earlier)):
                return _taken(call, [calls])
        if node < self._lost:
            raise RuntimeError(
                f"A module is being recomputed after more than {_MOST_PASSES} later forward "
                "passes, and its first pass is forgotten. Call backward sooner."
            )
        call = _next_call([call for calls in self._passes for call in calls], node, earlier)
        return _taken(call, self._passes) if call else earlier[-1] if earlier else None


def _check_needs_no_log(latest: Pass) -> None:
    """Compiled autograd runs no nodes, so nothing tells which call is being repeated."""
    then, now = latest.frame, local.thread.frame
    if latest.scales is not None or (then.policy, then.enabled) != (now.policy, now.enabled):
        raise RuntimeError(NO_NODES)


def _taken(call: _Call, lists: list[list[_Call]]) -> _Call:
    """A reentrant call passes to its node. The others stay for as long as their segment lives."""
    if call.segment is None:
        next(calls for calls in lists if call in calls).remove(call)
    return call


def _alike(a: Frame, b: Frame) -> bool:
    return a.region is b.region and (a.policy, a.enabled) == (b.policy, b.enabled)
