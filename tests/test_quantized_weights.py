"""Weights that `quantized_model_init` makes, as a model is moved and initialized again."""

import pytest
import torch
from training import error

import transformer_engine.pytorch as te

KINDS = pytest.mark.parametrize("kind", [te.Linear, te.ops.Linear])


@KINDS
@pytest.mark.parametrize("from_meta", [False, True])
def test_the_kept_values_are_those_of_the_latest_initialization(device, kind, from_meta):
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        layer = kind(32, 32, device="meta" if from_meta else device)
    layer.to_empty(device=device).reset_parameters()
    assert isinstance(layer.weight, te.Float8Tensor)
    assert 0.01 < error(layer.weight.get_high_precision_init_val(), layer.weight.cpu()) < 0.05


@KINDS
def test_a_move_keeps_a_tie_to_a_plain_weight(device, kind):
    with te.quantized_model_init():
        embedding, head = torch.nn.Embedding(32, 32), kind(32, 32, device="cpu")
    head.weight = embedding.weight
    torch.nn.Sequential(embedding, head).to(device)
    assert head.weight is embedding.weight
