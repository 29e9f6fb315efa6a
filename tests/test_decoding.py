"""A step of decoding that runs as one chain gives the bits that its modules give when called."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from call_events import profile
from conftest import HOST_BUILD
from test_host_work import PACKAGE
from test_joint import KINDS, new_layer, table
from training import MODES, assert_same_run, called_apart, under
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
from transformer_engine.pytorch._selftest.training import cpu_as, forget_plans
from transformer_engine.pytorch.attention import _cached_call, _triton
from transformer_engine.pytorch.attention.inference import NonPagedKVCacheManager

PAGED = {"is_paged": True, "page_size": 2, "total_num_pages": 14}
HALF = torch.float16  # Triton's interpreter has no bfloat16

# Each step, and whether it can be joined: pasts that differ, another order, a wait, a newcomer.
STEPS = [
    ({"a": 3, "b": 1}, False),
    ({"a": 1, "b": 1}, True),
    ({"b": 1, "a": 1}, True),
    ({"b": 0, "a": 1}, False),
    ({"a": 2, "c": 2, "b": 2}, True),
    ({"c": 1}, True),
]
SHORT = STEPS[:3]


@pytest.fixture(autouse=True)
def _triton_without_gradients():
    forget_plans()  # or other tests' tapes would delay these
    with only_triton(), torch.no_grad():
        yield


def layers_of(*options, dtype=HALF):
    return torch.nn.ModuleList(
        new_layer(DEVICE, dtype, layer_number=number, **own).eval()
        for number, own in enumerate(options, 1)
    )


def cache_for(layers, length=12, **options):
    heads = next(m for m in layers.modules() if isinstance(m, te.DotProductAttention))._heads
    return te.InferenceParams(3, length, *heads[1], next(layers.parameters()).dtype, **options)


def step_of(layers, cache, counts, angles=None):
    """Its output, and how many layers ran attention apart."""
    cache.pre_step(counts)
    return passed(layers, cache, (len(counts), max(counts.values())), angles)


def passed(layers, cache, shape, angles=None):
    x = torch.randn(*shape, 32).to(next(layers.parameters()))
    if next(m.qkv_format for m in layers.modules() if hasattr(m, "qkv_format")) == "sbhd":
        x = x.transpose(0, 1)
    run = _cached_call.CachedCall.run
    with mock.patch.object(_cached_call.CachedCall, "run", autospec=True, side_effect=run) as apart:
        for layer in layers:
            x = layer(x, rotary_pos_emb=angles, inference_params=cache)
    return x, apart.call_count


def stored(cache):
    return [x.clone() for pair in cache.cache_manager.cache.values() for x in pair]


def both_ways(layers, steps=STEPS, angles=None, **options):
    runs = []
    for model in layers, called_apart(copy.deepcopy(layers)):
        cache, trace = cache_for(model, **options), []
        torch.manual_seed(2)
        for counts, joins in steps:
            y, apart = step_of(model, cache, counts, angles)
            assert apart == (0 if joins and model is layers else len(layers))
            trace += y, *stored(cache)
        runs.append(trace)
    assert_same_run(*runs)


@pytest.mark.parametrize(
    ("kind", "rotated", "layout"),
    [("gpt", False, {}), ("llama", True, PAGED), ("batch first", True, {}), ("lean", False, PAGED)],
)
def test_layers(kind, rotated, layout):
    angles = table(DEVICE) if rotated else None
    both_ways(layers_of(KINDS[kind], KINDS[kind]), STEPS, angles, **layout)


@pytest.mark.parametrize("mode", MODES[1:])
def test_in_fp8(mode):
    with under(mode):
        both_ways(layers_of(KINDS["llama"]), SHORT, table(DEVICE))


def test_layers_of_one_step_keep_their_own_options():
    window, capped = {"window_size": (1, 0)}, {"softcap": 0.5}
    both_ways(layers_of(window, {}, capped, window), SHORT)


def test_attention_alone_in_float32_and_inference_mode():
    attention = te.MultiheadAttention(32, 2, qkv_format="bshd", device=DEVICE).eval()
    with torch.inference_mode():
        both_ways(torch.nn.ModuleList([attention]), SHORT, table(DEVICE))


def test_a_tape_of_native_launches_serves_other_caches_and_tables():
    with cpu_as(backend="native" if HOST_BUILD else "reference"):
        layers = layers_of(KINDS["llama"])
        both_ways(layers, [*SHORT, SHORT[-1]], table(DEVICE))
        both_ways(layers, SHORT, table(DEVICE, 7, 8), length=7, **PAGED)
        both_ways(layers, SHORT, table(DEVICE).half())


def test_keys_in_parts(monkeypatch):
    monkeypatch.setattr(_triton, "_key_parts", lambda *call: 4)
    both_ways(layers_of(KINDS["llama"]), SHORT, table(DEVICE))


class Own(NonPagedKVCacheManager):
    pass


@pytest.mark.parametrize("cause", ["gradients", "manager", "sinks"])
def test_what_has_to_run_apart(cause):
    layers = layers_of({"softmax_type": "off-by-one"} if cause == "sinks" else {})
    cache = cache_for(layers, custom_cache_manager=Own if cause == "manager" else None)
    with torch.set_grad_enabled(cause == "gradients"):
        assert [step_of(layers, cache, {0: 1})[1] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("of_class", [False, True])
@pytest.mark.parametrize("of_manager", [False, True])
def test_a_patch_sees_every_step(of_manager, of_class):
    layers = layers_of({})
    cache = cache_for(layers)
    owner = cache.cache_manager if of_manager else cache
    with mock.patch.object(type(owner) if of_class else owner, "step", wraps=owner.step) as step:
        for _ in range(3):
            step_of(layers, cache, {0: 1})
    assert step.call_count == 3


def test_lengths_that_are_changed_between_two_layers():
    layers, outputs = layers_of({}, {}), []
    for model in layers, called_apart(copy.deepcopy(layers)):
        cache = cache_for(model)
        torch.manual_seed(2)
        step_of(model, cache, {0: 3})
        step_of(model[:1], cache, {0: 1})
        cache.cu_seqlens_kv[1:] -= 2
        outputs.append(passed(model[1:], cache, (1, 1))[0])
    assert torch.equal(*outputs)


def test_a_bad_call_after_a_good_one_in_the_same_step_stores_nothing():
    layers, twin = layers_of({}, {}), layers_of({})
    cache, angles = cache_for(layers), table(DEVICE)
    step_of(layers, cache, {0: 2, 1: 2}, angles)
    assert step_of(layers[:1], cache, {0: 1, 1: 1}, angles)[1] == 0
    before = stored(cache)
    for model, shape, own, error, message in (
        (layers[1:], (2, 1), angles[:2], ValueError, "has 2 positions, but 3 are needed"),
        (layers[1:], (1, 2), angles, ValueError, "The input has 1 sequences of 2 tokens"),
        (copy.deepcopy(layers[1:]).float(), (2, 1), angles, TypeError, "has dtype torch.float16"),
        (twin, (2, 1), angles, ValueError, "Two modules have layer_number 1"),
    ):
        with pytest.raises(error, match=message):
            passed(model, cache, shape, own)
    assert_same_run(stored(cache), before)
    assert passed(layers[1:], cache, (2, 1), angles)[1] == 0


def test_a_used_cache_can_be_pickled_and_is_freed():
    layers = layers_of({})
    cache = cache_for(layers)
    assert [step_of(layers, cache, {0: 1})[1] for _ in range(3)] == [1, 0, 0]
    assert_same_run(stored(pickle.loads(pickle.dumps(cache))), stored(cache))
    keys = weakref.ref(cache.cache_manager.cache[1][0])
    del cache
    gc.collect()
    assert keys() is None


def test_a_later_layer_makes_few_calls():
    layers, angles, calls = layers_of(KINDS["llama"], KINDS["llama"]), table(DEVICE), []
    cache, x = cache_for(layers), torch.randn(1, 1, 32).to(DEVICE, HALF)

    def count(frame, event, _):
        name = frame.f_code.co_filename
        calls.append(event == "call" and name.startswith(PACKAGE) and "_backend" not in name)

    for _ in range(4):
        step_of(layers, cache, {0: 1}, angles)
    cache.pre_step({0: 1})
    layers[0](x, rotary_pos_emb=angles, inference_params=cache)
    profile(lambda: layers[1](x, rotary_pos_emb=angles, inference_params=cache), count)
    assert sum(calls) <= 48
