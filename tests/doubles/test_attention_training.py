"""A Llama layer trains through every adapter that its card has, as it does on the reference."""

import pytest
import torch
from conftest import cpu_as
from training import assert_same_run, called_apart, error, under

import transformer_engine.pytorch as te

from .attention_machine import HAS_AOTRITON, with_attention


def steps(mode, apart=False):
    """What the layer adds to its input, and its gradients, over three steps of SGD."""
    torch.manual_seed(1)
    layer = te.TransformerLayer(
        64, 96, 2, num_gqa_groups=1, kv_channels=128, hidden_dropout=0.0, attention_dropout=0.0,
        normalization="RMSNorm", activation="swiglu", params_dtype=torch.bfloat16, device="cpu",
        init_method=lambda weight: weight.normal_(0, 0.1),
        output_layer_init_method=lambda weight: weight.normal_(0, 0.1),
    )  # fmt: skip
    layer = called_apart(layer) if apart else layer
    angles = te.RotaryPositionEmbedding(128)(144)
    optimizer, trace = torch.optim.SGD(layer.parameters(), 0.01), []
    for _ in range(3):
        x = torch.randn(144, 1, 64).bfloat16()
        with under(mode):
            y = layer(x, rotary_pos_emb=angles)
        y.float().square().sum().div(144).backward()
        trace += [y - x, *(p.grad for p in layer.parameters())]
        optimizer.step()
        optimizer.zero_grad()
    return trace


@pytest.mark.parametrize(
    ("card", "mode", "attention"),
    [
        ("gfx90a", "plain", "ck"),
        ("gfx942", "plain", "aiter"),
        ("gfx942", "delayed", "aiter"),
        ("gfx950", "mxfp8", "aiter"),
        ("gfx1201", "current", "aotriton" if HAS_AOTRITON else "sdpa-flash"),
        ("gfx1250", "delayed", "ck"),
    ],
)
def test_a_llama_layer(card, mode, attention):
    with cpu_as(card):
        want, unquantized = steps(mode), steps("plain")
    with with_attention(card):
        got = steps(mode)
        assert_same_run(got, steps(mode, apart=True))
        assert te.backends_used()["attention"] == [attention]
        assert te.backends_used()["GEMM"] == ["hipBLASLt"]
    # A last bit can tip a rounding to FP8, but the runs stay closer than FP8 is to bfloat16.
    limit = 2e-2 if mode == "plain" else max(map(error, want, unquantized))
    assert max(map(error, got, want)) < limit
