"""The numbers of a report, and their order from worst to best."""

from __future__ import annotations

import math
import threading
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

TENSORS = INPUT, WEIGHT, GRADIENT = "input", "weight", "gradient"
MEASURES = ("amax", "clipped", "flushed", "error")

_MOST_PENDING = 4096


class Key(NamedTuple):
    layer: str
    tensor: str
    columnwise: bool
    format: str


def largest(values: Iterable[float]) -> float:
    """Of those that are finite. NaN if none is."""
    return max(filter(math.isfinite, values), default=math.nan)


@dataclass
class TensorNumerics:
    """One tensor of one GEMM. `history` has each measure for each call.

    `tensor` is "input", "weight" or "gradient" (of the output). `columnwise` marks the second cast
    that block scaling makes for the backward pass. A measure that is unknown is NaN.
    """

    layer: str
    tensor: str
    columnwise: bool
    format: str
    history: dict[str, Sequence[float]] = field(repr=False)
    first_nonfinite: int | None = None  # the first call in which it held an infinity or a NaN
    _when: float = field(default=math.inf, repr=False)  # that was, among all the tensors' calls

    @property
    def amax(self) -> float:
        """The largest magnitude in any call, or the first amax that was not finite."""
        amaxes = self.history["amax"]
        return max(amaxes) if self.first_nonfinite is None else amaxes[self.first_nonfinite]

    @property
    def clipped(self) -> float:
        """The share of values beyond what their scale allows, in the worst call."""
        return largest(self.history["clipped"])

    @property
    def flushed(self) -> float:
        """The share of nonzero values that became zero, in the worst call."""
        return largest(self.history["flushed"])

    @property
    def error(self) -> float:
        """`norm(cast - tensor) / norm(tensor)`, in the worst call."""
        return largest(self.history["error"])

    @property
    def _loss(self) -> float:
        """An outlier can hide the error, by its size, but not the share that it flushes."""
        return largest((0.0, self.clipped, self.flushed, self.error))

    @property
    def _label(self) -> str:
        return self.tensor + " by columns" * self.columnwise


def worst_layers(tensors: Iterable[TensorNumerics]) -> list[TensorNumerics]:
    """The worst tensor of each layer. Infinities and NaNs spread, so the earliest come first."""
    by_layer: dict[str, TensorNumerics] = {}
    for each in sorted(tensors, key=lambda t: (t._when, -t._loss, -t.amax)):
        by_layer.setdefault(each.layer, each)
    return list(by_layer.values())


class Records:
    """Numbers wait on their device, so that the host seldom waits for it."""

    def __init__(self) -> None:
        self._tensors: dict[Key, TensorNumerics] = {}
        self._pending: list[tuple[Key, Tensor]] = []
        self._count, self._lock = 0, threading.Lock()

    def add(self, key: Key, numbers: Tensor) -> None:
        with self._lock:
            self._pending.append((key, numbers))
            if len(self._pending) >= _MOST_PENDING:
                self._fetch()

    def tensors(self) -> list[TensorNumerics]:
        """Layers come in the order in which they first ran."""
        with self._lock:
            self._fetch()
            tensors = list(self._tensors.values())
        order = {layer: i for i, layer in enumerate(dict.fromkeys(t.layer for t in tensors))}
        return sorted(
            tensors, key=lambda t: (order[t.layer], TENSORS.index(t.tensor), t.columnwise)
        )

    def _fetch(self) -> None:
        rows = {}
        for device in {numbers.device for _, numbers in self._pending}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # layers may have run on any stream
            own = [numbers for _, numbers in self._pending if numbers.device == device]
            rows[device] = iter(torch.stack(own).tolist())
        pending, self._pending = self._pending, []
        for key, numbers in pending:
            self._append(key, next(rows[numbers.device]))

    def _append(self, key: Key, row: list[float]) -> None:
        if key not in self._tensors:
            self._tensors[key] = TensorNumerics(*key, {name: array("f") for name in MEASURES})
        tensor, self._count = self._tensors[key], self._count + 1
        if tensor.first_nonfinite is None and not math.isfinite(row[0]):
            tensor.first_nonfinite, tensor._when = len(tensor.history["amax"]), self._count
        for name, value in zip(MEASURES, row):
            tensor.history[name].append(value)  # type: ignore[attr-defined]
