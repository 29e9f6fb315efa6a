"""Each native op against its reference, over shapes, strides and offsets."""

import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_engine.common._formats import Cast, Fp8, Scaling
from transformer_engine.common._op_table import OPS, Activation, Tensor, norm_teams
from transformer_engine.pytorch._backend import native, ops_for
from transformer_engine.pytorch._backend.reference.dropout import philox
from transformer_engine.pytorch._core.operand import Request, allocate
from transformer_engine.pytorch._selftest.op_cases import batch_for, offsets_for, operands_for
from transformer_engine.pytorch._selftest.op_comparison import Placed, check

EXAMPLES = int(os.getenv("KERNEL_EXAMPLES", "40"))


def choices(data):
    """Seeds the values, and lets Hypothesis make the choices of a case and of its dtype."""

    def pick(options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    return pick, pick([torch.bfloat16, torch.float16, torch.float32])


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_op_equals_its_reference(kernels, name, data):
    op, (pick, dtype) = OPS[name], choices(data)
    batch, offsets = batch_for(op, pick, dtype), offsets_for(pick)
    check(ops_for(torch.empty(0, device=kernels)), op, batch, kernels, offsets)


def cast_operands(x):
    data, number = torch.zeros(x.shape, dtype=torch.uint8), torch.zeros(1)
    forms = [None, data, number, data.T.contiguous(), None]
    return [x, *forms, None, number, None, None, Scaling.CURRENT, Fp8.E4M3, False, 0.0]


def test_more_tensors_than_one_launch_takes(kernels):
    ops, zeros = ops_for(torch.empty(0, device=kernels)), (0,) * 32
    casts = [cast_operands(torch.randn(1 + 7 * i, 140 - 5 * i)) for i in range(27)]
    check(ops, OPS["quantize_many"], casts, kernels, zeros)
    updates = [[torch.rand(2, n), torch.ones(n), 448.0, 0, False] for n in [1, 3] * 85]
    check(ops, OPS["update_scales"], updates, kernels, zeros)


def test_casts_whose_amaxes_are_neighbours_start_each_from_zero(kernels):
    amaxes, used = torch.full((8, 1), 99.0, device=kernels), [0, 1, 2, 5, 4, 6]
    casts = [cast_operands(torch.full((2, 16), 1.0 + i)) for i in used]
    columns = [[t.to(kernels) for t in c] if torch.is_tensor(c[0]) else c[0] for c in zip(*casts)]
    columns[7] = [amaxes[i] for i in used]
    ops_for(amaxes).quantize_many(*columns)
    assert amaxes.flatten().tolist() == [1, 2, 3, 99, 5, 6, 7, 99]


def test_a_stack_serves_as_a_list(kernels):
    ops, x = ops_for(torch.empty(0, device=kernels)), torch.randn(3, 5, 16, device=kernels)

    def cast(data, amax, form):
        forms = [form(data), form(torch.zeros_like(amax)), None, None, None, form(amax)]
        ops.quantize_many(list(x), None, *forms, None, None, Scaling.CURRENT, Fp8.E4M3, False, 0.0)
        return data.tolist(), amax.tolist()

    def fresh():
        return torch.zeros_like(x, dtype=torch.uint8), x.new_zeros(3, 2, 1)[:, 1]

    assert cast(*fresh(), lambda stack: stack) == cast(*fresh(), list)
    with pytest.raises(ValueError, match="expected a list or a stack of 3"):
        cast(*fresh(), lambda stack: stack[:2])


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [Activation.SWISH, Activation.GELU])
def test_a_plain_gradient_of_a_gate_has_the_bits_of_a_tiled_one(kernels, kind, dtype, offset):
    def matrix(columns):
        return torch.randn(offset + 131 * columns).to(kernels, dtype)[offset:].view(131, columns)

    dy, x, plain, tiled = map(matrix, (384, 768, 768, 768))
    for out, amax in (plain, None), (tiled, torch.zeros(1, device=kernels)):
        sink = (out, *[None] * 5, amax, None, None, Scaling.NONE, Fp8.E4M3, False, 0.0)
        ops_for(x).activation_backward(dy, x, kind, True, 1.0, float("inf"), 0.0, *sink)
    assert torch.equal(plain, tiled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [5, 24, 1001, 4096, 16391])
def test_a_norm_that_measures_its_own_rows(kernels, width, centered, dtype):
    """Places outside a row would normalize to far more than those inside."""
    x, residual = (torch.randn(2, 5, width) * 0.1 + 4).to(kernels, dtype).unbind()
    gamma, ops = torch.full_like(x[0], -0.75), ops_for(x)
    statistics = [x.new_empty(5, dtype=torch.float32) if on else None for on in (centered, True)]
    results = []
    for out in (None, torch.empty_like(x)):  # with `out`, a cast of that measures it
        data = torch.empty_like(x, dtype=torch.uint8)
        scale_inv, amax = x.new_full((2, 1), 99, dtype=torch.float32)
        sink = (out, data, scale_inv, None, None, None, amax, None, None)
        inputs = (x, residual, torch.empty_like(x), gamma, None, *statistics, 1e-5, True)
        ops.norm_forward(*inputs, *sink, Scaling.CURRENT, Fp8.E4M3, False, 0.0)
        results.append([t.tolist() for t in (data, scale_inv, amax)])
    assert results[0] == results[1] and amax == out.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [8, 520, 4096, 4104, 8192, 8200, 16392])
def test_a_norms_gradient_by_whole_packs_and_by_parts(kernels, width, centered, dtype):
    """A gamma that is out of line changes the kernel, but not the order of its sums."""
    dy, x, residual = torch.randn(3, 5, width).to(kernels, dtype).unbind()
    gamma, (mean, rstd) = torch.randn(1 + width).to(x)[1:], torch.rand(2, 5, device=kernels)
    results = []
    for each in (gamma, gamma.clone()):
        dx, (dgamma, dbeta) = torch.empty_like(x), x.new_zeros(2, width)
        inputs = (dy, x, residual, each, mean if centered else None, rstd)
        sums = (dgamma, dbeta if centered else None, mean.new_empty(1 + centered, 2, width))
        sink = (dx, *[None] * 8, Scaling.NONE, Fp8.E4M3, False, 0.0)
        ops_for(x).norm_backward(*inputs, *sums, False, *sink)
        results.append((dx, dgamma, dbeta))
    torch.testing.assert_close(*results)
    if kernels == "cpu":  # a GPU's compiler may fuse other products in each kernel
        assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("width", "centered", "teams"),
    [(128, False, 8448), (768, False, 1056), (4096, False, 264), (5120, False, 128),
     (1001, False, 2112), (17389, False, 128), (768, True, 1056), (1001, True, 1056),
     (3072, True, 264), (4096, True, 264)],
)  # fmt: skip
def test_a_norms_teams_on_a_card_of_132_units(width, centered, teams):
    assert norm_teams(2 * width, centered, 132) == teams


def test_philox_gives_its_published_vectors():
    zero, ones = torch.tensor(0), torch.tensor(-1)
    assert philox(zero, zero, zero).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox(ones, ones, ones).tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def spoiled(spec, tensor):
    """Tensors that differ from a right one in one way."""
    yield tensor.double()
    yield tensor.tolist()
    yield torch.empty_like(tensor, device="meta")
    if not spec.optional:
        yield None
    if tensor.shape[-1] > 1 and tensor.numel():
        yield tensor.repeat_interleave(2, dim=-1)[..., ::2]


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=10)
@given(data=st.data())
def test_binding_refuses_wrong_operands_or_stays_inside_them(kernels, name, data):
    op, function = OPS[name], getattr(native.core, name)
    right = operands_for(op, *choices(data))

    def call(operands):
        tensors = [isinstance(v, torch.Tensor | list) for v in operands]
        function(*([v] if op.batched and t else v for v, t in zip(operands, tensors, strict=True)))

    operands = Placed(op, right, kernels, (0,) * 32).operands
    with pytest.raises(TypeError, match="operands"):
        call(operands[:-1])
    for i, spec in enumerate(op.operands):
        if operands[i] is None:
            continue
        for wrong in spoiled(spec, operands[i]) if isinstance(spec, Tensor) else ["1", None]:
            with pytest.raises((TypeError, ValueError, RuntimeError, BufferError)):
                call([*operands[:i], wrong, *operands[i + 1 :]])

    # A smaller tensor may be right in itself. Either way nothing outside it may change.
    i = data.draw(st.sampled_from([i for i, v in enumerate(right) if isinstance(v, torch.Tensor)]))
    dim = data.draw(st.integers(0, right[i].ndim - 1))
    right[i] = right[i].narrow(dim, 0, right[i].shape[dim] // 2)
    placed = Placed(op, right, kernels, (0,) * 32)
    try:
        call(placed.operands)
    except ValueError as error:
        assert str(error).startswith(f"{name}: ")
    placed.results()


def test_binding_works_without_the_exchange_api(kernels):
    ops = ops_for(torch.empty(0, device=kernels))
    native.connect(use_exchange_api=False)
    try:
        check(ops, OPS["quantize"], [cast_operands(torch.randn(9, 40))], kernels, (1,) * 32)
    finally:
        native.connect()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow without a GPU")
def test_indices_beyond_32_bits():
    """The last rows of a tensor of over 2^32 values equal the same rows alone."""
    x = torch.randn(128, 8192, device="cuda").bfloat16().repeat(4097, 1)
    small, block = x[-128:], Cast(Scaling.BLOCK_1D)
    swiglu = (Activation.SWISH, True, 1.0, math.inf, 0.0)

    def results(x):
        rstd, gamma = x.new_empty(len(x), dtype=torch.float32), x[0]
        norm = (x, None, None, gamma, None, None, rstd, 1e-5, False)
        for name, inputs, n in (
            ("quantize", (x,), 8192),
            ("norm_forward", norm, 8192),
            ("activation_forward", (x, *swiglu), 4096),
            ("activation_backward", (x, x, Activation.GELU, False, *swiglu[2:]), 8192),
        ):
            y, sink = allocate(x, (len(x), n), Request(block, False, True, True), None, None)
            getattr(ops_for(x), name)(*inputs, *sink)
            yield y.data[-128:].clone(), y.data_t[:, -128:].clone(), y.scale_inv[:, -128:].clone()

    for got, want in zip(results(x), results(small), strict=True):
        assert all(torch.equal(a, b) for a, b in zip(got, want))


@pytest.mark.parametrize("count", [0, 1, 256, 600])
def test_upload_writes_the_integers_and_nothing_else(kernels, count):
    values = [(-1) ** i * (i << 52 | i) for i in range(count)]
    room = torch.full((count + 2,), 7, device=kernels)
    native.core.upload(room[1:-1], values)
    assert room.tolist() == [7, *values, 7]
    for wrong in ([*values, 1], (*values,), [0.5] * (count or 1), [1 << 63] * (count or 1)):
        with pytest.raises((TypeError, ValueError, OverflowError)):
            native.core.upload(room[1:-1], wrong)
    assert room.tolist() == [7, *values, 7]
