"""The flash kernels as ops that write to their operands: direct, or traced by `torch.compile`."""

from __future__ import annotations

import functools
import importlib
import os
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..library import register
from ..memory import PLAIN_TYPES

FEW_QUERIES = 16  # in each sequence, as in decoding


class Problem(NamedTuple):
    """What both passes read. `tiles.Side` and `scores.Rule` say what the fields mean."""

    q: Tensor  # in `layout`, as are the results
    k: Tensor  # likewise, or [pages, page size, heads, size]
    v: Tensor
    query_spans: Tensor | None
    key_spans: Tensor | None
    query_order: Tensor | None
    key_order: Tensor | None
    pages: Tensor | None
    bias: Tensor | None  # these three have four dimensions, and broadcast to the scores
    slopes: Tensor | None
    hidden: Tensor | None
    seeds: Tensor | None
    layout: str  # "bshd", "sbhd" or "thd"
    longest: int  # of the queries; a speed hint
    left: int  # -1 is no limit
    right: int
    bottom_right: bool
    scale: float
    softcap: float
    bias_first: bool
    dropout: float
    shifts: Tensor | None = None

    @property
    def threshold(self) -> int:
        return round(self.dropout * (1 << 24))

    @property
    def gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def sequences(self) -> int:
        if self.layout == "thd" and self.query_spans is not None:
            return self.query_spans.shape[0]
        return self.q.shape[1 if self.layout == "sbhd" else 0]


_TYPES = {"Tensor": "Tensor", "Tensor | None": "Tensor?", "int": "SymInt"}
_PROBLEM = ", ".join(
    f"{_TYPES.get(kind.__forward_arg__, kind.__forward_arg__)} {name}"
    for name, kind in Problem.__annotations__.items()
)
_SCHEMAS = {
    "spans": "Tensor(a!) spans, Tensor(b!) out, Tensor offsets, Tensor? starts, SymInt tokens, "
    "SymInt longest",
    "order": "Tensor(a!) order, Tensor padding",
    "forward": "Tensor(a!) out, Tensor(b!) log_sums, Tensor(c!)? peaks, Tensor(d!)? largest, "
    f"Tensor? sinks, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, {_PROBLEM}",
    "backward": "Tensor(a!) dq, Tensor(b!)? dk, Tensor(c!)? dv, Tensor(d!)? dbias, "
    "Tensor(e!)? query_sums, Tensor(f!)? key_sums, Tensor(g!) deltas, Tensor dout, Tensor out, "
    f"Tensor log_sums, Tensor? peaks, bool deterministic, {_PROBLEM}",
}


@functools.cache
def _launcher() -> Any:
    """Importing Triton takes a while, and it may be absent."""
    return importlib.import_module(f"{__package__}.launch")


def _needs_a_gpu(device: torch.device) -> bool:
    """Known without importing Triton."""
    return device.type != "cuda" and os.getenv("TRITON_INTERPRET") != "1"


def why_absent(device: torch.device) -> str:
    """Why the kernels cannot run on a device; empty if they can."""
    if _needs_a_gpu(device):
        return "it needs a GPU, or the CPU with TRITON_INTERPRET=1"
    return _why_not_loaded(device)


@functools.cache
def _why_not_loaded(device: torch.device) -> str:
    try:
        return str(_launcher().why_not_ready(device))
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except ValueError as error:  # a card that the table lacks can still use PyTorch's attention
        return str(error)


def _run(name: str, *operands: Any) -> None:
    _launcher().run(name, operands)


_direct = types.SimpleNamespace(**{name: functools.partial(_run, name) for name in _SCHEMAS})
_traced = types.ModuleType(f"{__name__}.traced")
vars(_traced).update(
    {name: register(f"flash_{name}", _SCHEMAS[name], run) for name, run in vars(_direct).items()}
)


def flash_ops(tensor: Tensor) -> Any:
    traced = torch.compiler.is_compiling() or type(tensor) not in PLAIN_TYPES or tensor.is_meta
    return _traced if traced else _direct
