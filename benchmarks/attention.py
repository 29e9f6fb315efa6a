"""Time causal attention on the GPU, and measure its memory. Usage: attention.py [REGEX]"""

from __future__ import annotations

import collections
import functools
import os
import random
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from timing import wall_us
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

BATCH, LENGTH, HEADS, GROUPS, SIZE = 2, 8192, 32, 8, 128
Attend = Callable[..., torch.Tensor]


def operands(length: int = LENGTH) -> list[torch.Tensor]:
    shapes = [(BATCH, length, heads, SIZE) for heads in (HEADS, GROUPS, GROUPS)]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16).requires_grad_() for s in shapes]


def pytorch(backend: SDPBackend) -> Attend:
    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
        return out.transpose(1, 2)

    return attend


def ours(**options: Any) -> Attend:
    return te.DotProductAttention(HEADS, SIZE, GROUPS, **{"qkv_format": "bshd", **options})


def packed() -> Attend:
    """Sequences of 1,024 to 4,096 tokens."""
    offsets = torch.tensor([0, 4096, 5120, 8192, 10240, 14336, 16384], device="cuda")
    module = ours(qkv_format="thd", attn_mask_type="padding_causal")
    return lambda *qkv: module(*(x.flatten(0, 1) for x in qkv), cu_seqlens_q=offsets)


def masked() -> Attend:
    mask = torch.rand(BATCH, 1, LENGTH, LENGTH, device="cuda") < 0.1
    return functools.partial(ours(attn_mask_type="padding_causal"), attention_mask=mask)


def in_fp8() -> Attend:
    module, fp8 = ours(), recipe.Float8CurrentScaling(fp8_dpa=True)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        with te.autocast(recipe=fp8):
            return module(*qkv)

    return attend


ROWS: dict[str, Callable[[], Attend]] = {
    "PyTorch's cuDNN": lambda: pytorch(SDPBackend.CUDNN_ATTENTION),
    "PyTorch's FlashAttention-2": lambda: pytorch(SDPBackend.FLASH_ATTENTION),
    "default": ours,
    "triton": ours,
    "triton, FP8": in_fp8,
    "triton, dropout": lambda: ours(attention_dropout=0.1),
    "triton, softcap": lambda: ours(softcap=30.0),
    "triton, softcap, window 1024": lambda: ours(softcap=30.0, window_size=(1024, 0)),
    "triton, packed": packed,
    "triton, random mask": masked,
}


def peak_mib(attend: Attend, length: int) -> float:
    """Of one forward and backward pass, with the operands."""
    torch.cuda.reset_peak_memory_stats()
    before, qkv = torch.cuda.memory_allocated(), operands(length)
    out = attend(*qkv)
    torch.autograd.grad(out, qkv, torch.randn_like(out))
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def error(attend: Attend) -> float:
    """Of the output against float32, in the L2 norm, for a quarter of the length."""
    qkv = [x.detach() for x in operands(LENGTH // 4)]
    exact = pytorch(SDPBackend.MATH)(*(x.float() for x in qkv))
    return float((attend(*qkv).reshape(exact.shape) - exact).norm() / exact.norm())


def backend_for(name: str) -> Any:
    """Without the vendors' libraries and flash-attn, ours is the first."""
    return mock.patch.dict(os.environ, {"NVTE_FUSED_ATTN": "0"} if "triton" in name else {})


def times(rows: dict[str, Attend], backward: bool) -> dict[str, float]:
    """The rows take turns, in a new order each round: a card that is hot lowers its clock."""
    qkv, found = operands(), collections.defaultdict(list)
    dout = torch.randn_like(qkv[0])

    def step(attend: Attend) -> None:
        with torch.set_grad_enabled(backward):
            out = attend(*qkv)
        if backward:
            torch.autograd.grad(out, qkv, dout.view_as(out))

    for turn in range(7):
        for name in random.Random(turn).sample(list(rows), len(rows)):
            with backend_for(name):
                found[name].append(wall_us(functools.partial(step, rows[name]), rounds=1))
    return {name: statistics.median(each) for name, each in found.items()}


def other_columns(name: str, attend: Attend) -> str:
    longer = name == "triton" or "softcap" in name
    line = f"{peak_mib(attend, LENGTH):10,.0f}"
    line += f"{peak_mib(attend, 10 * LENGTH):12,.0f}" if longer else " " * 12
    return line + (f"{error(attend):10.2%}" if "," not in name or "FP8" in name else "")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    sys.modules["flash_attn"] = None  # type: ignore[assignment]
    names = [name for name in ROWS if re.search("".join(sys.argv[1:2]), name)]
    rows = {name: ROWS[name]() for name in names if not ("cuDNN" in name and torch.version.hip)}
    forward, both = times(rows, False), times(rows, True)
    print(f"{torch.cuda.get_device_name()}; {BATCH} x {LENGTH} tokens")
    print(f"{'':30}{'us, fwd':>10}{'us, both':>10}{'MiB':>10}{'MiB at 10x':>12}{'error':>10}")
    for name, attend in rows.items():
        with backend_for(name):
            print(
                f"{name:30}{forward[name]:10,.0f}{both[name]:10,.0f}{other_columns(name, attend)}"
            )


if __name__ == "__main__":
    main()
