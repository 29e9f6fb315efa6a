"""Recipes, autocast and delayed scaling, where they meet recomputation, evaluation and threads."""

import copy
import gc
import math
import pickle
import threading
import weakref

import pytest
import torch
from conftest import cpu_as
from torch.utils.checkpoint import checkpoint
from training import (
    MODES,
    RECIPES,
    assert_same_run,
    batch,
    error,
    scales_of,
    small_model,
    train,
    under,
)

import transformer_engine.pytorch as te
from transformer_engine.common import recipe


def plain_run(device, mode, layers=lambda model: model):
    model = small_model(device)
    return train(model, under(mode)(torch.nn.Sequential(*layers(model))))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("style", ["whole", "each", "nested", "inside", "twice"])
def test_recomputation_equals_the_plain_run(device, mode, reentrant, style):
    model = small_model(device)

    def wrap(function):
        return lambda x: again(reentrant)(function, x)

    def each(x):
        for module in model:
            x = wrap(module)(x)
        return x

    forward = {
        "whole": under(mode)(wrap(model)),
        "each": under(mode)(each),
        "nested": under(mode)(wrap(each)),
        "inside": wrap(under(mode)(model)),
        "twice": under(mode)(lambda x: each(each(x))),
    }[style]
    want = plain_run(device, mode, lambda model: [model] * (2 if style == "twice" else 1))
    assert_same_run(train(model, forward), want)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_recomputation_finds_its_own_microbatch(device, reentrant, order):
    def run(wrap):
        model, inputs = small_model(device), [batch(i, device) for i in range(3)]
        modes = ("delayed", "block", "delayed")
        losses = [under(m)(wrap)(model, x).square().sum() for m, x in zip(modes, inputs)]
        for i in order:
            losses[i].backward(retain_graph=True)
        under("delayed")(wrap)(model, batch(3, device))
        losses[0].backward()
        return [x.grad for x in inputs] + [p.grad for p in model.parameters()] + scales_of(model)

    recomputed = run(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert_same_run(recomputed, run(lambda model, x: model(x)))


def again(reentrant):
    if reentrant is None:
        return lambda function, x: function(x)
    return lambda function, x: checkpoint(function, x, use_reentrant=reentrant)


def interleaved(model, call, other, x):
    with under("delayed"):
        first, second = call(model, x), call(model, x * 3)
    first.sum().backward()
    return under("delayed")(call)(model, x * 5) + second


def two_recipes(model, call, other, x):
    return call(lambda x: under("block")(model)(model(under("delayed")(model)(x))), x)


def fp8_switched_off_inside(model, call, other, x):
    return under("delayed")(call)(lambda x: under("plain")(model)(model(x)), x)


def both_kinds(model, call, other, x):
    return under("delayed")(call)(model, x) + under("delayed")(other)(model, x * 3)


def in_eval_mode(model, call, other, x):
    return under("delayed")(call)(model.eval(), x)


def quantized_edges(model, call, other, x):
    def edges(x):
        return model[2](model[1](model[0](x, fp8_output=True)), fp8_grad=True)

    return under("delayed")(call)(edges, x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [interleaved, two_recipes, fp8_switched_off_inside, both_kinds, in_eval_mode, quantized_edges],
)
def test_recomputation_under_unusual_schedules(device, reentrant, schedule):
    def run(call, other):
        model = small_model(device)
        return train(model, lambda x: schedule(model, call, other, x))

    got, want = run(again(reentrant), again(not reentrant)), run(again(None), again(None))
    for a, b in zip(got, want, strict=True):  # segments may sum a gradient in another order
        assert error(a, b) < 1e-6


def test_a_frozen_trunk_gets_scales(device):
    trunk, head = (te.Linear(16, 16, device=device) for _ in range(2))
    with under("delayed"):
        head(torch.no_grad()(trunk)(torch.full((2, 16), 896.0, device=device)))
    assert trunk.fp8_meta["scaling_fwd"].scale[0] == 0.5


@pytest.mark.parametrize("quiet", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("outermost", [True, False])
def test_an_evaluation_leaves_the_scales_alone(device, quiet, outermost):
    model = small_model(device)
    wrappers = (under("delayed"), quiet()) if outermost else (quiet(), under("delayed"))

    def evaluate():
        wrappers[1](wrappers[0](model))(batch(9, device) * 100)
        with quiet(), te.autocast(recipe=recipe.DelayedScaling(amax_history_len=2)):
            model(batch(9, device))

    evaluate()
    got = train(model, under("delayed")(model), between=evaluate)
    assert_same_run(got, plain_run(device, "delayed"))


@pytest.mark.parametrize("odd", [0.0, 1e-42, math.inf, math.nan])
def test_scales_stay_finite_and_recover(any_backend, odd):
    m, x = te.Linear(16, 16, device=any_backend), torch.randn(16, 16, device=any_backend)
    spoiled = torch.zeros_like(x)
    spoiled[0, 0] = odd
    y = under("delayed")(m)(spoiled)
    y.backward(spoiled)
    assert y[0].isnan().all().item() == math.isnan(odd)
    assert all(t.isfinite().all() for t in scales_of(m))
    under("delayed")(m)(x).backward(x)
    assert m.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(448 / x.abs().max().item())


def test_calibration_records_without_quantizing(device):
    m, x = te.Linear(16, 16, device=device), torch.randn(16, 16, device=device)
    with torch.no_grad(), te.autocast(enabled=False, calibrating=True):
        y = m(x)
    assert torch.equal(y, m(x))
    want = [448 / t.abs().max().item() for t in (x, m.weight)]
    assert m.fp8_meta["scaling_fwd"].scale[:2].tolist() == pytest.approx(want)


def test_functions_can_compute_the_scale(device):
    custom = recipe.DelayedScaling(
        amax_history_len=4,
        amax_compute_algo=lambda history: history.sum(0),
        scaling_factor_compute_algo=lambda amax, old, fp8_max, recipe: fp8_max / amax / 8,
    )
    m = te.Linear(16, 16, device=device)
    for value in (3.0, 4.0):
        te.autocast(recipe=custom)(m)(torch.full((2, 16), value, device=device))
    assert m.fp8_meta["scaling_fwd"].scale[0].item() == 8
    assert m.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist() == [0, 0, 3, 4]


def test_only_the_outermost_autocast_updates(device):
    m, x = te.Linear(16, 16, device=device), torch.ones(2, 16, device=device)
    plain = m(x)
    with under("delayed"):
        with under("delayed"):
            m(x)
        with te.fp8_autocast(enabled=False):
            assert torch.equal(m(x), plain)
        assert m.fp8_meta["scaling_fwd"].scale[0] == 1
    assert m.fp8_meta["scaling_fwd"].scale[0] == 448


def test_threads_are_independent(device):
    models = {mode: small_model(device) for mode in MODES}
    got, barrier = {}, threading.Barrier(len(MODES), timeout=60)

    def work(mode):
        def forward(x):
            barrier.wait()
            return models[mode](x)

        got[mode] = train(models[mode], under(mode)(forward))

    threads = [threading.Thread(target=work, args=(mode,)) for mode in MODES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for mode in MODES:
        assert_same_run(got[mode], plain_run(device, mode))


def test_a_deleted_model_is_freed(device):
    model = small_model(device)
    train(model, under("delayed")(lambda x, m=model: checkpoint(m, x, use_reentrant=False)))
    kept = [weakref.ref(model[0]), weakref.ref(model[0].fp8_meta["scaling_fwd"].amax_history)]
    del model
    gc.collect()
    assert [reference() for reference in kept] == [None, None]


def test_a_failed_backward_pass_does_not_stop_later_updates(device):
    m, x = te.Linear(16, 16, device=device), torch.ones(2, 16, device=device, requires_grad=True)
    y = under("delayed")(m)(x).sum()
    handle = x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward(retain_graph=True)
    handle.remove()
    y.backward()
    assert m.fp8_meta["scaling_bwd"].scale[0] == 57344


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_a_card_without_fp8_says_so(arch, monkeypatch):
    monkeypatch.setattr(te.quantization, "current_device", lambda: torch.device("cpu"))
    with cpu_as(arch):
        for ask in (te.is_fp8_available, te.is_mxfp8_available, te.is_fp8_block_scaling_available):
            available, reason = ask(return_reason=True)
            assert ask() is available is False and arch in reason
        with pytest.raises(RuntimeError, match=f"{arch} .* has no FP8"), te.autocast():
            pass
        with te.autocast(enabled=False):
            assert small_model("cpu")(torch.ones(32)).shape == (32,)
    assert te.is_fp8_available(return_reason=True) == (True, "")


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: recipe.DelayedScaling(fp8_format=recipe.Format.E5M2), "fp8_format"),
        (lambda: recipe.DelayedScaling(amax_history_len=0), "amax_history_len"),
        (lambda: recipe.DelayedScaling(amax_compute_algo="mean"), "amax_compute_algo"),
        (lambda: recipe.DelayedScaling(margin="1"), "margin"),
        (lambda: recipe.DelayedScaling(backward_override="dequantized"), "backward_override"),
        (lambda: recipe.DelayedScaling(margn=1), "margn"),
        (lambda: recipe.Float8BlockScaling(x_block_scaling_dim=3), "x_block_scaling_dim"),
        (lambda: recipe.MXFP8BlockScaling(margin=1), "margin"),
        (lambda: te.autocast(recipe="delayed"), "recipe is 'delayed'"),
        (lambda: te.autocast(RECIPES["block"]), "enabled is a recipe"),
    ],
)
def test_wrong_recipes_are_named(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()


def test_a_recipe_can_be_changed_and_copied(device):
    m, x = te.Linear(16, 16, device=device), torch.randn(4, 16, device=device)
    changed = recipe.Float8CurrentScaling()
    before = te.autocast(recipe=changed)(m)(x)
    with pytest.raises(ValueError, match="fp8_format"):
        changed.fp8_format = "E4M3"
    changed.use_power_2_scales = True
    assert changed == recipe.Float8CurrentScaling(use_power_2_scales=True)
    after = te.autocast(recipe=changed)(m)(x)
    assert not torch.equal(after, before)
    for twin in (copy.deepcopy(changed), pickle.loads(pickle.dumps(changed))):
        assert torch.equal(te.autocast(recipe=twin)(m)(x), after)


def test_a_gradient_that_is_only_summed_records_no_amax(device):
    model = small_model(device)
    train(model, te.autocast(enabled=False, calibrating=True)(model))
    assert not any(layer.fp8_meta["scaling_bwd"].amax_history.any() for layer in model)
