"""How a Flax parity case runs, and how its results are held to the record."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pkgutil import resolve_name

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict

import transformer_engine.jax as te

from . import DATA, error_of, sample_of

BF16 = jnp.bfloat16
_INPUT_SCALES = 1.0, 3.0, 0.5, 1.5  # by step, so that delayed scales are stale


@dataclass(frozen=True)
class Case:
    run: Callable[[], dict]
    tolerance: float  # the relative L2 error allowed in each result


def normal(tag, shape, dtype=np.float32, scale=1.0, mean=0.0):
    values = np.random.RandomState(zlib.crc32(tag.encode())).standard_normal(shape) * scale + mean
    return values.astype(np.float32).astype(dtype)


def mask(lengths_q, queries, lengths_kv, keys, causal=False):
    """[batch, 1, queries, keys], 1 where attention is forbidden."""
    q, k = np.arange(queries)[:, None], np.arange(keys)
    rows = [(q >= m) | (k >= n) | ((k > q) & causal) for m, n in zip(lengths_q, lengths_kv)]
    return jnp.asarray(np.stack(rows)[:, None].astype(np.uint8))


def leaves(tree):
    return flatten_dict(nn.unbox(tree), sep="/")


def seeded(init, *args):
    """The variables of `init(key, *args)`, with each parameter drawn from a seed of its path."""

    def draw(keys, old):
        path = "/".join(key.key for key in keys if hasattr(key, "key"))
        scale = old.shape[0] ** -0.5 if path.endswith(("kernel", "embedding")) else 0.1
        return normal(path, old.shape, old.dtype, scale, 0.75 if path.endswith("scale") else 0.0)

    @jax.jit
    def others(args):  # the parameters' initializers are slow to compile
        variables = init(jax.random.key(0), *args)
        shapes["params"] = jax.tree.map(jax.typeof, variables.pop("params", {}))
        return variables

    shapes = {}
    variables = others(args)
    return variables | (jax.tree.map_with_path(draw, shapes) if shapes["params"] else {})


def layout(variables):
    """Each variable's dtype, shape and logical axes, by path."""
    boxes = flatten_dict(variables, sep="/")
    return {
        path: f"{describe(value)} axes={list(box.names) if box is not value else None}"
        for (path, box), value in zip(boxes.items(), map(nn.unbox, boxes.values()))
    }


def _call(module, *inputs):
    return module(*inputs)


def layer(
    name, *shapes, tolerance, x_dtype=np.float32, recipe=None, steps=1, call=_call, **options
):
    """Run `te.flax.<name>(**options)` forward and backward, and report the last step.

    `call(module, *inputs)` adds the other arguments.
    """

    def inputs(step):
        return [
            normal(f"x{i}.{step}", s, x_dtype, _INPUT_SCALES[step]) for i, s in enumerate(shapes)
        ]

    def run():
        module = resolve_name(f"transformer_engine.jax.flax:{name}")(**options)

        @jax.jit
        def train(variables, xs, step):
            def dy(i, y):
                drawn = [normal(f"dy{i}.{each}", y.shape, y.dtype) for each in range(steps)]
                return jnp.asarray(np.stack(drawn))[step]

            y, pull_back = jax.vjp(lambda v, xs: call(partial(module.apply, v), *xs), variables, xs)
            outputs, structure = jax.tree.flatten(y)
            return y, *pull_back(structure.unflatten([dy(*each) for each in enumerate(outputs)]))

        with te.autocast(recipe is not None, recipe, te.MeshResource()):
            variables = seeded(lambda key, *xs: call(partial(module.init, key), *xs), *inputs(0))
            results = {"variables": layout(variables)}
            for step in range(steps):
                y, grads, dxs = train(variables, inputs(step), step)
                state = {k: v for k, v in grads.items() if k == te.NVTE_FP8_COLLECTION_NAME}
                variables = te.update_collections(state, variables)
        results |= {f"out{i}": v for i, v in enumerate(y)} if isinstance(y, tuple) else {"out": y}
        results |= {f"dx{i}": dx for i, dx in enumerate(dxs)}
        for path, grad in leaves(grads.get("params", {})).items():
            if not path.endswith("key/bias"):  # it cannot change a softmax: its gradient is noise
                results[f"d {path}"] = grad
        return results | leaves(state)

    def run_in_float32():
        with jax.default_matmul_precision("highest"):
            return run()

    return Case(run_in_float32, tolerance)


def describe(value):
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else value


def sample(array):
    return sample_of(np.asarray(array).astype(np.float32))


@cache
def recorded():
    """Return the descriptions by case and key, and the samples by "case|key"."""
    with np.load(DATA / "flax.npz") as samples:
        return json.loads((DATA / "flax.json").read_text()), dict(samples)


def faults(name, results, tolerance):
    """List the ways in which `results` differ from the record of the case `name`."""
    descriptions, samples = recorded()
    found = []
    for key, expected in descriptions[name].items():
        if (got := describe(results.get(key, "missing"))) != expected:
            found.append(f"{key} is {got}, expected {expected}")
        elif hasattr(results[key], "dtype"):
            error = error_of(sample(results[key]), samples[f"{name}|{key}"])
            if not error <= tolerance:
                found.append(f"{key} is off by {error:.2e} (allowed {tolerance:.0e})")
    return found
