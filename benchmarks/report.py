"""The results: their file, the verdict on each target, the table and the chart."""

from __future__ import annotations

import json
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rows import LIMITS, Target, all_rows

Cell = dict[str, Any]
PROBLEMS = ("wrong", "failed", "skipped")
METRICS = {"us": "µs", "held_mib": "MiB held", "peak_mib": "MiB at peak"}
COLUMNS = {  # of a cell's figures
    "us": ("µs", ",.0f"),
    "tokens_per_s": ("Tokens/s", ",.0f"),
    "tb_per_s": ("TB/s", ".2f"),
    "tflop_per_s": ("TFLOP/s", ",.0f"),
    "share": ("Of the limit", ".0%"),
    "held_mib": ("MiB held", ",.0f"),
    "peak_mib": ("Peak MiB", ",.0f"),
    "peak_mib_10x": ("… at 10× the length", ",.0f"),
    "error": ("Error", ".2%"),
}


def problem_of(cell: Cell) -> str:
    return next((f"{kind}: {cell[kind]}" for kind in PROBLEMS if kind in cell), "")


def is_measured(cell: Cell) -> bool:
    return not problem_of(cell)


def label(row: str, contender: str) -> str:
    return row if contender == "ours" else f"{row}, {contender.removeprefix('ours ')}"


def line(row: str, contender: str, cell: Cell) -> str:
    rate = f"{cell['tb_per_s']:7.2f} TB/s" if "tb_per_s" in cell else ""
    return f"{label(row, contender):50} " + (problem_of(cell) or f"{cell['us']:9.0f} us{rate}")


def judge(target: Target, cells: dict[str, Cell]) -> dict[str, Any]:
    """Only checked figures count, and a ratio needs both of its figures from one sitting."""
    ours, metric, bound = cells[target.ours], target.metric, target.bound
    verdict = {**target._asdict(), "value": None, "peer": None, "met": None}
    if not is_measured(ours):
        return verdict | {"note": problem_of(ours).partition(":")[0]}
    present = [x for x in target.peers if cells.get(x, {}).get("sitting") == ours["sitting"]]
    peers = {x: cells[x][metric] for x in present if is_measured(cells[x])}
    missing = ", ".join(x for x in target.peers if x not in peers)
    verdict["note"] = missing and f"no figure for {missing} in this sitting"
    if target.peers and not peers:
        return verdict
    peer = min(peers, key=peers.__getitem__, default=None)
    value = ours[metric] / (peers[peer] if peer else 1)
    value = 1 / value if target.speed else value
    met = None if bound is None else value >= bound if target.speed else value <= bound
    return verdict | {"value": value, "peer": peer, "met": met}


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(x.replace('|', '/') for x in each)} |\n" for each in lines)


class Results:
    def __init__(self, path: Path | None, tiny: bool) -> None:
        self.path, self.tiny = path, tiny
        self.data: dict[str, Any] = {"tiny": tiny, "sittings": [], "rows": {}, "targets": []}
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.suffix != ".json":
                    raise ValueError("its name must end in .json")
                found = json.loads(path.read_text()) if path.exists() else self.data
                if not isinstance(found, dict) or found.keys() != self.data.keys():
                    raise ValueError("it is not a file of results")
                if found["tiny"] != tiny:
                    raise ValueError(f"it was made with{'out' * tiny} --tiny")
                self.data = found
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot add to {path}: {error}. Give another --out.")
        self.number = len(self.data["sittings"])
        self.sitting: Cell = {"started": f"{datetime.now(timezone.utc):%F %R} UTC", "limits": {}}

    def has(self, row: str, contenders: list[str]) -> bool:
        cells = self.data["rows"].get(row, {})
        return cells.keys() >= set(contenders) and any("skipped" not in c for c in cells.values())

    def add(self, row: str, cells: dict[str, Cell], processes: dict[str, Cell]) -> None:
        """Gives the cells their rates, and writes the JSON and the table."""
        self.data["sittings"][self.number :] = [self.sitting]
        self.sitting["processes"], limits = processes, self.sitting["limits"]
        kept = self.data["rows"].setdefault(row, {})
        for contender, cell in cells.items():
            rates = {kind: n / cell["us"] * 1e6 for kind, n in cell.get("work", {}).items()}
            if row in LIMITS:
                limits |= rates
            if tokens := rates.pop("tokens", 0):
                cell["tokens_per_s"] = tokens
            if rates:
                cell["tb_per_s" if "bytes" in rates else "tflop_per_s"] = sum(rates.values()) / 1e12
            if rates and rates.keys() <= limits.keys() and not row.startswith("CPU"):
                cell["share"] = sum(rate / limits[kind] for kind, rate in rates.items())
            if "skipped" not in cell or "us" not in kept.get(contender, {}):
                kept[contender] = {**cell, "sitting": self.number}
        self.data["targets"] = [
            {"row": each.name, **judge(target, self.data["rows"][each.name])}
            for each in all_rows(self.tiny)
            for target in each.targets
            if target.ours in self.data["rows"].get(each.name, {})
        ]
        if self.path:
            texts = {".json": json.dumps(self.data, indent=1) + "\n", ".md": self.markdown()}
            for suffix, text in texts.items():  # a run that is killed leaves whole files
                self.path.with_suffix(".partial").write_text(text, encoding="utf-8")
                self.path.with_suffix(".partial").replace(self.path.with_suffix(suffix))

    def title(self) -> str:
        processes = [p for each in self.data["sittings"] for p in each["processes"].values()]
        cards = sorted({p["device"].split(" with ")[0] for p in processes if p.get("gpu")})
        return (", ".join(cards) or "CPU") + ": tiny sizes, whose figures mean nothing" * self.tiny

    def markdown(self) -> str:
        targets, figures, sittings = [], [], []
        for t in self.data["targets"]:
            peers, unit = t["peer"] or " or ".join(t["peers"]), METRICS[t["metric"]]
            what = (
                f"speed against {peers}"
                if t["speed"]
                else f"{unit} over {peers}"
                if peers
                else unit
            )
            form = "{:.2f}×" if peers else "{:,.0f}"
            value = "" if t["value"] is None else form.format(t["value"])
            bound = "" if t["bound"] is None else "≤≥"[t["speed"]] + " " + form.format(t["bound"])
            met = {True: "yes", False: "**no**", None: ""}[t["met"]]
            targets.append([label(t["row"], t["ours"]), what, value, bound, met, t["note"]])
        for row, cells in self.data["rows"].items():
            for who, cell in cells.items():
                found = [format(cell[k], f) if k in cell else "" for k, (_, f) in COLUMNS.items()]
                figures.append([row, who, *found, str(cell["sitting"]), problem_of(cell)])
        for number, each in enumerate(self.data["sittings"]):
            for name, facts in each["processes"].items():
                about = problem_of(facts) or "{device}; {versions}; engine {engine}".format(**facts)
                sittings.append([str(number), each["started"], name, about])
        columns = ["Row", "Who", *(name for name, _ in COLUMNS.values()), "Sitting", "Problem"]
        parts = {
            "Targets": table(["Row", "Figure", "Measured", "Target", "Met", "Note"], targets),
            "Figures": table(columns, figures),
            "Sittings": table(["Sitting", "Started", "Process", "On"], sittings),
        }
        return f"# {self.title()}\n" + "".join(f"\n## {k}\n\n{v}" for k, v in parts.items())

    def conclude(self) -> None:
        if self.path and self.data["rows"]:
            met = [target["met"] for target in self.data["targets"] if target["bound"] is not None]
            counts = f"{met.count(True)} met, {met.count(False)} missed, {met.count(None)} open"
            print(f"Targets: {counts}. See {self.path.with_suffix('.md')}")
            try:
                from chart import draw
            except ModuleNotFoundError as error:
                return print(f"No chart without {error.name}. With it, --resume draws one.")
            draw(self.data["targets"], self.title(), self.path.with_suffix(".png"))
