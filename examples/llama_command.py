"""The command line that the training examples share."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from corpus import TextError, load_corpus
from llama_checkpoint import CheckpointError, Checkpoints
from llama_runs import SIZES, Job, Stopped

from transformer_engine.common import recipe

RECIPES: dict[str, Callable[[], recipe.Recipe]] = {
    "delayed": recipe.DelayedScaling,
    "current": recipe.Float8CurrentScaling,
    "block": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
}
_PASSES_BEFORE_OVERFITTING = 10


def make_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "--recipe",
        nargs="+",
        choices=[*RECIPES, "all"],
        default=["delayed"],
        help="the FP8 recipes to compare with bf16 (default: delayed)",
    )
    add(
        "--size",
        choices=SIZES,
        help="default: tiny on the CPU, small on a GPU; only large has GEMMs long enough for FP8 "
        "to save time",
    )
    defaults = ", ".join(f"{size.steps} for {name}" for name, size in SIZES.items())
    add("--steps", type=int, help=f"default: {defaults}")
    add("--text", type=Path, metavar="FILE", help="in any encoding (default: Python's help topics)")
    add("--seed", type=int, default=0, help="for the weights, the batches and the sample")
    add("--out", type=Path, default=Path(out), help=f"results go in OUT/SIZE (default: {out})")
    add("--fresh", action="store_true", help="replace the checkpoints of these runs")
    return parser


def check_arguments(
    parser: argparse.ArgumentParser, args: argparse.Namespace, on_cpu: bool
) -> None:
    """Fill in the defaults that depend on the device."""
    args.size = args.size or ("tiny" if on_cpu else "small")
    args.steps = SIZES[args.size].steps if args.steps is None else args.steps
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, expected at least 1")
    if not 0 <= args.seed < 2**63:
        parser.error(f"--seed is {args.seed}, expected 0 to 2**63 - 1")


def make_job(args: argparse.Namespace) -> Job:
    size = SIZES[args.size]
    return Job(size, load_corpus(args.text, size.sequence), args.steps, args.seed)


def usable_recipes(names: list[str], why_no_fp8: str) -> list[str]:
    """The recipes asked for, or on a card without FP8 none, with the reason."""
    asked = list(RECIPES if "all" in names else dict.fromkeys(names))
    if why_no_fp8:
        print(f"Leaving out {', '.join(asked)}: {why_no_fp8}")
    return [] if why_no_fp8 else asked


def open_checkpoints(
    kind: type[Checkpoints], job: Job, args: argparse.Namespace, device: str, why_no_fp8: str
) -> list[Checkpoints]:
    """Check every run's files now, so that none is refused after another has trained."""
    settings = {
        **{key: value for key, value in asdict(job.size).items() if key != "steps"},
        "the text's hash": job.corpus.digest,
        "--seed": job.seed,
        "--device": device,
    }
    folder, names = args.out / args.size, ["bf16", *usable_recipes(args.recipe, why_no_fp8)]
    folder.mkdir(parents=True, exist_ok=True)
    runs = [kind(folder, name, {**settings, "--recipe": name}, job.steps) for name in names]
    for checkpoints in runs:
        if args.fresh:
            checkpoints.remove()
        checkpoints.load()
    return runs


def describe(job: Job, size_name: str, hardware: str) -> None:
    size, corpus = job.size, job.corpus
    passes = job.steps * size.batch * size.sequence / len(corpus.train)
    print(f"Model: {size_name} Llama, {size.layers} layers of width {size.hidden}, on {hardware}")
    print(
        f"Text:  {corpus.name}, {len(corpus.train):,} bytes and {corpus.held_out.size:,} held out"
    )
    print(f"Steps: {job.steps} of {size.batch} x {size.sequence} bytes, {passes:.1f} passes")
    if passes > _PASSES_BEFORE_OVERFITTING:
        print("So many passes overfit, which blurs the held-out loss. A longer --text helps.")
    sys.stdout.flush()


def exit_status(program: str, work: Callable[[], None]) -> int:
    """Run `work`, and report in one line the errors that a user can mend."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold what the terminal lacks
        sys.stdout.reconfigure(errors="replace")
    try:
        work()
    except (TextError, CheckpointError, Stopped, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
