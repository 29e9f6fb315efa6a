"""What an operation or a `Sequential` remembers between calls. A copy starts afresh."""

from __future__ import annotations

from typing import Any

from .._scaling import region, replay


class Memory:
    def __init__(self) -> None:
        self.spans: dict[Any, Any] = {}  # what the registered fusions made of its operations
        self.policy: Any = None  # of its latest pass in Python, which `quantizers` follow
        self.quantizers: dict[str, list[Any]] | None = None
        self.answers: dict[Any, Any] = {}  # the quantizers of recent custom recipes
        self._log = replay.CallLog()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

    def frame(self) -> region.Frame:
        """The autocast that this call follows. A recomputation gets that of its first pass."""
        return self._log.frame_for(region.local.thread.frame)
