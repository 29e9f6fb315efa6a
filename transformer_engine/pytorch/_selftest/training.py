"""A few steps of a TransformerLayer under each recipe.

FP8 rounding makes two right runs differ by about as much as either differs from float32. So the
card's run may be about as far from float32 as the reference's run under the same recipe is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...common._environment import environment
from ...common._recipe_names import RECIPES
from ...common.recipe import Recipe
from .._backend.device import arch_of
from .._backend.dispatch import ops_on
from .._core import plan
from ..attention import RotaryPositionEmbedding
from ..quantization import autocast
from ..transformer import TransformerLayer
from .check import Check, Declined, Steps, assert_within, describe, relative_error

_STEPS, _HEAD_SIZE = 3, 64
_CPU = torch.device("cpu")
_SLACK = 0.02  # the tolerance of bfloat16 attention, which the CPU computes in float32


def forget_plans() -> None:
    """With their tapes, and what modules have decided by them."""
    for chain in list(plan.BY_KEY.values()):
        chain.forget()


@contextlib.contextmanager
def cpu_as(arch: str = "cpu", backend: str = "reference") -> Iterator[None]:
    """Let CPU tensors behave as on a card, through the reference or the host kernels."""

    def forget() -> None:
        arch_of.cache_clear()
        ops_on.cache_clear()
        forget_plans()

    with environment(NVTE_CPU_ARCH=arch, NVTE_CPU_BACKEND=backend):
        forget()
        try:
            yield
        finally:
            forget()


def _layer(width: int) -> TransformerLayer:
    """With values that bfloat16 holds exactly, and branches as large as the residual stream."""
    heads = width // _HEAD_SIZE
    layer = TransformerLayer(
        width, 2 * width, heads, heads // 2, hidden_dropout=0.0, attention_dropout=0.0,
        activation="swiglu", fuse_qkv_params=True, device="cpu",
    )  # fmt: skip
    for p in layer.parameters():
        p.data = (p + torch.randn(p.shape) * width**-0.5).detach().bfloat16().float()
    return layer


def _train(
    x: Tensor, recipe: Recipe | None, device: torch.device, dtype: torch.dtype, seed: int
) -> dict[str, Tensor]:
    """Every output and gradient along the way."""
    torch.manual_seed(seed + 1)
    layer, target = _layer(x.shape[-1]).to(device, dtype), torch.randn(x.shape).to(device)
    angles = RotaryPositionEmbedding(_HEAD_SIZE)(len(x)).to(device)
    trace = {}
    for step in range(1, _STEPS + 1):
        inputs = x.to(device, dtype, copy=True).requires_grad_()
        with autocast(enabled=recipe is not None, recipe=recipe):
            out = layer(inputs, rotary_pos_emb=angles)
        (out.float() - target).square().sum().backward()
        trace[f"the output in step {step}"] = out.detach()
        for name, leaf in [("the input", inputs), *layer.named_parameters()]:
            if leaf.grad is None:
                raise AssertionError(f"{name} has no gradient in step {step}")
            trace[f"the gradient of {name} in step {step}"] = leaf.grad
            leaf.data -= 0.01 * leaf.data.norm() * (leaf.grad / leaf.grad.norm())
        layer.zero_grad()
    return trace


def _compare(kind: type[Recipe] | None, device: torch.device, seed: int) -> Steps:
    arch, recipe = arch_of(device), kind() if kind else None
    if recipe and arch.why_no_fp8:
        raise Declined(arch.why_no_fp8)
    x = torch.randn((19, 2, 128) if device.type == "cpu" else (203, 2, 512)).bfloat16()
    yield describe([("input", x), ("steps", _STEPS)])
    got = _train(x, recipe, device, torch.bfloat16, seed)
    with cpu_as(arch.name):
        emulated = _train(x, recipe, _CPU, torch.bfloat16, seed)
        exact = _train(x, None, _CPU, torch.float32, seed)
    for name, want in exact.items():
        allowed = 1.5 * relative_error(emulated[name], want) + _SLACK
        assert_within(name, relative_error(got[name], want), allowed)


def checks() -> Iterator[tuple[str, Check]]:
    yield "training/bf16", partial(_compare, None)
    for name, (kind, _) in RECIPES.items():
        yield f"training/{name}", partial(_compare, kind)
