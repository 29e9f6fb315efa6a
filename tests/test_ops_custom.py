"""Users' own operations and fusions."""

import copy
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_modules import assert_near, randomized, results
from test_ops import OPS
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from training import RECIPES, assert_same_run, error, scales_of, train, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import ops
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager


@pytest.fixture(autouse=True)
def _no_fusions(monkeypatch):
    monkeypatch.setattr(ops.fuser, "registered", [])


class Gain(ops.BasicOperation):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.5))

    def op_forward(self, ctx, input_, shift=0.0, **unused):
        ctx.save_for_backward(input_)
        return input_ * self.gain + shift

    def op_backward(self, ctx, grad_output):
        return grad_output * self.gain, [(grad_output * ctx.saved_tensors[0]).sum()]


def fusing(kind, *kinds, asked=None):
    def fuse(listed, *, recipe):
        if asked is not None:
            asked.append(recipe)
        result = []
        for op in listed:
            result.append(op)
            if tuple(map(type, result[-len(kinds) :])) == kinds:
                result[-len(kinds) :] = [kind(result[-len(kinds) :])]
        return result

    return fuse


def test_a_basic_operation_among_built_in_ones(device):
    first, gain, last = parts = (ops.Linear(8, 8), Gain(), ops.Linear(8, 4))
    model, x = ops.Sequential(*parts).to(device), torch.randn(5, 8, device=device)
    want = results(model, under("current")(lambda x: last(first(x) * gain.gain + 2)), x)
    for key in (1, gain):
        shifted = under("current")(lambda x, key=key: model(x, op_kwargs={key: {"shift": 2}}))
        assert_near(results(model, shifted, x), want, 1e-6)
    assert_near(
        results(model, lambda x: checkpoint(shifted, x, use_reentrant=False), x), want, 1e-6
    )
    y = gain(x, shift=1).sum()
    for _ in range(2):
        assert torch.allclose(torch.autograd.grad(y, gain.gain, retain_graph=True)[0], x.sum())


class ForwardAxpy(ops.FusedOperation):
    def fuser_forward(self, basic_op_ctxs, input_, basic_op_extra_inputs, **unused):
        self.basic_ops[0].fused = True
        extra = basic_op_extra_inputs[1][0]
        return torch.add(extra, input_, alpha=self.basic_ops[0].scale), [(), ()]


class BackwardAddBias(ops.FusedOperation):
    def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
        self.basic_ops[1].fused = True
        return grad_output, [(), (grad_output.sum(0),)], [(grad_output,), ()]


def test_fusions_of_the_two_passes_may_overlap(device):
    ops.register_forward_fusion(fusing(ForwardAxpy, ops.ConstantScale, ops.AddExtraInput))
    ops.register_backward_fusion(fusing(BackwardAddBias, ops.AddExtraInput, ops.Bias))
    scale, bias, norm = ops.ConstantScale(3), ops.Bias(8), ops.RMSNorm(8)
    model = ops.Sequential(norm, scale, ops.AddExtraInput(), bias, torch.nn.Tanh(), ops.ReLU())
    model, x = randomized(model).to(device), torch.randn(5, 8, device=device)
    want = results(model, lambda x: (3 * norm(x) + x.sin() + bias.bias).tanh().relu(), x)
    assert_near(results(model, lambda x: model(x, x.sin()), x), want, 1e-5)
    assert scale.fused and bias.fused


class InTurn(ops.FusedOperation):
    """Runs the passes of its parts, as a fusion of only the other pass makes them run."""

    def fuser_backward(self, basic_op_ctxs, grad_output, basic_op_grad_extra_outputs):
        grads, extra_grads = [], []
        for op, ctx, extra in [*zip(self.basic_ops, basic_op_ctxs, basic_op_grad_extra_outputs)][
            ::-1
        ]:
            grad_output, own, more = op.fuser_backward(
                [ctx], grad_output, basic_op_grad_extra_outputs=[extra]
            )
            grads, extra_grads = own + grads, more + extra_grads
        return grad_output, grads, extra_grads


def everything(listed, recipe):
    return [InTurn(listed)]


@pytest.mark.parametrize("name", [*OPS, "Dropout", "Quantize"])
def test_the_passes_of_a_built_in_operation(device, name):
    more = {"Dropout": lambda: ops.Dropout(0.3), "Quantize": lambda: ops.Quantize(True, True)}
    op, x = (more.get(name) or OPS[name][0])(), torch.randn(3, 5, 24, device=device)
    model = randomized(ops.Sequential(ops.MakeExtraOutput(), op, ops.Identity())).to(device)

    @under("current" if name == "Quantize" else "plain")
    def forward(x):
        torch.manual_seed(0)
        y, extra = model(x)
        return y + extra.square().mean()

    want = results(model, forward, x)
    ops.register_backward_fusion(everything)
    assert model(x.requires_grad_())[0].grad_fn.name() == "_NodeBackward"
    assert_near(results(model, forward, x), want, 1e-5)


def test_a_linear_beside_a_backward_fusion_keeps_its_scales_and_main_grad(device):
    op = ops.BasicLinear(32, 32, device=device, accumulate_into_main_grad=True)
    twin, x = copy.deepcopy(op), torch.randn(8, 32, device=device)
    want = [under("delayed")(twin)(x * size) for size in (1, 9)]
    ops.register_backward_fusion(everything)
    op.weight.main_grad = torch.zeros_like(op.weight)
    for size, y in zip((1, 9), want):
        got = under("delayed")(checkpoint)(op, x * size, use_reentrant=False)
        got.sum().backward()
        assert torch.equal(got, y)
    assert_same_run(scales_of(op), scales_of(twin))
    assert error(op.weight.main_grad, 10 * x.sum(0).expand(32, 32)) < 1e-5


@pytest.mark.parametrize("name", ["LayerNorm", "BasicLinear", "GroupedLinear"])
def test_a_backward_pass_has_the_parameters_and_dtype_of_its_forward_pass(device, name):
    sizes, extras = ((1, 8, 8), [[5]]) if "Grouped" in name else ((8,) * (1 + ("Lin" in name)), [])
    op, other = (randomized(getattr(ops, name)(*sizes, device=device)) for _ in range(2))
    x, weight = torch.randn(5, 8, device=device), next(iter(dict(op.named_parameters())))
    want = results(other, lambda x: other(x, *extras), x)
    ops.register_backward_fusion(everything)

    @torch.autocast(device, enabled=False)
    def borrowing(x):
        return torch.func.functional_call(op, dict(other.named_parameters()), (x, *extras))

    with torch.autocast(device, torch.bfloat16):
        assert_near(results(other, borrowing, x), want, 1e-5)
    y = op(x.requires_grad_(), *extras)
    torch.nn.init.ones_(getattr(op, weight))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()

    prune.l1_unstructured(other, weight, 0.5)
    (grad,) = torch.autograd.grad(other(x, *extras).sum(), getattr(other, f"{weight}_orig"))
    assert torch.equal(grad != 0, getattr(other, f"{weight}_mask").bool())


class LinearSiLU(ops.FusedOperation):
    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        y, x, w = ops.BasicLinear._functional_forward(input_, self.basic_ops[0].weight)
        basic_op_ctxs[0].save_for_backward(x, w)
        basic_op_ctxs[1].save_for_backward(y)
        return F.silu(y), [(), ()]

    def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
        dy = torch.ops.aten.silu_backward(grad_output, *basic_op_ctxs[1].saved_tensors)
        dx, dw = ops.BasicLinear._functional_backward(dy, *basic_op_ctxs[0].saved_tensors)
        return dx, [(dw,), ()], [(), ()]


@pytest.mark.parametrize("passes", ["forward", "backward", "forward_backward"])
def test_a_fusion_shares_its_contexts_with_built_in_passes(device, passes):
    asked, x = [], torch.randn(2, 5, 8, device=device)
    model = ops.Sequential(ops.BasicLinear(8, 6), ops.SiLU(), ops.Linear(6, 4)).to(device)
    want = results(model, model, x)
    fusion = fusing(LinearSiLU, ops.BasicLinear, ops.SiLU, asked=asked)
    getattr(ops, f"register_{passes}_fusion")(fusion)
    for _ in range(2):
        assert_near(results(model, model, x), want, 1e-5)
    y = model(x)  # which keeps its nodes alive
    assert y.grad_fn.next_functions[0][0].name() == "_NodeBackward"
    under("block")(model)(x)
    assert asked == [None, RECIPES["block"]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_gets_the_fusions_of_its_first_pass(device, reentrant):
    fuse = fusing(LinearSiLU, ops.BasicLinear, ops.SiLU)
    ops.register_forward_backward_fusion(
        lambda ops, recipe: ops if recipe else fuse(ops, recipe=None)
    )
    model = ops.Sequential(ops.BasicLinear(32, 32, device=device), ops.SiLU())
    twin = copy.deepcopy(model)
    got = train(model, under("delayed")(lambda x: checkpoint(model, x, use_reentrant=reentrant)))
    assert_same_run(got, train(twin, under("delayed")(twin)))


def test_fusions_run_in_order():
    order = []

    def named(name):
        return lambda listed, recipe: order.append(name) or listed

    ops.register_backward_fusion(named("backward"))
    ops.register_forward_fusion(named("second"))
    ops.register_forward_fusion(named("first"), prepend=True)
    ops.register_forward_backward_fusion(named("joint"))
    ops.ReLU()(torch.ones(1))
    assert order == ["joint", "first", "second", "backward"]


def test_a_subclass_of_a_built_in_operation_is_obeyed():
    class Leaky(ops.ReLU):
        def op_backward(self, ctx, grad_output):
            return super().op_backward(ctx, grad_output)[0] + 0.5, ()

    class Doubled(ops.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    y = ops.Sequential(Leaky(), Doubled())(x)
    assert y.tolist() == [0, 2] and torch.autograd.grad(y.sum(), x)[0].tolist() == [0.5, 2.5]


def test_the_functional_passes_scale_accumulate_and_quantize(device):
    x, w, dy, out = (torch.randn(n, 16, device=device) for n in (5, 16, 5, 5))
    forward, backward = ops.BasicLinear._functional_forward, ops.BasicLinear._functional_backward
    options = {"alpha": 2, "beta": 3, "bias": w[0], "accumulate_into_out": True}
    y, kept, _ = forward(x, w, out=out.clone(), weight_requires_grad=False, **options)
    assert kept is None and error(y, 2 * x @ w.T + w[0] + 3 * out) < 1e-5
    options = {"grad_input": out.clone(), "accumulate_into_grad_input": True, "grad_input_beta": 3}
    got = backward(dy, x, w, grad_input_alpha=2, grad_weight_alpha=4, **options)
    assert_near(got, [2 * dy @ w + 3 * out, 4 * dy.T @ x], 1e-5)
    assert_near(backward(dy[0], x[0], w), [dy[0] @ w, dy[0].outer(x[0])], 1e-5)

    q = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)
    options = {"with_quantized_compute": True, "input_quantizer": q, "weight_quantizer": q}
    y, *kept = forward(x, w, output_quantizer=q, **options)
    x8, w8, dy8 = (q(t).dequantize() for t in (x, w, dy))
    assert isinstance(y, te.Float8Tensor) and error(y.dequantize(), x8 @ w8.T) < 0.05
    got = backward(dy, *kept, with_quantized_compute=True, grad_output_quantizer=q)
    assert_near(got, [dy8 @ w8, dy8.T @ x8], 1e-5)
    with pytest.raises(ValueError, match="input has no quantizer"):
        forward(x, w, with_quantized_compute=True)


def test_mistakes_are_named():
    class Forgetful(Gain):
        def op_backward(self, ctx, grad_output):
            return grad_output, []

    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"Forgetful returned \[0\] gradients of parameters"):
        Forgetful()(x).sum().backward()
    with pytest.raises(NotImplementedError, match="does not define op_forward"):
        ops.BasicOperation()(x)
    ops.register_forward_fusion(lambda listed, recipe: listed[::-1])
    with pytest.raises(RuntimeError, match="same operations in the same order"):
        ops.Sequential(ops.ReLU(), ops.GELU())(x)


def test_the_manuals_examples():
    page, names = (Path(__file__).parents[1] / "docs" / "ops.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert all(p.grad.any() for p in names["mlp"].parameters())
    assert names["routed"].shape == names["x"].shape
    x, y = names["x"], names["scaled"]
    assert y.grad_fn.name() == "_NodeBackward" and error(y, 2 * x.sin() + x) < 1e-6
    assert error(torch.autograd.grad(y.sum(), x)[0], 2 * x.cos() + 1) < 1e-6


class Rounding(ops.BasicOperation):
    """Rounds a value as a weight, and its gradient, with the recipe's quantizers."""

    def num_quantizers(self, mode):
        return 2 if mode == "forward" else 1

    def op_forward(self, ctx, input_, **unused):
        quantizer = self.get_quantizer("forward", 1)
        assert (quantizer is not None) == FP8GlobalStateManager.is_fp8_enabled()
        y = input_ if quantizer is None else quantizer(input_).dequantize()
        ctx.save_for_backward(y)
        return y

    def op_backward(self, ctx, grad_output):
        quantizer, dx = self.get_grad_output_quantizer(), grad_output * ctx.saved_tensors[0]
        return dx if quantizer is None else quantizer(dx).dequantize(), ()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_operation_gets_the_quantizers_of_its_forward_pass(device, reentrant):
    op, x = Rounding(), torch.randn(32, 32, device=device)
    e4m3, e5m2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
    forms = {"rowwise": True, "columnwise": False}
    blocks = [te.Float8BlockQuantizer(e4m3, block_scaling_dim=n, **forms) for n in (2, 1)]
    whole = [te.Float8CurrentScalingQuantizer(kind, device) for kind in (e4m3, e5m2)]
    wanted = {"block": blocks, "plain": [torch.clone] * 2, "delayed": whole}
    call = op if reentrant is None else lambda x: checkpoint(op, x, use_reentrant=reentrant)
    inputs = [x.clone().requires_grad_() for _ in wanted]
    outputs = [under(mode)(call)(each) for mode, each in zip(wanted, inputs)]
    for (there, back), each, y in zip(wanted.values(), inputs, outputs):
        y.backward(x)
        assert torch.equal(y, there(x) + 0) and torch.equal(each.grad, back(x * y.detach()) + 0)
    with pytest.raises(IndexError, match="Rounding has 1 backward quantizers"):
        op.get_quantizer("backward", 1)
    assert ops.GELU().get_input_quantizer() is None


def test_roles_choose_the_quantizers(device):
    def dimensions(op):
        op.reset_recipe_state(recipe=RECIPES["block"])
        count = op.num_quantizers("forward")
        return [op.get_quantizer("forward", i).block_scaling_dim for i in range(count)]

    op, role = Rounding(), te.QuantizerRole(tensor_type="weight")
    assert dimensions(op) == [1, 2] and dimensions(ops.GroupedLinear(2, 4, 4)) == [1, 2, 1, 2]
    op.get_quantizer_roles = lambda mode: [role, None] if mode == "forward" else None
    assert dimensions(op) == [2, 2]
    op.get_quantizer_roles = lambda mode: [role]
    with pytest.raises(ValueError, match="1 forward roles, expected 2"):
        dimensions(op)


@pytest.mark.parametrize("way", ["plain", "hooked", "compiled", "fused", "fused across"])
@pytest.mark.parametrize("returned", [False, True])
def test_channels(device, returned, way):
    source = ops.MakeExtraOutput().set_extra_output_channel(0, "x", output_to_caller=returned)
    first, last = (ops.AddExtraInput().set_extra_input_channel(0, "x") for _ in range(2))
    linear, x = ops.Linear(8, 8, device=device), torch.randn(3, 8, device=device)
    middle = (linear, first, torch.nn.Tanh(), ops.AddExtraInput(), ops.ConstantScale(2), last)
    call = model = ops.Sequential(source, *middle, ops.MakeExtraOutput())
    if way == "hooked":
        for op in (source, first):
            op.register_forward_hook(lambda *_: None)
    elif way == "compiled":
        call = torch.compile(model, fullgraph=True, backend="eager")
    elif way == "fused":
        ops.register_forward_fusion(fusing(ForwardAxpy, ops.ConstantScale, ops.AddExtraInput))
    elif way == "fused across":
        ops.register_backward_fusion(everything)

    def plain(x):
        y = ((linear(x) + x).tanh() + x.sin()) * 2 + x
        return torch.stack([y, *[x] * returned, y])

    got = results(model, lambda x: torch.stack(call(x, x.sin())), x)
    assert_near(got, results(model, plain, x), 1e-5)
    assert hasattr(middle[4], "fused") == (way == "fused")


def test_channels_are_checked():
    source = ops.MakeExtraOutput().set_extra_output_channel(0, "x")
    add, x = ops.AddExtraInput().set_extra_input_channel(0, "x"), torch.ones(2)
    for parts, message in (((add, source), "reads the channel 'x'"), ((source,) * 2, "twice")):
        with pytest.raises(ValueError, match=message):
            ops.Sequential(*parts)(x)
    with pytest.raises(IndexError, match="has 0 extra outputs"):
        add.set_extra_output_channel(0, "y")
    with pytest.raises(ValueError, match="channel is ''"):
        add.set_extra_input_channel(0, "")
    assert ops.FusedOperation([source, add]).num_extra_inputs == 0
    assert ops.Sequential(add.set_extra_input_channel(0, None))(x, 2 * x).tolist() == [3, 3]


def test_the_named_fusions(device):
    named, counts = ops.fused, []
    parts = (ops.Linear(8, 8), ops.GELU(), ops.Linear(8, 8), ops.AddExtraInput())
    model, x = randomized(ops.Sequential(*parts)).to(device), torch.randn(3, 8, device=device)

    def run(mode):
        return results(model, under(mode)(lambda x: model(x, x)), x)

    plain, quantized = run("plain"), run("current")
    ops.register_forward_fusion(named.ForwardLinearBiasAdd.fuse_forward_ops)
    ops.register_forward_fusion(named.ForwardLinearBiasActivation.fuse_forward_ops)
    ops.register_backward_fusion(named.BackwardActivationBias.fuse_backward_ops)
    for register in (ops.register_forward_fusion, ops.register_backward_fusion):
        register(lambda listed, recipe: counts.append(len(listed)) or listed)
    assert_same_run(run("current"), quantized)
    assert counts == [3, 5] and model(x, x).grad_fn.name() == "ChainFunctionBackward"

    class Counting(named.ForwardLinearBiasAdd):
        def fuser_forward(self, *arguments, **given):
            counts.append("called")
            return super().fuser_forward(*arguments, **given)

    class Backward(named.BackwardActivationBias):
        def fuser_backward(self, *arguments, **given):
            counts.append("called")
            return super().fuser_backward(*arguments, **given)

    ops.register_forward_fusion(Counting.fuse_forward_ops, prepend=True)
    ops.register_backward_fusion(Backward.fuse_backward_ops, prepend=True)
    assert_near(run("plain"), plain, 1e-5)
    assert counts.count("called") == 2
    with pytest.raises(TypeError, match="activation is Identity"):
        named.BackwardActivationBias(bias=ops.Bias(8), activation=ops.Identity())


def test_a_context_takes_quantized_storages(device):
    held = []

    class Square(ops.BasicOperation):
        def op_forward(self, ctx, input_, **unused):
            quantizer = te.MXFP8Quantizer(te.DType.kFloat8E4M3)
            quantizer.internal = True
            storage = quantizer(input_)
            held.append(weakref.ref(storage._rowwise_scale_inv))
            ctx.save_for_backward(None, storage, input_.new_full((), 2))
            return input_.square()

        def op_backward(self, ctx, grad_output):
            _, storage, two = ctx.saved_tensors
            return two * grad_output * storage.dequantize(), ()

    x = torch.randn(4, 32, device=device, requires_grad=True)
    loss = Square()(x).sum()
    for retain in (True, False):
        assert held[0]() is not None
        loss.backward(retain_graph=retain)
    assert 0 < error(x.grad, 4 * x) < 0.05 and held[0]() is None


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_layer_that_a_pass_calls_updates_its_scales(device, reentrant):
    class Wrapping(ops.BasicOperation):
        def op_forward(self, ctx, input_, **unused):
            return self.linear(input_)

        def op_backward(self, ctx, grad_output):
            return grad_output @ self.linear.weight, [None]

    op, x = Wrapping(), torch.full((4, 16), 7.0, device=device, requires_grad=True)
    op.linear = ops.BasicLinear(16, 16, device=device)
    with under("delayed"):
        y = op(x) if reentrant is None else checkpoint(op, x, use_reentrant=reentrant)
    y.sum().backward()
    assert scales_of(op)[0][0] * 7 in (448, 240)


def test_a_backward_pass_must_return_a_pair():
    class Forgetful(Rounding):
        def op_backward(self, ctx, grad_output):
            return grad_output

    with pytest.raises(TypeError, match="op_backward returned a Tensor, expected a pair"):
        Forgetful()(torch.ones(2, 4, requires_grad=True)).sum().backward()


def test_a_fused_operation_has_the_quantizers_of_its_ends():
    first, last = Rounding(), Rounding()
    for op in (first, last):
        op.reset_recipe_state(recipe=RECIPES["current"])
    fused = ops.FusedOperation([first, last])
    assert fused.get_input_quantizer() is first.get_quantizer("forward", 0) is not None
    assert fused.get_grad_output_quantizer() is last.get_quantizer("backward", 0) is not None
