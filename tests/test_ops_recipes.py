"""Operations under the recipes that are not one kind of FP8: NVFP4, and users' own."""

import pytest
import torch
from test_modules import assert_near, randomized, results
from test_ops import as_module as as_linear
from test_ops_custom import Rounding
from test_ops_experts import SPLITS, Experts, as_module
from torch.utils.checkpoint import checkpoint
from training import assert_same_run, error, scales_of, train

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import ops

E4M3 = te.DType.kFloat8E4M3


class Eighths(te.Quantizer):
    def __init__(self):
        super().__init__(rowwise=True, columnwise=True)

    def __call__(self, x):
        step = x.abs().max() / 8 if x.numel() else 1
        return (x / step).round() * step


def factory(role):
    """Answers that could not share one module."""
    if role.name == "first":
        return te.DelayedScalingRequest(amax_history_len=2)
    if role.tensor_type == "input":
        return te.DelayedScalingRequest(amax_history_len=3)
    return Eighths() if role.tensor_type == "weight" else te.MXFP8Quantizer(E4M3)


RECIPES = {
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    "custom": recipe.CustomRecipe(qfactory=factory),
}


def under(mode):
    return te.autocast(recipe=RECIPES[mode])


def mlp_on(device):
    torch.manual_seed(1)
    parts = (ops.RMSNorm(32), ops.Linear(32, 48), ops.SwiGLU(), ops.Linear(24, 32))
    model = randomized(ops.Sequential(*parts, ops.AddExtraInput(), ops.GELU())).to(device)
    model[1].name = "first"
    return model


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("way", ["eager", "checkpoint", "reentrant"])
def test_linear_operations_train_as_the_modules_do(device, mode, way):
    model, twin = mlp_on(device), mlp_on(device)
    first, last = twin[1], twin[3] = as_linear(twin[1]), as_linear(twin[3])
    first.name = "first"

    def call(x):
        if way == "eager":
            return model(x, x)
        return checkpoint(model, x, x, use_reentrant=way == "reentrant")

    want = train(twin, under(mode)(lambda x: twin[5](last(twin[2](first(twin[0](x)))) + x)))
    assert_near(train(model, under(mode)(call)), want, 1e-5)
    assert len(scales_of(model)) == (8 if mode == "custom" else 0)


@pytest.mark.parametrize("mode", RECIPES)
def test_experts_compute_as_the_modules_do(device, mode):
    model, x = Experts(device, True, accumulate_into_main_grad=True), torch.randn(30, 32).to(device)
    first, activation, last = model.ops
    modules, probs = (as_module(first, True), as_module(last, False)), torch.zeros(30).to(x) + 2
    biases = [last.bias0, last.bias1, last.bias2]

    def unfused(x):
        y = modules[1](activation(modules[0](x, SPLITS), probs), SPLITS)
        return y + 2 * torch.cat([bias.expand(n, -1) for bias, n in zip(biases, SPLITS)])

    y, dx, *grads = results(model, under(mode)(unfused), x)
    for parameter in model.parameters():
        parameter.main_grad, parameter.overwrite_main_grad = torch.ones_like(parameter), True
    got = under(mode)(model.ops)(x.requires_grad_(), SPLITS, probs, SPLITS, probs)
    got.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y))
    found = [p.main_grad if p.grad is None else p.grad for p in model.parameters()]
    assert_near([got, x.grad, *found], [y, dx, *grads], 1e-5)
    assert 0.01 < error(y, unfused(x)) < 0.4


@pytest.mark.parametrize("mode", RECIPES)
def test_compiled_equals_eager(device, mode):
    def run(wrap):
        torch.manual_seed(0)
        model = ops.Sequential(ops.Linear(32, 32, device=device), ops.ReLU())
        return train(model, under(mode)(wrap(model)), range(2))

    torch._dynamo.reset()
    got = run(lambda f: torch.compile(f, backend="aot_eager", fullgraph=mode == "nvfp4"))
    assert_same_run(got, run(lambda f: f))


def test_an_operation_gets_the_factorys_quantizers(device):
    op, x = Rounding(), torch.randn(32, 32, device=device)
    op.reset_recipe_state(recipe=RECIPES["custom"])
    kinds = [
        type(op.get_quantizer(*at)) for at in (("forward", 0), ("forward", 1), ("backward", 0))
    ]
    assert kinds == [te.Float8CurrentScalingQuantizer, Eighths, te.MXFP8Quantizer]
    assert under("custom")(ops.Quantize(True, True))(x) is x


@pytest.mark.parametrize("make", [Rounding, lambda: ops.Linear(8, 8), lambda: te.Linear(8, 8)])
def test_quantizers_outlive_an_evaluation_under_another_recipe(device, make):
    made, layer, x = [], make().to(device), torch.randn(8, 8, device=device, requires_grad=True)

    def counting(role):
        made.append(te.Float8Quantizer(x.new_ones(1), x.new_zeros(1), E4M3))
        return made[-1]

    for _ in range(6):  # each evaluation has a factory of its own
        te.autocast(recipe=recipe.CustomRecipe(counting))(layer)(x).sum().backward()
        with torch.no_grad():
            other = recipe.CustomRecipe(lambda role: te.IdentityQuantizer(dtype=torch.bfloat16))
            layer(te.autocast(recipe=other)(layer)(x))
    assert len(made) == 3
