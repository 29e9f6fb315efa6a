"""`ops.GroupedLinear` and the scaled activations."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from test_modules import assert_near, randomized, results
from test_ops import clamped, gated, interleaved, situ
from test_ops_custom import _no_fusions, everything  # noqa: F401
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import MODES, RECIPES, assert_same_run, batch, error, scales_of, train, under

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import ops
from transformer_engine.pytorch.ops.basic.grouped_linear import (
    GRAD_INPUT_BUFFER_KEY,
    OUTPUT_BUFFER_KEY,
)

SPLITS = [7, 0, 23]

SCALED = {
    "SwiGLU": (ops.ScaledSwiGLU, gated(F.silu)),
    "interleaved": (lambda: ops.ScaledSwiGLU(4), interleaved),
    "SReLU": (ops.ScaledSReLU, lambda op, x: x.relu().square()),
    "TanhSReLU": (
        lambda: ops.ScaledTanhSReLU(tanh_clamp_scale=0.7),
        lambda op, x: (0.7 * torch.tanh(x.relu() / 0.7)).square(),
    ),
    "ClampedQGeGLU": (
        lambda: ops.ScaledClampedQGeGLU(1, limit=0.5, alpha=2, glu_linear_offset=0.25),
        clamped,
    ),
    "SiTUGLU": (lambda: ops.ScaledSiTUGLU(beta1=0.5, beta2=1.5), situ),
}


def holding(*tensors):
    return torch.nn.ParameterList(tensors)


@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_activation(any_backend, name):
    make, reference = SCALED[name]
    op, x = make(), torch.randn(24, 5, 3, device=any_backend).transpose(0, 2)
    scales = torch.nn.Parameter(torch.randn(5, 3, device=any_backend))
    want = results(holding(scales), lambda x: reference(op, x) * scales.T[..., None], x)
    assert_near(results(holding(scales), lambda x: op(x, scales.T), x), want, 1e-5)
    (only,) = torch.autograd.grad(op(x, scales.T).sum(), scales)
    assert error(only.T, reference(op, x).sum(-1)) < 1e-5

    half = results(holding(scales), lambda x: op(x.bfloat16(), scales.T).float(), x)
    assert_near(half, want, 0.1 if name == "ClampedQGeGLU" else 0.01)  # rounding crosses the limit
    x[0, 0, 0] = torch.nan
    assert op(x, scales.T).isnan().sum() == 1
    assert op(x[:0], scales.T[:0]).shape == (0, *want[0].shape[1:])


@pytest.mark.parametrize("shape", [(3, 5), (3, 5, 1), (15,), (1,), ()])
@pytest.mark.parametrize("in_python", [False, True])
def test_the_shapes_of_scales(device, shape, in_python):
    first = ops.GroupedLinear(2, 4, 8, device=device, scale_bias=True)
    model = randomized(ops.Sequential(first, ops.ScaledSwiGLU()))
    scales, x = torch.randn(shape, device=device), torch.randn(3, 5, 4, device=device)
    leaves = holding(scales := torch.nn.Parameter(scales), *model.parameters())

    def plain(x):
        rows = scales.reshape(-1, 1).expand(15, 1)
        y = each_group(first, x.view(15, 4), [6, 9], rows)
        return (gated(F.silu)(None, y) * rows).view(3, 5, 4)

    if in_python:
        ops.register_backward_fusion(everything)
    got = results(leaves, lambda x: model(x, [6, 9], scales, scales), x)
    assert_near(got, results(leaves, plain, x), 1e-5)


def each_group(op, x, splits, scales=None):
    scales = x.new_ones(len(x), 1) if scales is None else scales
    parts = zip(x.split(splits), scales.split(splits))
    return torch.cat(
        [
            F.linear(rows, getattr(op, f"weight{i}")) + factors * getattr(op, f"bias{i}")
            for i, (rows, factors) in enumerate(parts)
        ]
    )


class Experts(torch.nn.Module):
    """An MLP for each of three groups, as Megatron builds it."""

    def __init__(self, device, recompute=False, **options):
        super().__init__()
        torch.manual_seed(1)
        self.ops = ops.Sequential(
            ops.GroupedLinear(3, 32, 48, device=device, **options),
            ops.ScaledSwiGLU(4, activation_recompute_in_mlp=recompute),
            ops.GroupedLinear(3, 24, 32, device=device, scale_bias=True, **options),
        )
        for name, parameter in self.named_parameters():
            if "bias" in name:
                torch.nn.init.normal_(parameter, std=0.3)

    def forward(self, x, splits=SPLITS, **options):
        probs = x[..., 0].sigmoid()
        return self.ops(x, splits, probs, splits, probs, **options)


def as_module(op, bias):
    module = te.GroupedLinear(3, op.in_features, op.out_features, bias=bias, device="meta")
    for name, _ in list(module.named_parameters()):
        setattr(module, name, getattr(op, name))
    return module


@pytest.mark.parametrize("mode", MODES)
def test_an_mlp_of_experts(device, mode):
    model, x = Experts(device), torch.randn(30, 64, device=device)[:, 1::2]
    first, _, last = model.ops
    modules = (as_module(first, True), as_module(last, False))
    splits = torch.tensor(SPLITS, dtype=torch.int32, device=device)

    def plain(x):
        probs = x[:, :1].sigmoid()
        hidden = interleaved(None, each_group(first, x, SPLITS)) * probs
        return each_group(last, hidden, SPLITS, probs)

    def unfused(x):
        probs = x[:, :1].sigmoid()
        biases = torch.stack([last.bias0, last.bias1, last.bias2]).repeat_interleave(splits, 0)
        return modules[1](interleaved(None, modules[0](x, splits)) * probs, splits) + biases * probs

    for _ in range(2):  # the second time with delayed scales
        got = results(model, under(mode)(lambda x: model(x, splits)), x)
        assert_near(got, results(model, under(mode)(unfused), x), 1e-5 if mode == "plain" else 0.01)
    assert (1e-3 < error(got[0], plain(x)) < 0.1) == (mode != "plain")
    if mode == "plain":
        assert_near(got, results(model, plain, x), 1e-5)
    assert_near(scales_of(model), scales_of(torch.nn.ModuleList(modules)), 0.01)


def run_of(model, mode, wrap=lambda f: f):
    return train(model, under(mode)(wrap(model)), range(2))


@pytest.mark.parametrize("mode", MODES)
def test_a_recomputed_activation_is_not_kept(device, mode):
    models = [Experts(device, recompute) for recompute in (True, False)]
    assert_same_run(*(run_of(model, mode) for model in models))

    def bytes_kept(model):
        y = under(mode)(model)(batch(0, device))
        storages = [t.untyped_storage() for t in y.grad_fn.saved_tensors if t is not None]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    less, more = map(bytes_kept, models)
    assert less == more if mode == "delayed" else less <= more - 30 * 24
    for model in models:  # so the activation keeps nothing for itself
        model.ops[0].requires_grad_(False)
        under(mode)(model)(batch(0, device).detach()).sum().backward()
    assert torch.equal(*(model.ops[2].weight2.grad for model in models))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(device, reentrant):
    def twice(call):
        return lambda model: lambda x: call(model, call(model, x))

    again = twice(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    want = run_of(Experts(device), "delayed", twice(lambda f, x: f(x)))
    assert_near(run_of(Experts(device), "delayed", again), want, 1e-6)


@pytest.mark.parametrize("mode", ["delayed", "current"])
def test_compiled_equals_eager_whatever_the_splits(device, mode):
    torch._dynamo.reset()
    counter, runs = CompileCounterWithBackend("aot_eager"), []
    for wrap in (lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend=counter), None):
        model, run = Experts(device, recompute=True), []  # which also seeds the inputs
        call = under(mode)(wrap(model) if wrap else model)
        for splits in (SPLITS, [0, 11, 2]):
            x, sizes = torch.randn(sum(splits), 32, device=device), torch.tensor(splits).to(device)
            run += results(model, lambda x: call(x, sizes), x) + scales_of(model)  # noqa: B023
        runs.append(run)
    assert_near(*runs, 1e-6)
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", ["plain", "delayed", "mxfp8"])
def test_no_tokens_give_zero_gradients(device, mode):
    model = Experts(device, recompute=True)
    y, *grads = results(
        model, under(mode)(lambda x: model(x, [0] * 3)), torch.ones(0, 32).to(device)
    )
    assert y.shape == (0, 32) and not any(grad.any() for grad in grads)


def test_experts_among_other_operations(device):
    grouped = ops.GroupedLinear(3, 8, 8, bias=False)
    parts = (ops.Linear(4, 8), ops.RMSNorm(8), grouped, ops.Bias(8), grouped, ops.Linear(8, 4))
    model, x = randomized(ops.Sequential(*parts)).to(device), torch.randn(30, 4, device=device)
    twin = copy.deepcopy(model)

    def in_turn(x):
        for op in twin:
            x = op(x, *[SPLITS] * op.num_extra_inputs)
        return x

    for _ in range(2):
        got = results(model, under("delayed")(lambda x: model(x, SPLITS, SPLITS)), x)
        assert_same_run(got, results(twin, under("delayed")(in_turn), x))
    assert grouped.bias0 is None and not grouped.has_bias


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("into_main_grad", [False, True])
def test_weight_gradients_go_where_and_when_they_are_asked(device, into_main_grad, late, in_python):
    options = {"accumulate_into_main_grad": into_main_grad, "delay_wgrad_compute": late}
    model, plain, x = Experts(device, True, **options), Experts(device), batch(0, device)
    model.ops[2].weight0.requires_grad_(False)
    plain(x).square().sum().backward()
    if in_python:
        ops.register_backward_fusion(everything)
    weights = {n: p for n, p in model.named_parameters() if "weight" in n and p.requires_grad}
    for name, weight in weights.items():
        weight.main_grad = torch.ones_like(weight)
        weight.overwrite_main_grad = "ops.2" in name or "weight2" in name
        assert getattr(weight, "skip_backward_post_hook", False) == late
    model(x).square().sum().backward()
    if late:
        assert all(w.grad is None and (w.main_grad == 1).all() for w in weights.values())
    for op in (model.ops[2], model.ops[0]):
        op.backward_dw()
    for name, want in plain.named_parameters():
        got = model.get_parameter(name).grad
        if into_main_grad and name in weights:
            assert got is None
            got = weights[name].main_grad - int(not weights[name].overwrite_main_grad)
        assert got is None if name == "ops.2.weight0" else error(got, want.grad) < 1e-5


@pytest.mark.parametrize("way", ["eager", "in Python", "compiled"])
def test_buffers(device, way):
    model, x = Experts(device).ops, batch(0, device)
    extras = (SPLITS, x[..., 0].detach()) * 2
    want = results(model, lambda x: model(x, *extras), x)
    out, dx = torch.empty(2, *x.shape, device=device)
    buffers = {0: {GRAD_INPUT_BUFFER_KEY: dx}, -1: {OUTPUT_BUFFER_KEY: out}}
    if way == "in Python":
        ops.register_backward_fusion(everything)
    call = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    got = results(model, lambda x: call(x, *extras, op_kwargs=buffers), x)
    assert_near([out, dx, *got], [*want[:2], *want], 1e-6)
    assert (got[0].data_ptr(), got[1].data_ptr()) == (out.data_ptr(), dx.data_ptr())


def test_a_copy_goes_on_bit_for_bit(device):
    model, other = Experts(device, True), Experts("meta", True)
    run_of(model, "delayed")
    names = [f"{kind}{i}" for kind in ("weight", "bias") for i in range(3)]
    assert list(model.ops[0].state_dict()) == [*names, "_extra_state"]
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    runs = [run_of(m, "delayed") for m in (pickle.loads(pickle.dumps(model)), other, model)]
    assert_same_run(runs[0] + runs[1], runs[2] * 2)


def test_a_shell_on_the_meta_device_takes_parameters():
    with te.quantized_model_init(recipe=RECIPES["current"]):
        op = ops.GroupedLinear(2, 32, 16, bias=False, device="meta")
    assert op(torch.empty(3, 32, device="meta"), [1, 2]).shape == (3, 16)
    x = torch.randn(3, 32, device=ops.Bias(1).bias.device)
    given = op.weight0 = torch.nn.Parameter(x.new_ones(16, 32))
    op.register_parameter("weight", None)  # as Megatron does
    y = under("current")(op)(x, [1, 2])
    assert op.weight0 is given and isinstance(op.weight1, te.QuantizedTensor)
    assert error(y, torch.cat((x[:1] @ given.T, x[1:] @ op.weight1.dequantize().T))) < 0.1


def test_what_the_grouped_path_supports():
    supported = ops.is_op_fuser_grouped_tensor_path_supported
    assert supported(None, torch.bfloat16) and not supported(None, torch.float64)
    assert {supported(each, torch.float32) for each in RECIPES.values()} == {te.is_fp8_available()}
    assert not supported(recipe.NVFP4BlockScaling(), torch.bfloat16)
    with pytest.raises(TypeError, match="recipe is 'mxfp8'"):
        supported("mxfp8", torch.bfloat16)


X = torch.ones(3, 4)


def grouped(*extras, **options):
    return ops.GroupedLinear(2, 4, 6, device="cpu")(X, *extras, **options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: grouped([1, 1]), ValueError, "adds up to 2"),
        (lambda: grouped([3]), ValueError, "GroupedLinear has 1 entries, expected 2"),
        (lambda: grouped(torch.ones(2)), TypeError, "integers"),
        (lambda: grouped(), ValueError, "0 extra inputs, expected 1"),
        (lambda: grouped([1, 2], output=X), ValueError, r"output is .* \[3, 4\].* \[3, 6\]"),
        (lambda: grouped([1, 2], out=X), TypeError, "no option 'out'"),
        (lambda: ops.GroupedLinear(0, 4, 4), ValueError, "num_groups is 0"),
        (lambda: ops.GroupedLinear(2, 4, 4, single_grouped_bias=True), NotImplementedError, "own"),
        (lambda: ops.ScaledSReLU()(X, X[0]), ValueError, r"shape \[4\], expected \[3\]"),
        (lambda: ops.ScaledSReLU()(X, 2.0), TypeError, "scales of ScaledSReLU is a float"),
        (lambda: ops.ScaledSReLU()(X, X[:, 0].long()), TypeError, "int64"),
        (lambda: ops.ScaledSReLU()(X, X[:, 0].to("meta")), ValueError, "are on meta"),
        (lambda: ops.ScaledSwiGLU(4)(X, X[:, 0]), ValueError, "multiple of 8"),
        (lambda: ops.ScaledTanhSReLU(tanh_clamp_scale=0), ValueError, "tanh_clamp_scale is 0"),
        (lambda: ops.ScaledSiTUGLU(beta2=torch.inf), ValueError, "beta2 is inf"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
