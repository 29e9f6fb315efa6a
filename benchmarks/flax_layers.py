"""Time a compiled training step of a Llama 8B layer in Flax, on the GPU.

Usage: flax_layers.py [REGEX] [--profile]. A profile lists the kernels of one step, in order.
It runs on NVIDIA's Transformer Engine too.
"""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

import transformer_engine.jax as te
from transformer_engine.common import recipe

HIDDEN, FFN, HEADS, GROUPS, SEQUENCE, BATCH = 4096, 14336, 32, 8, 4096, 2
BF16, CALLS = jnp.bfloat16, 10
RECIPES = {
    "bf16": None,
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
OURS = te.flax.TransformerLayer(
    HIDDEN,
    FFN,
    HEADS,
    GROUPS,
    layernorm_type="rmsnorm",
    mlp_activations=("silu", "linear"),
    hidden_dropout=0.0,
    attention_dropout=0.0,
    enable_relative_embedding=False,
    enable_rotary_pos_emb=True,
    rotary_pos_emb_group_method="alternate",
    scale_attn_logits=True,
    scaled_query_init=False,
    dtype=BF16,
)


def rotate(x: jax.Array) -> jax.Array:
    angles = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** -jnp.arange(0, 1, 2 / x.shape[-1]))[:, None]
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate((a * cos - b * sin, b * cos + a * sin), -1).astype(x.dtype)


class Plain(nn.Module):
    """The same layer from Flax's own modules, with cuDNN's attention."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=BF16, param_dtype=BF16)
        norm = functools.partial(nn.RMSNorm, dtype=BF16, param_dtype=BF16)
        h = norm()(x)
        q, k, v = (dense((heads, HIDDEN // HEADS))(h) for heads in (HEADS, GROUPS, GROUPS))
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        x += dense(HIDDEN, axis=(-2, -1))(attend(rotate(q), rotate(k), v, is_causal=True))
        h = norm()(x)
        return x + dense(HIDDEN)(nn.silu(dense(FFN)(h)) * dense(FFN)(h))


def training(module: nn.Module) -> Callable[[], object]:
    """Several steps. Each returns the output and all gradients, and passes on the FP8 state."""
    x, dy = (jax.random.normal(jax.random.key(i), (BATCH, SEQUENCE, HIDDEN), BF16) for i in (1, 2))
    variables = nn.unbox(jax.jit(module.init)(jax.random.key(0), x))

    @jax.jit
    def step(variables: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, pull_back = jax.vjp(module.apply, variables, x)
        return y, *pull_back(dy)

    def steps() -> object:
        for _ in range(CALLS):
            results = step(variables, x, dy)
            variables.update(results[1], params=variables["params"])
        return jax.block_until_ready(results)

    steps()
    return steps


def step_us(steps: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        steps()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def print_profile(steps: Callable[[], object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            steps()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    events.sort(key=lambda event: event.start_ns)
    last = events[-(len(events) // CALLS) :]
    for before, event in zip(last[:1] + last, last):
        idle = max(event.start_ns - before.end_ns, 0) / 1e3
        print(f"{event.duration_ns / 1e3:9.0f} us, after {idle:3.0f} idle  {event.name[:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    print(jax.devices()[0].device_kind)
    for name in filter(re.compile(options.pattern).search, ("plain", *RECIPES)):
        fp8 = RECIPES.get(name)
        with te.autocast(enabled=fp8 is not None, recipe=fp8, mesh_resource=te.MeshResource()):
            steps = training(OURS if name in RECIPES else Plain())
            print(f"{name:10}{step_us(steps):9.0f} us", flush=True)
            if options.profile:
                print_profile(steps)


if __name__ == "__main__":
    main()
