"""The chain of stages under the JAX layers, and grouped dense."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax_chains import SWIGLU, mlp, mlp_arguments, quantizers, results, scales_for
from jax_fixtures import BACKENDS, RECIPES, assert_near, cpu_as, jit, normal, running_on

import transformer_engine.pytorch as te
from transformer_engine.jax._core import Dense, Norm, Quantizers, Tap, chain, dense, grouped_dense
from transformer_engine.pytorch._selftest.training import cpu_as as torch_cpu_as

OVERRIDDEN = {
    name: dataclasses.replace(RECIPES["mxfp8"], backward_override=name)
    for name in ("dequantized", "high_precision")
}
EVERY_RECIPE = {"none": None, **RECIPES, **OVERRIDDEN}


@pytest.fixture(params=BACKENDS)
def backend(request):
    with running_on(request.param):
        yield request.param


def noise():
    """What sums in another order leave. A GPU sums FP8 products with fewer bits than float32."""
    return 2e-2 if jnp.zeros(()).device.platform != "cpu" else 1e-5


def pytorch_results(recipe, x, gamma, beta, w1, b1, w2, b2, _scales):
    hidden, _, width = w1.shape
    layer = te.LayerNormMLP(hidden, width, eps=1e-6, activation="swiglu", device="cpu")
    matrices = (w1.reshape(hidden, -1).T, b1.reshape(-1), w2.T, b2)
    for parameter, values in zip(layer.parameters(), (gamma, beta, *matrices), strict=True):
        parameter.data.copy_(torch.tensor(values))
    x = torch.tensor(x, requires_grad=True)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        y = layer(x)
    y.backward(torch.tensor(normal(9, *y.shape)))
    dgamma, dbeta, dw1, db1, dw2, db2 = (parameter.grad for parameter in layer.parameters())
    first = dw1.T.reshape(w1.shape), db1.view(b1.shape)
    return y.detach(), x.grad, dgamma, dbeta, *first, dw2.T, db2


def on_each(names, kernels_only=()):
    """The reference takes far longer to compile than a call of the kernels."""
    cases = [(backend, name) for backend in BACKENDS for name in names]
    cases += [(BACKENDS[-1], name) for name in kernels_only]
    return pytest.mark.parametrize(("backend", "name"), cases, indirect=["backend"])


@on_each(["none", *RECIPES], OVERRIDDEN)
def test_a_chain_equals_the_pytorch_layer(backend, name):
    """No size is a multiple of 16, and blocks run across the axes."""
    recipe = EVERY_RECIPE[name]
    arguments = mlp_arguments(recipe, (3, 45), 40, 70)
    found = results(functools.partial(mlp, recipe))(*arguments)
    # A last bit can tip a value to the next FP8 number. FP8 itself is off by 4e-2 here.
    tolerance = max(noise(), 2e-3) if recipe else noise()
    assert_near(found[:8], pytorch_results(recipe, *arguments), tolerance)


def test_the_cpu_follows_a_cards_formats():
    recipe = RECIPES["current"]
    arguments = mlp_arguments(recipe, (9,), 24, 16)
    with cpu_as("gfx942"), torch_cpu_as("gfx942"):
        found = results(functools.partial(mlp, recipe))(*arguments)
        assert_near(found[:8], pytorch_results(recipe, *arguments), 1e-5)
    with cpu_as("gfx90a"), pytest.raises(RuntimeError, match=r"gfx90a .* has no FP8"):
        mlp(recipe, *arguments)


def small_integers(seed, *shape):
    """FP8 holds them exactly under any scale that is a power of two."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def exactly(function, *arguments):
    def run(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, *pull_back(small_integers(9, *y.shape).astype(y.dtype))

    return jit(run)(*arguments)


@pytest.mark.parametrize(
    ("name", "x", "kernel", "axes"),
    [
        ("delayed", (4, 3, 5), (7, 5, 4, 2), ((2, 0), (1, 2))),
        ("block", (2, 3, 64), (3, 64, 5), ((-2, -1), (0, 1))),
        ("mxfp8", (33,), (33,), ((0,), (0,))),
        ("mxfp8", (3,), (5,), ((), ())),
        ("block", (0, 8), (8, 5), ((1,), (0,))),
        ("delayed", (3, 0), (0, 5), ((1,), (0,))),
        ("none", (4, 3, 5), (7, 5, 4, 2), ((2, 0), (1, 2))),
    ],
)
def test_any_axes_and_any_shape(backend, name, x, kernel, axes):
    recipe, arguments = EVERY_RECIPE[name], (small_integers(0, *x), small_integers(1, *kernel))
    chosen = quantizers(recipe, scales_for(recipe))
    found = exactly(lambda x, kernel: dense(x, kernel, None, axes, chosen), *arguments)
    tensors = [torch.tensor(array, requires_grad=True) for array in arguments]
    y = torch.tensordot(*tensors, [list(side) for side in axes])
    expected = (
        y.detach(),
        *torch.autograd.grad(y, tensors, torch.tensor(small_integers(9, *y.shape))),
    )
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want.numpy(), strict=True)


def delayed_dense(x, kernel, scales):
    return dense(x, kernel, quantizers=quantizers(RECIPES["delayed"], scales))


X, KERNEL, SCALES = normal(0, 3, 5, 16), normal(1, 16, 16), np.float32([2, 4, 8])


@functools.cache
def untransformed(backend):
    return results(delayed_dense)(X, KERNEL, SCALES)


def test_the_cotangent_of_the_scales_is_the_amaxes(backend):
    amaxes = [np.abs(array).max() for array in (X, KERNEL, normal(9, *X.shape))]
    np.testing.assert_array_equal(untransformed(backend)[3], amaxes)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(jax.vmap(f, (0, None, None)), (1, None, None), 1),
        jax.checkpoint,
        lambda f: lambda *a: lax.scan(lambda _, a: (0, f(*a)), 0, [x[None] for x in a])[1][0],
    ],
    ids=["vmap", "remat", "scan"],
)
def test_a_transformation_changes_nothing(backend, transform):
    found = results(transform(delayed_dense))(X, KERNEL, SCALES)
    assert_near(found, untransformed(backend), noise())


def test_mapped_scales_keep_their_own_amaxes():
    x = np.stack([X, 2 * X])
    found = results(jax.vmap(delayed_dense, (0, None, 0)))(x, KERNEL, np.stack([SCALES, SCALES]))
    np.testing.assert_array_equal(found[3][:, 0], np.abs(x).max((1, 2, 3)))


def test_eager_calls_and_inference(backend):
    y, pull_back = jax.vjp(delayed_dense, X, KERNEL, SCALES)
    assert_near((y, *pull_back(normal(9, *X.shape))), untransformed(backend), noise())
    np.testing.assert_array_equal(delayed_dense(X, KERNEL, SCALES), y)


def test_the_input_is_kept_in_fp8_for_the_backward_pass():
    pull_back = jax.eval_shape(lambda *a: jax.vjp(delayed_dense, *a)[1], X, KERNEL, SCALES)
    assert [x.dtype for x in jax.tree.leaves(pull_back) if x.size == X.size] == [np.uint8]


def test_a_checkpoint_policy_can_keep_the_quantized_forms():
    def products(policy):
        chosen = Quantizers(RECIPES["current"]._policy, None, "fp8")
        layer = jax.checkpoint(lambda *a: dense(*a, quantizers=chosen).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.grad(layer, (0, 1)))(X, KERNEL)).count("call=produce")

    assert products(jax.checkpoint_policies.save_only_these_names("fp8")) == products(None) - 2


def test_a_tap_a_skip_and_an_addend(backend):
    def tapped(x, gamma):
        stages = Norm(gamma), Tap(), Dense(KERNEL, addend=jnp.sin(x)), Dense(KERNEL)
        y, (normed,) = chain(x, *stages, skip=True)
        return y * normed

    def separate(x, gamma):
        normed = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * gamma
        return ((normed @ KERNEL + jnp.sin(x)) @ KERNEL + x) * normed

    with jax.default_matmul_precision("highest"):
        assert_near(results(tapped)(X, KERNEL[0]), results(separate)(X, KERNEL[0]), 1e-5)


def test_an_overflow_in_float16_reaches_the_gradients():
    x, dy = X.astype(np.float16), np.ones(X.shape, np.float16)
    gradients = jit(lambda dy: jax.vjp(delayed_dense, x, KERNEL, SCALES)[1](dy)[:2])
    assert all(np.isfinite(gradient).all() for gradient in gradients(dy))
    dy[0, 0, 0] = np.inf
    assert not any(np.isfinite(gradient).all() for gradient in gradients(dy))


GROUP_SIZES = np.int32([7, 0, 35])
GROUPED = normal(0, 45, 33), normal(1, 3, 33, 20), normal(2, 3, 20)


@functools.cache
def group_by_group(name):
    chosen = quantizers(EVERY_RECIPE[name], scales_for(EVERY_RECIPE[name]))

    def run(x, kernel, bias):
        parts = jnp.split(x, np.cumsum(GROUP_SIZES))
        outputs = [dense(*part, quantizers=chosen) for part in zip(parts, kernel, bias)]
        return jnp.concatenate([*outputs, jnp.zeros((len(parts[-1]), kernel.shape[2]))])

    with cpu_as():
        return results(run)(*GROUPED)


@on_each(["none", "delayed"], ["block", "dequantized"])
def test_grouped_dense_equals_a_dense_for_each_group(backend, name):
    """One group is empty, and the last rows belong to none."""
    recipe = EVERY_RECIPE[name]

    def grouped(x, kernel, bias):
        return grouped_dense(x, kernel, GROUP_SIZES, bias, quantizers(recipe, scales_for(recipe)))

    with jax.default_matmul_precision("highest"):
        found = results(grouped)(*GROUPED)
    assert_near(found, group_by_group(name), noise())


def test_group_sizes_can_be_mapped(backend):
    sizes, kernel = np.int32([[2, 3], [0, 4], [5, 0]]), small_integers(0, 2, 16, 16)
    x = small_integers(1, 3, 5, 16)
    found = jit(jax.vmap(grouped_dense, (0, None, 0)))(x, kernel, sizes)
    for rows, counts, y in zip(x, sizes, found):
        expected = np.einsum("mk,mkn->mn", rows[: counts.sum()], kernel.repeat(counts, 0))
        np.testing.assert_array_equal(y, np.pad(expected, ((0, 5 - len(expected)), (0, 0))))


def test_impossible_group_sizes():
    x, kernel = X[0], np.stack([KERNEL, KERNEL])
    compiled = jit(grouped_dense)
    for sizes in ([3, 3], [-1, 2], [2**31 - 1, 2**31 - 1]):
        with pytest.raises(ValueError, match="expected counts that add up to at most 5"):
            grouped_dense(x, kernel, sizes)
        assert np.isnan(compiled(x, kernel, np.int32(sizes))).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: chain(X, Dense(KERNEL[:3])), ValueError, r"expected the input to end in \[3\]"),
        (lambda: chain(X, Dense(KERNEL, KERNEL)), ValueError, r"bias has shape \[16, 16\]"),
        (lambda: chain(X, Norm(KERNEL[0, :3])), ValueError, r"gamma has shape \[3\]"),
        (lambda: chain(X, SWIGLU), ValueError, "expected 2 as its last size but one"),
        (lambda: chain(X.astype(np.int32)), TypeError, "The input is int32"),
        (lambda: dense(X, KERNEL, None, ((3,), (0,))), ValueError, "distinct axes .* rank 3"),
        (lambda: dense(X, KERNEL, None, ((1,), (0,))), ValueError, "differ in size"),
        (lambda: delayed_dense(X, KERNEL, None), ValueError, r"expected float32\[3\]"),
        (lambda: grouped_dense(X, KERNEL[None], [3]), ValueError, r"expected \[rows, k\]"),
        (lambda: grouped_dense(X[0], KERNEL[None], [1, 2]), ValueError, "expected 1 integers"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
