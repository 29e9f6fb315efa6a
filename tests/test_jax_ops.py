"""The JAX ops on both back ends, against the PyTorch reference and each other."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_fixtures import BACKENDS, assert_near, jit, normal, running_on

from transformer_engine.common._activations import ACTIVATIONS
from transformer_engine.common._arch import ARCHS
from transformer_engine.common._formats import PLAIN, Cast, Fp8, Scaling
from transformer_engine.jax._backend import blaslt, ffi, gemm_routes, ops
from transformer_engine.jax._backend.device import target
from transformer_engine.jax._backend.native import for_kernel
from transformer_engine.jax._backend.quantized import Quantized, Request
from transformer_engine.jax._backend.reference.scaling import FP8_DTYPES
from transformer_engine.pytorch._backend import reference as torch_reference
from transformer_engine.pytorch._core import operand as torch_operand

CASTS = [
    Cast(Scaling.TENSOR, Fp8.E4M3),
    Cast(Scaling.CURRENT, Fp8.E5M2),
    Cast(Scaling.CURRENT, Fp8.E4M3_FNUZ, power_of_two=True, epsilon=1e9),
    Cast(Scaling.BLOCK_1D, Fp8.E4M3, power_of_two=True),
    Cast(Scaling.BLOCK_2D, Fp8.E5M2_FNUZ),
    Cast(Scaling.MX_1D, Fp8.E4M3),
    Cast(Scaling.MX_2D, Fp8.E5M2),
]
SCALE = np.float32([3.7])


@pytest.fixture(params=BACKENDS)
def backend(request):
    with running_on(request.param):
        yield request.param


@pytest.fixture
def kernels_only():
    if "native" not in BACKENDS:
        pytest.skip("the core was built for a GPU that JAX does not see")
    with running_on("native"):
        yield


def both_ways(cast, **options):
    scale = SCALE if cast.scaling == Scaling.TENSOR else None
    return Request(cast, False, True, True, True, **options), scale


def values_of(data, cast):
    """So that all NaNs are equal."""
    return np.asarray(data).view(FP8_DTYPES[cast.format]).astype(np.float32)


def assert_cast_as_pytorch_does(x, cast, forms):
    matrix = torch.tensor(np.asarray(x, np.float32).reshape(-1, x.shape[-1]))
    request, amax = torch_operand.Request(cast, False, True, True), torch.zeros(1)
    want, sink = torch_operand.allocate(matrix, matrix.shape, request, torch.tensor(SCALE), amax)
    torch_reference.quantize(matrix, *sink)
    np.testing.assert_array_equal(forms.amax, amax)
    pairs = (forms.rowwise, want.data, want.scale_inv), (forms[2], want.data_t, want.scale_inv_t)
    for got, data, scale_inv in pairs:
        got_data, got_scales = for_kernel(got.as_matrix(), tuple(data.shape))
        np.testing.assert_array_equal(values_of(got_data, cast), values_of(data, cast))
        used = np.asarray(scale_inv) != 0  # the rest is padding
        np.testing.assert_array_equal(np.asarray(got_scales)[used], scale_inv[used])


@pytest.mark.parametrize("cast", CASTS, ids=lambda cast: f"{cast.scaling.name}-{cast.format.name}")
def test_casts_equal_pytorchs_bit_for_bit(backend, cast):
    quantize = jax.jit(lambda x: ops.quantize(x, *both_ways(cast)))
    x = normal(0, 3, 50, 170) * 2.0 ** np.arange(-25, 25, dtype=np.float32)[:, None]
    x[0, :40] = 0
    for odd in (1.0, math.inf, math.nan):
        x[2, 45, 3] = odd
        assert_cast_as_pytorch_does(x, cast, quantize(x))
    assert_cast_as_pytorch_does(x * 0, cast, quantize(x * 0))


@pytest.mark.parametrize("format", Fp8)
def test_ties_round_once(backend, format):
    """A cast that goes through float16 gets the neighbours of a tie wrong."""
    exact = np.sort(values_of(np.arange(128, dtype=np.uint8), Cast(Scaling.TENSOR, format)))
    ties = (exact[1:] + exact[:-1])[np.isfinite(exact[1:])] / 2
    x = np.stack([np.nextafter(ties, ties * step) for step in np.float32([0, 1, 2])])
    request = Request(Cast(Scaling.TENSOR, format), False, True)
    found = ops.quantize(x, request, np.ones(1, np.float32)).rowwise.data
    np.testing.assert_array_equal(found, x.astype(FP8_DTYPES[format]).view(np.uint8))


def test_activations_equal_pytorchs(backend):
    x, dy = normal(0, 5, 2, 24) * 5, normal(1, 5, 24)
    x[0, :, :3] = 0, 7, -7  # where the functions have corners

    def run(function):
        wide = jnp.asarray(x[:, : 1 + function.gated])
        y = ops.activation_forward(wide, function, Request()).plain
        return y, ops.activation_backward(dy, wide, function, Request(depth=2)).plain

    found = jit(lambda: [run(function) for function in ACTIVATIONS.values()])()
    for function, (y, dx) in zip(ACTIVATIONS.values(), found):
        wide = torch.tensor(x[:, : 1 + function.gated]).flatten(1)
        want_y, want_dx, rest = torch.empty(5, 24), torch.empty_like(wide), (*[None] * 8, *PLAIN)
        torch_reference.activation_forward(wide, *function, want_y, *rest)
        torch_reference.activation_backward(torch.tensor(dy), wide, *function, want_dx, *rest)
        np.testing.assert_allclose(y, want_y, rtol=2e-5, atol=2e-5)
        np.testing.assert_allclose(dx.reshape(5, -1), want_dx, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("cast", [CASTS[1], CASTS[5]], ids=["current", "mx"])
def test_a_producer_quantizes_its_rounded_result(backend, cast):
    x, gamma = normal(0, 2, 20, 72).astype(jnp.bfloat16), normal(1, 72).astype(jnp.bfloat16)
    request = both_ways(cast)[0]._replace(plain=True)
    forms = jax.jit(lambda x: ops.norm_forward(x, gamma, gamma, (1e-5, True), request)[0])(x)
    assert_cast_as_pytorch_does(forms.plain, cast, forms)


def factor(seed, rows, k, cast):
    x = normal(seed, rows, k).astype(jnp.bfloat16)
    if cast == PLAIN:
        return Quantized(jnp.asarray(x)), np.float32(x)
    quantized = jit(lambda x: ops.quantize(x, *both_ways(cast)).rowwise)(x)
    return quantized, np.asarray(jit(lambda x: ops.dequantize(x, jnp.float32))(quantized))


ROUTED = [
    # The fault, the cast, m, n and k, and then those of the calls that the library gets.
    ({"m": {"over": 256}}, "split m", PLAIN, (300, 8, 8), [(256, 8, 8), (44, 8, 8)]),
    ({"n": {"over": 256}}, "split n", CASTS[0], (5, 300, 8), [(16, 256, 16), (16, 48, 16)]),
    ({"k": {"over": 256}}, "split longest", CASTS[0], (5, 7, 300), [(16, 16, 256), (16, 16, 48)]),
    ({"k": {"over": 8}}, "split longest", PLAIN, (5, 7, 30), []),
    ({"bias": ["bfloat16"]}, "bias as addend", CASTS[0], (5, 7, 30), [(16, 16, 32)]),
    ({"inputs": ["bfloat16"]}, "Triton", PLAIN, (5, 7, 30), []),
]


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize(("when", "route", "cast", "sizes", "calls"), ROUTED)
def test_a_fault_is_routed_around(monkeypatch, when, route, cast, sizes, calls):
    (m, n, k), bias = sizes, normal(2, sizes[1]).astype(jnp.bfloat16)
    (a, a_values), (b, b_values) = factor(0, m, k, cast), factor(1, n, k, cast)
    seen, call = [], ffi.call

    def spy(op, **operands):
        seen.append((len(operands["a"]), *operands["b"].shape))
        return call(op, **operands)

    monkeypatch.setattr(ffi, "call", spy)
    fault = {"problem": "", "when": when, "route": route}
    faulty = target()._replace(arch=dataclasses.replace(target().arch, gemm_faults=[fault]))
    op = gemm_routes.Gemm(faulty, a, b, bias.dtype, False, bias)
    found = jit(lambda a, b: gemm_routes.multiply(op._replace(a=a, b=b)))(a, b)
    assert seen == calls
    assert_near(found, a_values @ b_values.T + np.float32(bias), 4e-3)


def test_every_route_of_the_table_is_known():
    routes = {fault["route"] for arch in ARCHS.values() for fault in arch.gemm_faults}
    assert routes == set(gemm_routes._ROUTES)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("cast", [CASTS[0], CASTS[3]], ids=["tensor", "block"])
def test_xla_serves_what_the_library_declines(monkeypatch, cast):
    (a, a_values), (b, b_values) = factor(0, 5, 140, cast), factor(1, 7, 140, cast)
    monkeypatch.setattr(blaslt, "declines", lambda operands: "no algorithm")
    monkeypatch.delattr(ffi, "call")
    op = gemm_routes.Gemm(target(), a, b, jnp.dtype(jnp.float32), False)
    assert_near(jit(lambda: gemm_routes.multiply(op))(), a_values @ b_values.T, 1e-5)
