"""`transformer_engine.pytorch.utils`."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from transformer_engine.pytorch import ops, utils


@pytest.mark.parametrize("size", [1, 2, 6])
def test_interleaved_weights_suit_an_interleaved_activation(device, size):
    linear, x = ops.Linear(5, 12, device=device), torch.randn(3, 5, device=device)
    bias = torch.nn.init.normal_(linear.bias)
    want = ops.SwiGLU()(linear(x))
    mixed = [utils.interleave_glu_tensor(t, size) for t in (linear.weight, bias)]
    got = ops.SwiGLU(glu_interleave_size=size)(torch.nn.functional.linear(x, *mixed))
    torch.testing.assert_close(got, want)
    for tensor, original in zip(mixed, (linear.weight, bias)):
        back = utils.deinterleave_glu_tensor(tensor, size)
        assert torch.equal(back, original) and back.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("function", [utils.interleave_glu_tensor, utils.deinterleave_glu_tensor])
def test_interleaving_checks_its_arguments(function):
    assert function(torch.ones(3, 0).T, 2).shape == (0, 3)
    for tensor, size, message in (
        (torch.ones(6), 2, "is 6, expected a multiple of 2 . interleave_size"),
        (torch.ones(6), 0, "interleave_size is 0"),
        (torch.ones(()), 1, "at least one dimension"),
        ([1, 2], 1, "tensor is a list"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            function(tensor, size)


@pytest.mark.parametrize(
    ("hip", "number", "want"),
    [
        (None, 91002, (9, 10, 2)),
        (None, 8907, (8, 9, 7)),
        (None, None, (0, 0, 0)),
        ("7.2", 3005001, (0, 0, 0)),
    ],
)
def test_the_version_of_cudnn(monkeypatch, hip, number, want):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: number)
    assert utils.get_cudnn_version() == want


def test_the_compute_capability_is_a_constant_in_a_graph():
    want = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    assert utils.get_device_compute_capability() == want
    major = torch.compile(
        lambda x: x + utils.get_device_compute_capability()[0], fullgraph=True, backend="eager"
    )
    assert major(torch.ones(1)) == 1 + want[0]


def test_rounding_up():
    assert [utils.round_up_to_nearest_multiple(n, 4) for n in (0, 1, 4, 5)] == [0, 4, 4, 8]
    with pytest.raises(ValueError, match="multiple is 0"):
        utils.round_up_to_nearest_multiple(1, 0)


def test_ranges_close_in_order():
    utils.nvtx_range_push("outer")
    utils.nvtx_range_push("inner")
    with pytest.raises(ValueError, match="expected 'inner'"):
        utils.nvtx_range_pop("outer")
    utils.nvtx_range_pop()
    utils.nvtx_range_pop("outer")
    with pytest.raises(RuntimeError, match="No range is open"):
        utils.nvtx_range_pop()


def test_a_weak_reference_shares_memory_and_does_not_own_it(device):
    x = torch.randn(4, 6, device=device).T[1:]
    found = utils.make_weak_ref({"a": [x, (None, 2)]})
    assert found["a"][1] == (None, 2) and (found["a"][0] is x) == (device == "cpu")
    weak = utils._unowned(x) if device == "cpu" else found["a"][0]
    assert torch.equal(weak, x) and (weak.data_ptr(), weak.stride()) == (x.data_ptr(), x.stride())
    storage = StorageWeakRef(x.untyped_storage())
    del x, found
    assert storage.expired()
    with pytest.raises(TypeError, match="x holds a str"):
        utils.make_weak_ref(["text"])
