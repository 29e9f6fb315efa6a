"""A TransformerLayer on four CPU devices."""

import functools
import json
import math
from collections import Counter

import jax
import pytest
from flax import linen as nn
from flax_fixtures import LLAMA, assert_close, exact_and_quick, loss_of  # noqa: F401
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jax_fixtures import RECIPES, collectives, cpu_as, cpu_mesh
from parity.flax_kinds import leaves, normal, seeded

import transformer_engine.jax as te
from transformer_engine.jax import sharding

# No two of batch, sequence, hidden and MLP sizes agree, whole or split.
X = normal("x", (4, 20, 32))
LAYER = te.flax.TransformerLayer(
    **LLAMA | {"num_attention_heads": 8, "num_gqa_groups": 4, "mlp_hidden_size": 56},
    enable_sequence_parallel=True,
)
TOKENS = P(sharding.BATCH_AXES, sharding.SEQLEN_TP_AXES, sharding.HIDDEN_AXES)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with cpu_as():
        yield


def train(variables, x):
    y, pull_back = jax.vjp(LAYER.apply, variables, x)
    grads, dx = pull_back(jax.numpy.asarray(normal("dy", y.shape)))
    return {"y": y, "dx": dx, "grads": grads}


@functools.cache
def unsharded(name):
    """The boxed variables, and the results."""
    with te.autocast(name is not None, RECIPES.get(name)):
        variables = seeded(LAYER.init, X)
        return variables, jax.jit(train)(nn.unbox(variables), X)


def sharded(name, sizes, axis_type=AxisType.Auto):
    """The results, and the collectives."""
    mesh = Mesh(cpu_mesh(**sizes).devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))
    resource = te.MeshResource(**{f"{axis}_resource": axis for axis in sizes})
    specs = nn.get_partition_spec(unsharded(name)[0]), TOKENS
    args = nn.unbox(unsharded(name)[0]), X
    with jax.set_mesh(mesh), te.autocast(name is not None, RECIPES.get(name), resource):
        rules = te.flax.extend_logical_axis_rules(())
        weights, tokens = nn.logical_to_mesh_sharding(specs, mesh, rules)
        args = jax.device_put(args, (weights, tokens))
        step = jax.jit(train, out_shardings={"y": tokens, "dx": tokens, "grads": weights})
        compiled = step.lower(*args).compile()
        return compiled(*args), collectives(compiled)


def by_size(found, *kinds):
    """The number of arrays of each size, apart from amaxes."""
    counts = Counter()
    for (kind, array), count in found.items():
        size = math.prod(json.loads(array[array.index("[") :]))
        if kind in kinds and size > 3:
            counts[size * (2 if kind == "reduce-scatter" else 1)] += count
    return counts


def needed(sizes, forms):
    """What a layout has to gather and to sum. FP8 gathers two `forms` of each operand."""
    tensor, batch = (
        math.prod(sizes.get(axis, 1) for axis in pair) for pair in (("tp", "tpsp"), ("dp", "fsdp"))
    )
    params = leaves(unsharded(None)[0]["params"])
    kernels = [value.size // tensor for path, value in params.items() if "kernel" in path]
    tokens = [X.size // batch]
    # The inputs of query, kv and wi, and the gradients of out and wo. Unquantized, two are one.
    gathered = kernels * ("fsdp" in sizes) + tokens * (3 + forms) * ("tpsp" in sizes)
    # The results of out and wo, and the input gradients of query, kv and wi.
    summed = kernels * (batch > 1) + tokens * 5 * (tensor > 1)
    return Counter(gathered * forms), Counter(summed + [32, 32] * (batch > 1 or "tpsp" in sizes))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (None, {"dp": 2, "tp": 2}),
        (None, {"fsdp": 4}),
        (None, {"tpsp": 4}),
        ("delayed", {"fsdp": 2, "tpsp": 2}),  # a reduce-scatter is over two devices
    ],
    ids=str,
)
def test_equals_one_device_with_only_the_collectives_needed(name, sizes):
    results, found = sharded(name, sizes)
    assert_close(results, unsharded(name)[1])
    assert {kind for kind, _ in found} <= {"all-gather", "all-reduce", "reduce-scatter"}
    gathered, summed = needed(sizes, forms=2 if name else 1)
    assert by_size(found, "all-gather") <= gathered
    assert by_size(found, "all-reduce", "reduce-scatter") == summed


def test_explicit_mesh_axes():
    results, _ = sharded(None, {"fsdp": 2, "tpsp": 2}, AxisType.Explicit)
    assert_close(results, unsharded(None)[1])


def test_a_size_that_the_mesh_does_not_divide_stays_whole():
    names = sharding.BATCH_AXES, sharding.SEQLEN_TP_AXES, sharding.HIDDEN_AXES
    resource = te.MeshResource("dp", tpsp_resource="tp")
    with jax.set_mesh(cpu_mesh(dp=2, tp=2)), sharding.global_shard_guard(resource):
        y = sharding.with_sharding_constraint_by_logical_axes(jax.numpy.asarray(X[:1]), names)
    assert y.addressable_shards[0].data.shape == (1, 10, 32)


def test_rules_are_extended_and_not_overruled():
    with sharding.global_shard_guard(te.MeshResource("data", "model", fsdp_resource="shard")):
        rules = te.flax.extend_logical_axis_rules([("vocab", "model"), ("nvte_w_tp", "model")])
        with pytest.raises(ValueError, match="maps 'nvte_head' to 'data'"):
            te.flax.extend_logical_axis_rules([("nvte_head", "data")])
    assert rules[0] == ("vocab", "model") and len(rules) == len(dict(rules))
    assert dict(rules)["nvte_batch"] == ("data", "shard")


@pytest.mark.parametrize(
    ("resource", "rules", "message"),
    [
        ({"tp_resource": "model"}, (), "tp_resource is 'model', expected an axis of the mesh"),
        ({"tp_resource": "a", "tpsp_resource": "b"}, (), "only one of them"),
        ({}, (("nvte_batch", "data"),), "is 'data', expected an axis of the mesh"),
    ],
)
def test_a_wrong_mesh_axis_is_named(resource, rules, message):
    guard = sharding.global_shard_guard(te.MeshResource(**resource))
    with (
        jax.set_mesh(cpu_mesh(a=2, b=2)),
        guard,
        nn.logical_axis_rules(rules),
        pytest.raises(ValueError, match=message),
    ):
        jax.eval_shape(LAYER.init, jax.random.key(0), X)


def test_a_reduce_scatter_splits_the_sequence():
    tex, kernel = te.cpp_extensions, normal("w", (32, 8))
    collective = tex.CollectiveOpSet.create(tex.CollectiveOp.REDUCE_SCATTER)
    dense = functools.partial(
        te.dense.dense, contracting_dims=((2,), (0,)), collective_op_set=collective
    )
    with jax.set_mesh(cpu_mesh(t=4)), te.autocast(mesh_resource=te.MeshResource(tpsp_resource="t")):
        y = jax.jit(dense)(X, jax.device_put(kernel, P("t")))
    assert y.addressable_shards[0].data.shape == (4, 5, 8)
    assert_close(y, X @ kernel)
    with pytest.raises(ValueError, match="multiple of tensor_parallel_size"):
        tex.collective_gemm_bootstrap(4, 1, 0, 3)
