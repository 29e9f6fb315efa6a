"""What an operation or a `Sequential` remembers between calls. A copy starts afresh."""

from __future__ import annotations

from typing import Any

from .._scaling import region, replay


class Memory:
    def __init__(self) -> None:
        self.spans: dict[Any, Any] = {}  # what the registered fusions made of its operations
        self._log = replay.CallLog()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

    def frame(self) -> region.Frame:
        """The autocast that this call follows. A recomputation gets that of its first pass."""
        frame = region.local.thread.frame
        if region.in_backward():
            first = self._log.find()
            return frame if first is None or frame.recomputes else first.frame
        if replay.may_be_repeated():
            self._log.record(frame, None, False)
        return frame
