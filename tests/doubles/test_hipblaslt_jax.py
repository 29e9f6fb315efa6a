"""The JAX products on the real adapter, against the double of hipBLASLt."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_chains import quantizers, results, scales_for
from jax_fixtures import RECIPES, assert_near, cpu_as, jit, normal

from transformer_engine.jax._backend import blaslt, ffi
from transformer_engine.jax._core import dense, grouped_dense
from transformer_engine.pytorch._backend import native

from .products import MATMUL, sizes

_prefixes = (f"copy{i}_" for i in itertools.count())


@pytest.fixture
def compare(become, monkeypatch):
    """Holds a function on a card to the reference, and returns the machine."""

    def compare(card, rocm, function, *arguments, compile=results, **options):
        with cpu_as(card):
            expected = jax.block_until_ready(compile(functools.partial(function))(*arguments))
        machine = become(card, rocm)
        machine.set(**options)
        monkeypatch.setattr(ffi, "_PREFIX", next(_prefixes))  # a name's handler cannot be replaced
        monkeypatch.setattr(ffi, "_load", lambda arch: native.core)
        ffi._register(native.core)
        blaslt.mx_layout.cache_clear()
        jax.clear_caches()
        with cpu_as(card, "native"):
            assert_near(compile(functools.partial(function))(*arguments), expected, 4e-3)
        return machine

    return compare


def layer(name):
    chosen = quantizers(RECIPES.get(name), scales_for(RECIPES.get(name)))
    return functools.partial(dense, quantizers=chosen)


def operands(m, n, k):
    return [x.astype(jnp.bfloat16) for x in (normal(0, m, k), normal(1, k, n), normal(2, n))]


@pytest.mark.parametrize(
    ("card", "name", "products"),
    [("gfx942", "current", 3), ("gfx942", "block", 0), ("gfx1201", "mxfp8", 0)],
)
def test_the_library_serves_the_scalings_that_it_has(compare, card, name, products):
    machine = compare(card, "7.2.4", layer(name), *operands(20, 40, 72))
    assert len(machine.take(MATMUL)) == products


def test_xla_serves_if_the_heuristic_has_nothing(compare):
    machine = compare("gfx942", "7.2.4", layer("delayed"), *operands(20, 40, 72), algorithms=0)
    assert not machine.take(MATMUL)


@pytest.mark.parametrize(("card", "rocm"), [("gfx950", "7.2.4"), ("gfx1250", "10.1")])
def test_mxfp8_finds_its_layout_and_pads_k(compare, card, rocm):
    machine = compare(card, rocm, layer("mxfp8"), *operands(40, 24, 200), compile=jit)
    assert sizes(machine)[-1] == (48, 32, 256)


@pytest.mark.parametrize(
    ("card", "rocm", "problem", "pieces"),
    [("gfx942", "7.2.4", (266_240, 3, 2), 4), ("gfx950", "10.1", (32, 48, 64), 1)],
    ids=["many tokens", "a dropped bias"],
)
def test_a_fault_is_routed_around(compare, card, rocm, problem, pieces):
    machine = compare(card, rocm, layer("none"), *operands(*problem), compile=jit)
    assert len(machine.take(MATMUL)) == pieces


def test_a_grouped_product_is_a_call_for_each_group_with_rows(compare):
    def grouped(x, kernel):
        return grouped_dense(x, kernel, np.int32([7, 0, 20]), **layer("delayed").keywords)

    machine = compare("gfx942", "7.2.4", grouped, normal(0, 30, 48), normal(1, 3, 48, 64))
    expected = [(m, n, k) for r in (16, 32) for m, n, k in ((r, 64, 48), (r, 48, 64), (48, 64, r))]
    assert sorted(sizes(machine)) == sorted(expected)
