"""The built-in operations against plain PyTorch, and `Sequential` as a container."""

import pytest
import torch
import torch.nn.functional as F
from test_modules import assert_near, randomized, results
from torch.utils._python_dispatch import TorchDispatchMode
from training import MODES, RECIPES, assert_same_run, error, train, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import ops
from transformer_engine.pytorch._backend import library
from transformer_engine.pytorch._scaling import start
from transformer_engine.pytorch.ops import _flow


def gated(function):
    return lambda op, x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def gelu(x):
    return F.gelu(x, approximate="tanh")


def qgelu(x):
    return x * torch.sigmoid(1.702 * x)


def clamped(op, x):
    a, b = x[..., 0::2].clamp(max=0.5), x[..., 1::2].clamp(-0.5, 0.5)
    return a * torch.sigmoid(2 * a) * (b + 0.25)


def interleaved(op, x):
    blocks = x.split(4, -1)
    return F.silu(torch.cat(blocks[0::2], -1)) * torch.cat(blocks[1::2], -1)


def situ(op, x):
    a, b = x.chunk(2, -1)
    return 0.5 * torch.tanh(a / 0.5) * a.sigmoid() * 1.5 * torch.tanh(b / 1.5)


CLAMP = {"limit": 0.5, "alpha": 2, "glu_linear_offset": 0.25, "glu_interleave_size": 1}

# Each takes [3, 5, 24].
OPS = {
    "GELU": (ops.GELU, lambda op, x: gelu(x)),
    "GEGLU": (ops.GEGLU, gated(gelu)),
    "GLU": (ops.GLU, gated(torch.sigmoid)),
    "QGELU": (ops.QGELU, lambda op, x: qgelu(x)),
    "QGEGLU": (ops.QGEGLU, gated(qgelu)),
    "ReLU": (ops.ReLU, lambda op, x: x.relu()),
    "ReGLU": (ops.ReGLU, gated(torch.relu)),
    "SReLU": (ops.SReLU, lambda op, x: x.relu().square()),
    "SReGLU": (ops.SReGLU, gated(lambda a: a.relu().square())),
    "SiLU": (ops.SiLU, lambda op, x: F.silu(x)),
    "SwiGLU": (ops.SwiGLU, gated(F.silu)),
    "interleaved": (lambda: ops.SwiGLU(glu_interleave_size=4), interleaved),
    "ClampedSwiGLU": (lambda: ops.ClampedSwiGLU(**CLAMP), clamped),
    "SiTUGLU": (lambda: ops.SiTUGLU(beta1=0.5, beta2=1.5), situ),
    "LayerNorm": (
        lambda: ops.LayerNorm(24, eps=0.1, zero_centered_gamma=True),
        lambda op, x: F.layer_norm(x, (24,), 1 + op.weight, op.bias, 0.1),
    ),
    "LayerNorm of two dimensions": (
        lambda: ops.LayerNorm((5, 24)),
        lambda op, x: F.layer_norm(x, (5, 24), op.weight, op.bias),
    ),
    "RMSNorm": (lambda: ops.RMSNorm(24), lambda op, x: F.rms_norm(x, (24,), op.weight, 1e-5)),
    "L2Normalization": (
        lambda: ops.L2Normalization(eps=0.5),
        lambda op, x: x / (x.square().sum(-1, keepdim=True) + 0.5).sqrt(),
    ),
    "BasicLinear": (lambda: ops.BasicLinear(24, 7), lambda op, x: F.linear(x, op.weight)),
    "Linear": (lambda: ops.Linear(24, 7), lambda op, x: F.linear(x, op.weight, op.bias)),
    "Bias": (lambda: ops.Bias(24), lambda op, x: x + op.bias),
    "ConstantScale": (lambda: ops.ConstantScale(-1.5), lambda op, x: x * -1.5),
    "Identity": (ops.Identity, lambda op, x: x),
    "Reshape": (lambda: ops.Reshape((-1, 8)), lambda op, x: x.reshape(-1, 8)),
    "Dropout of nothing": (lambda: ops.Dropout(0), lambda op, x: x),
    "AllGather on one rank": (ops.AllGather, lambda op, x: x),
    "AllReduce on one rank": (ops.AllReduce, lambda op, x: x),
    "ReduceScatter on one rank": (ops.ReduceScatter, lambda op, x: x),
}


def linear(op, x):
    return F.linear(x, op.weight, op.bias)


def as_module(op):
    """A `te.Linear` on the same parameters, which rounds to FP8 as the operation should."""
    module = te.Linear(*op.weight.shape[::-1], bias=hasattr(op, "bias"), device=op.weight.device)
    for name, parameter in op.named_parameters(recurse=False):
        setattr(module, name, parameter)
    return module


@pytest.mark.parametrize("name", OPS)
def test_an_operation_alone(any_backend, name):
    make, reference = OPS[name]
    op, x = randomized(make()).to(any_backend), torch.randn(24, 5, 3, device=any_backend)
    x = x.transpose(0, 2)
    assert_near(results(op, op, x), results(op, lambda x: reference(op, x), x), 1e-5)


@pytest.mark.parametrize("name", OPS)
def test_an_operation_between_linear_layers(device, name):
    make, reference = OPS[name]
    op, x = make().to(device), torch.randn(3, 5, 9).to(device)
    width = op(x.new_zeros(3, 5, 24)).shape[-1]
    model = ops.Sequential(ops.Linear(9, 24), op, ops.Linear(width, 10)).cpu()
    torch.manual_seed(1)  # the same values on every device
    model = randomized(model).to(device)
    want = results(model, lambda x: linear(model[2], reference(op, linear(model[0], x))), x)
    assert_near(results(model, model, x), want, 1e-5)
    first, last = as_module(model[0]), as_module(model[2])
    middle = as_module(op) if "Linear" in name else lambda x: reference(op, x)
    for mode in RECIPES:
        got = results(model, under(mode)(model), x)
        assert 1e-3 < error(got[0], want[0]) < 0.1
        unfused = under(mode)(lambda x: last(middle(first(x))))
        assert_near(got, results(model, unfused, x), 0.03)  # a last bit can flip a rounding


def mlp_and_its_operations(device, dtype=torch.float32):
    place = {"device": device, "dtype": dtype}
    mlp = randomized(te.LayerNormMLP(32, 40, activation="swiglu", params_dtype=dtype)).to(device)
    parts = (ops.Linear(32, 80, **place), ops.SwiGLU(), ops.Linear(40, 32, **place))
    model = ops.Sequential(ops.LayerNorm(32, **place), *parts)
    for mine, theirs in zip(model.parameters(), mlp.parameters(), strict=True):
        mine.data.copy_(theirs)
    return mlp, model


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            shapes = [(a.shape, a.dtype) if isinstance(a, torch.Tensor) else a for a in args]
            self.seen.append((func, str(shapes)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", MODES)
def test_an_mlp_makes_the_launches_of_the_module(device, mode, monkeypatch):
    seen, x = [], torch.randn(16, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    for module in (start, _flow):  # through the dispatcher, where they can be seen
        monkeypatch.setattr(module, "ops_for", lambda x: library.ops)
    for model in mlp_and_its_operations(device, torch.bfloat16):
        with Launches() as launches:
            y = under(mode)(model)(x)
            torch.autograd.grad(y, (x, *model.parameters()), y)
        seen.append([each for each in launches.seen if each[0].namespace == "transformer_engine"])
        assert y.grad_fn.next_functions[0][0].variable is x
    assert seen[0] == seen[1] and len(seen[0]) >= 10


@pytest.mark.parametrize("mode", MODES)
def test_an_mlp_trains_as_the_module_does(device, mode):
    runs = [train(m, under(mode)(m)) for m in mlp_and_its_operations(device)]
    # Leave out the scales, of which the module has one set and each linear operation its own.
    steps = [[run[i * len(run) // 3 :][:8] for i in range(3)] for run in runs]
    for theirs, mine in zip(*steps):
        assert_same_run(mine, theirs)


@pytest.mark.parametrize("mode", ["plain", "current"])
@pytest.mark.parametrize("extra_shape", [(7, 16), (16,), (2, 7, 16)])
@pytest.mark.parametrize("between", [ops.Identity, ops.ReLU])
def test_extra_inputs_and_outputs(device, mode, extra_shape, between):
    middle = (ops.Linear(16, 16), torch.nn.Tanh(), ops.Linear(16, 16), between())
    model = ops.Sequential(ops.MakeExtraOutput(), *middle, ops.AddExtraInput(), ops.Bias(16))
    model = randomized(model.append(ops.MakeExtraOutput())).to(device)
    extra = torch.nn.Parameter(torch.randn(extra_shape, device=device))

    def fused(x):
        y, first, last = model(x, extra)
        return y * first + last.sin()

    def plain(x):
        y = torch.nn.Sequential(*middle)(x) + extra + model[6].bias
        return y * x + y.sin()

    x = torch.randn(7, 16, device=device)
    leaves = torch.nn.ParameterList([extra, *model.parameters()])
    assert_near(*(results(leaves, under(mode)(f), x) for f in (fused, plain)), 1e-5)


def test_a_gemm_adds_the_residual(device):
    model = ops.Sequential(ops.Linear(8, 4, device=device), ops.AddExtraInput())
    x, residual = torch.randn(3, 8, device=device), torch.randn(3, 4, device=device)
    y = model(x, residual.requires_grad_())
    assert y.grad_fn.name() == "ChainFunctionBackward"
    model.requires_grad_(False)
    with under("delayed"):
        y = model(x, residual)
    assert torch.equal(torch.autograd.grad(y, residual, y)[0], y)


def test_adding_in_place(device):
    x, extra = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    want = (x + extra).detach()
    y = ops.AddExtraInput(in_place=True)(x, extra)
    assert torch.equal(y, want) and y.data_ptr() == extra.data_ptr()
    assert all(torch.equal(grad, want) for grad in torch.autograd.grad(y, (x, extra), want))


def test_a_quantized_tensor_is_added_to_in_place(device):
    quantizer = te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    x = torch.randn(3, 32, device=device, requires_grad=True)
    extra = quantizer(torch.randn_like(x))
    want = quantizer(x + extra)
    y = ops.AddExtraInput(in_place=True)(x, extra)
    assert torch.equal(extra, want) and torch.equal(y, want)
    assert (torch.autograd.grad(y.sum(), x)[0] == 1).all()


def test_what_was_added_in_place_is_differentiated_as_the_sum(device):
    x, add = torch.randn(4, device=device, requires_grad=True), ops.AddExtraInput(in_place=True)
    stream = x * 3
    add(x, add(x, stream))
    assert torch.allclose(stream, 5 * x) and (torch.autograd.grad(stream.sum(), x)[0] == 5).all()
    buffer = torch.zeros(2, 4, device=device)
    for extra in (buffer, buffer, buffer.unbind()[0]):
        add(x * x, extra).sum().backward()
    assert not buffer.requires_grad and torch.allclose(x.grad, 10 * x)


@pytest.mark.parametrize("mode", ["plain", "current"])
def test_dropout(any_backend, mode):
    dropout, last = ops.Dropout(0.25), ops.Linear(50, 8, device=any_backend)
    x = torch.rand(40, 50, device=any_backend) + 1
    torch.manual_seed(1)
    factors = dropout(torch.ones_like(x))
    assert factors.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (factors == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert not torch.equal(dropout(torch.ones_like(x)), factors)
    torch.manual_seed(1)
    got = results(last, under(mode)(ops.Sequential(dropout, last)), x)
    assert_near(got, results(last, under(mode)(lambda x: last(x * factors)), x), 1e-6)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize("mode", MODES)
def test_quantize(device, mode):
    x, dy = torch.randn(2, 32, 32, device=device)
    for forward, backward in ((True, False), (False, True), (True, True)):
        with under(mode):
            y = ops.Quantize(forward, backward)(x.requires_grad_())
        (dx,) = torch.autograd.grad(y, x, dy)
        for got, want, asked in ((y, x, forward), (dx, dy, backward)):
            assert isinstance(got, te.QuantizedTensor) == (asked and mode != "plain")
            assert (1e-3 < error(got + 0, want) < 0.1) == (asked and mode != "plain")


def test_a_quantized_tensor_passes_between_sequentials(device):
    norm, last = ops.RMSNorm(32, device=device), ops.Linear(32, 8, device=device)
    split = torch.nn.Sequential(ops.Sequential(norm, ops.Quantize()), ops.Sequential(last))
    x, whole = torch.randn(5, 32, device=device), ops.Sequential(norm, last)
    assert_near(*(results(whole, under("mxfp8")(f), x) for f in (split, whole)), 1e-6)


@pytest.mark.parametrize("mode", ["plain", "delayed"])
@pytest.mark.parametrize("kind", [ops.SwiGLU, ops.SiTUGLU])
def test_an_activation_keeps_its_input_in_fp8(any_backend, mode, kind):
    x, runs, kept = torch.randn(7, 24, device=any_backend) * 9, [], []
    for cached in (False, True):
        torch.manual_seed(0)
        last = ops.Linear(12, 8, device=any_backend)
        model = ops.Sequential(kind(cache_quantized_input=cached), last)
        runs.append(results(model, under(mode)(model), x))
        kept.append(model(x.requires_grad_()))
        runs[-1] += [last.basic_ops[0].get_extra_state()]
    (y, dx, *rest), (want_y, want_dx, *want_rest) = runs
    assert_same_run([y, *rest], [want_y, *want_rest])
    assert 1e-3 < error(dx, want_dx) < 0.1
    wide = [
        [t.dtype for t in out.grad_fn.saved_tensors if t is not None and t.shape == (7, 24)]
        for out in kept
    ]
    assert wide == [[torch.float32], [torch.uint8]]


@pytest.mark.parametrize("mode", ["delayed", "current", "mxfp8"])
@pytest.mark.parametrize("kind", [ops.SwiGLU, ops.SiTUGLU])
def test_a_wide_gate_keeps_its_input_in_fp8_too(any_backend, mode, kind):
    """At this width and dtype, a plain gate's result is made again from its input."""
    place, runs = {"device": any_backend, "dtype": torch.bfloat16}, []
    x = torch.randn(32, 256, **place)
    for cached in (False, True):
        torch.manual_seed(0)
        model = ops.Sequential(kind(cache_quantized_input=cached), ops.Linear(128, 32, **place))
        runs.append(results(model, under(mode)(model), x))
    (y, dx, *rest), (want_y, want_dx, *want_rest) = runs
    assert_same_run([y, *rest], [want_y, *want_rest])
    assert 1e-3 < error(dx, want_dx) < 0.1


def test_each_operation_computes_in_the_dtype_of_its_weight_or_of_autocast(device):
    first, last = ops.Linear(8, 8, dtype=torch.bfloat16), ops.Linear(8, 8)
    model = ops.Sequential(ops.RMSNorm(8), first, ops.GELU(), last).to(device)
    x = torch.randn(5, 8, device=device)
    assert model[:3](x).dtype == torch.bfloat16 and model(x).dtype == torch.float32
    want = results(model, torch.nn.Sequential(*model), x)
    assert_same_run(results(model, model, x), want)
    got = results(model, torch.autocast(device, torch.float16)(model), x)
    assert got[0].dtype == torch.float16
    assert_near([got[0].float(), *got[1:]], want, 0.03)


def test_options_may_change(device):
    norm, gate, x = ops.RMSNorm(4, device=device), ops.SwiGLU(), torch.randn(3, 4, device=device)
    model = ops.Sequential(norm, gate)
    model(x)
    norm.eps, gate.glu_interleave_size = 2.0, 1
    y = F.rms_norm(x, (4,), eps=2.0)
    assert error(model(x), F.silu(y[:, 0::2]) * y[:, 1::2]) < 1e-5


def test_sequential_is_edited_as_a_list():
    a, b, c, d = scales = [ops.ConstantScale(n) for n in (2, 3, 5, 7)]
    model, one = ops.Sequential(a, b), torch.ones(1)
    assert model(one) == 6 and model.append(c)(one) == 30 and model.insert(-1, d)(one) == 210
    assert list(model) == [a, b, d, c] and list(model[1:3]) == [b, d] and model[-1] is c
    assert model.pop(0) is a and list(dict(model.named_children())) == ["1", "2", "3"]
    model[0] = a
    del model[1:]
    model += [b]
    assert model(one) == 6 and len(model + scales) == 6 and ops.Sequential()(one) is one
    assert list(ops.Sequential({"up": a}).append(b).state_dict()) == [
        "up._extra_state",
        "0._extra_state",
    ]


def test_an_operation_with_a_hook_is_called(device):
    model, x = mlp_and_its_operations(device)[1], torch.randn(3, 32, device=device)
    want, seen = model(x), []
    for op in (model[1], model[3].basic_ops[0]):
        op.register_forward_hook(lambda op, inputs, y: seen.append(y.shape))
    assert error(model(x), want) < 1e-6 and seen == [(3, 80), (3, 32)]


def test_an_operation_that_is_compiled_in_place_is_called(device):
    model, x = mlp_and_its_operations(device)[1], torch.randn(3, 32, device=device)
    want, seen = model(x), []
    model[1].compile(backend=lambda graph, inputs: seen.append(graph) or graph.forward)
    assert error(model(x), want) < 1e-6 and seen


X = torch.ones(2, 6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.Linear(5, 3).cpu()(X), ValueError, r"BasicLinear has shape \[2, 6\].* 5"),
        (lambda: ops.Sequential(ops.GEGLU(), ops.GLU())(X), ValueError, r"GLU has shape \[2, 3\]"),
        (lambda: ops.LayerNorm((3, 6))(X), ValueError, r"end in \[3, 6\]"),
        (lambda: ops.ReLU()(X.long()), TypeError, "int64"),
        (lambda: ops.ReLU()(X[0, 0]), ValueError, "at least one dimension"),
        (lambda: ops.ReLU()([1.0]), TypeError, "input is a list"),
        (lambda: ops.ReLU()(X, inplace=True), TypeError, "no option 'inplace'"),
        (lambda: ops.ReLU()(X, X), ValueError, "1 extra inputs, expected 0"),
        (lambda: ops.Sequential(ops.AddExtraInput())(X), ValueError, "0 extra inputs, expected 1"),
        (lambda: ops.AddExtraInput()(X, None), TypeError, "extra input is a NoneType"),
        (lambda: ops.Sequential(F.relu), TypeError, "expected an operation"),
        (lambda: ops.Sequential()[0], IndexError, "there are 0"),
        (lambda: ops.Sequential()(X, op_kwargs={ops.ReLU(): {}}), ValueError, "op_kwargs"),
        (lambda: ops.Dropout(1.5), ValueError, "p is 1.5"),
        (lambda: ops.ClampedSwiGLU(limit=0), ValueError, "limit is 0"),
        (lambda: ops.SwiGLU(glu_interleave_size=0), ValueError, "glu_interleave_size is 0"),
        (lambda: ops.Linear(4, 0), ValueError, "out_features is 0"),
        (lambda: ops.Bias(4, dtype=torch.int8), ValueError, "dtype is torch.int8"),
        (lambda: ops.Linear(4, 4, tensor_parallel_mode="both"), ValueError, "'both'"),
        (lambda: ops.FusedOperation([]), ValueError, "one or more"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
