"""Small training runs, for tests that compare one way of running a model with another."""

import contextlib
from unittest import mock

import torch

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._core import tape
from transformer_engine.pytorch._selftest.check import relative_error as error
from transformer_engine.pytorch._selftest.training import forget_plans

RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
}
MODES = ["plain", *RECIPES]


def under(mode):
    return te.autocast(enabled=mode != "plain", recipe=RECIPES.get(mode))


def capturing(graph):
    """A process that has collected JAX's tests has a thread that would spoil a capture."""
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def small_model(device, dtype=torch.float32):
    torch.manual_seed(1)
    options = {"device": device, "params_dtype": dtype}
    return torch.nn.Sequential(
        te.LayerNormLinear(32, 48, **options),
        te.LayerNormMLP(48, 40, activation="swiglu", normalization="RMSNorm", **options),
        te.Linear(48, 32, **options),
    )


def batch(step, device, dtype=torch.float32):
    """Of changing size, so that a stale scale shows."""
    values = torch.randn(10, 3, 32, generator=torch.Generator().manual_seed(step))
    return (values * (1.0, 5.0, 0.3, 2.0)[step % 4]).to(device, dtype).requires_grad_()


def misaligned(x):
    return torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape)


def scales_of(model):
    metas = [m.fp8_meta for m in model.modules() if "scaling_fwd" in getattr(m, "fp8_meta", ())]
    sides = [meta[side] for meta in metas for side in ("scaling_fwd", "scaling_bwd")]
    return [t.clone() for side in sides for t in (side.scale, side.amax_history)]


def train(model, forward, steps=range(3), between=None, backward=torch.Tensor.backward):
    """Every output, gradient and scale along the way. `forward(x)` enters autocast itself."""
    first, trace = next(model.parameters()), []
    for step in steps:
        x = batch(step, first.device, first.dtype)
        y = forward(x)
        backward(y.float().square().sum() * 10.0**-step)
        trace += [y.detach(), x.grad, *(p.grad for p in model.parameters()), *scales_of(model)]
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.01 * p.grad.sign()
        model.zero_grad()
        if between:
            between()
    return trace


def trained(device):
    model = small_model(device)
    train(model, under("delayed")(model))
    return model


def called_apart(model):
    """A hook keeps attention and its projections from running as one chain."""
    for module in model.modules():
        if isinstance(module, te.DotProductAttention):
            module.register_forward_hook(lambda *_: None)
    return model


def assert_same_run(got, want):
    assert len(got) == len(want)
    for i, (a, b) in enumerate(zip(got, want)):
        assert torch.equal(a, b), f"result {i} is off by {error(a, b):.1e}"


@contextlib.contextmanager
def without_tapes():
    """Those that are written already go too, since the latest would still be replayed."""
    forget_plans()
    with mock.patch.object(tape, "raw_allocator", lambda like: None):
        yield


def assert_same_without_tapes(run):
    got = run()
    with without_tapes():
        assert_same_run(got, run())


def strict_backend(graph, inputs):
    """`aot_eager`, for a graph whose autograd functions are safe under PyTorch 2.11 too."""
    for name, body in graph.named_modules():
        if "fwd_body" in name and isinstance(body, torch.fx.GraphModule):
            values = [node.meta.get("example_value") for node in body.graph.nodes]
            first = body.graph.output_node().args[0][0]
            out = (first[0] if isinstance(first, (tuple, list)) else first).meta["example_value"]
            assert sum(value is out for value in values) == 1, f"{name} needs as_output"
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
