"""Flax parity cases, with the tolerances of cases.py. NVIDIA's library uses fused attention only
for 16-bit inputs, so the bfloat16 cases are the ones that were recorded through cuDNN."""

import jax.numpy as jnp
import numpy as np

from transformer_engine.common import recipe
from transformer_engine.jax.flax import TransformerLayerType
from transformer_engine.jax.softmax import SoftmaxFusionType

from .flax_kinds import BF16, layer, mask

EXACT, HALF, ONE_FP8, CHAIN_FP8 = 2e-4, 3e-2, 1e-2, 1.2e-1
X, SCORES = (2, 64, 128), (2, 4, 64, 64)
SWIGLU = ("silu", "linear")
HEADS = {"head_dim": 32, "num_attention_heads": 4, "transpose_batch_sequence": False}
BLOCK = {
    "hidden_size": 128,
    "mlp_hidden_size": 256,
    "num_attention_heads": 4,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
LLAMA = dict(
    BLOCK,
    num_gqa_groups=2,
    layernorm_type="rmsnorm",
    mlp_activations=SWIGLU,
    scale_attn_logits=True,
    enable_relative_embedding=False,
    enable_rotary_pos_emb=True,
    rotary_pos_emb_group_method="alternate",
)
RECIPES = {
    "delayed": recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling(),
}


def attention(*extra, heads=4, kv_heads=4, dim=64, **options):
    shapes = [(2, 96, h, dim) for h in (heads, kv_heads, kv_heads)]
    return layer(
        "DotProductAttention",
        *shapes,
        *extra,
        head_dim=dim,
        num_attention_heads=heads,
        num_gqa_groups=kv_heads,
        transpose_batch_sequence=False,
        x_dtype=BF16,
        tolerance=HALF,
        **options,
    )


def self_attention(module, x):
    return module(x, x)


def padded(module, *qkv):
    """Rows past a sequence's end hold anything in NVIDIA's result, and count as zero."""
    y, keep = module(*qkv, mask((96, 41), 96, (96, 41), 96)), np.arange(96) < [[96], [41]]
    return y if isinstance(y, dict) else jnp.where(keep[..., None, None], y, 0)  # init gives a dict


CASES = {}
CASES["norm/layernorm"] = layer("LayerNorm", X, tolerance=EXACT)
CASES["norm/layernorm-zero-centered"] = layer(
    "LayerNorm", (33, 96), zero_centered_gamma=True, epsilon=1e-3, tolerance=EXACT
)
CASES["norm/rmsnorm"] = layer("LayerNorm", X, layernorm_type="rmsnorm", tolerance=EXACT)

CASES["dense/plain"] = layer(
    "DenseGeneral",
    X,
    features=256,
    kernel_axes=("embed", "mlp"),
    bias_axes=("mlp",),
    tolerance=EXACT,
)
CASES["dense/many-axes-bf16"] = layer(
    "DenseGeneral",
    (2, 64, 4, 32),
    features=(2, 64),
    axis=(-2, -1),
    use_bias=False,
    x_dtype=BF16,
    tolerance=HALF,
)
CASES["dense/layernorm"] = layer(
    "LayerNormDenseGeneral",
    X,
    features=256,
    use_bias=True,
    return_layernorm_output=True,
    tolerance=EXACT,
)
CASES["dense/rmsnorm"] = layer(
    "LayerNormDenseGeneral",
    X,
    features=(3, 64),
    layernorm_type="rmsnorm",
    depth_scaling=2.0,
    tolerance=EXACT,
)

for name, options in {
    "gelu": {"use_bias": True},
    "squared-relu": {"activations": ("squared_relu",), "return_layernorm_output": True},
    "geglu": {"activations": ("gelu", "linear"), "use_bias": True, "zero_centered_gamma": True},
    "swiglu": {"activations": SWIGLU, "layernorm_type": "rmsnorm"},
}.items():
    CASES[f"mlp/{name}"] = layer(
        "LayerNormMLP", X, intermediate_dim=256, tolerance=EXACT, **options
    )

CASES["softmax/masked"] = layer(
    "module.Softmax",
    SCORES,
    scale_factor=0.7,
    softmax_fusion_type=SoftmaxFusionType.SCALED_MASKED,
    call=lambda m, x: m(x, mask((64, 64), 64, (64, 23), 64)),
    tolerance=EXACT,
)
CASES["softmax/causal-bf16"] = layer(
    "module.Softmax",
    SCORES,
    softmax_fusion_type=SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED,
    x_dtype=BF16,
    tolerance=HALF,
)
CASES["relative/biases"] = layer(
    "RelativePositionBiases",
    num_buckets=16,
    max_distance=40,
    num_attention_heads=4,
    call=lambda m: m(48, 64),
    tolerance=EXACT,
)

CASES["attention/causal"] = attention()
CASES["attention/padding"] = attention(attn_mask_type="padding", call=padded)
CASES["attention/gqa-128"] = attention(heads=8, kv_heads=2, dim=128)
# NVIDIA's unfused attention applies a window only if it is also given a mask.
CASES["attention/window"] = attention(
    window_size=(17, 0), call=lambda m, *qkv: m(*qkv, mask((96, 96), 96, (96, 96), 96, causal=True))
)
CASES["attention/bias"] = attention(
    (1, 4, 96, 96),
    attn_mask_type="no_mask",
    attn_bias_type="post_scale_bias",
    call=lambda m, q, k, v, b: m(q, k, v, bias=b),
)

CASES["mha/fused-qkv"] = layer(
    "MultiHeadAttention", X, use_bias=True, call=self_attention, tolerance=EXACT, **HEADS
)
CASES["mha/split-qkv-rope"] = layer(
    "MultiHeadAttention",
    X,
    fuse_qkv_params=False,
    enable_rotary_pos_emb=True,
    scale_attn_logits=True,
    call=self_attention,
    tolerance=EXACT,
    **HEADS,
)
CASES["mha/fused-qkv-bf16"] = layer(
    "MultiHeadAttention",
    X,
    scale_attn_logits=True,
    call=self_attention,
    x_dtype=BF16,
    tolerance=HALF,
    **HEADS,
)

CASES["layer/encoder-relative"] = layer(
    "TransformerLayer", X, self_attn_mask_type="no_mask", tolerance=EXACT, **BLOCK
)
CASES["layer/decoder"] = layer(
    "TransformerLayer",
    X,
    (2, 48, 128),
    layer_type=TransformerLayerType.DECODER,
    use_bias=True,
    scale_attn_logits=True,
    call=lambda m, x, encoded: m(x, encoded, encoder_decoder_mask=mask((64, 64), 64, (48, 19), 48)),
    tolerance=EXACT,
    **BLOCK,
)
CASES["layer/llama"] = layer("TransformerLayer", X, tolerance=EXACT, **LLAMA)
CASES["layer/llama-bf16"] = layer(
    "TransformerLayer", X, dtype=BF16, x_dtype=BF16, tolerance=HALF, **LLAMA
)

for name, each in RECIPES.items():
    fp8 = {"recipe": each, "steps": 3 if name == "delayed" else 1}
    CASES[f"fp8/{name}-dense"] = layer("DenseGeneral", X, features=256, tolerance=ONE_FP8, **fp8)
    CASES[f"fp8/{name}-norm-dense"] = layer(
        "LayerNormDenseGeneral", X, features=256, layernorm_type="rmsnorm", tolerance=ONE_FP8, **fp8
    )
    CASES[f"fp8/{name}-mlp"] = layer(
        "LayerNormMLP",
        X,
        intermediate_dim=256,
        activations=SWIGLU,
        x_dtype=BF16,
        tolerance=CHAIN_FP8,
        **fp8,
    )
    CASES[f"fp8/{name}-llama"] = layer(
        "TransformerLayer", X, dtype=BF16, x_dtype=BF16, tolerance=2 * CHAIN_FP8, **fp8, **LLAMA
    )
