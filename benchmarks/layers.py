"""Time a training step of whole layers on the GPU, in eager mode. Usage: layers.py [REGEX]"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from timing import Step, wall_us

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

BF16: Any = {"device": "cuda", "dtype": torch.bfloat16}
RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
LAYERS = {  # hidden, ffn, heads, kv heads, sequence, batch
    "llama8b": (4096, 14336, 32, 8, 4096, 2),
    "llama1b": (2048, 8192, 32, 8, 2048, 2),
}


def training(module: torch.nn.Module, shape: tuple[int, ...], name: str, **options: Any) -> Step:
    """Forward and backward. A name that is no recipe's runs outside autocast."""
    x = torch.randn(shape, **BF16, requires_grad=True)
    dy = torch.randn((*shape[:-1], getattr(module, "out_features", shape[-1])), **BF16)
    leaves = [x, *module.parameters()]

    def step() -> object:
        with te.autocast(enabled=RECIPES[name] is not None, recipe=RECIPES[name]):
            y = module(x, **options)
        return torch.autograd.grad(y, leaves, dy)

    return step if name in RECIPES else lambda: torch.autograd.grad(module(x), leaves, dy)


def llama_layer(size: str, name: str) -> Step:
    hidden, ffn, heads, groups, sequence, batch = LAYERS[size]
    layer = te.TransformerLayer(
        hidden,
        ffn,
        heads,
        num_gqa_groups=groups,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias=False,
        normalization="RMSNorm",
        activation="swiglu",
        fuse_qkv_params=True,
        attn_input_format="bshd",
        params_dtype=torch.bfloat16,
    )
    angles = te.RotaryPositionEmbedding(hidden // heads)(sequence)
    return training(layer, (batch, sequence, hidden), name, rotary_pos_emb=angles)


def times(pattern: str) -> Iterator[tuple[str, float]]:
    for size in LAYERS:
        for name in RECIPES:
            if re.search(pattern, label := f"{size} layer, {name}"):
                yield label, wall_us(llama_layer(size, name))
    for name in ("nn.Linear", *RECIPES):
        if re.search(pattern, label := f"linear 128, {name}"):
            ours = te.Linear(128, 128, bias=False, params_dtype=torch.bfloat16)
            linear = ours if name in RECIPES else torch.nn.Linear(128, 128, bias=False, **BF16)
            yield label, wall_us(training(linear, (128, 128), name), 100)
    for name in RECIPES:
        if re.search(pattern, label := f"64 experts, {name}"):
            experts = te.GroupedLinear(64, 2048, 1536, bias=False, params_dtype=torch.bfloat16)
            splits = [128, 384, 256, 256] * 16
            yield label, wall_us(training(experts, (sum(splits), 2048), name, m_splits=splits))


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for label, time in times(sys.argv[1] if sys.argv[1:] else ""):
        print(f"{label:28}{time:9.0f} us", flush=True)
