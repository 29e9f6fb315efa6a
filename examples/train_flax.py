#!/usr/bin/env python3
"""Train a byte-level Llama with Flax in bf16 and in FP8, from the same weights on the same batches.

Stop it with Ctrl-C at any time: the same command resumes it, and a larger --steps extends it.
It runs on JAX's default device; JAX_PLATFORMS=cpu chooses the CPU.
"""

from __future__ import annotations

import argparse
import os
import sys

import jax
from flax_training import OrbaxCheckpoints, Run
from llama_checkpoint import Checkpoints
from llama_command import (
    RECIPES,
    check_arguments,
    describe,
    exit_status,
    make_job,
    make_parser,
    open_checkpoints,
)
from llama_report import report
from llama_runs import Job, Result, Stopped

import transformer_engine.jax as te


def make_reproducible() -> None:
    """XLA would pick GPU kernels by timing them, and some attention kernels sum in any order."""
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")


def finish(job: Job, checkpoints: Checkpoints) -> Result:
    """Train one run to its end, from wherever its checkpoints left it."""
    name = checkpoints.name
    run = Run(job, RECIPES[name]() if name in RECIPES else None, checkpoints)
    run.train()
    return run.result()


def compare(args: argparse.Namespace) -> None:
    job, device = make_job(args), jax.devices()[0]
    hardware = "the CPU" if device.platform == "cpu" else device.device_kind
    _, why_no_fp8 = te.quantize.is_fp8_available()
    runs = open_checkpoints(OrbaxCheckpoints, job, args, device.platform, why_no_fp8)
    describe(job, args.size, hardware)
    try:
        results = [finish(job, checkpoints) for checkpoints in runs]
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise Stopped(f"--size {args.size} does not fit; try a smaller one") from None
    report(results, job, args.out / args.size, hardware, {})


def main(argv: list[str] | None = None) -> int:
    parser = make_parser(__doc__, "runs/flax")
    args = parser.parse_args(argv)
    check_arguments(parser, args, on_cpu=jax.default_backend() == "cpu")
    return exit_status("train_flax", lambda: compare(args))


if __name__ == "__main__":
    make_reproducible()
    sys.exit(main())
