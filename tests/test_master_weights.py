"""Quantized weights whose master weights are split among ranks, which take turns here."""

import itertools

import pytest
import torch
from test_quantizers import QUANTIZERS
from training import error

import transformer_engine.pytorch as te
from transformer_engine.pytorch.tensor import NVFP4Quantizer, utils

KINDS = {**QUANTIZERS, "nvfp4": lambda d: NVFP4Quantizer(with_2d_quantization=True)}
SHAPE = (136, 160)
CUTS = (0, 50, 50, 20_002, 136 * 160)  # inside blocks, and one rank has nothing


def on_each_rank(monkeypatch, call):
    """Once to learn what each rank sends, and again with the maximum of that."""
    sent, ranks = [], [slice(*pair) for pair in itertools.pairwise(CUTS)]
    monkeypatch.setattr(utils, "group_of", lambda group: group)
    for reduce in (lambda x, *_: sent.append(x) or x, lambda *_: torch.stack(sent).amax(0)):
        monkeypatch.setattr(utils, "all_reduce", reduce)
        results = [call(part) for part in ranks]
    assert len(sent) == len(ranks)
    return results


@pytest.mark.parametrize("kind", KINDS)
def test_the_gathered_parts_are_a_cast_of_the_whole(device, kind, monkeypatch):
    quantizer = KINDS[kind](device)
    master = torch.randn(SHAPE, device=device) * torch.rand(SHAPE[0], 1, device=device)
    want = quantizer(master.bfloat16())
    gathered = torch.zeros_like(want._rowwise_data).view(-1)

    def step(part):
        weight = quantizer.make_empty(SHAPE, dtype=torch.bfloat16, device=device)
        utils.replace_raw_data(weight, buffer := torch.ones_like(gathered))
        assert not buffer.any()
        own = master.view(-1)[part] if part.stop > part.start else None
        start = None if own is None else part.start
        utils.cast_master_weights_to_fp8([weight], [own], [start], "all", None, True)
        return weight, buffer

    results = on_each_rank(monkeypatch, step)
    for _, buffer in results:
        gathered += buffer
    for weight, buffer in results:
        buffer.copy_(gathered)
        utils.post_all_gather_processing([weight, master])
        assert torch.equal(weight._rowwise_data, want._rowwise_data) and torch.equal(weight, want)
        assert error(weight._dequantized(True, torch.bfloat16), want.dequantize()) < 0.05


def test_bytes_may_go_to_a_shard_and_stale_forms_are_dropped(device):
    quantizer, master = KINDS["current"](device), torch.randn(4, 8, device=device)
    weight, want = quantizer(master * 9), quantizer(master)
    shard = torch.empty(32, dtype=torch.uint8, device=device)
    utils.quantize_master_weights([weight], [master], [0], None, [shard])
    assert torch.equal(shard, want._data.view(-1)) and weight._scale_inv == want._scale_inv
    assert weight._transpose is None


def test_bad_arguments_change_no_weight():
    weight = te.MXFP8Quantizer(te.DType.kFloat8E4M3)(x := torch.ones(2, 32))
    for kind, words, last in (
        (ValueError, r"start_offsets\[1\] is 1", (weight, x, 1)),
        (TypeError, r"model_weights\[1\] is a Tensor", (x, x, 0)),
        (ValueError, r"model_weights\[1\] is a view", (weight[:1], x[0], 0)),
        (ValueError, "even start", (NVFP4Quantizer()(x), x[0], 3)),
        (NotImplementedError, "4over6", (NVFP4Quantizer(nvfp4_use_4over6=True)(x), x, 0)),
    ):
        with pytest.raises(kind, match=words):
            utils.quantize_master_weights(*zip((weight, -x, 0), last), None)
    with pytest.raises(ValueError, match=r"new row-wise data is torch.float32"):
        utils.replace_raw_data(weight, torch.zeros(2, 32))
    assert (weight == 1).all()
