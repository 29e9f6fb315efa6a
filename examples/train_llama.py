#!/usr/bin/env python3
"""Train a byte-level Llama in bf16 and in FP8, from the same weights on the same batches.

Stop it with Ctrl-C at any time: the same command resumes it, and a larger --steps extends it.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys

import torch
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
from llama_training import Run, TorchCheckpoints

import transformer_engine.pytorch as te


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, "runs")
    parser.add_argument(
        "--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
    args = parser.parse_args(argv)
    args.device = args.device or _device("cuda" if torch.cuda.is_available() else "cpu")
    check_arguments(parser, args, on_cpu=args.device.type == "cpu")
    return args


def _device(text: str) -> torch.device:
    count = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if count else []), *(f"cuda:{i}" for i in range(count))]
    if text not in known:
        raise argparse.ArgumentTypeError(f"this machine has no {text!r}, only {', '.join(known)}")
    return torch.device("cuda:0" if text == "cuda" else text)


def make_reproducible(device: torch.device) -> None:
    """Some GPU attention kernels sum in an order that varies, so no two runs would agree."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def finish(job: Job, checkpoints: Checkpoints, device: torch.device) -> Result:
    """Train one run to its end, from wherever its checkpoints left it."""
    gc.collect()  # the last run's tensors must not count in this one's peak
    name = checkpoints.name
    run = Run(job, RECIPES[name]() if name in RECIPES else None, checkpoints, device)
    run.train()
    return run.result()


def compare(args: argparse.Namespace) -> None:
    job, device, on_cpu = make_job(args), args.device, args.device.type == "cpu"
    make_reproducible(device)
    if on_cpu and args.size == "tiny":
        # Its ops are short, so on a busy machine threads spend ten times as long waiting for each
        # other as working.
        torch.set_num_threads(1)
    hardware = "the CPU" if on_cpu else torch.cuda.get_device_name(device)
    why_no_fp8 = "" if on_cpu else te.quantization.check_fp8_support()[1]
    runs = open_checkpoints(TorchCheckpoints, job, args, device.type, why_no_fp8)
    describe(job, args.size, hardware)
    try:
        results = [finish(job, checkpoints, device) for checkpoints in runs]
    except torch.OutOfMemoryError:
        raise Stopped(f"--size {args.size} does not fit; try a smaller one") from None
    report(results, job, args.out / args.size, hardware, te.backends_used())


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    return exit_status("train_llama", lambda: compare(args))


if __name__ == "__main__":
    sys.exit(main())
