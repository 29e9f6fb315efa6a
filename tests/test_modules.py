"""The linear modules and norms against torch.nn, and their options."""

import pytest
import torch
import torch.nn.functional as F
from conftest import cpu_as
from training import (
    MODES,
    RECIPES,
    assert_same_run,
    error,
    misaligned,
    scales_of,
    small_model,
    train,
    under,
)

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._backend.memory import allocator


def results(module, function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return [y, *torch.autograd.grad(y, leaves, dy)]


def assert_near(got, want, tolerance):
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert error(a, b) <= tolerance


def randomized(module):
    for p in module.parameters():
        torch.nn.init.normal_(p, std=0.3)
    return module


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("lead", "k", "n"), [((7,), 32, 257), ((), 9, 5), ((2, 3, 5), 130, 64), ((0, 3), 16, 16)]
)
def test_linear_takes_any_shape(any_backend, mode, lead, k, n):
    linear = randomized(te.Linear(k, n, device=any_backend))
    x = torch.randn(*lead, k, device=any_backend)
    got = results(linear, under(mode)(linear), x)
    want = results(linear, lambda x: F.linear(x, linear.weight, linear.bias), x)
    assert_near(got, want, 1e-5 if mode == "plain" else 0.12)
    if mode != "plain" and x.numel():
        assert error(got[0], want[0]) > 1e-3, "nothing was quantized"


@pytest.mark.parametrize("mode", RECIPES)
def test_a_vocabulary_of_odd_size(device, mode):
    linear = te.Linear(32, 50257, params_dtype=torch.bfloat16, device=device)
    x = torch.randn(7, 32, device=device).bfloat16()
    want = results(linear, lambda x: F.linear(x, linear.weight, linear.bias), x)
    assert_near(results(linear, under(mode)(linear), x), want, 0.1)


@pytest.mark.parametrize("mode", MODES)
def test_native_kernels_train_like_the_reference(kernels, mode):
    def first_step(device):
        model = small_model("cpu").to(device)
        return train(model, under(mode)(model), range(1))

    got = first_step(kernels)
    with cpu_as(te._backend.device.arch_of(torch.device(kernels)).name):
        want = first_step("cpu")
    assert_near(got, want, 1e-4 if mode == "plain" else 0.06)


VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat((x, x), dim=1)[:, : x.shape[1]],
    "misaligned": misaligned,
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("mode", ["plain", "current", "block"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_result_of_a_copy(any_backend, mode, view):
    linear = te.Linear(32, 32, params_dtype=torch.bfloat16, device=any_backend)
    x, dy = (VIEWS[view](torch.randn(16, 32, device=any_backend).bfloat16()) for _ in range(2))
    runs = []
    for a, b in ((x, dy), (x.contiguous().clone(), dy.contiguous().clone())):
        y = under(mode)(linear)(a.requires_grad_())
        runs.append([y, *torch.autograd.grad(y, [a, *linear.parameters()], b)])
    assert_near(*runs, 0 if mode != "plain" else 4e-3)  # a library may pick another bf16 kernel


def clamped_swiglu(x):
    a, b = x.chunk(2, -1)
    a = a.clamp(max=0.75)
    return a * torch.sigmoid(1.702 * a) * (b.clamp(-0.75, 0.75) + 1)


FUNCTIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
GATES = dict(zip(("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu"), FUNCTIONS.values()))
ACTIVATIONS = {
    **{name: f for name, f in FUNCTIONS.items() if name != "sigmoid"},
    **{name: lambda x, f=f: f(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1] for name, f in GATES.items()},
    "clamped_swiglu": clamped_swiglu,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_mlp_equals_its_formula(any_backend, name):
    params = {"limit": 0.75} if name == "clamped_swiglu" else None
    m = te.LayerNormMLP(24, 20, activation=name, activation_params=params, device=any_backend)

    def formula(x):
        x = F.layer_norm(x, (24,), m.layer_norm_weight, m.layer_norm_bias)
        x = ACTIVATIONS[name](F.linear(x, m.fc1_weight, m.fc1_bias))
        return F.linear(x, m.fc2_weight, m.fc2_bias)

    x = torch.randn(9, 24, device=any_backend)
    assert_near(results(randomized(m), m, x), results(m, formula, x), 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_fused_residuals_equal_separate_adds(any_backend, mode):
    m, twin = (randomized(te.LayerNormMLP(32, 16, device=any_backend)) for _ in range(2))
    twin.load_state_dict(m.state_dict())
    x = torch.randn(2, 16, 32, device=any_backend)
    fused = under(mode)(lambda x: m._residual_block(x[0], x[1], None))
    separate = under(mode)(lambda x: x.sum(0) + twin(x.sum(0)))
    assert_near(results(m, fused, x), results(twin, separate, x), 1e-5)


@pytest.mark.parametrize("shape", [(33,), (4, 6)])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_norms_equal_torch_nn(any_backend, name, shape):
    plain = randomized(getattr(torch.nn, name)(shape, eps=1e-3, device=any_backend))
    ours = getattr(te, name)(shape, device=any_backend)
    ours.load_state_dict(plain.state_dict(), strict=True)
    ours.eps = 1e-3
    x = torch.randn(5, *shape, device=any_backend) + 30
    assert_near(results(ours, ours, x), results(plain, plain, x), 1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", ["0.", "1.fc1", "weight", "bias", ""])
def test_freezing_leaves_the_other_gradients_alone(device, mode, frozen):
    x = torch.randn(6, 32, device=device)
    model, twin = small_model(device), small_model(device)
    kept = [frozen not in name for name, _ in model.named_parameters()]
    for p, keep in zip(model.parameters(), kept):
        p.requires_grad_(keep)
    want = results(twin, under(mode)(twin), x)
    want = [r for r, keep in zip(want, [True, True, *kept]) if keep]
    assert_same_run(results(model, under(mode)(model), x), want)


@pytest.mark.parametrize("mode", MODES)
def test_follows_torch_autocast(device, mode):
    model, x = small_model(device), torch.randn(6, 32, device=device)
    under(mode)(model)(x)  # delayed scaling starts from a scale of 1
    got = results(model, torch.autocast(device, torch.bfloat16)(under(mode)(model)), x)
    assert got[0].dtype == torch.bfloat16 and all(g.dtype == torch.float32 for g in got[1:])
    assert error(got[0], model(x)) < (0.02 if mode == "plain" else 0.2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_weight_in_parts_follows_autocast_to_the_other_16_bit_type(device, dtype):
    other = torch.bfloat16 if dtype == torch.float16 else torch.float16
    layer = te.Linear(32, 64, parameters_split=("a", "b"), params_dtype=dtype, device=device)
    x = torch.randn(6, 32, device=device)
    with torch.autocast(device, other):
        y = randomized(layer)(x)
        parts = F.linear(x, layer.a_weight, layer.a_bias), F.linear(x, layer.b_weight, layer.b_bias)
    assert_near([y], [torch.cat(parts, 1)], 0.01)


def test_outputs_can_change_in_place_and_graphs_can_be_kept(device):
    model, x = small_model(device), torch.randn(7, 32, device=device, requires_grad=True)
    loss = under("current")(model)(x).relu_().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    assert_same_run(first, second)
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("mode", RECIPES)
def test_first_microbatch_caches_the_weights(device, mode):
    m, x = te.LayerNormMLP(32, 16, device=device), torch.randn(4, 32, device=device)
    with under(mode):
        first = m(x, is_first_microbatch=True)
        saved = {name: value.clone() for name, value in m.state_dict().items() if "fc2" in name}
        m.fc2_weight.data.neg_()
        assert torch.equal(m(x, is_first_microbatch=False), first)
        assert torch.equal(m(x), -first)
        assert torch.equal(m(x, is_first_microbatch=True), -first)
        m.load_state_dict(saved, strict=False)
        assert torch.equal(m(x, is_first_microbatch=False), first)
    plain = m(x, is_first_microbatch=True)
    m.fc2_weight.data.neg_()
    assert torch.equal(m(x, is_first_microbatch=False), -plain)


@pytest.mark.parametrize("mode", ["plain", "current", "block"])
@pytest.mark.parametrize("width", [32, 20])
def test_weight_gradients_accumulate_in_float32(any_backend, mode, width):
    options = {"params_dtype": torch.bfloat16, "device": any_backend}
    m, twin = (
        te.Linear(32, width, fuse_wgrad_accumulation=True, **options),
        te.Linear(32, width, **options),
    )
    twin.load_state_dict(m.state_dict())
    m.weight.main_grad = torch.full(m.weight.shape, torch.nan, device=any_backend)
    want = 0
    for first in (True, False):
        x = torch.randn(16, 32, device=any_backend).bfloat16()
        under(mode)(m)(x, is_first_microbatch=first).sum().backward()
        want += torch.autograd.grad(under(mode)(twin)(x).sum(), twin.weight)[0].float()
    assert m.weight.grad is None and error(m.weight.main_grad, want) < 4e-3


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override(device, override):
    m, x = te.Linear(32, 16, bias=False, device=device), torch.randn(16, 32, device=device)
    fp8 = te.autocast(recipe=recipe.Float8CurrentScaling(backward_override=override))
    cast = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)
    through = (lambda t: cast(t).dequantize()) if override == "dequantized" else (lambda t: t)
    got = results(m, fp8(m), x)
    assert torch.equal(got[0], under("current")(m)(x))
    assert_near(got[1:], results(m, lambda x: F.linear(through(x), through(m.weight)), x)[1:], 1e-5)


@pytest.mark.parametrize("mode", RECIPES)
def test_quantized_outputs_and_gradients(device, mode):
    m, x = te.Linear(32, 32, device=device), torch.randn(8, 32, device=device, requires_grad=True)
    with under(mode):
        y = m(x, fp8_output=True, fp8_grad=True)
        z = m(y)
    (dx,) = torch.autograd.grad(z.sum(), x)
    assert isinstance(y, te.QuantizedTensor) and isinstance(dx, te.QuantizedTensor)
    assert error(dx, torch.autograd.grad(m(m(x)).sum(), x)[0]) < 0.15


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_float16_overflow_reaches_the_gradients(any_backend, mode, frozen):
    m = te.Linear(16, 16, bias=False, device=any_backend).requires_grad_(not frozen)
    x = torch.randn(4, 16, device=any_backend, requires_grad=frozen)
    for largest in (1.0, torch.inf):
        y = torch.autocast(any_backend, torch.float16)(under(mode)(m))(x)
        dy = torch.ones_like(y)
        dy[2, 3] = largest
        (grad,) = torch.autograd.grad(y, x if frozen else m.weight, dy)
        assert grad.isfinite().all().item() == (largest == 1)


def test_tensors_that_only_stand_for_their_values(any_backend):
    m, x = te.Linear(16, 16, device=any_backend), torch.randn(4, 16, device=any_backend)
    assert torch.equal(m(torch._neg_view(x)), m(-x))
    (dw,) = torch.autograd.grad(m(x).sgn().sum(), m.weight)  # a gradient with no memory
    assert (dw == 0).all()
    layer = te.TransformerLayer(16, 16, 2, device=any_backend).eval()
    q = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, any_backend)(x[:, None])
    assert torch.equal(layer(q), layer(q.dequantize()))


def test_a_checkpointed_mlp_notices_a_changed_input(device):
    h = torch.randn(4, 32, device=device, requires_grad=True) * 2
    h += te.LayerNormMLP(32, 16, checkpoint=True, device=device)(h)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


def test_a_layer_on_the_meta_device_has_no_memory():
    with torch.device("meta"):
        layer, rope = te.TransformerLayer(32, 32, 2, bias=False), te.RotaryPositionEmbedding(16)
    assert all(p.is_meta for p in layer.parameters())
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(p.isfinite().all() for p in layer.cpu().parameters())
    want = te.RotaryPositionEmbedding(16)(4096).cpu()
    torch.testing.assert_close(
        rope.to_empty(device="cpu").bfloat16()(4096), want, atol=1e-3, rtol=0
    )


def test_meta_device():
    with torch.device("meta"):
        m = te.LayerNormMLP(32, 16, zero_centered_gamma=True)
    assert under("delayed")(m)(torch.empty(5, 32, device="meta")).shape == (5, 32)
    m.reset_parameters()
    assert (m.layer_norm_weight == 0).all() and 0.015 < m.fc1_weight.std() < 0.03
    assert under("delayed")(m)(torch.randn(5, 32).to(m.fc1_weight)).isfinite().all()


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: te.Linear(0, 4), ValueError, "in_features is 0"),
        (lambda: te.Linear(4, 4.0), TypeError, "out_features is 4.0"),
        (lambda: te.Linear(4, 4, parallel_mode="rows"), ValueError, "parallel_mode is 'rows'"),
        (lambda: te.Linear(4, 5, parallel_mode="column", tp_size=2), ValueError, "multiple of tp"),
        (lambda: te.Linear(4, 4, parameters_split={"a": 3}), ValueError, "sums to 3"),
        (lambda: te.Linear(4, 4, params_dtype=torch.int8), ValueError, "params_dtype"),
        (lambda: te.LayerNormLinear(4, 4, normalization="Batch"), ValueError, "normalization"),
        (lambda: te.LayerNormMLP(4, 4, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda: te.LayerNormMLP(4, 4, activation_params={"limit": 1}), ValueError, "takes no"),
        (lambda: te.RMSNorm(4, eps=-1), ValueError, "eps is -1"),
        (lambda: te.RMSNorm(4, affine=False), TypeError, "affine"),
    ],
)
def test_wrong_options_are_named(build, kind, words):
    with pytest.raises(kind, match=words):
        build()


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (lambda m, x: x[:, :31], ValueError, r"shape \[4, 31\], expected a last dimension of 32"),
        (lambda m, x: x.half(), TypeError, "float16, but layer_norm_weight has"),
        (lambda m, x: x.long(), TypeError, "int64"),
        (lambda m, x: x.to("meta"), ValueError, "on meta, but"),
        (lambda m, x: x.tolist(), TypeError, "inp is a list"),
        (lambda m, x: setattr(m.fc2_bias, "data", x[0, :5]) or x, ValueError, "fc2_bias has shape"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(device, spoil, kind, words):
    m, x = te.LayerNormMLP(32, 16, device=device), torch.randn(4, 32, device=device)
    under("delayed")(m)(x).sum().backward()
    before = scales_of(m)
    with under("delayed"), pytest.raises(kind, match=words):
        m(spoil(m, x * 9))
    assert_same_run(scales_of(m), before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="streams need a GPU")
@pytest.mark.parametrize("mode", MODES)
def test_a_side_stream_gives_the_same_run(mode):
    def run():
        model = small_model("cuda")
        return train(model, under(mode)(model))

    want, side = run(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)  # a launch on this stream by mistake would come too late
    with torch.cuda.stream(side):
        got = run()
    torch.cuda.synchronize()
    assert_same_run(got, want)


@pytest.mark.parametrize("shape", [(5,), (0, 3), (3, 0), (2, 3), (2, 0, 4), (2, 3, 1, 4)])
def test_the_quick_allocator_equals_torch_empty(device, shape):
    got = allocator(torch.ones(1, device=device))(shape, torch.bfloat16)
    want = torch.empty(shape, dtype=torch.bfloat16, device=device)
    for fact in (lambda t: (t.shape, t.stride(), t.dtype, t.device), torch.Tensor.is_inference):
        assert fact(got) == fact(want)
