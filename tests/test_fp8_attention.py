"""The FP8 forward pass: in our kernel, and as the unfused back end emulates it."""

import contextlib
import copy

import pytest
import torch
from attention_formulas import attended, exact
from conftest import cpu_as
from torch.utils.checkpoint import checkpoint
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._selftest.check import relative_error

H, G, D, S = 2, 1, 32, 48
RECIPES = [recipe.DelayedScaling, recipe.Float8CurrentScaling, recipe.MXFP8BlockScaling]


@pytest.fixture(params=["triton", "unfused"])
def backend(request, monkeypatch):
    if request.param == "unfused":
        monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
        monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    with only_triton() if request.param == "triton" else contextlib.nullcontext():
        yield request.param


def fp8(kind=recipe.Float8CurrentScaling):
    return te.autocast(recipe=kind(fp8_dpa=True))


def attention(**options):
    return te.DotProductAttention(H, D, G, **{"qkv_format": "bshd", **options}).to(DEVICE)


def operands(*tokens):
    sizes = zip((H, G, G), (0.25, 4.0, 1e-2))
    return [(torch.randn(*tokens, h, D) * by).to(DEVICE).half().requires_grad_() for h, by in sizes]


def in_fp8(x, dtype=torch.float8_e4m3fn):
    scale = 2 ** (torch.finfo(dtype).max / x.detach().abs().max()).log2().floor()
    return x + ((x * scale).to(dtype).to(x.dtype) / scale - x).detach()


def assert_is_attention_in_fp8(got, inputs, function, dtype=torch.float8_e4m3fn):
    """Rounding the weights costs up to 3%. The backward pass does not round them."""
    wide, cotangent = exact(*inputs), torch.randn(got.shape).half()
    want = function(*(in_fp8(x, dtype) for x in wide))
    assert relative_error(got, want) < 0.03 and 0.02 < relative_error(got, function(*wide)) < 0.08
    grads = torch.autograd.grad(got, inputs, cotangent.to(DEVICE))
    errors = map(relative_error, grads, torch.autograd.grad(want, wide, cotangent.double()))
    assert all(error < bound for error, bound in zip(errors, (0.03, 0.03, 0.004), strict=True))


def causal(q, k, v, **options):
    return torch.stack([attended(*each, window=(-1, 0), **options) for each in zip(q, k, v)])


@pytest.mark.parametrize(("layout", "length"), [("bshd", S), ("sbhd", S), ("bshd", 37)])
def test_forward_and_backward(layout, length, backend):
    qkv = operands(2, length)
    order = (0, 0) if layout == "bshd" else (0, 1)
    with fp8():
        got = attention(qkv_format=layout)(*(x.transpose(*order) for x in qkv))
    assert_is_attention_in_fp8(got.transpose(*order), qkv, causal)


def test_with_softcap_and_sinks(backend):
    qkv = operands(1, S)
    with fp8():
        got = attention(softcap=4.0, softmax_type="off-by-one")(*qkv)
    assert_is_attention_in_fp8(got, qkv, lambda *x: causal(*x, softcap=4.0, sinks=torch.zeros(H)))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has one flavour")
def test_fnuz(backend):
    qkv = operands(1, S)
    with cpu_as("gfx942"), fp8():
        assert_is_attention_in_fp8(attention()(*qkv), qkv, causal, torch.float8_e4m3fnuz)


@pytest.mark.parametrize("layout", ["thd", "bshd", "sbhd"])
def test_padding_does_not_set_a_scale(layout, backend):
    qkv = operands(1, S)
    padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 5), value=6e4) for x in qkv]
    arrange = {"thd": lambda x: x[0], "bshd": lambda x: x, "sbhd": lambda x: x.transpose(0, 1)}
    module = attention(qkv_format=layout, attn_mask_type="padding_causal")
    with fp8():
        got = module(
            *map(arrange[layout], padded), cu_seqlens_q=torch.tensor([0, S], device=DEVICE)
        )
    assert_is_attention_in_fp8(got.view(1, S + 5, -1)[:, :S], qkv, causal)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_extreme_values(value, backend):
    q, k, v = operands(1, S)
    with fp8():
        out = attention()(q * 0, k, v * value)
    assert out.isnan().all() if value else not out.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_runs_as_its_first_pass_did(reentrant, backend):
    module, qkv = attention(), operands(1, 20)

    def gradients(call):
        leaves = [x.detach().requires_grad_() for x in qkv]
        with fp8():
            first = call(*leaves)
        (first + 2 * call(*leaves)).sum().backward()
        return [x.grad for x in leaves]

    recomputed = gradients(lambda *x: checkpoint(module, *x, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, gradients(copy.deepcopy(module))))


def test_second_derivatives_are_refused():
    qkv = operands(1, 8)
    with only_triton(), fp8(), pytest.raises(NotImplementedError, match="fp8_dpa"):
        torch.autograd.grad(attention()(*qkv).sum(), qkv, create_graph=True)


def test_quantized_inputs_and_output():
    qkv, quantize = operands(1, S), te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, DEVICE)
    with fp8():
        out = attention()(*map(quantize, qkv), fp8_output=True)
    assert isinstance(out, te.Float8Tensor)
    assert relative_error(out.dequantize(), causal(*exact(*qkv))) < 0.1
    assert all(grad.any() for grad in torch.autograd.grad(out.dequantize().sum(), qkv))
    assert type(attention()(*qkv, fp8_output=True)) is torch.Tensor


def test_compiles_to_one_graph(backend):
    torch._dynamo.reset()
    module, qkv = attention(), operands(2, S)
    with fp8():
        got = torch.compile(module, backend="aot_eager", fullgraph=True)(*qkv)
    assert_is_attention_in_fp8(got, qkv, causal)


@pytest.mark.parametrize("kind", RECIPES)
@pytest.mark.parametrize("option", ["fp8_dpa", "fp8_mha"])
def test_in_a_layer(kind, option):
    layer = te.MultiheadAttention(64, 2, attention_dropout=0.0, device=DEVICE)
    x, outputs = torch.randn(S, 2, 64, device=DEVICE), []
    for options in ({}, {option: True}):
        with te.autocast(recipe=kind(**options)):
            outputs.append(copy.deepcopy(layer)(x))
    assert 0.005 < relative_error(*outputs) < 0.1
