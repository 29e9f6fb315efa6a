"""The `multi_tensor_*` functions."""

import pytest
import torch

import transformer_engine.pytorch as te
from transformer_engine.pytorch import optimizers as mt
from transformer_engine.pytorch.optimizers import multi_tensor_applier as apply

ADAM = (0.1, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)  # whose first step is 0.1 against the gradient's sign


def flag_on(device, value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


def gradients(device):
    """Of each dtype and kind of view, and more of them than one launch takes."""
    x = torch.randn(70001, device=device)
    views = [x, x.half()[1:5000], x.bfloat16()[:35].view(5, 7).T, x[7].clone(), x[:0]]
    return views + [torch.randn(i % 3, device=device) for i in range(130)]


@pytest.mark.parametrize("on_device", [False, True])
def test_scale_in_place_and_into_another_dtype(on_device, any_backend):
    grads, flag = gradients(any_backend), flag_on(any_backend)
    want = [g * 0.25 for g in grads]
    outputs = [torch.empty_like(g, dtype=torch.float32) for g in grads]
    op = mt.multi_tensor_scale_tensor if on_device else mt.multi_tensor_scale
    factor = torch.tensor(0.25, device=any_backend) if on_device else 0.25
    apply(op, flag, [grads, grads], factor)
    apply(mt.multi_tensor_scale, flag, [grads, outputs], 1.0)
    torch.testing.assert_close([grads, outputs], [want, want], rtol=0, atol=0, check_dtype=False)
    assert flag.item() == 0
    grads[1][-1] = torch.nan
    apply(op, flag, [grads, grads], factor)
    assert flag.item() == 1 and grads[1][-1].isnan()


def test_norms(any_backend):
    grads, flag = gradients(any_backend), flag_on(any_backend)
    want = torch.stack([g.double().norm() for g in grads]).float()
    total, each = apply(mt.multi_tensor_l2norm, flag, [grads[:5]], False)
    torch.testing.assert_close((total, each), (want[:5].norm().view(1), want[:0]))
    half = torch.tensor([0.5], device=any_backend)
    total, each = apply(mt.multi_tensor_unscale_l2norm, flag, [grads], half, True)
    torch.testing.assert_close((total, each), (want.norm().view(1) / 2, want / 2))
    assert apply(mt.multi_tensor_l2norm, flag, [[]], True)[0].item() == 0 == flag.item()
    grads[0][-1] = torch.inf
    assert apply(mt.multi_tensor_l2norm, flag, [grads[:5]])[0].isinf() and flag.item() == 1


def test_compute_scale(any_backend):
    amax = torch.tensor([3.0, 0.0, torch.inf, 448.0], device=any_backend)
    scale, inverse = torch.empty(2, 4, device=any_backend)
    lists = [[amax], [scale], [inverse]]
    apply(
        mt.multi_tensor_compute_scale_and_scale_inv, flag_on(any_backend), lists, 448.0, True, 0.0
    )
    assert scale.tolist() == [128, 1, 1, 1] and inverse.tolist() == [1 / 128, 1, 1, 1]


def adam_lists(device, count=1):
    """Gradients of 2, bfloat16 parameters of 1, zero moments, and master weights of 1."""
    values = ((2, torch.float16), (1, torch.bfloat16), (0, None), (0, None), (1, None))
    return [
        [torch.full((5,), float(value), dtype=dtype, device=device) for _ in range(count)]
        for value, dtype in values
    ]


def firsts(lists):
    return [tensors[-1].flatten()[0].item() for tensors in lists]


@pytest.mark.parametrize("skip", [0, 1])
def test_adam(skip, any_backend):
    flag, lists = flag_on(any_backend, skip), adam_lists(any_backend, 40)
    apply(mt.multi_tensor_adam, flag, lists, *ADAM)
    assert firsts(lists) == pytest.approx(
        [2, 1, 0, 0, 1] if skip else [2, 0.8984375, 0.2, 0.04, 0.9], 1e-5
    )

    lr, step, half = (torch.tensor(x, device=any_backend) for x in (0.1, 1, 0.5))
    lists = adam_lists(any_backend)[:4]
    apply(mt.multi_tensor_adam_capturable, flag, lists, lr, *ADAM[1:4], step, *ADAM[5:], half)
    assert firsts(lists) == pytest.approx([2, 1, 0, 0] if skip else [1, 0.8984375, 0.1, 0.01], 1e-5)


@pytest.mark.parametrize("skip", [0, 1])
def test_adam_for_fp8_data(skip, device):
    lists, e4m3 = adam_lists(device), te.DType.kFloat8E4M3
    lists[1] = [torch.zeros(10, dtype=torch.uint8, device=device)[::2]]
    lists += [[torch.tensor([x], device=device)] for x in (10.0, 0.5, 1.0)]
    apply(mt.multi_tensor_adam_fp8, flag_on(device, skip), lists, *ADAM, e4m3)
    assert firsts(lists[4:]) == pytest.approx(
        [1, 10, 0.5, 1] if skip else [0.9, 10, 0.9, 0.1], 1e-5
    )
    stored = te.Float8Tensor(data=lists[1][0], fp8_scale_inv=lists[7][0], fp8_dtype=e4m3)
    assert stored.dequantize().tolist() == pytest.approx([0 if skip else 0.9] * 5)


def test_sgd(any_backend):
    grad, copy, velocity, _, param = adam_lists(any_backend)
    lists = [grad, param, velocity, copy]
    for first, skip in ((True, 0), (False, 1), (False, 0)):
        options = (0.5, 0.5, 0.0, 0.25, False, first, True, 0.5)
        apply(mt.multi_tensor_sgd, flag_on(any_backend, skip), lists, *options)
    assert firsts(lists) == [2, 0.171875, 1.5, 0.171875]


def test_bad_lists_change_nothing(device):
    x, flag = torch.ones(4, device=device), flag_on(device)
    for lists, message in (
        ([[x, x], [x]], r"lists of \[2, 1\] tensors"),
        ([[x]], "expected 2 equally long"),
        ([[x, x], [x, x[1:]]], r"tensor_lists\[1\]\[1\] is \[3\]"),
        ([[x, x.double()], [x, x]], "is torch.float64"),
        ([[x, x], [x, None]], "is a NoneType"),
        ([[x, x], [x, x[:1].expand(4)]], "is expanded"),
        ([[x, x.to("meta")]] * 2, "but noop_flag is on"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            apply(mt.multi_tensor_scale, flag, lists, 2.0)
    with pytest.raises(TypeError, match="noop_flag"):
        apply(mt.multi_tensor_scale, flag.float(), [[x], [x]], 2.0)
    assert x.tolist() == [1] * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow without a GPU")
def test_over_two_billion_elements():
    size, flag = 2**31 + 4099, flag_on("cuda")
    g, p, m, v = ([torch.zeros(size, dtype=torch.bfloat16, device="cuda")] for _ in range(4))
    g[0][-4:] = 1
    apply(mt.multi_tensor_scale, flag, [g, g], 2.0)
    assert apply(mt.multi_tensor_l2norm, flag, [g])[0].item() == pytest.approx(4)
    apply(mt.multi_tensor_adam, flag, [g, p, m, v], 0.25, *ADAM[1:])
    apply(mt.multi_tensor_sgd, flag, [g, p, m], 0.0, 0.0, 0.0, 1.0, False, False, False, 1.0)
    assert p[0][-5:].tolist() == [0] + [-2.25] * 4
    assert apply(mt.multi_tensor_l2norm, flag, [p])[0].item() == pytest.approx(4.5)
    del g, p, m, v
    torch.cuda.empty_cache()  # other workers share the card
