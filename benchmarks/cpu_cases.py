"""What people do without a GPU: import the library, and train the example's Llama."""

from __future__ import annotations

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import plain
import torch
from case import BF16_LAYERS, FP8_LAYERS, RECIPES, Case, recipe_of
from torch import Tensor
from torch_tools import learning

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
IMPORT = """
import time, torch
start = time.perf_counter()
import transformer_engine.pytorch as te
seconds = time.perf_counter() - start
print([seconds, te.RMSNorm(8)(torch.arange(8.0)).tolist()])
"""


def importing(_: str, __: str) -> Case:
    """In a new process, after `import torch`. What it imported has to work."""
    command = [sys.executable, "-c", IMPORT]
    return Case(
        lambda: json.loads(subprocess.check_output(command, cwd=EXAMPLES)),
        lambda: [plain.exact_norm(torch.arange(8.0), torch.ones(8))],
        read=lambda results: [torch.tensor(results[1])],
        seconds=lambda results: results[0],
    )


def example_step(_: str, variant: str) -> Case:
    """The size that examples/train_llama.py takes on a CPU, on one thread as there."""
    sys.path.append(str(EXAMPLES))
    from llama_model import Llama
    from llama_runs import SIZES

    size: Any = SIZES["tiny"]
    model = Llama(size, torch.device("cpu"))
    tokens = torch.randint(256, (size.batch, size.sequence + 1))

    def in_float32(tokens: Tensor) -> Tensor:
        """The model's own forward pass always has bf16 activations."""
        x = model.embedding(tokens)
        for layer in model.layers:
            x = layer(x, rotary_pos_emb=model.angles)
        return model.head(x)

    def exact(tokens: Tensor, *weights: Tensor) -> Tensor:
        x = plain.exact_layers(size, True, weights[0][tokens], *weights[1:-2])
        return plain.exact_norm(x, weights[-2]) @ weights[-1].T

    logits: Any = in_float32 if variant == "float32" else partial(model, recipe=recipe_of(variant))
    tolerance = FP8_LAYERS if variant in RECIPES else BF16_LAYERS if variant == "bf16" else 1e-4
    return learning(logits, exact, tokens, model.parameters(), tolerance)
