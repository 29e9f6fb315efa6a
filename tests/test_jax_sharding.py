"""On four CPU devices, sharded equals unsharded, with only the collectives that a layout needs."""

import collections
import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_chains import mlp, mlp_arguments, quantizers, results, scales_for
from jax_fixtures import (
    HOST_BUILD,
    RECIPES,
    assert_near,
    collectives,
    cpu_as,
    cpu_mesh,
    jit,
    normal,
)

from transformer_engine.jax._core import dense, grouped_dense

BACKENDS = ["reference", *["native"] * HOST_BUILD]
QUICKER = BACKENDS[-1]  # to compile
BOTH = ("d", "t")

# The mesh axes of the batch, of the sequence, of the kernels' hidden axis and of the MLP's width.
LAYOUTS = {
    "data": (BOTH, None, None, None),
    "fsdp": (BOTH, None, BOTH, None),
    "tensor": ("d", None, None, "t"),
    "sequence": ("d", "t", None, "t"),
    "all": ("d", "t", "d", "t"),
}

# Of the matrices: FP8 gathers, reduce-scatters and all-reduces. A kernel is gathered once in each
# of its two forms, and so are, between sequence and tensor parallelism, the input and the gradient.
NEEDED = {
    "data": (0, 0, 2),
    "fsdp": (4, 2, 0),
    "tensor": (0, 0, 4),
    "sequence": (4, 2, 2),
    "all": (8, 4, 0),
}
SIZES = (4, 8), 48, 40
IN_BLOCKS = {"mxfp8": ((2, 64), 64, 64), "block": ((2, 256), 256, 256)}


def arguments_for(name):
    return mlp_arguments(RECIPES.get(name), *IN_BLOCKS.get(name, SIZES))


@functools.cache
def unsharded(name):
    with cpu_as():
        return results(functools.partial(mlp, RECIPES.get(name), skip=True))(*arguments_for(name))


def run_sharded(name, layout, mesh, wrap=lambda function: function, hints=True):
    """Checks the results. Counts the collectives by kind and dtype, but for sums of vectors."""
    batch, sequence, hidden, width = LAYOUTS[layout]

    def on(*spec):
        return NamedSharding(mesh, P(*spec))

    x, w1, w2 = on(batch, sequence), on(hidden, None, width), on(width, hidden)
    shardings = (x, on(), on(), w1, on(None, width), w2, on(), on())
    options = {
        "first": {"input_sharding": on(batch), "kernel_sharding": w1},
        "second": {"input_sharding": on(batch, None, width), "kernel_sharding": w2},
    }
    function = wrap(
        functools.partial(mlp, RECIPES.get(name), skip=True, **options if hints else {})
    )
    arguments = jax.device_put(arguments_for(name), shardings)
    compiled = results(function, out_shardings=(x, *shardings)).lower(*arguments).compile()
    assert_near(compiled(*arguments), unsharded(name), 1e-5)
    counts = collections.Counter()
    for (kind, array), count in collectives(compiled).items():
        dtype, _, shape = array[:-1].partition("[")
        if kind != "all-reduce" or math.prod(map(int, shape.split(","))) > arguments[4].size:
            counts[kind, dtype] += count
    return counts


def by_hand(mesh, axes):
    """Splits the batch over some axes with `shard_map`."""
    specs = {"in_specs": (P(axes), *[P()] * 7), "out_specs": P(axes)}
    return functools.partial(jax.shard_map, mesh=mesh, axis_names=set(axes), **specs)


def needed(layout):
    kinds = ("all-gather", "u8"), ("reduce-scatter", "f32"), ("all-reduce", "f32")
    return +collections.Counter(dict(zip(kinds, NEEDED[layout])))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_has_only_its_own_collectives(backend, layout):
    with cpu_as(backend=backend):
        assert run_sharded("delayed", layout, cpu_mesh(d=2, t=2)) == needed(layout)


@pytest.mark.parametrize(
    ("name", "backend", "scales"),
    [("current", QUICKER, None), ("block", "reference", "f32"), ("mxfp8", QUICKER, "u8")],
)
def test_the_other_recipes_gather_only_their_scales_too(name, backend, scales):
    expected = needed("all") + collections.Counter({("all-gather", scales): 8} if scales else {})
    with cpu_as(backend=backend):
        assert run_sharded(name, "all", cpu_mesh(d=2, t=2)) == expected


def test_without_fp8_only_kernels_and_sequences_are_gathered():
    with cpu_as():
        counts = run_sharded("none", "all", cpu_mesh(d=2, t=2))
    # Each kernel at most once for each pass, the input, and the output's gradient.
    assert counts.pop(("all-gather", "f32")) <= 6
    assert counts.total() == 4 and {kind for kind, _ in counts} <= {"all-reduce", "reduce-scatter"}


def test_the_arguments_shardings_are_enough_for_fsdp():
    with cpu_as(backend=QUICKER):
        assert run_sharded("delayed", "fsdp", cpu_mesh(d=2, t=2), hints=False) == needed("fsdp")


def test_a_split_that_would_cut_a_block_is_not_made():
    """Each device would have 16 of a kernel's 64 rows, and a block has 32."""
    layer = functools.partial(dense, quantizers=quantizers(RECIPES["mxfp8"], None))
    x, kernel = normal(0, 3, 64), normal(1, 64, 5)
    with cpu_as():
        split = jax.device_put(kernel, NamedSharding(cpu_mesh(d=2, t=2), P(BOTH)))
        assert_near(jit(layer)(x, split), jit(layer)(x, kernel), 1e-5)


def test_the_partitioner_before_shardy():
    before = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with cpu_as(backend=QUICKER):
            mesh = cpu_mesh(d=2, t=2)
            assert run_sharded("delayed", "tensor", mesh) == needed("tensor")
            with pytest.raises(NotImplementedError, match="needs jax_use_shardy_partitioner"):
                run_sharded("delayed", "tensor", mesh, by_hand(mesh, ("d",)), hints=False)
    finally:
        jax.config.update("jax_use_shardy_partitioner", before)


def test_explicit_axes():
    mesh = Mesh(cpu_mesh(d=2, t=2).devices, BOTH, axis_types=(AxisType.Explicit,) * 2)
    with cpu_as(backend=QUICKER), jax.set_mesh(mesh):
        assert run_sharded("delayed", "fsdp", mesh) == needed("fsdp")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("layout", "manual"), [("data", BOTH), ("tensor", ("d",))])
def test_shard_map(backend, layout, manual):
    mesh = cpu_mesh(d=2, t=2)
    wrap = by_hand(mesh, manual)
    with cpu_as(backend=backend):
        assert run_sharded("delayed", layout, mesh, wrap, hints=False) == needed(layout)


def test_a_mapped_axis_stays_split():
    wrap = functools.partial(jax.vmap, in_axes=(0, *[None] * 7))
    with cpu_as(backend=QUICKER):
        assert run_sharded("delayed", "data", cpu_mesh(d=2, t=2), wrap, False) == needed("data")


@pytest.mark.parametrize(("name", "backend"), [("none", QUICKER), ("delayed", "reference")])
def test_grouped_dense_over_rows_and_experts(name, backend):
    recipe, mesh = RECIPES.get(name), cpu_mesh(d=2, t=2)

    def grouped(x, kernel):
        sizes = np.int32([7, 0, 21, 9])
        return grouped_dense(x, kernel, sizes, None, quantizers(recipe, scales_for(recipe)))

    arguments = normal(0, 40, 24), normal(1, 4, 24, 16)
    shardings = NamedSharding(mesh, P("d")), NamedSharding(mesh, P("t"))
    with cpu_as(backend=backend):
        found = results(grouped, in_shardings=shardings)(*arguments)
        assert_near(found, results(grouped)(*arguments), 1e-5)
