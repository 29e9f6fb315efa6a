"""A pass that is replayed from its tape is the pass that the stages would have made."""

import weakref

import pytest
import torch
from training import (
    MODES,
    assert_same_run,
    assert_same_without_tapes,
    batch,
    misaligned,
    scales_of,
    small_model,
    under,
)

import transformer_engine.pytorch as te
from transformer_engine.pytorch._backend import library, ops_for
from transformer_engine.pytorch._core import function, plan, tape
from transformer_engine.pytorch._selftest.training import forget_plans


@pytest.fixture(autouse=True)
def _new_plans():
    forget_plans()


@pytest.fixture
def staged(monkeypatch):
    """The passes that have gone through their stages."""
    passes = []
    for name in ("_forward_pass", "_backward_pass"):
        body = getattr(function, name)
        monkeypatch.setattr(function, name, lambda *a, body=body: passes.append(body) or body(*a))
    return passes


def step(model, mode, x):
    with under(mode):
        y = model(x)
    grads = torch.autograd.grad(y, [x, *model.parameters()], y.detach().cos())
    return [y, *grads, *(scale.clone() for scale in scales_of(model))]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replays_equal_the_stages(device, mode, dtype, staged):
    counts = []

    def run():
        model, trace = small_model(device).to(dtype), []
        for index in range(4):
            trace += step(model, mode, batch(index, device).to(dtype))
            counts.append(len(staged))
        return trace

    assert_same_without_tapes(run)
    assert counts[0] < counts[1] == counts[3] < counts[4]


def negated(x):
    return torch._neg_view(-x)


def by_columns(x):
    return x.T.contiguous().T if x.ndim == 2 else x.repeat_interleave(2)[::2]


@pytest.mark.parametrize("mode", ["plain", "delayed"])
@pytest.mark.parametrize("view", [negated, by_columns])
@pytest.mark.parametrize("views", [[0, 0, 0, 1, 0], [1, 1, 1, 0, 1]])
def test_parameters_that_change_their_layout(device, mode, view, views):
    def run():
        torch.manual_seed(1)
        layer, trace = te.LayerNormLinear(32, 32, device=device), []
        for index, is_view in enumerate(views):
            own = {name: view(p) if is_view else p for name, p in layer.named_parameters()}
            with under(mode):
                y = torch.func.functional_call(layer, own, batch(index, device))
            trace += [y, *torch.autograd.grad(y.square().sum(), list(layer.parameters()))]
        return trace

    assert_same_without_tapes(run)


def test_weights_that_were_one_tensor_and_are_two(device):
    def run():
        torch.manual_seed(1)
        mlp = te.LayerNormMLP(32, 32, device=device)
        own, mlp.fc2_weight = mlp.fc2_weight, mlp.fc1_weight
        trace = [t for i in range(3) for t in step(mlp, "plain", batch(i, device))]
        mlp.fc2_weight = own
        return trace + step(mlp, "plain", batch(3, device))

    assert_same_without_tapes(run)


def test_a_replay_follows_the_switch_for_tf32(device, monkeypatch):
    layer, x, fast = te.Linear(32, 32, device=device), batch(0, device), []
    monkeypatch.setattr(ops_for(x), "gemm", lambda *operands: fast.append(operands[-1]))
    for allowed in (False, False, False, True):
        monkeypatch.setattr(function, "_allows_tf32", lambda allowed=allowed: allowed)
        monkeypatch.setattr(f"{plan.__package__}.matmul._allows_tf32", function._allows_tf32)
        layer(x)
    assert fast == [False, False, False, True]


def test_a_replay_frees_each_tensor_after_its_last_use(device, monkeypatch):
    mlp, x = te.LayerNormMLP(32, 48, device=device), batch(0, device)
    gemm, inputs, alive = ops_for(x).gemm, [], []

    def watched(*operands):
        alive.extend(each() is not None for each in inputs)
        inputs.append(weakref.ref(operands[0]))
        gemm(*operands)

    with torch.no_grad():
        monkeypatch.setattr(ops_for(x), "gemm", watched)
        mlp(x), mlp(x)
        inputs.clear(), alive.clear()
        mlp(x)
    assert alive == [False]


def test_shapes_that_do_not_return_get_few_tapes(device):
    layer = te.Linear(8, 8, device=device)
    for tokens in range(1, 60):
        for _ in range(12):  # as in a model of twelve layers
            layer(torch.ones(tokens, 8, device=device))
    (forward, _), *_ = (each.tapes for each in layer._chain._plans.values())
    assert len(forward._tapes) == 2 and len(forward._counts) <= tape._MOST_COUNTS


@pytest.mark.parametrize("traced", [False, True])
def test_the_address_of_an_input_does_not_change_a_bit(any_backend, traced, monkeypatch):
    if traced:
        monkeypatch.setattr(f"{te.RMSNorm.__module__}.ops_for", lambda x: library.ops)
        monkeypatch.setattr(function, "as_input", function.as_dtype)
    norm, x = te.RMSNorm(132, device=any_backend), torch.randn(9, 132, device=any_backend)
    assert_same_run(*(step(norm, "plain", each.requires_grad_()) for each in (x, misaligned(x))))


def three_steps(device, backward=torch.Tensor.backward):
    torch.manual_seed(1)
    layer, trace = te.LayerNormLinear(24, 24, return_layernorm_output=True, device=device), []
    for _ in range(3):
        x = torch.randn(5, 24, device=device, requires_grad=True)
        with under("current"):
            backward(sum(layer(x)).square().sum())
        trace += [x.grad, layer.weight.grad.clone()]
    return trace


def test_a_pass_that_hides_from_function_modes(device):
    def backward(loss):
        with torch._C.DisableTorchFunction():
            loss.backward()

    assert_same_without_tapes(lambda: three_steps(device, backward))


def test_a_backward_pass_that_dynamo_traces_is_not_written(monkeypatch):
    monkeypatch.setattr(function, "is_compiling", lambda: True)
    monkeypatch.setattr(tape, "_Writer", None)
    assert_same_without_tapes(lambda: three_steps("cpu"))


def test_what_a_finalizer_does_during_a_pass_is_not_replayed(device, monkeypatch):
    count, body = torch.zeros(1), function._forward_pass
    monkeypatch.setattr(function, "_forward_pass", lambda *a: (count.add_(1), body(*a))[1])
    three_steps(device)
    assert count == 2


def test_a_pass_that_reads_a_tensor_from_elsewhere_is_not_replayed(device):
    tapes, x, outside = tape.Tapes(), torch.ones(2, device=device), []
    for value in range(4):
        outside[:] = [torch.full_like(x, value)]
        total = tapes.run(lambda given, *_: given[0] + outside[0], [x], None, None)
        assert total.tolist() == [1 + value] * 2


def changed(layer, name, change):
    weight = getattr(layer, name)
    setattr(layer, name, torch.nn.Parameter(change(weight.detach()), weight.requires_grad))


@pytest.mark.parametrize("change", [negated, by_columns])
def test_an_expert_whose_layout_changes_after_calls_that_were_alike(device, change):
    layer, x = te.GroupedLinear(3, 16, 16, device=device), torch.randn(6, 16, device=device)
    want = [layer(x, [1, 2, 3]) for _ in range(3)][-1]
    assert layer._chain.latest.plan.ready
    changed(layer, "weight1", change)
    assert all(torch.equal(layer(x, [1, 2, 3]), want) for _ in range(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w[:-1], "has shape"),
        (torch.Tensor.half, "dtype"),
        (lambda w: w.to("meta"), "meta"),
    ],
)
def test_a_wrong_parameter_after_calls_that_were_alike(device, change, message):
    layer = te.Linear(16, 16, device=device)
    for tokens in (3, 4, 5):
        layer(torch.ones(tokens, 16, device=device))
    with pytest.raises(ValueError, match="last dimension"):
        layer(torch.ones(5, 15, device=device))
    changed(layer, "weight", change)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(torch.ones(5, 16, device=device))


def test_a_residual_of_another_shape_after_calls_that_were_alike(device):
    mlp, x = te.LayerNormMLP(16, 16, device=device), torch.ones(2, 4, 3, 16, device=device)
    for _ in range(3):
        mlp._residual_block(x[0], x[1], None)
    with pytest.raises(ValueError, match="residual has shape"):
        mlp._residual_block(x[0].view(3, 4, 16), x[1], None)
