"""The public quantizers and their tensors."""

import copy
import pickle

import pytest
import torch
from training import error

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.tensor import (
    IdentityQuantizer,
    IdentityTensor,
    NVFP4Quantizer,
    NVFP4Tensor,
    nvfp4_tensor,
)

E4M3 = te.DType.kFloat8E4M3
BOTH = {"rowwise": True, "columnwise": True}
QUANTIZERS = {
    "fixed": lambda d: te.Float8Quantizer(
        torch.full((1,), 8.0, device=d), torch.zeros(1, device=d), E4M3
    ),
    "current": lambda d: te.Float8CurrentScalingQuantizer(E4M3, d),
    "block-1d": lambda d: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH),
    "block-2d": lambda d: te.Float8BlockQuantizer(E4M3, **BOTH),
    "mx": lambda d: te.MXFP8Quantizer(E4M3),
    "mx-2d": lambda d: te.MXFP8Quantizer(E4M3, with_2d_quantization=True),
}


@pytest.fixture(params=QUANTIZERS)
def quantizer(request, any_backend):
    return QUANTIZERS[request.param](any_backend)


@pytest.mark.parametrize("shape", [(3, 5, 70), (9,), (), (0, 4)])
def test_both_forms_hold_the_values(quantizer, any_backend, shape):
    x = torch.randn(shape, device=any_backend).bfloat16()
    q = quantizer(x)
    assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    assert q.dequantize().shape == x.shape and error(q.dequantize(), x) < 0.06
    q.update_usage(rowwise_usage=False)
    assert q._rowwise_data is None and error(q.dequantize(dtype=torch.float32), x) < 0.06


def test_acts_like_a_tensor(quantizer, any_backend):
    x = torch.randn(6, 40, device=any_backend, requires_grad=True)
    q = quantizer(x)
    (q * 3).sum().backward()
    assert (x.grad == 3).all()
    q, values = q.detach(), q.detach().dequantize()
    for twin in (q.clone(), copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert type(twin) is type(q) and torch.equal(twin, values)
        assert twin.neg_() is twin and torch.equal(twin, -values) and torch.equal(q, values)
    q[0] = 0
    assert (q[0] == 0).all() and error(q[1:], values[1:]) < 0.06
    assert type(q).__name__ in repr(q)


def test_a_write_through_data_is_kept(quantizer, any_backend):
    q = quantizer(torch.randn(6, 40, device=any_backend))
    q.data.zero_()
    assert (q == 0).all()


def test_assigned_data_replaces_the_values_the_dtype_and_the_device(quantizer, any_backend):
    q = quantizer(torch.randn(6, 40, device=any_backend))
    for x in (torch.randn(3, 50, device=any_backend), torch.randn(6, 40).bfloat16()):
        q.data = x
        assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
        assert q._rowwise_data.device == x.device and 1e-3 < error(q.dequantize(), x) < 0.06
    with pytest.raises(TypeError, match="data"):
        q.data = torch.ones(6, 40, dtype=torch.int32)
    assert q.dequantize().dtype == x.dtype and error(q.dequantize(), x) < 0.06
    q.data = other = quantizer(torch.randn(6, 40, device=any_backend))
    assert torch.equal(q.dequantize(), other.dequantize())


def test_updates_in_place_unless_told_not_to(quantizer, any_backend):
    x, flag = torch.randn(6, 40, device=any_backend), torch.ones(1, device=any_backend)
    q = quantizer(x)
    before, address = q.dequantize(), q._rowwise_data.data_ptr()
    assert torch.equal(quantizer.update_quantized(-x, q, noop_flag=flag), before)
    assert torch.equal(quantizer.update_quantized(-x, q, noop_flag=flag * 0), -before)
    assert torch.equal(quantizer.quantize(x, out=q), before)
    assert q._rowwise_data.data_ptr() == address
    with pytest.raises(ValueError, match=r"src is \[2, 40\]"):
        q.quantize_(x[:2])


def test_constructors_and_saving(quantizer, any_backend):
    q = quantizer(torch.randn(2, 3, 40, device=any_backend))
    options = {"fp8_dtype": E4M3, "quantizer": quantizer}
    if isinstance(q, te.Float8Tensor):
        options |= {"data": None, "data_transpose": q._transpose, "fp8_scale_inv": q._scale_inv}
    else:
        options |= {"rowwise_data": None, "rowwise_scale_inv": None}
        options |= {"columnwise_data": q._columnwise_data}
        options |= {"columnwise_scale_inv": q._columnwise_scale_inv}
        mx = isinstance(q, te.MXFP8Tensor)
        options |= {"with_gemm_swizzled_scales": False} if mx else {"is_2D_scaled": q._is_2D_scaled}
    q.update_usage(rowwise_usage=False)
    assert torch.equal(type(q)(q.shape, q.dtype, **options), q.dequantize())
    with pytest.raises(ValueError, match="column-wise data is"):
        type(q)((5, 40), q.dtype, **options)

    tensors, shell = q.prepare_for_saving()
    assert shell.restore_from_saved([*tensors, None]) == [None]
    assert not isinstance(shell, torch.Tensor) and torch.equal(shell.dequantize(), q.dequantize())


def test_a_per_tensor_form_can_be_transposed_later(any_backend):
    quantizer = te.Float8CurrentScalingQuantizer(E4M3, any_backend, columnwise=False)
    q = quantizer(torch.randn(130, 7, device=any_backend))
    assert q._transpose is None
    q.update_usage(columnwise_usage=True)
    assert torch.equal(q._transpose, q._data.T)


def test_current_scaling_options(any_backend):
    x = torch.tensor([3.0, -5.0], device=any_backend)
    scale, amax = torch.zeros(1, device=any_backend), torch.full((1,), 7.0, device=any_backend)

    def scale_with(**options):
        te.Float8CurrentScalingQuantizer(E4M3, any_backend, scale=scale, amax=amax, **options)(x)
        return scale.item()

    assert scale_with(use_existing_amax=True) == 64
    assert scale_with() == pytest.approx(448 / 5) and amax.item() == 5
    assert scale_with(force_pow_2_scales=True) == 64
    assert scale_with(amax_epsilon=14.0) == 32


def test_nvfp4_layout(device):
    x = torch.zeros(2, 16, 48, device=device)
    x[0, 0, :4], x[0, 1, 16] = torch.tensor([6.0, -0.5, 1.5, 3.0]), 3.0
    q = NVFP4Quantizer()(x)
    torch.testing.assert_close(q.dequantize(), x, rtol=2e-7, atol=0)
    assert q._amax_rowwise.tolist() == q._amax_columnwise.tolist() == [6]
    assert (q._rowwise_data.shape, q._columnwise_data.shape) == ((2, 16, 24), (48, 16))
    assert q._rowwise_scale_inv.shape == q._columnwise_scale_inv.shape == (128, 4)
    assert q._rowwise_data[0, 0, :2].tolist() == [0x97, 0x53]
    scales = q._rowwise_scale_inv.view(torch.float8_e4m3fn).float()
    assert scales[:2].tolist() == [[448, 0, 0, 0], [0, 224, 0, 0]]
    assert q._columnwise_data[16, 0] == 0x70


NVFP4_OPTIONS = [
    {},
    {"with_2d_quantization": True},
    {"stochastic_rounding": True},
    {"row_scaled_nvfp4": True},
    {"with_rht": True},
    {"with_rht": True, "with_post_rht_amax": True},
    {"with_rht": True, "with_post_rht_amax": True, "with_random_sign_mask": False},
    {"nvfp4_use_4over6": True},
    {"nvfp4_use_4over6": True, "nvfp4_e4m3_max": 256},
    {"nvfp4_use_4over6": True, "nvfp4_4over6_err_mode": "mse"},
]


def test_each_nvfp4_option_changes_the_values_and_is_read_back(device):
    x, seen = torch.randn(3, 11, 70, device=device), set()
    for options in NVFP4_OPTIONS:
        q = NVFP4Quantizer(**options)(x)
        names = ("rowwise_data", "rowwise_scale_inv", "columnwise_data", "columnwise_scale_inv")
        parts = {
            name: getattr(q, f"_{name}") for name in (*names, "amax_rowwise", "amax_columnwise")
        }
        parts |= {k: v for k, v in options.items() if "nvfp4" in k and "mode" not in k}
        parts |= {"fp4_dtype": q._fp4_dtype, "with_gemm_swizzled_scales": False}
        twin = NVFP4Tensor(x.shape, x.dtype, quantizer=q._quantizer, **parts)
        both = torch.stack([twin._dequantized(side, x.dtype) for side in (False, True)])
        assert torch.equal(both[0], q) and max(error(form, x) for form in both) < 0.16, options
        seen.add(tuple(both.flatten().tolist()))
    assert len(seen) == len(NVFP4_OPTIONS)


@pytest.mark.parametrize("shape", [(9,), (), (0, 4), (4, 0)])
def test_nvfp4_takes_any_shape(device, shape):
    x = torch.full(shape, 3.0, device=device)
    q = NVFP4Quantizer()(x)
    for columnwise in (False, True):
        torch.testing.assert_close(q._dequantized(columnwise, x.dtype), x)


def test_nvfp4_shares_its_amax_if_asked(monkeypatch):
    monkeypatch.setattr(nvfp4_tensor, "group_of", lambda group: group)
    monkeypatch.setattr(nvfp4_tensor, "all_reduce", lambda amax, group, _: amax.clamp(min=group))
    q = NVFP4Quantizer(with_amax_reduction=True, amax_reduction_group=8)(torch.ones(16, 16))
    assert q._amax_rowwise == q._amax_columnwise == 8
    assert not pickle.loads(pickle.dumps(q))._quantizer.with_amax_reduction
    with pytest.raises(ValueError, match="row_scaled_nvfp4 and with_amax_reduction"):
        NVFP4Quantizer(with_amax_reduction=True, row_scaled_nvfp4=True)
    with pytest.raises(ValueError, match="another transform"):
        NVFP4Quantizer(with_rht=True).update_quantized(torch.ones(16, 16), q)


@pytest.mark.parametrize(
    ("made", "kind"),
    [
        (recipe.NVFP4BlockScaling(), NVFP4Tensor),
        (recipe.CustomRecipe(lambda role: IdentityQuantizer()), IdentityTensor),
        (recipe.CustomRecipe(lambda role: QUANTIZERS["fixed"]("cpu")), te.Float8Tensor),
    ],
)
def test_a_modules_edges_follow_the_recipe(made, kind):
    linear, x = te.Linear(32, 16, device="cpu"), torch.randn(16, 32, requires_grad=True)
    with te.autocast(recipe=made):
        y, plain = linear(x, fp8_output=True, fp8_grad=True), linear(x)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert type(y) is type(dx) is kind and error(y.detach(), plain.detach()) < 0.15


def test_weights_cannot_be_kept_in_a_custom_recipes_format():
    with pytest.raises(NotImplementedError, match="CustomRecipe"):
        te.quantized_model_init(recipe=recipe.CustomRecipe(print)).__enter__()
