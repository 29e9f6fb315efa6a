"""`python -m transformer_engine info` and `selftest`. docs/diagnostics.md describes them."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Callable

from ._diagnostics import info, selftest
from .common import _arch


def _architecture(name: str) -> str:
    try:
        return _arch.find(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _number(kind: type, least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"it is {text}, expected {least} to {most}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m transformer_engine")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "show versions, cards, and each feature with the reason when it is off"
    add = commands.add_parser("info", help=about, description=about).add_argument
    add(
        "--arch", metavar="NAME", type=_architecture, help="such as gfx942; default: the first card"
    )
    add("--json", dest="as_json", action="store_true", help="print JSON, and nothing else")

    about = "check every kernel and back end against the reference, and write a report"
    add = commands.add_parser("selftest", help=about, description=about).add_argument
    add("--device", help="such as cuda:1, or cpu; default: the first card")
    add(
        "--only", dest="patterns", metavar="PATTERN", action="append", default=[],
        help="such as kernels/rope or 'attention/*/dropout-*'; may be repeated",
    )  # fmt: skip
    add("--output", metavar="FILE", help="for the report; default: a new temporary file")
    add("--seed", type=_number(int, 0, 2**32), default=0, help="of the operands; default: 0")
    add(
        "--timeout", metavar="SECONDS", type=_number(float, 1, 86400), default=120.0,
        help="after which a step counts as hung; default: 120",
    )  # fmt: skip
    add(
        "--jobs", metavar="N", type=_number(int, 1, 64),
        help="processes at work; default: one for each core up to 8, or 1 for the CPU",
    )  # fmt: skip
    return parser


def main() -> int:
    parser = _parser()
    options = vars(parser.parse_args())
    name = options.pop("command")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # also then, the child has to go
    try:
        return info.main(**options) if name == "info" else selftest.main(**options)
    except selftest.UsageError as error:
        parser.exit(2, f"{parser.prog} {name}: error: {error}\n")
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
