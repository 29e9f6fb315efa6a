"""Plots as SVG, whose labels are text. Colours come from the page's style sheet."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from html import escape

from .records import TENSORS, TensorNumerics, largest
from .text import magnitude, printable, share

_WIDTH, _HEIGHT = 560, 238
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 550, 34, 204
_LEAST_SHARE = 1e-6
_MOST_POINTS = 60
_LONGEST_LABEL = 37  # characters, which fit beside any dot on a phone


def _decades(values: Sequence[float], is_share: bool) -> tuple[int, int]:
    logs = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
    high = max(math.ceil(max(logs)), 0 if is_share else -99)
    low = max(math.floor(min(logs)), round(math.log10(_LEAST_SHARE)) if is_share else -99)
    return min(low, high - 2), high


def _text(x: float, y: float, anchor: str, words: str, kind: str = "tick") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text class="{kind}" {place}>{escape(words)}</text>'


def _grid(low: int, high: int, height_of: Callable[[float], float], is_share: bool) -> list[str]:
    ticks = [10.0**decade for decade in range(high, low - 1, -math.ceil((high - low) / 6))]
    parts = []
    for tick in [*ticks, 0.0]:
        y, label = height_of(tick), f"{100 * tick:g}%" if is_share and tick else magnitude(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 6, y + 4, "end", label))
    return parts


def _label(x: float, y: float, name: str) -> str:
    side = "start" if x < _WIDTH / 3 else "end" if x > 2 * _WIDTH / 3 else "middle"
    short = name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
    ring = f'<circle class="ring" cx="{x:.1f}" cy="{y:.1f}" r="5.5"/>'
    return ring + _text(x, y - 10, side, short, "name")


def by_layer(tensors: Sequence[TensorNumerics], measure: str) -> str:
    """A dot for each tensor, on a logarithmic axis with a floor for zero. The top one is named."""
    dots = [(tensor, largest(tensor.history[measure])) for tensor in tensors]
    dots, is_share = [dot for dot in dots if not math.isnan(dot[1])], measure != "amax"
    values = [value for _, value in dots]
    dots += [(t, t.amax) for t in tensors if t.first_nonfinite is not None and not is_share]
    places = {layer: i for i, layer in enumerate(dict.fromkeys(t.layer for t in tensors))}
    low, high = _decades(values, is_share)

    def height_of(value: float) -> float:
        if value == 0 or not math.isfinite(value):
            return _BOTTOM if value == 0 else _TOP - 27
        return _TOP + (_BOTTOM - 18 - _TOP) * min((high - math.log10(value)) / (high - low), 1)

    parts, top = _grid(low, high, height_of, is_share), largest(values)
    if len(dots) > len(values):
        parts.append(_text(_LEFT - 6, height_of(math.inf) + 4, "end", "inf/NaN"))
    label = ""
    for tensor, value in dots:
        place = places[tensor.layer] + 0.3 + 0.2 * TENSORS.index(tensor.tensor)  # side by side
        x = _LEFT + (_RIGHT - _LEFT) * place / len(places)
        y, name = height_of(value), printable(tensor.layer)
        tip = escape(f"{name}, {tensor._label}: {share(value) if is_share else magnitude(value)}")
        kind = tensor.tensor if math.isfinite(value) else "nonfinite"
        dot = f'class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="{3.5 if len(places) < 60 else 2.2}"'
        parts.append(f"<circle {dot}><title>{tip}</title></circle>")
        if value == top > 0 and not label:
            label = _label(x, y, name)
    for x, anchor, words in ((_LEFT, "start", "first layer"), (_RIGHT, "end", "last layer")):
        parts.append(_text(x, _BOTTOM + 20, anchor, words))
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{measure} by layer"'
    return f"<svg {frame}>{''.join(parts)}{label}</svg>"


def over_calls(tensor: TensorNumerics, measure: str) -> str:
    """A small line. It is logarithmic, or a late peak would hide where growth began. It spans at
    least a factor of ten, so that noise looks flat, and a long history keeps its peaks."""
    values = tensor.history[measure]
    size = math.ceil(len(values) / _MOST_POINTS)
    runs = [values[start : start + size] for start in range(0, len(values), size)]
    logs = [math.log10(peak) for peak in map(largest, runs) if peak > 0] or [0.0]
    low, span, points, marks = min(logs), max(max(logs) - min(logs), 1), [], []
    for index, run in enumerate(runs * 2 if len(runs) == 1 else runs):
        x, peak = 3 + 94 * index / max(len(runs) - 1, 1), largest(run)
        if math.isfinite(peak):
            y = 18 - 15 * (math.log10(peak) - low) / span if peak else 21
            points.append(f"{x:.1f},{y:.1f}")
        if not all(map(math.isfinite, run)):
            marks.append(f'<circle class="nonfinite" cx="{x:.1f}" cy="3" r="2"/>')
    line = f'<polyline class="{tensor.tensor}" points="{" ".join(points)}"/>'
    return f'<svg class="spark" viewBox="0 0 100 22">{line}{"".join(marks)}</svg>'
