"""After calls that were alike, one that differs in any way does what it would have done anyway."""

import copy
import functools

import pytest
import torch
from test_joint import KINDS, new_layer
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training import RECIPES, assert_same_run, batch, scales_of, under, without_tapes

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._scaling import start
from transformer_engine.pytorch._selftest.training import forget_plans

MODELS = {
    "linear": lambda device: te.Linear(32, 32, device=device),
    "layer": lambda device: new_layer(device, torch.float32, **KINDS["llama"]),
}


def step(model, x, mode, call=lambda model, x: model(x), scope=None):
    with scope or under(mode):
        y = call(model, x)
    if y.requires_grad:
        y.float().square().sum().backward()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    flags = [(m.fp8, m.fp8_calibration) for m in model.modules() if hasattr(m, "fp8")]
    return [
        y.detach(),
        torch.tensor([y.element_size()]),
        *grads,
        *scales_of(model),
        torch.tensor(flags),
    ]


def inside(context):
    def change(model, x, mode):
        with context(x):
            return step(model, x, mode)

    return change


def scoped(**options):
    return lambda model, x, mode: step(model, x, mode, scope=te.autocast(**options))


def calling(call):
    return functools.partial(step, call=call)


def after(action):
    def change(model, x, mode):
        action(model, x)
        return step(model, x, mode)

    return change


def last_linear(model):
    return [m for m in model.modules() if hasattr(m, "fp8")][-1]


def run_a_part(model, x, **options):
    with te.autocast(**options):
        y = last_linear(model)(x)
    (y[0] if type(y) is tuple else y).sum().backward()


def load_another_history(model, x):
    other = copy.deepcopy(model)
    step(other, x, None, scope=te.autocast(recipe=recipe.DelayedScaling(amax_history_len=2)))
    model.load_state_dict(other.state_dict())


def watched(model, x, mode):
    with te.NumericsReport(model, worst=0) as report:
        results = step(model, x, mode)
    return [*results, torch.tensor(len(report._seen))]


def transformed(model, x, mode):
    with under(mode), pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda scale: (model(x) * scale).sum())(x.detach())
    return []


def in_a_function(model, x):
    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: model(x))

    return Outer.apply(x).detach()


def selectively(model, x):
    """Its modes count the ops of both passes."""
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(model, x, use_reentrant=False, context_fn=contexts)


CHANGES = {
    "no_grad": inside(lambda x: torch.no_grad()),
    "inference_mode": inside(lambda x: torch.inference_mode()),
    "bfloat16": inside(lambda x: torch.autocast(x.device.type, torch.bfloat16)),
    "off": scoped(enabled=False),
    "calibrating": scoped(enabled=False, calibrating=True, recipe=RECIPES["delayed"]),
    "another recipe": scoped(recipe=RECIPES["block"]),
    "another history": scoped(recipe=recipe.DelayedScaling(amax_history_len=3)),
    "checkpoint": calling(functools.partial(checkpoint, use_reentrant=False)),
    "selective": calling(selectively),
    "reentrant": calling(functools.partial(checkpoint, use_reentrant=True)),
    "in a function": calling(in_a_function),
    "first microbatch": calling(lambda model, x: model(x, is_first_microbatch=True)),
    "fewer tokens": calling(lambda model, x: model(x[:7])),
    "strided": calling(lambda model, x: model(x.transpose(0, 1).contiguous().transpose(0, 1))),
    "negated": calling(lambda model, x: model(torch._neg_view(x))),
    "negated gradient": calling(lambda model, x: torch._neg_view(model(x))),
    "frozen": after(lambda model, x: next(last_linear(model).parameters()).requires_grad_(False)),
    "loaded": after(load_another_history),
    "a part ran alone": after(functools.partial(run_a_part, enabled=False)),
    "a part changed its recipe": after(
        functools.partial(run_a_part, recipe=recipe.DelayedScaling())
    ),
    "watched": watched,
    "transformed": transformed,
}


@pytest.fixture
def afresh(monkeypatch):
    """The calls that were not taken for the one before."""
    calls, real = [], start._afresh
    monkeypatch.setattr(start, "_afresh", lambda *call: calls.append(None) or real(*call))
    return calls


def with_and_without(run, monkeypatch):
    forget_plans()
    torch.manual_seed(1)
    got = run()
    monkeypatch.setattr(start, "_for_next_time", lambda *call: None)
    with without_tapes():
        torch.manual_seed(1)
        assert_same_run(got, run())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", ["plain", "delayed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_call_that_differs(device, name, mode, change, afresh, monkeypatch):
    counts = []

    def run():
        model, trace = MODELS[name](device), []
        for index, each in enumerate([step] * 3 + [CHANGES[change]] * 3 + [step] * 2):
            trace += each(model, batch(index, device), mode)
            counts.append(len(afresh))
        return trace

    with_and_without(run, monkeypatch)
    assert counts[1] == counts[2]


@pytest.mark.parametrize("change", ["in a function", "inference_mode", "calibrating"])
@pytest.mark.parametrize("mode", ["current", "delayed"])
def test_a_call_that_differs_from_evaluations(device, mode, change, monkeypatch):
    def run():
        model, trace = MODELS["linear"](device), []
        for index, each in enumerate(
            [CHANGES["no_grad"]] * 3 + [CHANGES[change], CHANGES["reentrant"]]
        ):
            trace += each(model, batch(index, device), mode)
        return trace

    with_and_without(run, monkeypatch)


def test_a_function_after_calls_in_inference_mode(device, afresh):
    """Neither has forward-mode AD, but a function's call may be repeated."""
    layer, x = te.Linear(32, 32, device=device), batch(0, device)
    with torch.inference_mode():
        layer(x), layer(x), layer(x)
    afresh.clear()
    in_a_function(layer, x)
    assert afresh


def test_tracing_after_calls_that_were_alike():
    layer, (x, other) = te.Linear(32, 32, device="cpu"), torch.randn(2, 8, 32)
    with torch.no_grad():
        want = [layer(x) for _ in range(3)][-1]
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert type(layer(x)) is FakeTensor
        graph = make_fx(layer)(x)
        got, _ = graph(x), graph(other)
    assert torch.equal(got, want)


def test_autocast_to_one_dtype_and_then_to_another(device):
    layer, x = te.Linear(32, 32, device=device), batch(0, device)
    for dtype in [torch.bfloat16] * 3 + [torch.float16]:
        with torch.autocast(device, dtype):
            assert layer(x).dtype == dtype


def test_a_state_that_comes_back(device):
    """As after the warm-up of a graph."""
    layer, x = te.Linear(32, 32, device=device), batch(0, device)
    step(layer, x, "delayed")
    before, other = layer._scaler.state, copy.deepcopy(layer)
    for _ in range(2):
        with te.autocast(recipe=recipe.DelayedScaling(amax_history_len=2)):
            other(x), other(x)  # which shares the layer's chain
            layer._scaler.state = before
            layer(x)
        assert len(layer.fp8_meta["scaling_fwd"].amax_history) == 2
