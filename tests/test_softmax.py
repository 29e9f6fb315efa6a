"""The scaled softmax under autograd, and behind unfused attention. test_kernels.py has its ops."""

import math

import pytest
import torch
from attention_formulas import assert_same_function, attended, exact
from torch.autograd import forward_ad

import transformer_engine.pytorch as te
from transformer_engine.pytorch._backend import ops_for
from transformer_engine.pytorch.attention import _backends, _unfused
from transformer_engine.pytorch.attention._softmax import scaled_softmax

CAUSAL = (-1, 0)


@pytest.fixture
def unfused(any_backend, monkeypatch):
    """The device, where unfused attention has only the ops for its softmax."""
    monkeypatch.setattr(_backends, "BACKENDS", _backends.BACKENDS[-1:])
    monkeypatch.setattr(_unfused, "has_kernels", lambda device: True)
    monkeypatch.setattr(_unfused, "_softmax", None)
    return any_backend


def operands(device, sq, skv):
    shapes = (1, sq, 4, 8), (1, skv, 2, 8), (1, skv, 2, 8)
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(("sq", "skv"), [(5, 9), (9, 5)])
@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"attn_mask_type": "no_mask"}, {}),
        ({}, {"window": CAUSAL}),
        ({"attn_mask_type": "causal_bottom_right"}, {"window": CAUSAL, "bottom_right": True}),
        ({"window_size": (2, 0), "softcap": 2.0}, {"window": (2, 0), "softcap": 2.0}),
    ],
)
def test_attention_keeps_float32_accuracy(options, formula, sq, skv, unfused):
    qkv = operands(unfused, sq, skv)
    wide = exact(*qkv)
    got = te.DotProductAttention(4, 8, 2, qkv_format="bshd", **options)(*qkv)
    assert_same_function(got[0], qkv, attended(*(x[0] for x in wide), **formula), wide)


@pytest.mark.parametrize("shape", [(9,), (5, 1), (4, 5, 9), (1, 4, 1, 9), ()])
def test_a_mask_broadcasts(shape, unfused):
    qkv, hidden = operands(unfused, 5, 9), torch.rand(shape) > 0.6
    wide = exact(*qkv)
    module = te.DotProductAttention(4, 8, 2, qkv_format="bshd", attn_mask_type="arbitrary")
    want = attended(*(x[0] for x in wide), hidden=hidden.expand(1, 4, 5, 9)[0])
    assert_same_function(module(*qkv, hidden.to(unfused))[0], qkv, want, wide)


def test_attention_compiles(unfused):
    torch.compiler.reset()
    module = te.DotProductAttention(4, 8, 2, qkv_format="bshd")
    qkv = operands(unfused, 5, 9)
    compiler = "inductor" if unfused == "cuda" else "aot_eager"
    got = torch.compile(module, backend=compiler, fullgraph=True)(*qkv, window_size=(2, 0))
    assert_same_function(got, qkv, module(*qkv, window_size=(2, 0)), qkv)


def test_attention_has_the_gradients_that_the_ops_lack(device, monkeypatch):
    monkeypatch.setattr(_unfused, "has_kernels", lambda device: True)
    module = te.DotProductAttention(4, 8, 2, qkv_format="bshd", softcap=2.0)
    monkeypatch.setattr(_backends, "BACKENDS", _backends.BACKENDS[-1:])
    q, k, v = operands(device, 5, 9)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(q, q), k, v)).tangent
    gradient = torch.func.grad(lambda q: module(q, k, v).sum())(q)
    torch.testing.assert_close(tangent.sum(), (gradient * q).sum(), rtol=1e-4, atol=1e-4)


def test_a_nan_spoils_its_row_unless_it_is_hidden(any_backend):
    x = torch.zeros(1, 1, 3, 3, device=any_backend)
    x[..., 2] = math.nan
    hidden = torch.tensor([[0, 0, 1], [1, 1, 1], [1, 0, 0]], device=any_backend).bool()
    y = scaled_softmax(x.requires_grad_(), hidden, 2.0, False, False)
    (dx,) = torch.autograd.grad(y, x, torch.eye(3, device=any_backend)[None, None])
    want = torch.tensor([[0.5, 0.5, 0], [0, 0, 0], [0, math.nan, math.nan]])
    torch.testing.assert_close(y[0, 0].cpu(), want, equal_nan=True)
    torch.testing.assert_close(dx[0, 0].cpu(), want * torch.tensor([1, -1, 1]), equal_nan=True)


def test_the_gradient_has_a_gradient(any_backend):
    x = torch.randn(1, 2, 3, 7, device=any_backend, requires_grad=True)

    def second(y):
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    got = second(scaled_softmax(x, None, 0.7, False, False))
    torch.testing.assert_close(got, second((x * 0.7).softmax(-1)))


def test_a_mask_that_does_not_broadcast_is_refused(kernels):
    x = torch.zeros(2, 4, 3, 8, device=kernels)
    with pytest.raises(ValueError, match=r"\[2, 2, 3, 8\], expected one that broadcasts"):
        ops_for(x).softmax_forward(x, x[:, :2].byte(), x.clone(), 1.0, False, False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow without a GPU")
def test_indices_beyond_31_bits():
    """The last matrix of a tensor of over 2^31 values equals the same matrix alone."""
    one = torch.randn(1, 1, 1024, 1024, device="cuda").bfloat16()

    def results(x):
        mask, y, ops = (x > 1).view(torch.uint8), torch.empty_like(x), ops_for(x)
        ops.softmax_forward(x, mask, y, 0.5, True, False)
        ops.softmax_backward(x, y, x, 0.5)
        return y[-1, -1], x[-1, -1]

    assert all(map(torch.equal, results(one.repeat(683, 3, 1, 1)), results(one)))
