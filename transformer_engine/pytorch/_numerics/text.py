"""A report as a table for a terminal, and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from .records import MEASURES, TensorNumerics

COLUMNS = ("layer", "tensor", "format", *MEASURES)
NOT_SEEN = "did not run, or ran compiled or in a captured graph"


def printable(name: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def share(value: float) -> str:
    if math.isnan(value):
        return "-"
    return "<0.01%" if 0 < value < 1e-4 else f"{value:.2%}" if value else "0"


def magnitude(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.3g}"


def cells(t: TensorNumerics) -> list[str]:
    """Under `COLUMNS`."""
    shares = map(share, (t.clipped, t.flushed, t.error))
    return [printable(t.layer), t._label, printable(t.format), magnitude(t.amax), *shares]


def verdict(worst: TensorNumerics) -> str:
    """A sentence on the worst tensor of all."""
    where = f"the {worst._label} of {printable(worst.layer)}"
    if worst.first_nonfinite is not None:
        kind = "NaN" if math.isnan(worst.amax) else "infinity"
        return f"The first {kind} was in {where}, in its call {worst.first_nonfinite} (from 0)."
    if not worst._loss:
        return "No cast changed a value: the layers ran outside autocast, or on exact values."
    measure = next(name for name in MEASURES[1:] if getattr(worst, name) == worst._loss)
    call = worst.history[measure].index(worst._loss)
    loss = f"{share(worst._loss)} {measure}"
    return f"The worst cast, with {loss}, was that of {where}, in its call {call} (from 0)."


def summary(ranking: Sequence[TensorNumerics], count: int, unseen: Sequence[str]) -> str:
    lines = ["Numerics: nothing was recorded."]
    if ranking:
        shown = ranking[:count]
        rows = [list(COLUMNS), *map(cells, shown)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [f"Numerics: the worst {len(shown)} of {len(ranking)} layers."]
        for row in rows:
            parts = (f"{c:{'<' if i < 3 else '>'}{w}}" for i, (c, w) in enumerate(zip(row, widths)))
            lines.append("  " + "  ".join(parts))
        lines.append(verdict(ranking[0]))
    if unseen:
        names = ", ".join(map(printable, unseen[:3])) + ", ..." * (len(unseen) > 3)
        lines.append(f"{len(unseen)} of the layers {NOT_SEEN}: {names}")
    return "\n".join(lines)


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity. Python's `float` and JavaScript's `Number` read these words."""
    return float(f"{value:.9g}") if math.isfinite(value) else json.dumps(value)


def as_json(
    tensors: Sequence[TensorNumerics], ranking: Sequence[TensorNumerics], unseen: Sequence[str]
) -> str:
    fields = ("layer", "tensor", "columnwise", "format", "first_nonfinite")
    entries = [
        {name: getattr(tensor, name) for name in fields}
        | {name: _number(getattr(tensor, name)) for name in MEASURES}
        | {"history": {name: list(map(_number, tensor.history[name])) for name in MEASURES}}
        for tensor in tensors
    ]
    worst = [tensor.layer for tensor in ranking]
    whole = {"format_version": 1, "worst": worst, "unseen": unseen, "tensors": entries}
    return json.dumps(whole, allow_nan=False) + "\n"
