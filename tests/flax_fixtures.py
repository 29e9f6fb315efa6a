"""What the tests of the Flax layers share."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax_fixtures import ON_GPU
from parity import error_of
from parity.flax_kinds import leaves, normal, seeded

BLOCK = {
    "hidden_size": 32,
    "mlp_hidden_size": 48,
    "num_attention_heads": 4,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "scale_attn_logits": True,
    "enable_relative_embedding": False,
}
LLAMA = BLOCK | {
    "num_gqa_groups": 2,
    "layernorm_type": "rmsnorm",
    "mlp_activations": ("silu", "linear"),
    "enable_rotary_pos_emb": True,
    "rotary_pos_emb_group_method": "alternate",
}


@pytest.fixture(autouse=True)
def exact_and_quick():
    """Float32 means float32, and on the CPU compiling costs far more than running."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", not ON_GPU)
    with jax.default_matmul_precision("highest"):
        yield
    jax.config.update("jax_disable_most_optimizations", before)


def variables_of(module, *args, **kwargs):
    return nn.unbox(seeded(lambda key, *args: module.init(key, *args, **kwargs), *args))


def loss_of(y):
    """Its gradient is `normal("dy", y.shape)`."""
    y = y[0] if isinstance(y, tuple) else y
    return (y.astype(jnp.float32) * normal("dy", y.shape, y.dtype)).sum()


def assert_close(got, want, tolerance=1e-5):
    got, want = leaves({"": got}), leaves({"": want})
    assert got.keys() == want.keys()
    for path, value in want.items():
        assert got[path].shape == value.shape, path
        assert error_of(got[path], value) <= tolerance, path
