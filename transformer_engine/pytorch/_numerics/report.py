"""The context manager."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._convert.fusion import Fused
from .._core import plan as planning
from ..module._base import GemmModule
from . import page, text
from .probe import Probe
from .records import Key, Records, TensorNumerics, worst_layers
from .watch import watched

_lock = threading.Lock()
_open: list[NumericsReport] = []


class NumericsReport:
    """Records what quantization does to the input, the weight and the output's gradient of each
    matrix product in `model`. Put the forward and the backward pass inside.

    It measures the casts that training uses, and changes no result. Compiled code and replayed
    graphs are not recorded. Entering it again adds to what it has.

    On leaving, also by an exception, it prints the `worst` layers (0 for silence). With a `path`,
    it writes `path.json` and `path.html`; on one of several ranks, `path.rankN.json` and so on.
    """

    def __init__(
        self, model: torch.nn.Module, path: str | os.PathLike[str] | None = None, worst: int = 10
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module.")
        if type(worst) is not int or worst < 0:
            raise ValueError(f"worst is {worst!r}, expected a number of layers, or 0.")
        self._model, self._stem, self._count = model, _stem_of(path), worst
        self._names: dict[Any, str] = {}
        self._seen: set[Any] = set()
        self._records = Records()

    def __enter__(self) -> NumericsReport:
        names = {m: name for name, m in self._model.named_modules() if isinstance(m, GemmModule)}
        if not names:
            raise ValueError("model has no linear layer of this library. Call convert(model).")
        if self._stem is not None:  # fail now, and not after the run
            self._stem.parent.mkdir(parents=True, exist_ok=True)
        with _lock:
            if any(names.keys() & other._names.keys() for other in _open):
                raise RuntimeError("A NumericsReport is recording these layers already.")
            self._names = names
            _open.append(self)
            planning.observers += (self._observe,)
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _open.remove(self)
            planning.observers = tuple(o for o in planning.observers if o != self._observe)
        if self._stem is not None:
            self.write_json(f"{self._stem}.json")
            self.write_html(f"{self._stem}.html")
        if self._count:
            print(self)

    def _observe(self, plan: planning.Plan, owners: Sequence[Any]) -> planning.Plan:
        device = plan.setting.device.type
        if not any(owner in self._names for owner in owners) or device == "meta":
            return plan
        if device == "cuda" and torch.cuda.is_current_stream_capturing():
            return plan
        self._seen.update(owners)
        each = list(owners) * len(plan.gemms) if len(owners) == 1 else owners
        return watched(plan, [self._probe(*pair) for pair in zip(each, plan.gemms)])

    def _probe(self, owner: Any, gemm: Any) -> Probe | None:
        if owner not in self._names:
            return None
        name = self._names[owner]
        name = name.rpartition(".")[0] if isinstance(owner, Fused) else name
        parts = filter(None, (name, gemm.stage.prefix[:-1]))
        return Probe(".".join(parts) or type(owner).__name__, self._record)

    def _record(self, key: Key, numbers: torch.Tensor) -> None:
        if self in _open:
            self._records.add(key, numbers)

    @property
    def tensors(self) -> list[TensorNumerics]:
        """All that was recorded, by layer in the order in which they first ran."""
        return self._records.tensors()

    @property
    def worst(self) -> list[TensorNumerics]:
        """Each layer's worst tensor. First come those with an infinity or a NaN, the earliest
        ahead; then the others, by the largest of `clipped`, `flushed` and `error`."""
        return worst_layers(self.tensors)

    @property
    def unseen(self) -> list[str]:
        """The layers that did not run, or that ran compiled or in a captured graph."""
        seen = {name for module, name in self._names.items() if module in self._seen}
        for fused in (m for m in self._seen if isinstance(m, Fused) and m in self._names):
            parent = self._names[fused].removesuffix("fused")
            seen |= {parent + name for names in fused.layer_names for name in names}
        rest = ((m, name) for m, name in self._names.items() if name not in seen)
        return [name or type(m).__name__ for m, name in rest if not isinstance(m, Fused)]

    def __str__(self) -> str:
        return text.summary(self.worst, self._count or 10, self.unseen)

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """With every call's numbers. Those that JSON lacks are the strings "NaN" and "Infinity"."""
        Path(path).write_text(text.as_json(self.tensors, self.worst, self.unseen), "utf-8")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One page with tables and plots, which loads nothing else."""
        Path(path).write_text(page.render(self.tensors, self.worst, self.unseen), "utf-8")


def _stem_of(path: Any) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}, expected a file name or None.")
    stem = Path(path).expanduser().absolute()
    if stem.is_dir() or os.fspath(path).endswith("/"):
        raise ValueError(
            f"path is the folder {str(path)!r}, expected a name such as 'out/numerics'."
        )
    stem = stem.with_suffix("") if stem.suffix in (".json", ".html") else stem
    distributed = torch.distributed
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        return Path(f"{stem}.rank{distributed.get_rank()}")
    return stem
