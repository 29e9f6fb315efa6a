"""Quantized tensors as tensors: views, copies, moves and pickles, and users' own classes."""

import copy
import io
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from conftest import cpu_as
from test_quantizers import E4M3, QUANTIZERS
from training import error
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import tensor as tt
from transformer_engine.pytorch.attention.rope import (
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)


class Int8Storage(te.QuantizedTensorStorage):
    """These three are written as for NVIDIA's engine: storage first, with attributes of its own."""

    def __new__(cls, *args, data, quantizer, **kwargs):
        self = super().__new__(cls, *args, **kwargs)
        self._rowwise_data, self._quantizer = data, quantizer
        return self

    def dequantize(self, *, dtype=None):
        return (self._rowwise_data / 16).to(dtype or self.dtype)


class Int8Tensor(Int8Storage, te.QuantizedTensor):
    pass


class Int8Quantizer(te.Quantizer):
    def __init__(self):
        super().__init__(rowwise=True, columnwise=False)

    def quantize_impl(self, tensor):
        data = (tensor * 16).round().clamp(-127, 127).to(torch.int8)
        return Int8Tensor(tensor.shape, tensor.dtype, data=data, quantizer=self, device=data.device)

    def update_quantized(self, src, dst, *, noop_flag=None):
        dst._rowwise_data.copy_(self.quantize_impl(src)._rowwise_data)
        return dst


BUILT_IN = {
    **QUANTIZERS,
    "nvfp4": lambda d: tt.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    "identity": lambda d: tt.IdentityQuantizer(),
}
ALL = {**BUILT_IN, "user": lambda d: Int8Quantizer()}


def sample(kind, device, shape=(2, 130, 256)):
    """Its blocks have scales that differ, so that one from the wrong place shows."""
    x = torch.randn(shape, device=device)
    if kind not in ("user", "fixed"):
        x *= torch.rand(shape[-2], 1, device=device) + 0.1
        x *= torch.linspace(0.2, 5, shape[-1], device=device)
    return ALL[kind](device)(x)


def forms(q):
    return [q._dequantized(columnwise, torch.float32).cpu() for columnwise in (False, True)]


def assert_same(got, want):
    assert type(got) is type(want) and (got.shape, got._dtype) == (want.shape, want._dtype)
    assert all(map(torch.equal, forms(got), forms(want)))


VIEWS = {
    "flat": lambda t: t.view(-1),
    "matrix": lambda t: t.reshape(260, 256),
    "heads": lambda t: t.unflatten(-1, (2, 128)),
    "rows": lambda t: t.flatten(0, 1)[128:259],
    "odd rows": lambda t: t[1, 3:9],
    "columns": lambda t: t.chunk(2, -1)[1],
    "odd columns": lambda t: t[..., 5:50:3],
    "unaligned": lambda t: t.view(-1)[3:515].view(2, 256),
    "transposed": lambda t: t[0].T,
    "diagonal": lambda t: t.diagonal(1, 1, 2),
    "one": lambda t: t[1, 2, 3],
    "none": lambda t: t[:, :0],
    "of data": lambda t: t.data.unbind()[1].detach(),
}
_PER_ROW = {"flat", "matrix", "heads", "rows", "odd rows", "columns", "of data"}
KEEP_THE_CLASS = {
    **dict.fromkeys(("fixed", "current"), frozenset(VIEWS)),
    **dict.fromkeys(("block-1d", "mx"), frozenset(_PER_ROW)),
    **dict.fromkeys(("block-2d", "mx-2d"), ("matrix", "rows")),
}


@pytest.mark.parametrize("kind", ALL)
def test_views_read_and_write_their_tensor(device, kind):
    original = sample(kind, device)
    for name, take in VIEWS.items():
        q, values = original.clone(), original.dequantize().clone()
        view, want = take(q), take(values)
        assert (type(view) is type(q)) == (name in KEEP_THE_CLASS.get(kind, ())), name
        assert (view.shape, view.stride()) == (want.shape, want.stride()), name
        assert torch.equal(view, want) and torch.equal(view.clone(), want), name
        assert torch.equal(view.contiguous(), want) and view.contiguous().is_contiguous(), name
        assert view.neg_() is view
        want.neg_()
        torch.testing.assert_close(q.dequantize(), values, rtol=1e-6, atol=0, msg=name)
        assert error(forms(q)[1], values.cpu()) < (0.15 if kind == "nvfp4" else 0.05), name
        q.zero_()
        assert (view == 0).all(), name


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_the_kernels_take_views(any_backend, kind):
    q = sample(kind, any_backend, (132, 128))
    for take in (lambda t: t[128:], lambda t: t[1:3, 32:96].T, lambda t: t.view(-1)[3:131]):
        assert torch.equal(take(q).dequantize(), take(q.dequantize()))


@pytest.mark.parametrize("kind", KEEP_THE_CLASS)
def test_a_view_of_whole_blocks_shares_the_bytes(device, kind):
    q = sample(kind, device, (256, 64))
    assert q[128:]._rowwise_data.data_ptr() == q._rowwise_data[128:].data_ptr()


@pytest.mark.parametrize("kind", ["current", "mx", "nvfp4"])
def test_a_write_to_a_part_may_outgrow_its_scale(device, kind):
    q = sample(kind, device, (4, 32))
    want, large = q.dequantize(), torch.full((32,), 100.0, device=device)
    q[1].copy_(large)
    torch.add(large, 0, out=q[2])
    q._quantizer.update_quantized(large, q[3])
    want[1:] = 100
    assert error(q, want) < 0.05
    torch._foreach_zero_([q[0], q[3]])
    assert q.abs().sum(1).bool().tolist() == [False, True, True, False]


@pytest.mark.parametrize("kind", ["current", "mx", "user"])
def test_gradients_and_versions_follow_views(device, kind):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    q = ALL[kind](device)(x)
    (q[1:, :7].T * 3).sum().backward()
    assert (x.grad[1:, :7] == 3).all() and x.grad.sum() == 63
    for write in (lambda q: q[0].zero_(), lambda q: q[0, :3].quantize_(x[0, :3].detach())):
        q = q.detach()
        loss = (q * x).sum()
        write(q)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("kind", ["current", "mx", "user"])
def test_views_and_copies_in_inference_mode(device, kind):
    outside = sample(kind, device, (4, 64))
    with torch.inference_mode():
        for q in (outside, sample(kind, device, (4, 64))):
            q.reshape(-1).narrow(0, 0, 64).zero_()
            assert (q.detach()[0] == 0).all() and (q[1] != 0).any()
            assert q.to(device) is q and q.contiguous() is q and q.to("meta").is_meta


def test_what_cannot_be_done_in_place_is_an_error(device):
    q = sample("mx", device, (4, 64))
    values = q.dequantize()
    for words, action in (
        ("Call dequantize", lambda: q.view(torch.int32)),
        ("layout of a MXFP8Tensor in place", lambda: q.t_()),
        ("layout of a MXFP8Tensor in place", lambda: q.resize_(9)),
        ("layout of a MXFP8Tensor in place", lambda: q.set_(values)),
        ("reaches past", lambda: q.as_strided((9, 64), (64, 1))),
        ("single memory location", lambda: q[0].expand(2, 64).copy_(values[:2])),
        ("Clone it first", lambda: sample("current", device)[1].update_usage(None, True)),
    ):
        with pytest.raises(RuntimeError, match=words):
            action()
    assert torch.equal(q, values)


def test_aliases_share_a_form_that_is_added_later(device):
    q = te.Float8CurrentScalingQuantizer(E4M3, device, columnwise=False)(
        torch.ones(4, 8).to(device)
    )
    alias = q.data
    q.update_usage(columnwise_usage=True)
    alias.neg_()
    assert torch.equal(q._transpose, q._data.T) and (q == -1).all()


def through_torch(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()), **options)


@pytest.mark.parametrize("kind", ALL)
def test_copies_keep_the_bytes(device, kind):
    q = sample(kind, device, (5, 70))
    with torch.serialization.safe_globals([Int8Tensor, Int8Quantizer]):
        loaded = through_torch(q, weights_only=True, map_location="cpu")
        assert loaded.is_cpu and through_torch(q, weights_only=True, map_location="meta").is_meta
    twins = [loaded, q.clone(), copy.deepcopy(q), pickle.loads(pickle.dumps(q))]
    twins += [q.to("cpu", copy=True).to(device), sample(kind, device, (5, 70)).copy_(q)]
    values = q.dequantize().clone()
    for twin in twins:
        assert_same(twin, q)
        assert (twin.zero_() == 0).all() and torch.equal(q, values)
    moved = q.to("meta")
    assert type(moved) is type(q) and moved.dequantize().is_meta and moved.neg_().is_meta
    assert type(q.bfloat16()) is torch.Tensor and torch.equal(q.bfloat16(), values.bfloat16())


@pytest.mark.parametrize("kind", BUILT_IN)
def test_empty_tensors_are_quantized_zeros(device, kind):
    q = sample(kind, device, (5, 70))
    for empty in (torch.empty_like(q), q._quantizer.make_empty((5, 70), device=device)):
        assert type(empty) is type(q) and (empty == 0).all()
        assert_same(empty.copy_(q), q)
    for plain in (torch.zeros_like(q), torch.empty_like(q, dtype=torch.half), q.new_empty(3)):
        assert type(plain) is torch.Tensor


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout", "rrelu", "gumbel_softmax"])
def test_the_noise_of_pytorchs_functions_is_not_quantized(device, name):
    q, results = sample("mx", device, (4, 64)), []
    for x in (q, q.dequantize()):
        torch.manual_seed(0)
        results.append(getattr(F, name)(x, **({} if "gumbel" in name else {"training": True})))
    assert torch.equal(*results)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_copy_makes_the_form_that_its_source_lacks(device, kind):
    source, q = sample(kind, device, (32, 64)), sample(kind, device, (32, 64))
    source.update_usage(columnwise_usage=False)
    rows, columns = forms(q.copy_(source))
    assert torch.equal(rows, forms(source)[0])
    assert error(columns, rows) < (0.15 if kind == "nvfp4" else 0.05)
    assert error(sample("current", device, (2, 32, 64)).copy_(q)[1].cpu(), rows) < 0.05


@pytest.mark.parametrize("kind", ["current", "mx", "nvfp4"])
def test_pickles_keep_what_a_tensors_do(device, kind):
    weight = torch.nn.Parameter(sample(kind, device, (4, 64)))
    weight.partition_dim = 1
    first, second = through_torch([weight, weight], weights_only=True)
    assert first is second and isinstance(first, torch.nn.Parameter) and first.requires_grad
    assert first.partition_dim == 1 and not isinstance(weight.detach(), torch.nn.Parameter)
    for view in (weight.detach()[1:], weight.detach()[:, 3:9]):
        assert torch.equal(through_torch(view, weights_only=True), view)
        assert torch.equal(copy.deepcopy(view), view)


def test_a_pickle_whose_data_does_not_fit_is_refused():
    function, arguments = sample("mx", "cpu", (4, 64)).__reduce_ex__(2)
    with pytest.raises(ValueError, match=r"row-wise data is torch.uint8 \[4, 64\]"):
        function(arguments[0], (8, 64), *arguments[2:])


@pytest.mark.parametrize("dtype", [E4M3, te.DType.kFloat8E5M2])
@pytest.mark.parametrize("block", [False, True])
def test_every_code_survives_a_change_of_flavour(dtype, block):
    def holding(codes):
        if not block:
            return te.Float8Tensor(data=codes, fp8_scale_inv=torch.full((1,), 0.3), fp8_dtype=dtype)
        q = te.MXFP8Quantizer(dtype, columnwise=False)(torch.ones(codes.shape))
        q._rowwise_data.copy_(codes)
        return q

    for source, target in (("gfx950", "gfx942"), ("gfx942", "gfx950")):
        with cpu_as(source):
            q = holding(torch.arange(256, dtype=torch.uint8))
            values = q.dequantize()
        with cpu_as(target):
            moved, finite = q.to("cpu", copy=True), values.isfinite()
            assert ("FNUZ" in repr(moved)) == (target == "gfx942")
            assert torch.equal(moved.isnan(), ~finite)
            least = values[finite & (values > 0)].min() * 1.01 if source == "gfx942" else 0
            assert (moved - values)[finite].abs().max() <= least
            q.fill_(3)  # which still has the other flavour
            torch.testing.assert_close(q.dequantize(), torch.full((256,), 3.0))


def test_prints_and_converts(device):
    q = te.MXFP8Quantizer(E4M3)(torch.ones(2, 3, requires_grad=True))
    assert repr(q.detach()) == (
        "MXFP8Tensor([[1., 1., 1.],\n"
        "             [1., 1., 1.]], format=E4M3, scale_per=1x32, forms=rowwise+columnwise)"
    )
    assert "grad_fn" in repr(q) and "of=MXFP8Tensor" in repr(q.T) and "meta" in repr(q.to("meta"))
    assert q.tolist() == [[1.0] * 3] * 2 and f"{q[0, 0]:.2f}" == "1.00"
    array = q.detach()[0].numpy()
    assert array.tolist() == [1, 1, 1] and not array.flags.writeable
    assert not q.is_shared() and q.share_memory_()._rowwise_data.is_shared()
    assert "with_2d_quantization=False" in repr(q._quantizer)


def test_make_like(device):
    q = sample("current", device, (4, 8))
    like = te.Float8Tensor.make_like(q, shape=(8, 4), dtype=torch.half, requires_grad=True)
    assert like.requires_grad and torch.equal(like, q.half().view(8, 4))
    assert like._data.data_ptr() == q._data.data_ptr()
    assert torch.equal(te.Float8Tensor.make_like(q, data=q._data[2:]), q[2:])


@pytest.mark.parametrize("kind", ALL)
def test_modules_take_any_quantized_tensor(device, kind):
    linear, q = te.Linear(64, 8, device=device), sample(kind, device, (4, 128))
    assert torch.equal(linear(q[:, 64:]), linear(q.dequantize()[:, 64:]))
    linear.weight = torch.nn.Parameter(sample(kind, device, (8, 64)))
    x, before = torch.ones(1, 64, device=device), linear.weight.detach() + 0
    linear(x).sum().backward()
    torch.optim.SGD([linear.weight], lr=1).step()
    assert error(linear.weight.detach(), before - 1) < (0.15 if kind == "nvfp4" else 0.05)
    assert error(linear.half().weight.detach().float(), before - 1) < 0.15


def test_a_users_classes_need_only_what_they_use():
    @dataclass
    class Halves(te.QuantizedTensorStorage):
        data: torch.Tensor
        shape: tuple
        _quantizer: te.Quantizer

        def dequantize(self, dtype=None):
            return self.data / 2

    class ToHalves(te.Quantizer):
        def quantize_impl(self, tensor):
            return Halves((tensor * 2).round(), tensor.shape, self)

    result = ToHalves(rowwise=True, columnwise=True)(torch.tensor([0.6]))
    assert result._dequantized(True, torch.half).tolist() == [0.5]
    with pytest.raises(NotImplementedError, match="ToHalves does not define update_quantized"):
        result.quantize_(torch.ones(1))
    with pytest.raises(NotImplementedError, match="Halves does not define prepare_for_saving"):
        tt.prepare_for_saving(result)


def test_identity_keeps_the_tensor_or_casts_it(device):
    x = torch.randn(3, 5, device=device).T
    assert tt.IdentityQuantizer()(x)._hp_data.data_ptr() == x.data_ptr()
    assert torch.equal(tt.IdentityQuantizer()(x).view(-1), x.flatten())
    q = tt.IdentityQuantizer(dtype=torch.bfloat16)(x)
    assert q.dtype == torch.bfloat16 and torch.equal(q, x.bfloat16())
    assert tt.IdentityTensorStorage(hp_data=x.half()).dequantize().dtype == torch.half
    with pytest.raises(ValueError, match=r"hp_data has shape \[5, 3\]"):
        tt.IdentityTensor((3, 5), x.dtype, hp_data=x)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_storages_are_saved_for_the_backward_pass(device, kind):
    quantizer = BUILT_IN[kind](device)
    want = quantizer(x := torch.randn(3, 40, device=device))
    quantizer.internal = True

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            storage = quantizer(x)
            assert not isinstance(storage, torch.Tensor) and storage.size() == x.shape
            assert_same(through_torch(storage, weights_only=True), storage)
            tensors, ctx.tensor_objects = tt.prepare_for_saving(None, storage, want)
            ctx.save_for_backward(*tensors, a)
            return a * storage.dequantize()

        @staticmethod
        def backward(ctx, grad):
            (none, storage, tensor), (extra,) = tt.restore_from_func_ctx(ctx, True)
            assert none is None and torch.equal(tensor, want) and (extra == 1).all()
            return grad * storage.dequantize()

    a = torch.ones_like(x, requires_grad=True)
    y = Product.apply(a).sum()
    y.backward(retain_graph=True)
    assert torch.equal(a.grad, want)
    with pytest.raises(AttributeError, match="use restore_from_saved"):
        y.backward()


def test_a_collective_writes_to_its_output(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        q = sample("mx", "cpu", (4, 64))
        dist.all_gather(list(q[:2].unsqueeze(0)), torch.ones(2, 64))
        assert (q[:2] == 1).all() and (q[2:] != 1).any()
    finally:
        dist.destroy_process_group()


def test_a_quantized_float16_gradient_shows_an_overflow(device):
    x = torch.ones(16, 16, device=device, dtype=torch.half, requires_grad=True)
    with te.autocast(recipe=recipe.Float8CurrentScaling()):
        y = te.ops.Sequential(te.ops.Quantize(False, True))(x)
    (dx,) = torch.autograd.grad(y, x, torch.full_like(x, torch.inf).triu())
    assert dx[0].isnan().all()


@pytest.mark.level2
def test_a_compiled_backward_pass_takes_a_quantized_gradient():
    x, grad = torch.ones(4, 64, requires_grad=True), sample("mx", "cpu", (64, 4)).T
    torch.compile(lambda x: x * 2, backend="aot_eager")(x).backward(grad)
    assert torch.equal(x.grad, grad * 2)


def _rotated(x):
    angles = te.RotaryPositionEmbedding(16)(4).to(x.device)
    return apply_fused_qkv_rotary_pos_emb(x.view(4, 1, 2, 48), angles, angles, [16] * 3)[0]


def _rotated_alone(x):
    return apply_rotary_pos_emb(x.view(4, 1, 2, 48), te.RotaryPositionEmbedding(16)(4).to(x.device))


def _rotated_by(x):
    angles = x.detach()[2:].view(4, 1, 1, 48)
    return apply_rotary_pos_emb(x.view(4, 1, 2, 48), angles)


def _loss(x):
    return te.parallel_cross_entropy(x.view(2, 2, 96), x.new_ones((2, 2), dtype=torch.long))


def _attended(x):
    return te.DotProductAttention(2, 16)(*x.view(4, 1, 2, 48).chunk(3, -1))


@pytest.mark.parametrize("kind", ["current", "mx"])
@pytest.mark.parametrize("function", [_rotated, _rotated_alone, _rotated_by, _loss, _attended])
def test_functions_take_quantized_views_and_gradients(any_backend, function, kind):
    quantizer = QUANTIZERS[kind](any_backend)
    x = torch.randn(4, 96, device=any_backend, requires_grad=True)
    got, want = function(quantizer(x)), function(quantizer(x).dequantize())
    grad = quantizer(torch.randn_like(want))
    assert torch.equal(got, want)
    (dx,), (wanted,) = torch.autograd.grad(got, x, grad), torch.autograd.grad(want, x, grad + 0)
    assert torch.equal(dx, wanted)


@pytest.mark.parametrize("name", [*BUILT_IN, "rotated", "rotated alone"])
def test_lazy_negation_and_zeros_count_as_their_values(any_backend, name):
    """`conj().imag` is negated lazily, and the gradient of `sgn` has no memory."""
    functions = {"rotated": _rotated, "rotated alone": _rotated_alone}
    function = functions[name] if name in functions else BUILT_IN[name](any_backend)
    x = torch.randn(4, 96, device=any_backend, requires_grad=True)
    y = function(x)
    assert torch.equal(function(torch._neg_view(-x)), y)
    grad, zeros = torch.randn(y.shape, device=any_backend), torch._efficientzerotensor(y.shape)
    for lazy in (torch._neg_view(grad), zeros.to(any_backend)):
        got, want = (torch.autograd.grad(y, x, g, retain_graph=True) for g in (lazy, lazy.clone()))
        assert torch.equal(got[0], want[0])
        assert name in functions or torch.equal(function(lazy), function(lazy.clone()))


def test_no_address_is_given_out(device):
    """That of a view would be null plus its offset, which passes for memory."""
    q = sample("current", device)
    assert q.data_ptr() == q[1].data_ptr() == 0
    with pytest.raises(BufferError, match="Dequantize it first"):
        torch.from_dlpack(q)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(q[1])


def test_a_change_to_the_angles_before_the_backward_pass_is_noticed(device):
    x, angles = (torch.randn(4, 1, 1, n, device=device) for n in (48, 16))
    q, _, _ = apply_fused_qkv_rotary_pos_emb(x.requires_grad_(), angles, angles, [16] * 3)
    angles.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()


@pytest.mark.parametrize("kind", ["post_scale_bias", "alibi"])
def test_the_flash_kernels_take_quantized_biases_and_gradients(kind):
    """A projection with `fp8_grad` sends attention such a gradient."""
    quantizer, x = QUANTIZERS["current"](DEVICE), torch.randn(4, 1, 2, 16, device=DEVICE)
    name, shape = (
        ("alibi_slopes", (2,)) if kind == "alibi" else ("core_attention_bias", (1, 2, 4, 4))
    )
    given = [quantizer(torch.randn(size, device=DEVICE)) for size in (shape, (4, 1, 32))]
    x, found = x.requires_grad_(), []
    with only_triton():
        for bias, grad in (given, [each.dequantize() for each in given]):
            options = {"core_attention_bias_type": kind, name: bias}
            y = te.DotProductAttention(2, 16)(x, x, x, **options)
            found.append(torch.cat([y.view_as(x), *torch.autograd.grad(y, x, grad)]))
    assert torch.equal(*found)
