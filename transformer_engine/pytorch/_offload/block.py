"""Moving one storage to host memory and back. All of offloading's work with streams is here.

A block belongs to the *home* stream that saved it, and is copied on a *side* stream. Two rules
keep them apart: a copy begins after all that home has been given, and home waits for the copy
before it reads the memory or lets go of it. So the allocator can use released memory again at once,
which with `record_stream` it could not while the host runs ahead.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

LEAST_BYTES = 1 << 18  # less is not worth two transfers
_ALIGNMENT = 256  # views keep their addresses modulo this, and so the kernels that they get
_STAYS = "_te_stays_on_device"


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def keep_on_device(tensor: Tensor) -> None:
    setattr(tensor.untyped_storage(), _STAYS, True)


def _end_of(view: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride()))
    return (int(view.storage_offset()) + last + 1) * view.itemsize


class Block:
    """The saved views of one storage. Each step may come at any time, or not at all."""

    def __init__(self, home: Any) -> None:
        self.home = home
        self.views: list[Tensor] = []  # aliases of our own, which are emptied and filled again
        self._host: Tensor | None = None
        self._layouts: list[Any] = []  # of the views, while they are empty
        self._copy: Any = None  # the event and device memory of a copy that home has not waited for

    def __del__(self) -> None:
        if self._copy is not None:  # the autograd graph was dropped
            self._copy[1].record_stream(self._side)

    def start_offload(self, side: Any) -> None:
        storage = self.views[0].untyped_storage()
        if self._host is not None or hasattr(storage, _STAYS):
            return
        start = min(int(view.storage_offset()) * view.itemsize for view in self.views)
        start, end = start - start % _ALIGNMENT, max(map(_end_of, self.views))
        if end - start < LEAST_BYTES or end > storage.nbytes():  # its owner may have emptied it
            return
        self.wait()
        host = torch.empty(end - start, dtype=torch.uint8, device="cpu", pin_memory=True)
        memory = self._bytes(0).set_(storage)[start:end]
        self._side, self._span, self._original = side, (start, end), weakref.ref(storage)
        self._start_copy(host, memory, memory)
        self._host = host

    def release(self) -> None:
        if self._host is None or self._layouts:
            return
        self.wait()
        self._layouts = [(v.storage_offset(), v.shape, v.stride()) for v in self.views]
        for view in self.views:
            view.data = view.new_empty(0)

    def start_reload(self) -> None:
        if self._host is not None and self._layouts:
            storage, shift = self._original(), 0
            if storage is None or storage.nbytes() < self._span[1]:  # else someone has kept it
                with torch.cuda.stream(self.home):
                    memory = self._bytes(len(self._host))
                self._start_copy(memory, self._host, memory)
                storage, shift = memory.untyped_storage(), self._span[0]
            for view, (offset, *layout) in zip(self.views, self._layouts):
                start = offset - shift // view.itemsize
                view.data = view.new_empty(0).set_(storage, start, *layout)
        self._host, self._layouts = None, []  # PyTorch keeps pinned memory until its copies end

    def wait(self) -> None:
        if self._copy is not None:
            self.home.wait_event(self._copy[0])
            self._copy = None

    def _bytes(self, count: int) -> Tensor:
        return self.views[0].new_empty(count, dtype=torch.uint8)

    def _start_copy(self, target: Tensor, source: Tensor, memory: Tensor) -> None:
        self._side.wait_stream(self.home)
        with torch.cuda.stream(self._side):
            target.copy_(source, non_blocking=True)
        self._copy = (self._side.record_event(), memory)
