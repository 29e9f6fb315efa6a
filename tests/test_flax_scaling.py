"""Autocast, and the state of delayed scaling under JAX's transformations."""

import copy
import re
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.core import FrozenDict
from flax_fixtures import assert_close, exact_and_quick, loss_of, variables_of  # noqa: F401
from jax.sharding import PartitionSpec as P
from jax_fixtures import BACKENDS, RECIPES, cpu_as, cpu_mesh, running_on
from parity import error_of
from parity.flax_kinds import normal

import transformer_engine.jax as te
from transformer_engine.common import recipe

DELAYED = recipe.DelayedScaling(amax_history_len=4)
DENSE = te.flax.DenseGeneral(24)
X = normal("x", (4, 7, 20))
AMAX = float(abs(X).max())


@pytest.fixture(autouse=True)
def delayed():
    with cpu_as("gfx950"), te.autocast(True, DELAYED):
        yield


@pytest.fixture
def variables():
    return variables_of(DENSE, X)


def loss(variables, x):
    return loss_of(DENSE.apply(variables, x))


gradient, forward = jax.jit(jax.grad(loss)), jax.jit(DENSE.apply)


def step(variables, x):
    return te.update_collections({"fp8_metas": gradient(variables, x)["fp8_metas"]}, variables)


def input_scale(variables):
    """The scale that the next call would use."""
    module = te.flax.wrap_function_in_te_state_module(
        lambda generate: generate()._inner.scales, None
    )()
    return module.apply({"_overwrite_with_gradient": variables["fp8_metas"]})[0]


def assert_saw(state, *amaxes, scale):
    np.testing.assert_allclose(state["x_amax_history"][-len(amaxes) :], amaxes, rtol=1e-6)
    np.testing.assert_allclose(state["x_scale"], [scale], rtol=1e-6)


def test_an_amax_counts_until_it_leaves_the_history(variables):
    scales = []
    for factor in 8, 1, 1, 1, 1:
        variables = step(variables, factor * X)
        scales.append(variables["fp8_metas"]["x_scale"][0] * AMAX / 448)
    np.testing.assert_allclose(scales, [1 / 8, 1 / 8, 1 / 8, 1 / 8, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"margin": 2}, 448 / 16),
        ({"amax_compute_algo": "most_recent"}, 448),
        ({"amax_compute_algo": lambda history: history.sum(0)}, 448 / 5),
        (
            {"scaling_factor_compute_algo": lambda amax, old, top, r: top / amax / (3 + r.margin)},
            448 / 12,
        ),
        ({"amax_history_len": 1}, 448),  # shorter than the stored one
    ],
)
def test_recipe_options(options, scale, variables):
    with te.autocast(True, recipe.DelayedScaling(**{"amax_history_len": 4} | options)):
        assert_saw(step(step(variables, 4 * X), X)["fp8_metas"], AMAX, scale=scale / AMAX)


@pytest.mark.parametrize("bad", [0.0, np.inf, np.nan])
def test_an_extreme_step_leaves_the_scales_usable(bad, variables):
    variables, x = step(variables, X), X.copy()
    x[(0, 0, 0) if bad else ...] = bad
    assert np.isnan(forward(variables, x)).any() == np.isnan(bad)  # a cast saturates infinity
    variables = step(variables, x)
    assert_saw(variables["fp8_metas"], AMAX, 0, scale=448 / AMAX)
    assert_saw(step(variables, 2 * X)["fp8_metas"], AMAX, 0, 2 * AMAX, scale=224 / AMAX)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = te.flax.DenseGeneral(24, name="dense")
        return dense(x) + dense(2 * x)


def in_one_apply(variables, x):
    return loss_of(Twice().apply({name: {"dense": each} for name, each in variables.items()}, x))


def split_over_devices(variables, x):
    specs = {"mesh": cpu_mesh(dp=4), "in_specs": (P(), P("dp")), "out_specs": P("dp")}
    return loss_of(jax.shard_map(DENSE.apply, **specs)(variables, 2 * x))


@pytest.mark.parametrize(
    "function",
    [
        in_one_apply,
        jax.jit(in_one_apply),
        lambda v, x: loss(v, x) + loss(v, 2 * x),
        lambda v, x: jax.vmap(loss, (None, 0))(v, 2 * x).sum(),
        jax.checkpoint(lambda v, x: loss(v, 2 * x)),
        split_over_devices,
    ],
    ids=["shared", "shared in jit", "applied twice", "vmap", "checkpoint", "shard_map"],
)
def test_many_uses_make_one_update(function, variables):
    state = jax.jit(jax.grad(function))(step(variables, X), X)["fp8_metas"]
    assert_saw(state, AMAX, 2 * AMAX, scale=224 / AMAX)
    assert not te.flax._base._SPARES_BY_TRACER


@pytest.mark.parametrize(
    ("merge", "scale"),
    [(np.add, 1 / 3), (np.maximum, 1 / 2), (lambda a, b: (a + b) / 2, (1 / 1.5 + 1 / 2) / 2)],
)
def test_states_may_be_accumulated_like_gradients(merge, scale, variables):
    for _ in range(6):  # a history that was summed again in each step would grow
        states = (gradient(variables, factor * X)["fp8_metas"] for factor in (1, 2))
        variables["fp8_metas"] = jax.tree.map(merge, *states)
    assert input_scale(variables) == pytest.approx(448 / AMAX * scale)


def test_a_scan_that_shares_float32_weights_between_bf16_steps(variables):
    def scanned(variables, xs):
        return jax.lax.map(lambda x: loss(variables, x), xs).sum()

    xs = jnp.stack([X, X]).astype(jnp.bfloat16)
    grads = jax.jit(jax.grad(scanned))(variables, xs)
    assert_close(grads["params"]["kernel"], 2 * gradient(variables, xs[0])["params"]["kernel"])
    assert input_scale(grads) == pytest.approx(224 / AMAX, rel=0.01)


def test_a_float32_kernel_that_is_computed_from_the_parameters(variables):
    def masked(keep, x):
        params = variables["params"] | {"kernel": variables["params"]["kernel"] * keep}
        return loss(variables | {"params": params}, x)

    x, kernel = X.astype(jnp.bfloat16), variables["params"]["kernel"]
    got = jax.jit(jax.grad(masked))(jnp.ones_like(kernel), x)
    assert_close(got, kernel * gradient(variables, x)["params"]["kernel"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_float32_kernel_that_is_also_used_elsewhere(order, variables):
    x, kernel = X.astype(jnp.bfloat16), variables["params"]["kernel"]
    terms = (
        lambda v: jnp.square(v["params"]["kernel"]).sum(),
        lambda v: loss(v, x),
        lambda v: 3 * v["params"]["kernel"].T.sum(),
    )
    got = jax.jit(jax.grad(lambda v: sum(term(v) for term in terms[::order])))(variables)
    alone = gradient(variables, x)["params"]["kernel"]
    assert (alone.dtype, got["params"]["kernel"].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(got["params"]["kernel"], alone.astype(jnp.float32) + 2 * kernel + 3)


def test_the_zero_gradient_of_an_unused_module_is_a_fresh_state(variables):
    zeros = variables | {"fp8_metas": jax.tree.map(jnp.zeros_like, variables["fp8_metas"])}
    assert_close(step(zeros, X), step(variables, X), 0)


def test_evaluation_changes_nothing(variables):
    assert_close(DENSE.apply(variables, X, mutable=True)[1], variables, 0)


def test_a_state_moves_to_a_card_with_a_smaller_maximum(variables):
    variables = step(variables, X)
    with cpu_as("gfx942"):
        assert input_scale(variables) == pytest.approx(240 / AMAX)


def test_scanned_and_recomputed_layers_equal_plain_ones():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return te.flax.LayerNormMLP(12, name="mlp")(x)[0], None

    def stack(block):
        axes = {"variable_axes": {True: 0}, "metadata_params": {nn.PARTITION_NAME: None}}
        return nn.scan(block, split_rngs={"params": True}, length=2, **axes)()

    def unrolled(variables):
        first, second = (jax.tree.map(lambda v, i=i: v[i], variables) for i in range(2))
        return loss_of(Block().apply(second, Block().apply(first, X)[0]))

    model = stack(nn.remat(Block))
    variables = variables_of(model, X)
    got = jax.jit(jax.grad(lambda v: loss_of(model.apply(v, X))))(variables)
    assert_close(got, jax.jit(jax.grad(unrolled))(variables))


def test_under_the_nnx_bridge():
    model = nnx.bridge.ToNNX(
        te.flax.LayerNormDenseGeneral(8, enable_layernorm=False, kernel_axes=("embed", "mlp")),
        nnx.Rngs(0),
    )
    state = nnx.variable_type_from_name("fp8_metas", allow_register=True)

    @nnx.jit
    def train(model):
        wanted = nnx.DiffState(0, nnx.Any(nnx.Param, state))
        grads = nnx.grad(lambda model: loss_of(model(X)), argnums=wanted)(model)
        nnx.update(model, nnx.filter_state(grads, state))

    train(model.lazy_init(X))
    assert model.x_scale[0] == pytest.approx(448 / AMAX)


def test_a_jitted_function_follows_the_autocast_around_it(variables):
    traced = []

    @jax.jit
    def function(x):
        traced.append(type(te.quantize.get_global_quantize_recipe()))
        return DENSE.apply(variables, x)

    results = []
    for each in None, recipe.Float8CurrentScaling(), DELAYED, recipe.Float8CurrentScaling():
        with te.fp8_autocast(each is not None, each):
            results.append(function(X))
    assert traced == [type(None), recipe.Float8CurrentScaling, recipe.DelayedScaling]
    assert all(0.01 < error_of(y, results[0]) < 0.1 for y in results[1:])


def test_the_backward_pass_keeps_the_recipe_of_the_forward_pass(variables):
    def inside(variables):
        with te.autocast(True, DELAYED):
            return loss(variables, X)

    with te.autocast(False):
        got = jax.grad(jax.jit(inside))(variables)
    assert_close(got, gradient(variables, X))


def test_a_thread_has_its_own_setting():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(te.quantize.get_global_quantize_recipe()))
    thread.start()
    thread.join()
    assert seen == [None] and te.quantize.get_global_quantize_recipe() == DELAYED


def test_a_dot_general_class_quantizes_a_stock_layer(variables):
    stock = nn.Dense(24, dot_general_cls=te.flax.make_dot_general_cls(DELAYED))
    with te.autocast(False):
        theirs = variables_of(stock, X)
        grads = jax.jit(jax.grad(lambda v: loss_of(stock.apply(v, X))))(theirs)
    want = gradient(variables, X)
    assert_close(grads["params"], want["params"])
    assert_close(grads["_overwrite_with_gradient"], {"TEWrapper_dot_general_0": want["fp8_metas"]})


@pytest.mark.parametrize("name", [None, "delayed", "mxfp8"])
def test_a_grouped_dense_module(name):
    module = te.flax.make_grouped_dense_cls(RECIPES.get(name))
    args = normal("x", (9, 20)), normal("w", (3, 20, 6)), np.array([4, 0, 5], np.int32)
    with te.autocast(False):
        y = jax.jit(module.apply)(variables_of(module, *args), *args)
    error = error_of(y, np.concatenate([args[0][:4] @ args[1][0], args[0][4:] @ args[1][2]]))
    assert 0.01 < error < 0.08 if name else error < 1e-5


def test_the_calls_that_maxtext_makes(variables):
    class Wrapper(te.flax.module.TransformerEngineBase):
        @nn.compact
        def __call__(self, x, kernel):
            quantizers = self.generate_quantizer_set(
                "", "_overwrite_with_gradient", "quantization", fp8_recipe=DELAYED, n_groups=None
            )
            collectives = te.cpp_extensions.noop_collective_op_set
            options = {"quantizer_set": quantizers, "collective_op_set": collectives}
            return te.dense.dense(x, kernel, contracting_dims=((2,), (0,)), **options)

    def function(state):
        return loss_of(Wrapper().apply(state, X, variables["params"]["kernel"]))

    resource = te.MeshResource("data", "tensor", "tensor_sequence", "fsdp", None, "context")
    policy = jax.checkpoint_policies.save_only_these_names("quantization")
    with te.autocast(False), te.sharding.global_shard_guard(resource):
        state = {"_overwrite_with_gradient": variables["fp8_metas"]}
        state = jax.jit(jax.grad(jax.checkpoint(function, policy=policy)))(state)
    assert_saw(state["_overwrite_with_gradient"], AMAX, scale=448 / AMAX)


def test_a_quantizer_set_is_an_opaque_pytree(variables):
    module = te.flax.wrap_function_in_te_state_module(lambda generate: generate(), DELAYED)()
    made, _ = module.init_with_output({})
    for each in (made, te.quantize.noop_quantizer_set):
        assert repr(each).startswith("QuantizerSet(") and type(each) is te.quantize.QuantizerSet
        assert not [name for name in dir(each) if not name.startswith("_")]
    kernel = variables["params"]["kernel"]
    y = jax.jit(lambda given: te.dense.dense(X[0], kernel, quantizer_set=given))(made)
    assert 0.01 < error_of(y, X[0] @ kernel) < 0.08


def test_update_collections_keeps_the_kind_and_the_original():
    original = {"params": {"a": 1}, "fp8_metas": {"b": 2}}
    merged = te.update_collections(FrozenDict(fp8_metas={"c": 3}), original)
    assert (
        merged == {"params": {"a": 1}, "fp8_metas": {"c": 3}} and type(merged["fp8_metas"]) is dict
    )
    assert original["fp8_metas"] == {"b": 2}
    assert isinstance(te.update_collections({}, FrozenDict(original)), FrozenDict)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((DELAYED,), TypeError, "enabled is a recipe"),
        ((True, recipe.DelayedScaling), TypeError, "expected an instance"),
        ((True, recipe.NVFP4BlockScaling()), NotImplementedError, "NVFP4"),
        ((True, recipe.DelayedScaling(fp8_dpa=True)), NotImplementedError, "fp8_dpa"),
        ((True, None, "data"), TypeError, "expected a MeshResource"),
    ],
)
def test_a_bad_autocast_leaves_the_setting(arguments, error, message):
    with pytest.raises(error, match=message), te.autocast(*arguments):
        pass
    assert te.quantize.get_global_quantize_recipe() == DELAYED


def test_a_card_without_fp8_is_told_so():
    supported, modes = te.quantize.is_scaling_mode_supported, te.quantize.ScalingMode
    assert supported(modes.MXFP8_1D_SCALING, 0) == (True, "")
    assert not supported(modes.NVFP4_1D_SCALING)[0]
    with cpu_as("gfx90a"), pytest.raises(RuntimeError, match="FP8"), te.autocast(True):
        pass


def test_missing_state_is_named(variables):
    with pytest.raises(ValueError, match="lack fp8_metas/x_scale"):
        DENSE.apply({"params": variables["params"]}, X)


def test_the_package_does_not_import_torch():
    program = "import sys, transformer_engine as te; te.jax.flax; assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path = {sys.path}; {program}"], check=True
    )


def _accumulators(given):
    """Whether each GEMM handler of a step may sum quickly: forward, then the two gradients."""
    with jax.default_device(jax.devices()[0]), running_on("native"), te.autocast(True, given):
        variables = jax.eval_shape(DENSE.init, jax.random.key(0), X)
        step = jax.value_and_grad(lambda v, x: DENSE.apply(v, x).sum(), (0, 1))
        text = jax.jit(step).lower(variables, X).as_text()
    return [int(flag) for flag in re.findall(r"\bfast = (\d)", text)]


@pytest.mark.skipif("native" not in BACKENDS, reason="this core runs on neither device")
def test_fp8_sums_are_quick_unless_asked_otherwise(monkeypatch):
    default = recipe.Float8CurrentScaling()
    chosen = recipe.Float8CurrentScaling(fp8_gemm_wgrad=recipe.MMParams(True))
    for given in (DELAYED, default, copy.deepcopy(default)):
        assert _accumulators(given) == [1, 1, 1]
    assert _accumulators(chosen) == _accumulators(copy.deepcopy(chosen)) == [1, 1, 0]
    assert default._policy.fast_accumulation == (True, False, False)  # PyTorch's
    monkeypatch.setenv("NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION", "1")
    assert _accumulators(DELAYED) == _accumulators(default) == [0, 0, 0]
