"""GroupedLinear against one Linear for each expert."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from training import MODES, RECIPES, assert_same_run, error, scales_of, train, under

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

SPLITS = [13, 0, 16, 1]  # of the rows of `training.batch`


def experts(device, widths=(32, 24), **options):
    torch.manual_seed(1)
    layer = te.GroupedLinear(4, *widths, device=device, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def assert_close(got, want):
    """On a GPU the two sides have different kernels, and FP8 sums are not in full float32."""
    assert got.shape == want.shape
    assert error(got, want) < (2e-3 if got.is_cuda else 1e-6)


CONTEXTS = {
    **{mode: functools.partial(under, mode) for mode in MODES},
    "calibrating": lambda: te.autocast(False, True, RECIPES["delayed"]),
    **{
        f"{kind.__name__}-{way}": functools.partial(te.autocast, recipe=kind(backward_override=way))
        for kind in (recipe.Float8CurrentScaling, recipe.Float8BlockScaling)
        for way in ("dequantized", "high_precision")
    },
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_each_expert_is_a_linear_layer(context, device):
    splits, layer = [130, 0, 7, 33], experts(device, (150, 37))
    singles = [te.Linear(150, 37, device=device) for _ in splits]
    for i, single in enumerate(singles):
        single.load_state_dict({n: getattr(layer, f"{n}{i}") for n in ("weight", "bias")})
    for size in (3.0, 1.0):
        x = torch.randn(170, 150, device=device) * torch.linspace(1, 9, 170, device=device)[:, None]
        x, dy = (x * size).requires_grad_(), torch.randn(170, 37, device=device)
        with CONTEXTS[context]():
            got = layer(x, splits)
            want = torch.cat([single(part) for single, part in zip(singles, x.split(splits))])
        assert_close(got, want)
        wanted = torch.autograd.grad(want, [x, *(p for s in singles for p in s.parameters())], dy)
        for pair in zip(
            torch.autograd.grad(got, [x, *layer.parameters()], dy), wanted, strict=True
        ):
            assert_close(*pair)
    joined = [torch.cat(parts, -1) for parts in zip(*map(scales_of, singles))]
    sides = 2 if context == "calibrating" else 4  # calibration is for the forward scales
    assert_same_run(scales_of(layer)[:sides], joined[:sides])


def run_of(layer, mode, wrap=lambda call: call, splits=SPLITS):
    call = wrap(lambda x: layer(x, splits))

    def forward(x):
        with under(mode):
            return call(x)

    return train(layer, forward)


@pytest.mark.parametrize("mode", MODES)
def test_other_ways_to_run_change_nothing(mode, device):
    want = run_of(experts(device), mode)
    for reentrant in (False, True):
        again = functools.partial(functools.partial, checkpoint, use_reentrant=reentrant)
        assert_same_run(run_of(experts(device), mode, again), want)
    sizes = torch.tensor(SPLITS, dtype=torch.int32, device=device)
    assert_same_run(run_of(experts(device), mode, splits=sizes), want)
    assert_same_run(run_of(experts(device, save_original_input=True), mode), want)


@pytest.mark.parametrize(
    ("mode", "listed"), [("plain", True), ("delayed", False), ("block", False)]
)
def test_compiles_as_one_graph(mode, listed, device):
    torch.compiler.reset()
    compiled = functools.partial(
        torch.compile, fullgraph=True, dynamic=not listed, backend="aot_eager"
    )
    splits = SPLITS if listed else torch.tensor(SPLITS, device=device)
    assert_same_run(run_of(experts(device), mode, compiled, splits), run_of(experts(device), mode))


@pytest.mark.parametrize("mode", MODES)
def test_no_tokens_give_zero_gradients(mode, any_backend):
    device = any_backend
    layer, x = experts(device), torch.empty(0, 32, device=device, requires_grad=True)
    with under(mode):
        y = layer(x, [0] * 4)
    y.sum().backward()
    assert y.shape == (0, 24) and x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("mode", ["plain", "current"])
def test_main_grad_is_overwritten_and_then_added_to(mode, late, device):
    plain = experts(device)
    fused = experts(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=late)
    weights = [getattr(fused, name) for name in fused.weight_names]
    for weight in weights:
        weight.main_grad, weight.grad_added_to_main_grad = torch.full_like(weight, 7), False
    for first in (True, False):
        x = torch.randn(30, 32, device=device)
        with under(mode):
            loss = fused(x, SPLITS, first).square().sum() + plain(x, SPLITS).square().sum()
        loss.backward()
        assert weights[0].grad_added_to_main_grad != (late and first)
        fused.backward_dw()
    for name, weight in zip(fused.weight_names, weights):
        assert_close(weight.main_grad, getattr(plain, name).grad)
        assert weight.grad_added_to_main_grad and not weight.grad.any()


def test_a_state_dict_resumes_the_run(device):
    layer, resumed = experts(device), te.GroupedLinear(4, 32, 24, device=device)
    run_of(layer, "delayed")
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert_same_run(run_of(resumed, "delayed"), run_of(layer, "delayed"))


def test_buffers_returned_biases_and_views(device):
    layer, want = experts(device, return_bias=True), experts(device)
    x = torch.randn(32, 30, device=device).T.requires_grad_()
    out, dgrad = torch.empty(30, 24, device=device), torch.empty(30, 32, device=device)
    y, biases = layer(x, SPLITS, out=out, dgrad_out=dgrad)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert (y.data_ptr(), dx.data_ptr()) == (out.data_ptr(), dgrad.data_ptr())
    whole = want(x.contiguous(), SPLITS)
    assert_close(torch.cat([part + bias for part, bias in zip(y.split(SPLITS), biases)]), whole)
    assert_close(dx, torch.autograd.grad(whole.sum(), x)[0])


def test_a_float16_overflow_reaches_the_gradients(device):
    layer = experts(device)
    x = torch.randn(30, 32, device=device, requires_grad=True)
    with under("current"), torch.autocast(device, torch.float16):
        y = layer(x, SPLITS)
    y.backward(torch.ones_like(y).index_fill_(0, torch.tensor([20], device=device), torch.inf))
    assert layer.weight2.grad.dtype == torch.float32
    assert layer.weight2.grad.isnan().any() and x.grad.isnan().any()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"m_splits": [13, 0, 16, 2]}, ValueError, "adds up to 31, but inp has 30 rows"),
        ({"m_splits": torch.tensor([13, 0, 16, 0])}, ValueError, "adds up to 29"),
        ({"m_splits": [30, 0, 0]}, ValueError, "has 3 entries, expected 4"),
        ({"m_splits": [31, -1, 0, 0]}, ValueError, "no negative entry"),
        ({"m_splits": [15.0, 15, 0, 0]}, TypeError, "integers"),
        ({"m_splits": SPLITS, "out": torch.empty(29, 24)}, ValueError, r"out is .*\[29, 24\]"),
    ],
)
def test_bad_calls_are_refused(options, kind, message, device):
    with pytest.raises(kind, match=message):
        experts(device)(torch.ones(30, 32, device=device), **options)


def test_tensor_parallelism_divides_the_weights():
    column = te.GroupedLinear(2, 32, 24, tp_size=2, parallel_mode="column", device="cpu")
    assert column.weight1.shape == (12, 32) and column.weight1.partition_dim == 0
    with pytest.raises(ValueError, match="count it 2 times"):
        te.GroupedLinear(2, 32, 24, tp_size=2, parallel_mode="row")
