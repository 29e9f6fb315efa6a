"""A byte-level Llama made of `te.flax.TransformerLayer`."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from corpus import VOCABULARY
from flax import linen as nn
from llama_runs import Size

import transformer_engine.jax as te

_TEMPERATURE = 0.6


class Llama(nn.Module):
    """Float32 weights and bf16 activations. Inside `te.autocast`, the layers' products are FP8."""

    size: Size

    @nn.compact
    def __call__(self, tokens: jax.Array, decode: bool = False) -> jax.Array:
        """Take integer [batch, sequence] to float32 logits of [batch, sequence, 256]."""
        size, init = self.size, nn.initializers.normal(0.02)
        table = self.param("embedding", init, (VOCABULARY, size.hidden))
        # A product, since the gradient of a look-up is slow on a GPU if it has to be repeatable.
        x = jax.nn.one_hot(tokens, VOCABULARY, dtype=jnp.bfloat16) @ table.astype(jnp.bfloat16)
        for _ in range(size.layers):
            x = te.flax.TransformerLayer(
                size.hidden,
                size.ffn,
                size.heads,
                num_gqa_groups=size.kv_heads,
                layernorm_type="rmsnorm",
                hidden_dropout=0.0,
                attention_dropout=0.0,
                mha_kernel_init=init,
                mlp_kernel_init=init,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
                scale_attn_logits=True,
                scaled_query_init=False,
                # A sample is longer than the windows that the model learnt from.
                window_size=(size.sequence - 1, 0) if decode else None,
            )(x, decode=decode)
        with te.autocast(enabled=False):  # an error in a logit is an error in the loss
            head = te.flax.LayerNormDenseGeneral(
                VOCABULARY, layernorm_type="rmsnorm", kernel_init=init, name="head"
            )
            return head(x)[0].astype(jnp.float32)

    def loss(self, variables: Any, windows: jax.Array) -> jax.Array:
        """Return the mean loss, in nats a byte, of predicting uint8 [batch, sequence + 1]."""
        logits: Any = self.apply(variables, windows[:, :-1])
        wanted = jax.nn.one_hot(windows[:, 1:], VOCABULARY)
        return -(wanted * jax.nn.log_softmax(logits)).sum(-1).mean()

    def generate(self, params: Any, prompt: bytes, count: int, seed: int) -> bytes:
        """Return `prompt` and `count` more bytes."""
        given = jnp.array([*prompt, *[-1] * count])
        return prompt[:1] + bytes(_sample(self, params, given, random_key(seed)).tolist())


@functools.partial(jax.jit, static_argnums=0)
def _sample(model: Llama, params: Any, given: jax.Array, key: jax.Array) -> jax.Array:
    """`given[1:]`, with its negative entries drawn one at a time over a key-value cache."""

    def step(carry: Any, inputs: Any) -> Any:
        (cache, token), (following, key) = carry, inputs
        variables = {"params": params, **cache}
        logits, cache = model.apply(variables, token[None, None], decode=True, mutable="cache")
        drawn = jax.random.categorical(key, logits[0, 0] / _TEMPERATURE)
        token = jnp.where(following < 0, drawn, following)
        return (cache, token), token

    # A first call with no cache makes an empty one, as long as its input.
    _, cache = model.apply({"params": params}, given[None], decode=True, mutable="cache")
    keys = jax.random.split(key, len(given) - 1)
    return jax.lax.scan(step, (cache, given[0]), (given[1:], keys))[1]


def random_key(seed: int) -> jax.Array:
    """`jax.random.key` would drop the high half of a 64-bit seed."""
    return jax.random.fold_in(jax.random.key(seed % 2**31), seed >> 31)
