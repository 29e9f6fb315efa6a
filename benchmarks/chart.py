"""A bar for each ratio of times, with a mark at its target."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

COLOURS = {True: ("#2a7fb8", "met"), False: ("#e0662b", "missed"), None: ("#a0a0a0", "no target")}


def draw(targets: list[dict[str, Any]], title: str, path: Path) -> None:
    bars = [t for t in targets if t["peer"] and t["metric"] == "us" and "10x" not in t["ours"]]
    figure = Figure(figsize=(10, 1.6 + 0.19 * len(bars)), dpi=110, layout="constrained")
    axes, names, ends = figure.subplots(), [], [0.5, 2.0]
    for place, t in enumerate(bars):
        speed, bound = (x and (x if t["speed"] else 1 / x) for x in (t["value"], t["bound"]))
        axes.barh(place, speed - 1, 0.7, left=1, color=COLOURS[t["met"]][0])
        axes.text(1.01, place, f"{speed:.2f}×", transform=axes.get_yaxis_transform(), va="center")
        axes.plot([bound] if bound else [], [place] if bound else [], "k|", markersize=11, mew=2)
        names.append(f"{t['row']}: {t['ours']} against {t['peer']}")
        ends += [speed, bound or 1]
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(bars)), names, fontsize=8)
    axes.set(xlim=(min(ends) / 1.1, max(ends) * 1.1), ylim=(len(bars), -1))
    axes.set_xlabel("the other's time over ours: right of 1× is faster")
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    key = [Patch(color=colour, label=name) for colour, name in COLOURS.values()]
    mark = Line2D([], [], color="k", marker="|", ls="", markersize=11, mew=2, label="target")
    figure.legend(handles=[*key, mark], loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title)
    figure.savefig(path)
