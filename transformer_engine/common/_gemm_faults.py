"""The limits and reported faults of the vendor's GEMM library, and the route around each.

The facts are the `gemm_faults` of `arch.json`. Sizes are those of the op table's `gemm`,
out[m, n] = A[m, k] @ B[n, k].T, so our m is the library's N, and our n is its M.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._arch import Arch
from ._formats import ceil_div, round_up

WIDE_BIAS, DECLINE = "float32 bias", "Triton"  # the routes that make no new GEMM
MX_DEPTH = 128  # what "pad k" pads to a multiple of
_PIECES = 4  # so a piece that has to be copied takes a quarter of the memory
_STEP = 256  # pieces keep the alignment of the whole, and hold whole tiles and scale blocks

_TESTS = {
    "over": lambda value, limit: value > limit,
    "up_to": lambda value, limit: value <= limit,
    "no_multiple_of": lambda value, step: value % step != 0,
}


class Product(NamedTuple):
    """What a fault can depend on."""

    m: int
    n: int
    k: int
    inputs: str  # a dtype's name, or for FP8 the family of its scaling
    out: str
    bias: str  # a dtype's name, or "none"

    @property
    def longest(self) -> int:
        return max(self.m, self.n, self.k)

    @property
    def mnk(self) -> list[int]:
        return [self.m, self.n, self.k]

    @property
    def out_bytes(self) -> int:
        return self.m * self.n * (4 if self.out == "float32" else 2)

    @property
    def largest_fp8_bytes(self) -> int:
        """Of the three tensors, if the inputs are FP8."""
        return max(self.m * self.k, self.n * self.k, self.out_bytes)


@dataclass(frozen=True, eq=False)
class Fault:
    problem: str
    # For attributes of `Product`: a list of values, or tests such as {"over": 8}. All must hold.
    when: dict[str, Any]
    route: str
    before: str = ""  # the first version of the library that is known to be free of it
    only: Sequence[str] = ()  # the relatives that have it, if not the whole family

    def hits(self, product: Product) -> bool:
        return all(_holds(getattr(product, name), rule) for name, rule in self.when.items())


def _holds(value: Any, rule: list[Any] | dict[str, int]) -> bool:
    if isinstance(rule, list):
        return value in rule
    return all(_TESTS[test](value, limit) for test, limit in rule.items())


def faults(arch: Arch, version: Sequence[int] = ()) -> list[Fault]:
    """Those of an architecture under a version of the library, such as (1, 2, 2), or under any."""
    return [
        fault
        for fault in (Fault(**facts) for facts in arch.gemm_faults)
        if not fault.only or arch.name in fault.only
        if not fault.before or tuple(version) < tuple(map(int, fault.before.split(".")))
    ]


def first_hit(known: Sequence[Fault], product: Product) -> Fault | None:
    """The one to route around. After a wide bias the table is not asked again, so that is last."""
    hits = [fault for fault in known if fault.hits(product)]
    return min(hits, key=lambda fault: fault.route == WIDE_BIAS, default=None)


def pieces(size: int) -> list[slice]:
    """What a "split" route cuts a size into. Empty if it is too small."""
    length = round_up(ceil_div(size, _PIECES), _STEP)
    return (
        [slice(start, start + length) for start in range(0, size, length)] if size > _STEP else []
    )
