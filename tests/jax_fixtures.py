"""What the JAX tests share. conftest.py has asked for four CPU devices."""

import collections
import contextlib
import re

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_engine import _native
from transformer_engine.common import recipe
from transformer_engine.common._environment import environment

HOST_BUILD = _native.platform == "host"
ON_GPU = jax.default_backend() != "cpu"

# The kernels run on the GPU if there is one, and otherwise on the host platform.
BACKENDS = ["reference", *(["native"] if ON_GPU or HOST_BUILD else [])]

RECIPES = {
    "delayed": recipe.DelayedScaling(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}

_QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)[(-]"
)


@contextlib.contextmanager
def cpu_as(arch="", backend="reference"):
    """Trace for the CPU, as a card. `jax.jit` does not trace a function again for this."""
    with environment(NVTE_CPU_ARCH=arch, NVTE_CPU_BACKEND=backend), jax.default_device("cpu"):
        yield


def running_on(backend):
    """One of BACKENDS."""
    return contextlib.nullcontext() if ON_GPU and backend == "native" else cpu_as(backend=backend)


def cpu_mesh(**sizes):
    return Mesh(np.array(jax.devices("cpu")[:4]).reshape(*sizes.values()), tuple(sizes))


def collectives(compiled):
    """How many arrays of each type a compiled program hands to each kind of collective, such as
    {("all-gather", "u8[64,32]"): 2}. The type is that of the result on one device."""
    return collections.Counter(
        (kind, array)
        for types, kind in _COLLECTIVE.findall(compiled.as_text())
        for array in re.findall(r"\w+\[[\d,]*\]", types)
    )


def jit(function, **options):
    """For tiny arrays: on the CPU it compiles in half the time."""
    return jax.jit(function, compiler_options={} if ON_GPU else _QUICKLY, **options)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(found, expected, tolerance):
    """Leaf by leaf, in the L2 norm and relative to the expected one."""
    for i, pair in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        got, want = (np.asarray(x, np.float64) for x in pair)
        assert got.shape == want.shape
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        assert error <= tolerance, f"leaf {i} is off by {error:.1e}"
