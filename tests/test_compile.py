"""`torch.compile(fullgraph=True)` gives the eager results, and compiles once."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from training import MODES, assert_same_run, batch, scales_of, small_model, train, under

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch._scaling import timeline


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def eager_run(device, mode):
    model = small_model(device)
    return train(model, under(mode)(model))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("autocast", ["outside", "inside"])
def test_compiled_equals_eager(device, mode, autocast):
    model, counter = small_model(device), CompileCounterWithBackend("aot_eager")

    def within(x):
        with under(mode):
            return model(x)

    function = within if autocast == "inside" else model
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    got = train(model, compiled if autocast == "inside" else under(mode)(compiled))
    assert_same_run(got, eager_run(device, mode))
    assert counter.frame_count == 1


@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_inductor_with_dynamic_shapes(device, mode):
    model = small_model(device)

    def forward(x):
        with under(mode):
            return model(x)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True)
    assert_same_run(train(model, compiled), eager_run(device, mode))


def test_equal_modules_share_their_code(device):
    counter = CompileCounterWithBackend("aot_eager")
    models = [small_model(device) for _ in range(3)]
    runs = [
        train(m, under("delayed")(torch.compile(m, fullgraph=True, backend=counter)))
        for m in models
    ]
    assert counter.frame_count == 1
    for run in runs:
        assert_same_run(run, eager_run(device, "delayed"))


def test_microbatches_in_flight(device):
    def run(wrap):
        model = small_model(device)
        forward = under("delayed")(wrap(model))
        return train(model, lambda x: forward(x) + forward(x * 3))

    compiled = run(lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert_same_run(compiled, run(lambda model: model))


@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_recomputation_inside_the_graph(device, mode):
    model = small_model(device)
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same_run(train(model, under(mode)(compiled)), eager_run(device, mode))


@pytest.mark.parametrize("mode", ["delayed", "block"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_around_the_graph(device, mode, reentrant):
    model = small_model(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    forward = under(mode)(lambda x: checkpoint(compiled, x, use_reentrant=reentrant))
    assert_same_run(train(model, forward), eager_run(device, mode))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_graphs_find_their_own_microbatch(device, reentrant):
    def run(wrap):
        model = small_model(device)
        call = wrap(model)
        modes = ("delayed", "plain", "delayed")
        return train(model, lambda x: sum(under(m)(call)(x * 3**i) for i, m in enumerate(modes)))

    def wrap(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        return lambda x: checkpoint(lambda x: compiled(x).sin(), x, use_reentrant=reentrant)

    assert_same_run(run(wrap), run(lambda model: lambda x: model(x).sin()))


def test_a_compiled_evaluation_leaves_the_scales_alone(device):
    model = small_model(device)
    forward = under("delayed")(torch.compile(model, fullgraph=True, backend="aot_eager"))
    evaluate = torch.no_grad()(lambda: forward(batch(9, device) * 100))
    assert_same_run(train(model, forward, between=evaluate), eager_run(device, "delayed"))


@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_a_graph_break_keeps_fp8_on(device, mode):
    model = small_model(device)

    def forward(x):
        with under(mode):
            x = model[0](x)
            torch._dynamo.graph_break()
            return model[2](model[1](x))

    compiled = torch.compile(forward, backend="aot_eager")
    assert_same_run(train(model, compiled), eager_run(device, mode))


def test_autocasts_and_checkpoints_in_one_graph(device):
    def run(wrap):
        model = small_model(device)[::2]

        def forward(x):
            with under("delayed"):
                x = model(x)
            for _ in range(2):  # each with scales of its own
                with under("delayed"):
                    x = checkpoint(model, x, use_reentrant=False)
            return x

        call, trace = wrap(forward), []
        for step in (0, 2):  # two microbatches in flight
            inputs = [batch(step, device), batch(step + 1, device)]
            outputs = [call(x) for x in inputs]
            sum(outputs).square().sum().backward()
            trace += [*outputs, *(x.grad for x in inputs), *scales_of(model)]
        return trace

    compiled = run(lambda forward: torch.compile(forward, fullgraph=True, backend="aot_eager"))
    assert_same_run(compiled, run(lambda forward: forward))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_graphs_with_a_backward_pass_each(device, reentrant):
    def run(wrap):
        model = small_model(device)
        call, inputs = under("delayed")(wrap(model)), [batch(i, device) for i in range(3)]
        for loss in [call(x).square().sum() for x in inputs]:
            loss.backward()
        return [x.grad for x in inputs]

    def wrap(model):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        return lambda x: checkpoint(compiled, x, use_reentrant=reentrant)

    assert_same_run(run(wrap), run(lambda model: model))


def test_a_compiled_evaluation_under_another_recipe_leaves_the_scales_alone(device):
    model = small_model(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    def evaluate():
        with te.autocast(recipe=DelayedScaling(amax_history_len=2)), torch.no_grad():
            compiled(batch(9, device) * 100)

    got = train(model, under("delayed")(compiled), between=evaluate)
    assert_same_run(got, eager_run(device, "delayed"))


@pytest.mark.parametrize("use", ["dequantize", "quantize", "linear", "norm", "fp8_output"])
def test_a_quantized_input_keeps_its_gradient(device, use):
    quantizer = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)
    linear, norm = te.Linear(32, 32, device=device), te.RMSNorm(32, device=device)
    function = {
        "dequantize": lambda x: x.dequantize(),
        "quantize": lambda x: quantizer(x),
        "linear": linear,
        "norm": norm,
        "fp8_output": lambda x: linear(linear(x, fp8_output=True)),
    }[use]

    def gradient(function):
        x = batch(0, device)
        return torch.autograd.grad(under("current")(function)(quantizer(x)).square().sum(), x)

    assert_same_run(gradient(torch.compile(function, backend="aot_eager")), gradient(function))


def backward_by_compiled_autograd(loss):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")  # the compiler's, about its graph breaks
@pytest.mark.parametrize("mode", ["plain", "delayed", "block"])
@pytest.mark.parametrize("how", ["compiled call", "compiled autograd", "both compiled"])
def test_a_compiled_backward_pass(any_backend, mode, how):
    def run(compiled):
        torch.manual_seed(1)
        model = te.LayerNormMLP(32, 32, device=any_backend)
        call = model
        if compiled and how == "both compiled":
            call = torch.compile(model, backend="aot_eager")
        backward = backward_by_compiled_autograd
        if how == "compiled call":
            backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        return train(
            model, under(mode)(call), backward=backward if compiled else torch.Tensor.backward
        )

    assert_same_run(run(True), run(False))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", ["plain", "delayed", "current"])
@pytest.mark.parametrize("function", [te.checkpoint, checkpoint], ids=["te", "torch"])
def test_compiled_autograd_recomputes_exactly_or_refuses(device, mode, function):
    for changes in timeline._timelines.values():  # the FP8 of other tests
        changes.clear()

    def run(**options):
        torch.manual_seed(1)
        model = te.LayerNormMLP(32, 32, device=device)
        forward = under(mode)(lambda x: function(model, x, use_reentrant=True))
        return train(model, forward, **options)

    if mode == "plain" or (mode, function) == ("current", te.checkpoint):
        assert_same_run(run(backward=backward_by_compiled_autograd), run())
    else:
        with pytest.raises(RuntimeError, match="Under compiled autograd"):
            run(backward=backward_by_compiled_autograd)
