"""The architecture table. `arch.json` holds the facts; this file gives them types."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True, eq=False)
class Arch:
    """What one architecture has."""

    name: str
    platform: str  # "hip", "cuda" or "host"
    cards: str
    relatives: list[str]  # share this entry, but need machine code of their own
    wave_size: int
    lds_kib: int  # the most shared memory that one block can have
    fp8: str  # "none", "fnuz" or "ocp"
    mxfp8: bool  # has matrix instructions that apply MX scales
    blaslt_scalings: list[str]  # which of "tensor", "block" and "mx" go to the BLASLt adapter
    gemm_alignment: int  # FP8 operands are zero-padded to a multiple of this, both ways
    workspace_mib: int
    # For 16-bit heads of up to each size, and each of our attention kernels: the tokens that it
    # holds, those that it streams at a time, its waves and its pipeline stages. With "values", dv
    # has a launch of its own, since it does not fit in the registers beside dk.
    attention_tiles: dict[str, dict[str, list[int]]]
    attention: list[str]  # which of "aiter" (assembly), "ck" and "aotriton" cover it, best first
    mx_layouts: list[str] = field(default_factory=list)  # orders of MX scales that BLASLt may want
    gemm_faults: list[dict[str, Any]] = field(default_factory=list)  # see _gemm_faults.py
    # The compute-unit counts that AITER has forward assembly for, if not for all.
    aiter_forward_units: list[int] | None = None

    @property
    def why_no_fp8(self) -> str:
        """Why FP8 cannot run here; empty if it can."""
        if self.fp8 != "none":
            return ""
        return (
            f"{self.name} ({self.cards}) has no FP8 matrix instructions. "
            "Train in bfloat16 there, with autocast(enabled=False)."
        )


ARCHS = {
    name: Arch(name, **facts)
    for name, facts in json.loads(Path(__file__).with_name("arch.json").read_text()).items()
}

# With the relatives, each under its own name.
KNOWN = ARCHS | {
    name: replace(arch, name=name, cards=f"a relative of {arch.name}", relatives=[])
    for arch in ARCHS.values()
    for name in arch.relatives
}


def find(reported: str) -> Arch:
    """The entry for a name as a runtime reports it, such as `gfx942:sramecc+:xnack-`."""
    name = reported.partition(":")[0].strip().lower()
    if name not in KNOWN:
        raise ValueError(f"Unknown architecture {reported!r}. Known: {', '.join(KNOWN)}.")
    return KNOWN[name]
