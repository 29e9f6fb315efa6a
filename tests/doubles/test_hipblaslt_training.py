"""Layers train through the double of hipBLASLt as they do on the reference."""

import functools

import pytest
import torch
from conftest import cpu_as
from test_transformer import randomized
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training import MODES, assert_same_run, error, train, under

import transformer_engine.pytorch as te
from transformer_engine.common._arch import find
from transformer_engine.pytorch._backend import ops_for

from .products import LIBRARY, MATMUL, TRITON, served, sizes

F32, BF16 = torch.float32, torch.bfloat16
CARDS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1200", "gfx1201", "gfx1250"]
RUNS = [(card, "plain", dtype) for card in CARDS for dtype in (F32, BF16)] + [
    (card, mode, BF16 if mode == "delayed" else F32)
    for card in CARDS
    if find(card).fp8 != "none"
    for mode in MODES[1:]
]


def layer(dtype):
    torch.manual_seed(1)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": dtype}
    return randomized(te.TransformerLayer(32, 48, 4, device="cpu", **options))


def steps(model, mode):
    """The outputs and all the gradients of three steps of SGD."""
    optimizer, trace = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(3):
        x = torch.randn(10, 3, 32, generator=torch.Generator().manual_seed(step))
        with under(mode):
            y = model(x.to(next(model.parameters()).dtype))
        y.float().square().sum().div(30).backward()
        trace += [y - x, torch.cat([p.grad.flatten() for p in model.parameters()])]
        optimizer.step()
        optimizer.zero_grad()
    return trace


@pytest.mark.parametrize(("card", "mode", "dtype"), RUNS, ids=str)
def test_a_transformer_layer(become, card, mode, dtype):
    with cpu_as(card):
        want = steps(layer(dtype), mode)
    machine = become(card, "10.2" if card == "gfx1250" else "7.2.4")
    got = steps(layer(dtype), mode)
    # With fewer bits, a sum in another order can tip a rounding.
    assert max(map(error, got, want)) < (2e-5 if (mode, dtype) == ("plain", F32) else 1e-2)
    by_triton = mode == "block" or (mode == "mxfp8" and not find(card).mxfp8)
    assert served() == (TRITON if by_triton else LIBRARY)
    trials = mode == "mxfp8"
    assert len(machine.take(MATMUL)) == (0 if by_triton else 3 * 4 * 3 + trials)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["delayed", "current", "mxfp8"])
def test_recomputation_on_gfx950(become, mode, reentrant):
    def run(wrap):
        def block(x):
            with under(mode):
                return model(x)

        torch.manual_seed(1)
        model = te.LayerNormMLP(32, 48, device="cpu", params_dtype=BF16)
        return train(model, lambda x: wrap(block, x), range(2))

    become("gfx950", "7.1")
    recomputed = run(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_same_run(recomputed, run(lambda block, x: block(x)))
    assert served() == LIBRARY


@pytest.mark.parametrize("card", ["gfx950", "gfx1250"])
def test_routes_in_a_compiled_layer(become, card):
    become(card, "10.2")
    model, x = randomized(te.Linear(32, 48, device="cpu")), torch.randn(20, 32, requires_grad=True)

    def run(module):
        with under("mxfp8"):
            y = module(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    torch.compiler.reset()
    assert_same_run(run(torch.compile(model, backend="aot_eager", fullgraph=True)), run(model))
    assert served() == LIBRARY


@pytest.mark.parametrize(("bias", "routed"), [(False, 0), (True, 1)])
def test_a_tape_skips_python_only_where_there_is_no_fault(become, bias, routed, monkeypatch):
    """This release drops a bias."""
    become("gfx950", "10.1")
    model, x = (
        randomized(te.Linear(64, 48, bias=bias, device="cpu")).bfloat16(),
        torch.randn(32, 64),
    )
    want, _, calls = model(x.bfloat16()), model(x.bfloat16()), []
    real = ops_for(x).gemm
    monkeypatch.setattr(ops_for(x), "gemm", lambda *operands: calls.append(real(*operands)))
    assert torch.equal(model(x.bfloat16()), want) and len(calls) == routed


def test_a_tape_with_products_that_the_library_declines(become):
    become("gfx942").set(algorithms=0)
    model, x = te.Linear(32, 32, device="cpu"), torch.randn(16, 32, requires_grad=True)
    runs = [(y := model(x), *torch.autograd.grad(y, (x, model.weight), y)) for _ in range(3)]
    assert_same_run(runs[0], runs[2])
    assert served() == TRITON


def test_trials_are_hidden_from_selective_checkpointing(become):
    """It would keep the trial's casts, and hand one to the model in the recomputation."""
    become("gfx950")
    model, x = te.Linear(32, 32, device="cpu"), torch.randn(16, 32, requires_grad=True)

    def block(x):
        with under("mxfp8"):
            return model(x).double().sin().sum()

    saved = [torch.ops.aten._to_copy.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    got = torch.autograd.grad(checkpoint(block, x, use_reentrant=False, context_fn=contexts), x)
    assert_same_run(got, torch.autograd.grad(block(x), x))


def test_mxfp8_through_a_narrow_layer_on_gfx950(become):
    def run():
        torch.manual_seed(1)
        model = torch.nn.Sequential(*(te.Linear(*s, device="cpu") for s in [(64, 32), (32, 64)]))
        x = torch.randn(32, 64, requires_grad=True)
        with under("mxfp8"):
            y = model(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    with cpu_as("gfx950"):
        want = run()
    machine = become("gfx950")
    assert max(map(error, run(), want)) < 1e-5
    assert [k for _, _, k in sizes(machine)[1:]] == [128] * 6
    assert served() == LIBRARY
