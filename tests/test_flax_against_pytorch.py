"""A Flax block and a PyTorch block with the same weights, under each recipe."""

import jax
import numpy as np
import pytest
import torch
from flax_fixtures import LLAMA, assert_close, exact_and_quick, loss_of, variables_of  # noqa: F401
from jax_fixtures import RECIPES, cpu_as
from parity.flax_kinds import leaves, normal

import transformer_engine.jax as te
import transformer_engine.pytorch as pt

HIDDEN, FFN, HEADS, SEQUENCE = 160, 144, 4, 68  # more than one block of scales along each axis
NAMES = {
    "attention/qkv/scale": "self_attention.layernorm_qkv.layer_norm_weight",
    "attention/qkv/kernel": "self_attention.layernorm_qkv.weight",
    "attention/out/kernel": "self_attention.proj.weight",
    "mlp/scale": "layernorm_mlp.layer_norm_weight",
    "mlp/wi_kernel": "layernorm_mlp.fc1_weight",
    "mlp/wo_kernel": "layernorm_mlp.fc2_weight",
}


def in_torch_layout(params):
    flat = {NAMES[path]: np.asarray(value) for path, value in leaves(params).items()}
    return {name: x if x.ndim == 1 else x.reshape(len(x), -1).T for name, x in flat.items()}


def torch_results(params, inputs, recipe):
    layer = pt.TransformerLayer(
        *(HIDDEN, FFN, HEADS),
        layernorm_epsilon=1e-6,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias=False,
        normalization="RMSNorm",
        activation="swiglu",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        attn_input_format="bshd",
        device="cpu",
    )
    for name, value in in_torch_layout(params).items():
        layer.get_parameter(name).data.copy_(torch.tensor(value))
    angles = pt.RotaryPositionEmbedding(HIDDEN // HEADS)(SEQUENCE).cpu()
    for x in (torch.tensor(each, requires_grad=True) for each in inputs):
        layer.zero_grad()
        with pt.autocast(recipe=recipe):
            y = layer(x, rotary_pos_emb=angles)
        y.backward(torch.tensor(normal("dy", y.shape)))
    grads = {name: layer.get_parameter(name).grad for name in NAMES.values()}
    return {"y": y.detach(), "dx": x.grad, **grads}


@pytest.mark.parametrize("name", RECIPES)
def test_equal_results_and_gradients(name):
    sizes = {"hidden_size": HIDDEN, "mlp_hidden_size": FFN, "num_gqa_groups": HEADS}
    layer, recipe = te.flax.TransformerLayer(**LLAMA | sizes), RECIPES[name]
    inputs = [normal(f"x{i}", (2, SEQUENCE, HIDDEN)) for i in range(2 if name == "delayed" else 1)]

    def loss(variables, x):
        y = layer.apply(variables, x)
        return loss_of(y), y

    with cpu_as(), te.autocast(True, recipe):
        variables, train = variables_of(layer, inputs[0]), jax.jit(jax.grad(loss, (0, 1), True))
        for x in inputs:
            (grads, dx), y = train(variables, x)
            variables = grads | {"params": variables["params"]}
    got = {"y": y, "dx": dx, **in_torch_layout(grads["params"])}
    # They agree to 1e-6 unless a last bit flips a rounding. Not quantizing is off by over 0.04.
    assert_close(got, torch_results(variables["params"], inputs, recipe), 1e-2)
