"""Which autocast was in force when, by autograd's sequence numbers.

An eager module that is recomputed looks up its own log. Compiled code runs no Python of ours before
its guards choose a graph, so the guards read `recomputed_setting`, which each access computes.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

import torch

from .._tracing import under_compiled_autograd

NO_NODES = (
    "Under compiled autograd, a checkpoint cannot restore a module's autocast or delayed scales. "
    "Turn it off, or use te.checkpoint with another recipe."
)

_local = threading.local()


class _Timeline(collections.deque[tuple[int, Any]]):
    """One thread's changes. Each thread numbers its own nodes."""

    def setting_at(self, number: int) -> Any:
        return next((setting for since, setting in reversed(list(self)) if since <= number), None)


_timelines: weakref.WeakValueDictionary[int, _Timeline] = weakref.WeakValueDictionary()


def note(frame: Any) -> None:
    """From now on this frame is in force. Only its setting is kept, and so no module's state."""
    try:
        changes = _local.changes
    except AttributeError:
        changes = _local.changes = _timelines[threading.get_ident()] = _Timeline(maxlen=1 << 14)
    group = frame.group or frame.offered_group
    setting = frame.policy and (frame.policy, frame.enabled, frame.calibrating, group)
    changes.append((torch.autograd._get_sequence_nr(), setting))


def _setting_of(number: int) -> Any:
    if hasattr(_local, "changes"):
        return _local.changes.setting_at(number)
    # A GPU's backward pass runs on a thread of its own, which cannot tell whose node this is.
    settings = {changes.setting_at(number) for changes in list(_timelines.values())} - {None}
    if len(settings) > 1:
        raise RuntimeError(
            "A compiled module is being recomputed while several threads train under different "
            "recipes. Put the checkpoint inside the compiled function, or the autocast inside both."
        )
    return settings.pop() if settings else None


def _has_seen_fp8() -> bool:
    return any(setting for changes in list(_timelines.values()) for _, setting in list(changes))


def __getattr__(name: str) -> Any:
    if name != "recomputed_setting":
        raise AttributeError(name)
    node: Any = torch._C._current_autograd_node()
    if node is None:
        if under_compiled_autograd() and _has_seen_fp8():
            raise RuntimeError(NO_NODES)
        return None
    if __name__ not in node.metadata:
        node.metadata[__name__] = _setting_of(node._sequence_nr())
    return node.metadata[__name__]
