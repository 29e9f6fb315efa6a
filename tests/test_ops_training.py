"""Operations with the rest of PyTorch: recomputation, compilation, checkpoints and devices."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from test_modules import assert_near, results
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import RECIPES, assert_same_run, batch, error, scales_of, train, under

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import ops


def model_on(device, *more, **options):
    torch.manual_seed(1)
    first, last = (ops.Linear(k, n, device=device, **options) for k, n in ((32, 48), (24, 32)))
    return ops.Sequential(ops.RMSNorm(32, device=device), first, ops.SwiGLU(), *more, last)


def plain_run(device, mode, *more):
    model = model_on(device, *more)
    return train(model, under(mode)(model))


@pytest.mark.parametrize("mode", ["delayed", "block"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(device, mode, reentrant):
    def run(call):
        torch.manual_seed(0)
        more = (
            ops.Dropout(0.2),
            ops.Quantize(),
            ops.Linear(24, 24, device=device),
            torch.nn.Tanh(),
        )
        model = model_on(device, *more)
        thrice = under(mode)(lambda x: call(lambda x: model(model(x)), call(model, x)))
        evaluate = torch.no_grad()(under(mode)(model))
        return train(model, thrice, between=lambda: evaluate(batch(1, device)))

    got = run(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_near(got, run(lambda f, x: f(x)), 1e-6)  # gradients add up in another order


def test_one_operation_twice_in_a_chain(device):
    def run(container):
        torch.manual_seed(0)
        shared = ops.Linear(32, 32, device=device)
        model = container(shared, ops.GELU(), shared)
        return train(model, under("delayed")(model))

    assert_same_run(run(ops.Sequential), run(torch.nn.Sequential))


@pytest.mark.parametrize("mode", ["plain", "delayed", "mxfp8"])
@pytest.mark.parametrize("lead", [(), (7,), (0, 3)])
def test_frozen_weights_views_and_odd_shapes(device, mode, lead):
    x = torch.randn(*lead, 65, device=device)[..., 1::2]
    model, frozen = model_on(device), model_on(device)
    frozen[:2].requires_grad_(False)
    y, *_, dw, db = results(model, under(mode)(model), x.contiguous())
    got = under(mode)(frozen)(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    got.backward(dy, retain_graph=True)
    assert_same_run([got, frozen[3].weight.grad, frozen[3].bias.grad], [y, dw, db])
    got.backward(dy)
    assert torch.equal(frozen[3].bias.grad, 2 * db) and frozen[1].weight.grad is None


@pytest.mark.parametrize("mode", ["plain", "delayed"])
def test_compiled_equals_eager(device, mode):
    def run(wrap):
        model = model_on(device, ops.ConstantScale(2.0), torch.nn.Tanh())
        model.insert(2, ops.Linear(48, 48, bias=False, device=device)).append(ops.AddExtraInput())

        def forward(x):
            with under(mode):
                return model(x, x)

        return train(model, wrap(forward))

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    got = run(lambda f: torch.compile(f, fullgraph=True, backend=counter))
    assert_same_run(got, run(lambda f: f))
    assert counter.frame_count == 1


def test_what_a_graph_cannot_hold_runs_outside_it(device):
    torch._dynamo.reset()
    model = model_on(device, ops.Quantize())
    got = train(model, under("delayed")(torch.compile(model, backend="aot_eager")))
    assert_same_run(got, plain_run(device, "delayed", ops.Quantize()))


@pytest.mark.parametrize("weights", ["quantized", "assigned", "meta"])
def test_weights_that_a_graph_cannot_hold(device, weights):
    torch._dynamo.reset()
    with te.quantized_model_init(weights == "quantized"):
        linear = ops.Linear(32, 32, device="meta" if weights == "meta" else device)
    if weights == "assigned":
        linear.weight = torch.nn.Parameter(te.MXFP8Quantizer(te.DType.kFloat8E4M3)(linear.weight))
    model, x = ops.Sequential(linear, ops.ReLU()), batch(0, device)
    got = results(model, under("current")(torch.compile(model, backend="eager")), x)
    assert_same_run(got, results(model, under("current")(model), x))


def test_the_state_dict_has_nvidias_keys_and_loads_torchs(device):
    model = model_on(device)
    parts = ("0.weight", "0._extra_state", "1.bias", "1._extra_state")
    keys = [[f"{index}.basic_ops.{part}" for part in parts] for index in (1, 3)]
    want = ["0.weight", "0._extra_state", *keys[0], "2._extra_state", *keys[1]]
    assert list(model.state_dict()) == want
    nn = torch.nn
    theirs = nn.Sequential(nn.RMSNorm(32), nn.Linear(32, 48), nn.Identity(), nn.Linear(24, 32))
    assert list(dict(model.named_parameters())) == list(theirs.state_dict())
    model.load_state_dict(theirs.state_dict())
    assert_same_run(list(model.parameters()), list(theirs.to(device).parameters()))
    assert model[1].load_state_dict({}, strict=False).missing_keys == [
        "basic_ops.0.weight",
        "basic_ops.1.bias",
    ]


def loaded(model, device, **options):
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    stream.seek(0)
    other = model_on(device)
    other.load_state_dict(torch.load(stream, weights_only=True), **options)
    return other


@pytest.mark.parametrize(
    "again",
    [
        loaded,
        lambda model, device: loaded(model, "meta", assign=True),
        lambda model, device: copy.deepcopy(model),
        lambda model, device: pickle.loads(pickle.dumps(model)),
    ],
    ids=["state_dict", "assign", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_bit_for_bit(device, again):
    model = model_on(device)
    train(model, under("delayed")(model), range(2))
    twin = again(model, device)
    assert_same_run(*(train(m, under("delayed")(m), range(2, 4)) for m in (twin, model)))


@pytest.mark.parametrize("format", [recipe.Format.HYBRID, recipe.Format.E4M3])
def test_scales_load_from_the_layout_of_nvidias_operation(device, format):
    delayed = recipe.DelayedScaling(fp8_format=format, amax_history_len=4)
    op, other = (ops.BasicLinear(32, 32, device=device) for _ in range(2))
    train(op, te.autocast(recipe=delayed)(op))
    state = {}
    for key, side, slots in (("forward", "fwd", 2), ("backward", "bwd", 1)):
        scales = op.fp8_meta[f"scaling_{side}"]
        state[key] = {"recipe": delayed, "extra_fp8_variables": {}}
        state[key][f"scale_{side}"] = scales.scale[:slots].cpu().clone()
        state[key][f"amax_history_{side}"] = scales.amax_history[:, :slots].cpu().clone()
        # NVIDIA's formats are OCP.
        ocp = scales._format.in_flavour("ocp").max / scales._format.max
        state[key][f"scale_{side}"] *= ocp
    blob = torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)
    other.load_state_dict({"weight": op.weight, "_extra_state": blob})
    assert_near(*(train(m, te.autocast(recipe=delayed)(m), [3]) for m in (other, op)), 1e-6)


def test_calibration_sets_the_scales(device):
    model = model_on(device)
    with torch.no_grad(), te.autocast(False, calibrating=True, recipe=RECIPES["delayed"]):
        y = model(batch(0, device))
    assert torch.equal(y, model(batch(0, device)))
    assert all((scale[:2] != 1).all() for scale in scales_of(model)[::4]) and scales_of(model)


@pytest.mark.parametrize("way", ["first call", "to_empty"])
def test_the_meta_device(way):
    model, device = model_on("meta"), ops.Bias(1).bias.device
    assert model(torch.empty(3, 32, device="meta")).is_meta and model[1].weight.is_meta
    if way == "to_empty":
        for op in model.to_empty(device=device)[:2] + model[3:]:
            op.reset_parameters()
    given = model[3].weight = torch.nn.Parameter(torch.ones(32, 24, device=device))
    with torch.inference_mode():
        model(batch(0, device))
    model(batch(0, device)).sum().backward()
    assert model[3].weight is given and (given == 1).all()
    assert [p.grad is not None for p in model.parameters()] == [True] * 5
    assert 0 < model[1].weight.abs().max() <= 32**-0.5


@pytest.mark.parametrize("quantized", [False, True])
def test_parameters_from_the_meta_device_stay_tied_and_in_their_optimizer(quantized):
    with te.quantized_model_init(quantized):
        first, last = (ops.Linear(32, 32, device="meta") for _ in range(2))
    last.weight, first.weight.mark = first.weight, "kept"
    model = ops.Sequential(first, last)
    held = list(model.parameters())
    model(batch(0, ops.Bias(1).bias.device)).sum().backward()
    assert last.weight is first.weight and first.weight.mark == "kept"
    assert isinstance(first.weight, te.QuantizedTensor) == quantized
    assert all(a is b and a.grad.any() for a, b in zip(held, model.parameters(), strict=True))


def test_a_linear_refuses_to_run_with_two_weights(device):
    linear = ops.Linear(4, 4, device=device)
    linear.basic_ops[0].weight = torch.nn.Parameter(torch.ones(4, 4, device=device))
    with pytest.raises(RuntimeError, match="weight of a Linear is no longer"):
        linear(torch.ones(4, device=device))


def test_main_grad(device):
    model, reference = model_on(device), model_on(device)
    model[1] = ops.Linear(32, 48, device=device, accumulate_into_main_grad=True)
    model.load_state_dict(reference.state_dict())
    weight, x = model[1].weight, batch(0, device)
    weight.main_grad = torch.ones_like(weight)
    for each in (model, reference):
        under("current")(each)(x).sum().backward()
    assert weight.grad is None and error(weight.main_grad - 1, reference[1].weight.grad) < 1e-5
    assert torch.equal(model[3].weight.grad, reference[3].weight.grad)
    weight.overwrite_main_grad = True
    under("current")(model)(x).sum().backward()
    assert torch.equal(weight.main_grad, reference[1].weight.grad)


@pytest.mark.parametrize("mode", ["current", "block"])
def test_quantized_weights(device, mode):
    with te.quantized_model_init(recipe=RECIPES[mode]):
        model = model_on("cpu").to(device)
    last, x = model[3], torch.randn(5, 24, device=device)
    assert isinstance(last.weight, te.QuantizedTensor) and last.weight is last.basic_ops[0].weight
    want = results(last, lambda x: F.linear(x, last.weight.dequantize(), last.bias), x)
    assert_near(results(last, last, x), want, 1e-5)
    assert_near(results(last, under(mode)(last), x), want, 0.12)
    assert isinstance(model.bfloat16()[1].weight, te.QuantizedTensor)
