"""The public quantizers and their tensors."""

import copy
import pickle

import pytest
import torch
from training import error

import transformer_engine.pytorch as te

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
