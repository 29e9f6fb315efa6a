"""The Triton kernels of a mixture of experts: on the GPU, or else in the interpreter."""

import contextlib
from unittest import mock

import pytest
import torch
from triton_attention import DEVICE, _in_the_interpreter

import transformer_engine.pytorch as te
from transformer_engine.common._formats import Fp8, Scaling
from transformer_engine.pytorch._backend.moe import launch, ops, reference
from transformer_engine.pytorch._backend.moe.layout import room_for
from transformer_engine.pytorch._selftest import moe
from transformer_engine.pytorch.router import fused_moe_aux_loss, fused_topk_with_score_function

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN


@pytest.fixture(autouse=True)
def _runnable():
    with contextlib.nullcontext() if DEVICE == "cuda" else _in_the_interpreter():
        yield


@pytest.fixture
def by_kernels():
    with mock.patch.object(ops, "_uses_kernels", lambda tensor: True):
        yield


@pytest.mark.parametrize("name", moe.CASES)
def test_agrees_with_the_reference(name):
    assert list(moe.compare(name, torch.device(DEVICE)))


@pytest.mark.parametrize("format", Fp8)
@pytest.mark.parametrize("scaling", [Scaling.TENSOR, Scaling.CURRENT])
def test_every_bfloat16_is_cast_as_by_the_reference(format, scaling):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[(values.abs() > 2.0**-24) & (values.abs() < 2.0**20) | (values == 0)]
    x = torch.cat([values, values.new_zeros(-len(values) % 48 + 48)]).view(-1, 48)
    x[-1, :3] = torch.tensor([0x7FC0, 0x7F80, -0x80]).short().view(x.dtype)  # NaN and infinities
    sizes, room = torch.tensor([100, len(x) - 101, 1]), room_for(len(x), 3)

    def cast(run, device):
        forms = [torch.ones(shape, dtype=torch.uint8) for shape in ((room, 48), (48, room))]
        scale = torch.tensor([1.0, 3.7, 1.0]) if scaling == Scaling.TENSOR else None
        tensors = [x, sizes, None, *forms, torch.zeros(3, 1), torch.zeros(3), scale]
        tensors = [t if t is None else t.to(device) for t in tensors]
        run(*tensors, 0, scaling, format, format % 2 == 0, 0.0)
        return [t.cpu() for t in tensors[3:7]]

    got = cast(lambda *operands: launch.run("spread", operands, operands[0].device), DEVICE)
    torch.testing.assert_close(got, cast(reference.spread, "cpu"), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sizes", [[5, 6], [-1, 9], [1 << 62, 1 << 62], [3, 4]])
def test_sizes_that_only_the_device_knows(sizes, by_kernels):
    layer = te.GroupedLinear(2, 16, 16, device=DEVICE)
    x = torch.randn(10, 16, device=DEVICE, requires_grad=True)
    with mock.patch("transformer_engine.pytorch._splits.is_readable", lambda splits: False):
        y = layer(x, torch.tensor(sizes, device=DEVICE))
    y.sum().backward()
    if sizes != [3, 4]:
        assert y.isnan().all() and x.grad.isnan().all() and layer.weight0.grad.isnan().all()
        return
    assert not y[7:].any() and not x.grad[7:].any()
    torch.testing.assert_close(y[3:7], x[3:7] @ layer.weight1.T)
    torch.testing.assert_close(layer.bias1.grad, torch.full_like(layer.bias1, 4))


def test_misaligned_weights_and_main_grads_with_a_frozen_expert(by_kernels):
    layer = te.GroupedLinear(3, 16, 32, bias=False, fuse_wgrad_accumulation=True, device=DEVICE)
    layer.weight2.data = torch.randn(513, device=DEVICE)[1:].view(32, 16)
    layer.weight0.requires_grad_(False)
    layer.weight1.main_grad, layer.weight2.main_grad = torch.ones(1025, device=DEVICE)[1:].view(
        2, 32, 16
    )
    x = torch.randn(9, 16, device=DEVICE)
    y = layer(x, [4, 0, 5])
    y.sum().backward()
    torch.testing.assert_close(y[4:], x[4:] @ layer.weight2.T)
    torch.testing.assert_close(layer.weight2.main_grad, 1 + x[4:].sum(0).expand(32, 16))
    assert (layer.weight1.main_grad == 1).all()


@pytest.mark.parametrize(("sizes", "order"), [([2, 2], [1, 0]), ([2, 3], [1, 1]), ([2, 3], [0, 2])])
def test_wrong_chunks_on_the_device_give_nan(sizes, order, by_kernels):
    sizes, order = (torch.tensor(values, device=DEVICE) for values in (sizes, order))
    with mock.patch("transformer_engine.pytorch._splits.is_readable", lambda splits: False):
        assert (
            te.moe_sort_chunks_by_index(torch.ones(5, 3, device=DEVICE), sizes, order).isnan().all()
        )


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_ties_and_extreme_logits_route_as_in_the_reference(score):
    inf, nan = torch.inf, torch.nan
    rows = [[0.0] * 5, [-inf, -inf, 1, -inf, -inf], [1, 2, 3, 4, nan], [-30, -31, -9, 90, -200]]

    def route(device):
        logits = torch.tensor(rows, device=device, requires_grad=True)
        probs, chosen = fused_topk_with_score_function(
            logits, 3, False, None, None, None, score, None
        )
        probs.backward(torch.arange(20.0, device=device).view(4, 5))
        return probs.cpu(), chosen.cpu(), logits.grad.cpu()

    want = route("cpu")
    with mock.patch.object(ops, "_uses_kernels", lambda tensor: True):
        torch.testing.assert_close(route(DEVICE), want, equal_nan=True)
    assert (want[1].sum(1) == 3).all() and want[1][0, :3].all() and want[0][2, 4].isnan()


@pytest.mark.parametrize("shape", [(75, 300), (5, 0)])
def test_the_loss_counts_every_value_once_when_programs_take_several_tiles(shape, by_kernels):
    probs = torch.randint(9, shape, device=DEVICE).float()  # whole numbers add up exactly
    counts = torch.randint(9, shape[1:], device=DEVICE)
    with mock.patch.object(launch, "_MOST_SHARES", 8):
        assert fused_moe_aux_loss(probs, counts, 1, 2, 2, 1.0) == (probs * counts).sum()
