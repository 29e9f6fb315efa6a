"""A compiled training step of a Llama layer in Flax, and the worker's tools for JAX."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from case import BF16_LAYERS, FP8_LAYERS, Case, Skip, recipe_of
from flax import linen as nn
from rows import Size

import transformer_engine.jax as te

wait = jax.block_until_ready


def describe() -> dict[str, Any]:
    device, versions = jax.devices()[0], f"JAX {jax.__version__}"
    return {"gpu": device.platform != "cpu", "device": device.device_kind, "versions": versions}


def release(everything: bool) -> None:
    """Raises if a fault has left the GPU unusable."""
    wait(jnp.ones(1) + 1)


def error(got: jax.Array, want: jax.Array) -> float:
    return float(jnp.linalg.norm((got - want).ravel()) / jnp.linalg.norm(want.ravel()))


def profile(step: Callable[[], object]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            wait(step())
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in data.planes if "GPU" in plane.name for line in plane.lines)
    events = [event for line in lines if line.name.startswith("Stream") for event in line.events]
    events.sort(key=lambda event: event.start_ns)
    idle = (max(b.start_ns - a.end_ns, 0) for a, b in zip(events[:1] + events, events))
    rows = ((event.duration_ns / 1e3, ns / 1e3, event.name) for event, ns in zip(events, idle))
    return "\n".join("{:9.0f} us, after {:3.0f} idle  {:.100}".format(*row) for row in rows)


def rotate(x: jax.Array) -> jax.Array:
    angles = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** -jnp.arange(0, 1, 2 / x.shape[-1]))
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate((a * cos - b * sin, b * cos + a * sin), -1).astype(x.dtype)


class Plain(nn.Module):
    """The layer from Flax's own modules. In float32 it is the reference."""

    size: Size
    attention: Any = "xla"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size, h = self.size, nn.RMSNorm(param_dtype=x.dtype, name="norm1")(x)

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            return nn.Dense(features, use_bias=False, param_dtype=x.dtype, name=name)(x)

        width, counts = size.hidden // size.heads, (size.heads, size.kv_heads, size.kv_heads)
        flat = (dense(name, count * width, h) for name, count in zip("qkv", counts))
        q, k, v = (each.reshape(*x.shape[:2], -1, width) for each in flat)
        attend = partial(jax.nn.dot_product_attention, implementation=self.attention)
        mixed = attend(rotate(q), rotate(k), v, is_causal=True)
        x += dense("out", size.hidden, mixed.reshape(x.shape))
        h = nn.RMSNorm(param_dtype=x.dtype, name="norm2")(x)
        gated = nn.silu(dense("gate", size.ffn, h)) * dense("up", size.ffn, h)
        return x + dense("down", size.hidden, gated)


def as_plain(params: Any) -> Any:
    """An engine's parameters, or their gradients, as those of Plain."""
    attention, mlp = params["attention"], params["mlp"]
    kv, wi = attention["kv"]["kernel"], mlp["wi_kernel"]
    kernels = {"q": attention["query"]["kernel"], "k": kv[:, 0], "v": kv[:, 1], "gate": wi[:, 0]}
    kernels |= {"up": wi[:, 1], "out": attention["out"]["kernel"], "down": mlp["wo_kernel"]}
    norms = {"norm1": {"scale": attention["query"]["scale"]}, "norm2": {"scale": mlp["scale"]}}
    return {name: {"kernel": kernel} for name, kernel in kernels.items()} | norms


def both_ways(module: nn.Module, variables: Any, x: jax.Array, dy: jax.Array) -> Any:
    y, pull_back = jax.vjp(module.apply, variables, x)
    return y, *pull_back(dy)


@partial(jax.jit, static_argnums=0)  # one compilation serves every contender
def exact(size: Size, *operands: Any) -> Any:
    return both_ways(Plain(size), *jax.tree.map(lambda x: x.astype(jnp.float32), operands))


def layer(who: str, variant: str, size: Size) -> Case:
    """A step returns the output and all gradients, and passes on the FP8 state."""
    recipe, convert = recipe_of(variant), as_plain if who == "te" else dict
    if recipe is not None and not (answer := te.quantize.is_fp8_available())[0]:
        raise Skip(answer[1])
    has_cudnn = "cuda" in jax.devices()[0].client.platform_version.lower()
    module: Any = Plain(size, "cudnn" if has_cudnn else "xla")
    if who == "te":
        module = te.flax.TransformerLayer(
            hidden_size=size.hidden, mlp_hidden_size=size.ffn, num_attention_heads=size.heads,
            num_gqa_groups=size.kv_heads, layernorm_type="rmsnorm", hidden_dropout=0.0,
            mlp_activations=("silu", "linear"), attention_dropout=0.0, scale_attn_logits=True,
            enable_relative_embedding=False, enable_rotary_pos_emb=True, scaled_query_init=False,
            rotary_pos_emb_group_method="alternate", dtype=jnp.bfloat16,
        )  # fmt: skip
    shape = (size.batch, size.sequence, size.hidden)
    x, dy = (jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i in (1, 2))
    with te.autocast(enabled=recipe is not None, recipe=recipe, mesh_resource=te.MeshResource()):
        variables = nn.unbox(jax.jit(module.init)(jax.random.key(0), x))
        compiled = jax.jit(partial(both_ways, module)).lower(variables, x, dy).compile()

    def step() -> Any:
        results = compiled(variables, x, dy)
        variables.update(results[1], params=variables["params"])
        return results

    return Case(
        step,
        lambda: jax.tree.leaves(exact(size, {"params": convert(variables["params"])}, x, dy)),
        BF16_LAYERS if recipe is None else FP8_LAYERS,
        read=lambda got: jax.tree.leaves((got[0], convert(got[1]["params"]), got[2])),
    )
