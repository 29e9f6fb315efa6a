"""Attention on four CPU devices: the right numbers, and only the collectives that it needs."""

import functools

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_attention_cases import Case, compile_for_tests
from jax_fixtures import ON_GPU, collectives, cpu_as, cpu_mesh

from transformer_engine.jax.attention import (
    ReorderStrategy,
    inverse_reorder_causal_load_balancing,
    reorder_causal_load_balancing,
)
from transformer_engine.jax.flax import DotProductAttention

LONG = Case(queries=32, keys=32)


def kinds(compiled):
    counts = {}
    for (kind, _), count in collectives(compiled).items():
        counts[kind] = counts.get(kind, 0) + count
    return counts


def placed(case, mesh, tree, batch=None, sequence=None, heads=None):
    def place(x):
        spec = [batch if len(x) > 1 else None, *[None] * (x.ndim - 1)]
        if case.along_sequence(x):
            spec[1] = sequence
        if x.ndim == 4:
            axis = 2 if case.along_sequence(x) else 1
            spec[axis] = heads if x.shape[axis] % mesh.shape.get(heads, 1) == 0 else None
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    return jax.tree.map(place, tree)


def run_on(mesh, case, train=None, **axes):
    """The results in the original order, and the count of each kind of collective."""
    shards = mesh.shape.get("cp", 1)
    with cpu_as():
        arguments = case.reordered((*case.inputs(), case.layout()[0]), shards)
        arguments = placed(case, mesh, arguments, **axes)
        with jax.set_mesh(mesh):
            compiled = compile_for_tests(train or case.train, *arguments)
            results = jax.device_get(compiled(*arguments))
        return case.reordered(results, shards, inverse=True), kinds(compiled)


@pytest.mark.parametrize(
    ("case", "sums"),
    [
        (Case(sequences="ids"), 0),
        (Case(sequences="mask", bias="1hqk", softmax_type="learnable"), 2),
        (Case(groups=1), 2),  # the one key and value head serves the queries of both halves
    ],
)
def test_batch_and_heads_need_no_gathers(case, sums):
    results, used = run_on(cpu_mesh(dp=2, tp=2), case, batch="dp", heads="tp")
    case.assert_right(results)
    assert used == ({"all-reduce": sums} if sums else {})


def test_more_devices_than_groups():
    case = Case(heads=12, groups=3)
    results, used = run_on(cpu_mesh(tp=4), case, heads="tp")
    case.assert_right(results)
    assert used == {"all-reduce": 2}


def test_heads_that_come_split_from_a_projection():
    """XLA then proposes half of the mesh axis for the two groups."""
    case = Case()

    def train(x, dout, descriptor):
        flat = {
            n: jax.lax.with_sharding_constraint(a.reshape(2, 24, -1), P(None, None, "tp"))
            for n, a in x.items()
        }
        return case.train({name: flat[name].reshape(x[name].shape) for name in x}, dout, descriptor)

    case.assert_right(run_on(cpu_mesh(tp=4), case, train, heads="tp")[0])


@pytest.mark.parametrize(
    ("case", "needed"),
    [
        # In each pass the keys and values move 3 times, and so do their gradients.
        (LONG.split("ring", True), {"collective-permute": 18}),
        (LONG.split("all_gather", False), {"all-gather": 4, "reduce-scatter": 2}),
        # Ids and places travel too.
        (LONG.but(sequences="ids", window=(9, 0)).split("ring", True), {"collective-permute": 30}),
        (
            LONG.but(sequences="offsets", same=False).split("all_gather", True, stripe_size=2),
            {"all-gather": 8, "reduce-scatter": 2},
        ),
    ],
)
def test_context_parallelism(case, needed):
    results, used = run_on(cpu_mesh(cp=4), case, sequence="cp")
    case.assert_right(results)
    assert used == needed


def test_context_and_heads_at_once():
    case = LONG.but(window=(5, 3), mask_type="no_mask", softmax_type="learnable").split(
        "ring", True
    )
    results, used = run_on(cpu_mesh(cp=2, tp=2), case, sequence="cp", heads="tp")
    case.assert_right(results)
    assert set(used) == {"collective-permute", "all-reduce"}


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_context_parallelism_inside_shard_map(strategy):
    case = LONG.but(sequences="lengths", softmax_type="learnable").split(strategy, True)
    tokens = P("dp", "cp")
    specs = {"q": tokens, "k": tokens, "v": tokens, "offset": P()}

    def train(x, dout, descriptor):
        attend = jax.shard_map(case.attend, in_specs=(specs, P("dp")), out_specs=tokens)
        out, pull_back = jax.vjp(lambda x: attend(x, descriptor), x)
        return {"out": out, **pull_back(dout)[0]}

    case.assert_right(run_on(cpu_mesh(dp=2, cp=2), case, train, batch="dp", sequence="cp")[0])


def test_explicit_axes():
    case = Case(sequences="ids", softmax_type="learnable").split("all_gather", False)
    mesh = jax.make_mesh((2, 2), ("cp", "tp"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    case.assert_right(run_on(mesh, case, sequence="cp", heads="tp")[0])


def test_dropout_does_not_depend_on_the_mesh():
    case = LONG.split("ring", False).dropping(0.4)
    results, _ = run_on(cpu_mesh(cp=2, tp=2), case, sequence="cp", heads="tp")
    with cpu_as():
        whole = functools.partial(case.train, context_parallel_axis="")
        alone = compile_for_tests(whole, *case.inputs(), None)(*case.inputs(), None)
    for name, want in alone.items():
        np.testing.assert_allclose(results[name], want, atol=1e-5)


def test_the_ring_on_one_device():
    """On a GPU, this merges what its library gives."""
    case = Case("bfloat16", queries=128, keys=128, softmax_type="learnable").split("ring", True)
    case.check(lambda *arguments: case.train_mapped(*arguments, shards=4 if ON_GPU else 2))


@pytest.mark.parametrize(
    ("strategy", "stripe", "order"),
    [
        (ReorderStrategy.DualChunkSwap, None, [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]),
        (ReorderStrategy.Striped, None, [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]),
        (ReorderStrategy.Striped, 2, [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]),
    ],
)
def test_load_balancing_orders(strategy, stripe, order):
    tokens = np.arange(12)[None]
    reordered = reorder_causal_load_balancing(tokens, strategy, 3, 1, stripe)
    assert reordered.tolist() == [order]
    restored = inverse_reorder_causal_load_balancing(reordered, strategy, 3, -1, stripe)
    assert restored.tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (LONG.but(options={"context_parallel_axis": "seq"}), "context_parallel_axis is 'seq'"),
        (LONG.but(keys=16).split("ring", False), "32 queries and 16 keys"),
        (Case(queries=6, keys=6).split("ring", False), "is 6, expected a multiple of the size"),
        (Case(queries=12, keys=12).split("ring", True), "twice the number of shards"),
        (LONG.but(bias="1hqk").split("ring", False), "takes no bias"),
        (LONG.split("star", False), "context_parallel_strategy is 'star'"),
    ],
)
def test_errors_at_trace_time(case, message):
    with jax.set_mesh(cpu_mesh(cp=4)), pytest.raises(ValueError, match=message):
        jax.eval_shape(case.attend, case.inputs()[0], None)


@pytest.mark.parametrize("balanced", [False, True])
def test_a_context_axis_needs_a_mesh(balanced):
    case = LONG.split("ring", balanced)
    with pytest.raises(ValueError, match="context_parallel_axis is 'cp', but no mesh is in force"):
        jax.eval_shape(case.attend, case.inputs()[0], None)


class Bridged(nn.Module):
    """As MaxText's models, whose `init` runs attention's `apply`."""

    @nn.compact
    def __call__(self, x):
        options = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}
        return DotProductAttention(8, 2, parent=None, **options).apply({}, x, x, x)


def test_init_needs_no_mesh_unless_it_runs_balanced_shards():
    x, tokens = np.ones((1, 32, 2, 8), np.float32), NamedSharding(cpu_mesh(cp=4), P(None, "cp"))
    init = functools.partial(Bridged().init_with_output, {})
    assert jax.eval_shape(init, x)[0].shape == x.shape
    with pytest.raises(ValueError, match="no mesh is in force"):
        jax.eval_shape(Bridged().apply, {}, x)
    with cpu_as(), pytest.raises(jax.errors.JaxRuntimeError, match="no mesh was in force"):
        compile_for_tests(init, x, in_shardings=tokens)
