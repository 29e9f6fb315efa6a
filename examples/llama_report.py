"""Finished runs side by side: a table, samples, a plot and a JSON summary."""

from __future__ import annotations

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from llama_runs import Job, Result
from matplotlib.figure import Figure


def report(
    results: list[Result], job: Job, folder: Path, hardware: str, backends: dict[str, Any]
) -> None:
    """Print the comparison, and write it to `folder`, which is named after the model's size."""
    print_comparison(results)
    if hardware == "the CPU":
        print("The CPU emulates FP8: the losses are FP8's, the speed and memory are not a GPU's.")
    if backends:
        print("\nBack ends that ran:")
    for kind, names in backends.items():
        print(f"  {kind}: {', '.join(names)}")
    facts = {
        "size": folder.name,
        "steps": job.steps,
        "seed": job.seed,
        "text": job.corpus.name,
        "hardware": hardware,
        "backends": backends,
    }
    write_plot(results, f"{folder.name} Llama on {hardware}", folder / "loss.png")
    write_summary(results, facts, folder / "summary.json")
    print(f"\nWrote {folder / 'loss.png'} and {folder / 'summary.json'}")


def print_comparison(results: list[Result]) -> None:
    """Print each run's sample, then the table. The first run is the baseline."""
    for result in results:
        print(f"\nSample from the {result.name} model:")
        print(textwrap.indent(result.sample, "  | ", lambda _: True))
    base = results[0]
    rows = {
        "": [each.name for each in results],
        "held-out loss (nats/byte)": [f"{each.held_out_loss:.4f}" for each in results],
        f"  against {base.name}": [
            f"{each.held_out_loss / base.held_out_loss - 1:+.2%}" if base.held_out_loss else "-"
            for each in results
        ],
        "tokens per second": [f"{each.tokens_per_second:,.0f}" for each in results],
        "peak tensor memory (MiB)": [f"{each.peak_bytes / 2**20:,.1f}" for each in results],
    }
    print()
    for label, cells in rows.items():
        print(f"{label:26}" + "".join(f"{cell:>11}" for cell in cells))


def write_plot(results: list[Result], title: str, path: Path) -> None:
    """Draw the training loss, with a dot for the held-out loss at the end."""
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for result in results:
        steps = len(result.losses)
        width = max(1, steps // 50)
        mean = np.convolve(result.losses, np.full(width, 1 / width), mode="valid")
        label = f"{result.name} (held out: {result.held_out_loss:.3f})"
        (line,) = axes.plot(np.arange(width, steps + 1), mean, label=label, linewidth=1.2)
        axes.plot(steps, result.held_out_loss, "o", color=line.get_color())
    axes.set(title=title, xlabel="step", ylabel="training loss (nats per byte, running mean)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def write_summary(results: list[Result], facts: dict[str, Any], path: Path) -> None:
    """Write `facts`, and under "runs" each result by its name."""
    runs = {result.name: asdict(result) for result in results}
    path.write_text(json.dumps({**facts, "runs": runs}, indent=1) + "\n")
