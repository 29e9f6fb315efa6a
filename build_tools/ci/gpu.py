"""One leg of the GPU matrix. It fails unless PyTorch and JAX both see the cards.

Usage: python -m build_tools.ci.gpu ARCH CARDS [LEVEL]. Without a level it only looks for the cards.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys

from .. import machine
from ..tables import KNOWN
from .jobs import run_all

# Each prints the architecture of every card that it can compute on.
PROBES = {
    "PyTorch": """
import torch
for index in range(torch.cuda.device_count() if torch.version.hip else 0):
    torch.ones(1, device=f"cuda:{index}").item()
    print(torch.cuda.get_device_properties(index).gcnArchName)
""",
    "JAX": """
import jax
for card in jax.devices():
    if card.platform != "cpu":
        jax.device_put(1, card).block_until_ready()
        print(card.compute_capability)
""",
}
# ROCm's images name every architecture in these, and the build would follow them.
TARGET_LISTS = ("PYTORCH_ROCM_ARCH", "GPU_ARCHS")


def lacking(framework: str, arch: str, cards: int) -> str:
    """Why a framework cannot serve the leg; empty if it can."""
    probe = subprocess.run(
        [sys.executable, "-c", PROBES[framework]], capture_output=True, text=True, timeout=600
    )
    if probe.returncode:
        last = (probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"])[-1]
        return f"{framework} cannot use the cards: {last}"
    seen = probe.stdout.split()
    if len(seen) < cards or any(name.partition(":")[0] != arch for name in seen):
        drivers = ", ".join(machine.amd_cards()) or "none"
        return (
            f"{framework} sees {', '.join(seen) or 'no GPU'}, expected {cards} or more of {arch}. "
            f"The driver reports: {drivers}."
        )
    return ""


def commands(cards: int, level: int) -> dict[str, list[str]]:
    """The selftest takes the last card, which with several is not the current device."""
    selftest = ["-m", "transformer_engine", "selftest", f"--device=cuda:{cards - 1}"]
    make = ["make", "test", f"LEVEL={level}", "ARGS="]  # or pytest would inherit the leg's
    return {
        f"make test LEVEL={level}": ["build_tools/with-rocm.sh", *make],
        "selftest": [sys.executable, *selftest, "--output=build/selftest.txt"],
    }


def run(command: list[str]) -> None:
    variables = {name: value for name, value in os.environ.items() if name not in TARGET_LISTS}
    subprocess.run(command, env=variables, check=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", choices=[a.name for a in KNOWN.values() if a.platform == "hip"])
    parser.add_argument("cards", type=int, choices=range(1, 9))
    parser.add_argument("level", type=int, choices=(1, 2, 3), nargs="?")
    args = parser.parse_args(argv)
    if reasons := [why for name in PROBES if (why := lacking(name, args.arch, args.cards))]:
        print(*reasons, sep="\n", file=sys.stderr)
        return 1
    if args.level is None:
        return 0
    listed = commands(args.cards, args.level).items()
    return run_all({name: functools.partial(run, command) for name, command in listed})


if __name__ == "__main__":
    sys.exit(main())
