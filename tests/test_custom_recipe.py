"""`CustomRecipe`: a factory chooses each tensor's quantizer."""

import pytest
import torch
from training import RECIPES, assert_same_run, error, small_model, train, under

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import CustomRecipe, NVFP4BlockScaling
from transformer_engine.pytorch import ops

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}


def nvfp4(role):
    weight = role.tensor_type == "weight"
    return te.NVFP4Quantizer(
        with_rht=not weight,
        with_post_rht_amax=not weight,
        with_2d_quantization=weight,
        stochastic_rounding=role.tensor_type == "grad_output",
    )


FACTORIES = {
    "plain": lambda role: te.IdentityQuantizer(),
    "delayed": lambda role: te.DelayedScalingRequest(amax_history_len=4),
    "current": lambda role: te.Float8CurrentScalingQuantizer(
        E5M2 if role.tensor_type == "grad_output" else E4M3, "cpu"
    ),
    "block": lambda role: te.Float8BlockQuantizer(
        E4M3, block_scaling_dim=2 if role.tensor_type == "weight" else 1, **BOTH
    ),
    "mxfp8": lambda role: te.MXFP8Quantizer(E4M3),
    "nvfp4": nvfp4,
}


def run(device, recipe):
    model = small_model(device)
    return train(model, te.autocast(recipe=recipe)(model))


@pytest.mark.parametrize("name", [*RECIPES, "nvfp4"])
def test_a_factory_can_give_each_built_in_recipe(device, name):
    built_in = NVFP4BlockScaling() if name == "nvfp4" else RECIPES[name]
    assert_same_run(run(device, CustomRecipe(FACTORIES[name])), run(device, built_in))


def test_identity_quantizers_leave_the_results_unquantized(device):
    model = small_model(device)
    plain = train(model, under("plain")(model), range(1))
    for got, want in zip(run(device, CustomRecipe(FACTORIES["plain"])), plain):
        assert error(got, want) < 1e-6


def results(layer, recipe, x, dy, *arguments):
    x = x.clone().requires_grad_()
    with te.autocast(recipe=recipe):
        y = layer(x, *arguments)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), dy)


class Halves(te.Quantizer):
    """Rounds to halves, and counts its calls."""

    def __init__(self):
        super().__init__(**BOTH)
        self.calls = 0

    def quantize_impl(self, tensor):
        self.calls += 1
        return (tensor * 2).round() / 2


def test_each_tensor_takes_its_own_format(any_backend):
    quantizers = {
        "input": FACTORIES["mxfp8"](None),
        "weight": te.Float8CurrentScalingQuantizer(E5M2, any_backend),
        "grad_output": Halves(),
    }
    layer = te.Linear(40, 9, bias=False, device=any_backend)
    x, dy = torch.randn(35, 40, device=any_backend), torch.randn(35, 9, device=any_backend)
    got = results(layer, CustomRecipe(lambda role: quantizers[role.tensor_type]), x, dy)
    rows, columns = (quantizers["input"](each).dequantize() for each in (x, x.T))
    w, dy = quantizers["weight"](layer.weight).dequantize(), (dy * 2).round() / 2
    for a, b in zip(got, (rows @ w.T, dy @ w, dy.T @ columns.T), strict=True):
        assert error(a, b) < 1e-6


def test_the_factory_is_asked_once_about_each_tensor_of_each_module(device):
    asked = []

    def factory(role):
        asked.append((role, Halves()))
        return asked[-1][1]

    first, second = (te.Linear(8, 8, device=device) for _ in range(2))
    mlp = te.LayerNormMLP(8, 8, name="mlp", device=device)
    experts = te.GroupedLinear(2, 8, 8, name="experts", device=device)
    for _ in range(2):
        with te.autocast(recipe=CustomRecipe(factory)):  # a new recipe each step, as Megatron's
            y = experts(mlp(second(first(torch.randn(4, 8, device=device)))), [1, 3])
        y.sum().backward()
    layers = [("linear", name) for name in ("", "", "mlp.fc1", "mlp.fc2")]
    assert [role for role, _ in asked] == [
        te.QuantizerRole(kind, tensor, name)
        for kind, name in [*layers, *[("grouped_linear", "experts")] * 2]
        for tensor in ("input", "weight", "grad_output")
    ]
    assert [quantizer.calls for _, quantizer in asked] == [2] * 18


@pytest.mark.parametrize("other", ["plain", "current", "mxfp8", "nvfp4"])
def test_one_layer_of_an_mlp_can_be_delayed(device, other):
    def factory(role):
        return FACTORIES["delayed" if role.name == "fc1" else other](role)

    torch.manual_seed(1)
    mlp = te.LayerNormMLP(32, 32, device=device)
    first = te.LayerNormLinear(32, 32, name="fc1", device=device)
    second = te.Linear(32, 32, name="fc2", device=device)
    apart = torch.nn.Sequential(first, ops.GELU(), second)
    for mine, theirs in zip(apart.parameters(), mlp.parameters(), strict=True):
        mine.data.copy_(theirs)
    for step in range(3):
        x, dy = torch.randn(2, 20, 32, device=device) * 3.0**step
        runs = []
        for model in (mlp, apart):
            torch.manual_seed(step)
            runs.append(results(model, CustomRecipe(factory), x, dy))
        for got, want in zip(*runs, strict=True):
            assert error(got, want) < 1e-6
    for side, slots in (("scaling_fwd", 2), ("scaling_bwd", 1)):
        scales = first.fp8_meta[side].scale[:slots]
        assert torch.equal(mlp.fp8_meta[side].scale[:slots], scales)
        assert (scales != 1).all()


def test_padding_follows_the_alignment():
    with te.autocast(recipe=CustomRecipe(nvfp4, quantization_alignment=24)):
        assert te.Fp8Padding(2)(torch.ones(3, 4), [1, 2])[1] == [24, 24]


class WithGemm(Halves):
    def qgemm(self):
        raise AssertionError


class Flattens(Halves):
    def quantize_impl(self, tensor):
        return tensor.flatten()


def unequal(role):
    return te.DelayedScalingRequest(margin=role.tensor_type == "weight")


@pytest.mark.parametrize(
    ("recipe", "kind", "words"),
    [
        (lambda: CustomRecipe("mxfp8"), TypeError, "qfactory is 'mxfp8'"),
        (lambda: CustomRecipe(lambda role: None), TypeError, "None for .*tensor_type=input"),
        (lambda: CustomRecipe(lambda role: WithGemm()), NotImplementedError, "qgemm"),
        (lambda: CustomRecipe(lambda role: Flattens()), TypeError, r"Flattens made \[32\]"),
        (lambda: CustomRecipe(unequal), ValueError, "unequal DelayedScalingRequests"),
        (
            lambda: CustomRecipe(FACTORIES["delayed"], backward_override="dequantized"),
            ValueError,
            "backward_override",
        ),
    ],
)
def test_wrong_factories_are_named(recipe, kind, words):
    with pytest.raises(kind, match=words), te.autocast(recipe=recipe()):
        te.Linear(8, 4, device="cpu")(torch.ones(2, 8))
