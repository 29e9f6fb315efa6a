"""The NVFP4 format, and layers that train in it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from training import assert_same_run, error, small_model, train

import transformer_engine.pytorch as te
from transformer_engine.common._formats import Fp4Cast
from transformer_engine.common.recipe import NVFP4BlockScaling, QParams
from transformer_engine.pytorch._backend.reference import nvfp4
from transformer_engine.pytorch._selftest.training import cpu_as

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0])
HADAMARD = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4
NEAREST = NVFP4BlockScaling(disable_stochastic_rounding=True)


def quantized(x, cast):
    return nvfp4.quantize(x, nvfp4.amax_of(x, cast), nvfp4.noise_for(x, cast), cast)


def values(x, cast):
    made = quantized(x, cast)
    return (made.unscaled() * nvfp4.global_scale(made.amax, cast))[:, : x.shape[1]]


def formula(x, square=False, by_row=False):
    """The format's definition, in float64, for random values: it does not break ties."""
    rows, columns = x.shape
    x = F.pad(x.double().cpu(), (0, -columns % 16, 0, -rows % 16))
    whole = (x.abs().amax(1, True) if by_row else x.abs().max()) / (6 * 448)
    block = (16 if square else 1, 16)
    largest = F.max_pool2d(x.abs()[None], block)[0].repeat_interleave(block[0], 0)
    scale = (largest / 6 / whole).float().to(torch.float8_e4m3fn).double() * whole
    scale = scale.repeat_interleave(16, 1)
    nearest = GRID[((x.abs() / scale)[..., None] - GRID).abs().argmin(-1)]
    return (nearest * x.sign() * scale).nan_to_num()[:rows, :columns]


def transform(x):
    x = F.pad(x.cpu(), (0, -x.shape[1] % 16))
    return (x.unflatten(1, (-1, 16)) * SIGNS @ HADAMARD).flatten(1)


@pytest.mark.parametrize("options", [{}, {"square": True}, {"by_row": True}], ids=str)
@pytest.mark.parametrize("shape", [(32, 48), (7, 21), (1, 1)])
def test_rounds_as_the_format_says(device, shape, options):
    x = torch.randn(shape, device=device) * torch.randn(shape[0], 1, device=device).exp()
    assert error(values(x, Fp4Cast(**options)).cpu(), formula(x, **options)) < 1e-6


def test_ties_go_to_even_codes_and_bytes_hold_them(device):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    x = torch.tensor([ties + [-tie for tie in ties]], device=device)
    elements = quantized(x, Fp4Cast()).elements
    assert elements[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert nvfp4.pack(elements).tolist() == [[0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]]
    every = torch.arange(256, device=device).to(torch.uint8)[None]
    assert torch.equal(nvfp4.pack(nvfp4.unpack(every)), every)


def test_stochastic_rounding_has_no_bias(device):
    row = torch.linspace(-6, 6, 16, device=device)
    rounded = values(row.expand(20_000, 16), Fp4Cast(stochastic=True))
    assert (rounded.mean(0) - row).abs().max() < 0.03
    assert (values(row[None], Fp4Cast()) - row).abs().max() > 0.3
    assert all(len(column.unique()) <= 2 for column in rounded.T)


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize(("mode", "power"), [("MAE", 1), ("MSE", 2)])
def test_four_over_six_takes_the_better_scale(device, mode, power, square):
    x = torch.randn(64, 64, device=device)
    x[-1, -1] = 14  # so that both scales of the next block are E4M3 values
    x[:16, :16] = torch.tensor([4.0, 3, 3, 3], device=device).repeat(16, 4)  # exact only with 4
    block = (16 if square else 1, 16)
    plain, chosen = (
        F.avg_pool2d((values(x, Fp4Cast(square, four_or_six=m)) - x).abs()[None] ** power, block)
        for m in (None, mode)
    )
    assert (chosen <= plain * 1.0001).all()
    assert chosen[0, 0, 0] < 1e-5 * plain[0, 0, 0]


def run_linear(layer, x, dy, recipe):
    x = x.clone().requires_grad_()
    with te.autocast(recipe=recipe):
        y = layer(x)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), dy)


@pytest.mark.parametrize("rht", [True, False])
@pytest.mark.parametrize("sizes", [(32, 48, 16), (7, 21, 5)])
def test_a_linear_layer_is_three_exact_products(any_backend, sizes, rht):
    m, k, n = sizes
    layer = te.Linear(k, n, device=any_backend)
    torch.nn.init.normal_(layer.bias)
    x, dy = torch.randn(m, k, device=any_backend), torch.randn(m, n, device=any_backend)
    recipe = NVFP4BlockScaling(disable_rht=not rht, disable_stochastic_rounding=True)
    w, turned = layer.weight.detach(), transform if rht else torch.clone
    expected = (
        formula(x) @ formula(w, True).T + layer.bias.cpu(),
        formula(dy) @ formula(w, True),
        formula(turned(dy.T)) @ formula(turned(x.T)).T,
        dy.sum(0).cpu(),
    )
    for got, want in zip(run_linear(layer, x, dy, recipe), expected, strict=True):
        assert error(got.cpu(), want) < 1e-6


def test_a_transform_on_one_side_is_undone(device):
    layer, recipe = te.Linear(32, 32, device=device), copy.copy(NEAREST)
    recipe.fp4_quant_bwd_grad = QParams()
    recipe.fp4_quant_fwd_weight = QParams(random_hadamard_transform=True)
    x, dy = torch.randn(2, 40, 32, device=device)
    _, dx, dw, _ = run_linear(layer, x, dy, recipe)
    assert 0.05 < error(dx, dy @ layer.weight) < 0.2
    assert 0.05 < error(dw, dy.T @ x) < 0.2


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override(device, override):
    layer = te.Linear(21, 18, device=device)
    x, dy = torch.randn(9, 21, device=device), torch.randn(9, 18, device=device)
    _, dx, dw, _ = run_linear(layer, x, dy, NVFP4BlockScaling(backward_override=override))
    w = layer.weight.detach()
    if override == "dequantized":
        x, w = formula(x).to(x), formula(w, True).to(w)
    assert error(dx, dy @ w) < 1e-6
    assert error(dw, dy.T @ x) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_values(device, dtype):
    layer = te.Linear(16, 16, bias=False, params_dtype=dtype, device=device)
    x, dy = torch.zeros(2, 4, 16, dtype=dtype, device=device)
    assert not any(result.any() for result in run_linear(layer, x, dy, NEAREST))
    assert not run_linear(layer, x[:0], dy[:0], NEAREST)[2].any()
    tiny = torch.full_like(x, torch.finfo(dtype).smallest_normal / 4)
    assert all(result.isfinite().all() for result in run_linear(layer, tiny, tiny, NEAREST))
    for odd in (torch.nan, torch.inf):
        x[1, 2] = dy[1, 2] = odd
        assert not any(result.isfinite().all() for result in run_linear(layer, x, dy, NEAREST))


@pytest.mark.parametrize("splits", [[5, 0, 19], [0, 0, 0]])
def test_experts_equal_linear_layers(device, splits):
    experts = te.GroupedLinear(3, 24, 20, device=device)
    x, dy = torch.randn(sum(splits), 24, device=device), torch.randn(sum(splits), 20, device=device)
    wholes = run_linear(torch.nn.Sequential(_With(experts, splits)), x, dy, NEAREST)
    y, dx = (whole.split(splits) for whole in wholes[:2])
    for i, parts in enumerate(zip(x.split(splits), dy.split(splits))):
        layer = te.Linear(24, 20, device=device)
        layer.weight, layer.bias = getattr(experts, f"weight{i}"), getattr(experts, f"bias{i}")
        got = (y[i], dx[i], *wholes[2 + 2 * i : 4 + 2 * i])
        assert_same_run(got, run_linear(layer, *parts, NEAREST))


class _With(torch.nn.Module):
    def __init__(self, module, *arguments):
        super().__init__()
        self.module, self.arguments = module, arguments

    def forward(self, x):
        return self.module(x, *self.arguments)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_repeats_the_random_roundings(device, reentrant):
    def run(wrap):
        model = small_model(device)
        return train(model, te.autocast(recipe=NVFP4BlockScaling())(lambda x: wrap(model, x)))

    again = run(lambda model, x: te.checkpoint(model, x, use_reentrant=reentrant))
    assert_same_run(again, run(lambda model, x: model(x)))


def test_runs_on_a_card_without_fp8():
    layer, x = te.Linear(16, 16, device="cpu"), torch.randn(4, 16)
    with cpu_as("gfx90a"):
        assert te.is_nvfp4_available()
        there = run_linear(layer, x, x, NEAREST)
    assert_same_run(there, run_linear(layer, x, x, NEAREST))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nvfp4_4over6": "inputs"}, "nvfp4_4over6 is 'inputs'"),
        ({"nvfp4_4over6_err_mode": "L3"}, "nvfp4_4over6_err_mode"),
        ({"fp4_format": "E2M1"}, "fp4_format"),
    ],
)
def test_wrong_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        NVFP4BlockScaling(**options)
