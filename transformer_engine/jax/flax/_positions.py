"""Rotary embeddings and relative position biases."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.typing import Dtype, Initializer

from ...common._checks import check_choice, check_length, check_size
from ._parameters import Axes, parameter


def rotate(x: jax.Array, positions: jax.Array, windows: tuple[int, int], method: str) -> jax.Array:
    """Turn the pairs of `x`, [*tokens, heads, head_dim], by positions that broadcast to tokens."""
    method = str(method).lower().strip()
    check_choice("rotary_pos_emb_group_method", method, ("consecutive", "alternate"))
    if x.shape[-1] % 2:
        raise ValueError(f"head_dim is {x.shape[-1]}, expected an even number for rotary pairs.")
    if len(windows) != 2 or not all(0 < each < np.inf for each in windows):
        raise ValueError(f"rotary_pos_emb_windows is {windows}, expected two positive numbers.")
    half, (shortest, longest) = x.shape[-1] // 2, windows
    periods = shortest * (longest / shortest) ** (np.arange(half) / half)
    angles = positions[..., None, None].astype(jnp.float32) / periods.astype(np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # With an axis for the two members of a pair, both passes are one elementwise kernel.
    axis, shape = (-1, (half, 2)) if method == "consecutive" else (-2, (2, half))
    pairs = x.reshape(*x.shape[:-1], *shape).astype(jnp.promote_types(x.dtype, jnp.float32))
    turned = pairs * jnp.expand_dims(cos, axis) + jnp.flip(pairs, axis) * jnp.stack(
        [-sin, sin], axis
    )
    return turned.astype(x.dtype).reshape(x.shape)


class RelativePositionBiases(nn.Module):
    """T5's learned attention bias, by the distance from a query to a key.

    Short distances have a bucket each. Longer ones share buckets that widen logarithmically up to
    `max_distance`. The parameter `rel_embedding` is [num_attention_heads, num_buckets].
    """

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Initializer = nn.linear.default_embed_init
    embedding_axes: Axes = ("heads", "relpos_buckets")
    dtype: Dtype = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        """Return [1, heads, q_seqlen, k_seqlen] in `dtype`.

        If `bidirectional`, half of the buckets are for keys that come after the query.
        """
        for name in "num_buckets", "max_distance", "num_attention_heads":
            check_size(name, getattr(self, name))
        check_length("q_seqlen", q_seqlen)
        check_length("k_seqlen", k_seqlen)
        heads, width = self.num_attention_heads, q_seqlen + k_seqlen
        shape = (heads, self.num_buckets)
        table = parameter(self, "rel_embedding", self.embedding_init, shape, "embedding_axes")
        buckets = self._buckets(np.arange(1 - q_seqlen, k_seqlen + 1), bidirectional)
        chosen = buckets == np.arange(self.num_buckets)[:, None]
        by_offset = jnp.where(chosen, table.astype(self.dtype)[..., None], 0).sum(1)
        if not q_seqlen:
            return jnp.zeros((1, heads, 0, k_seqlen), self.dtype)
        # Copies of a row, cut one entry short, slide by one place each. The gradient of a gather
        # would be a scatter of the whole matrix onto a few addresses.
        rows = jnp.tile(by_offset, q_seqlen)[:, : q_seqlen * (width - 1)]
        return rows.reshape(1, heads, q_seqlen, width - 1)[..., q_seqlen - 1 :]

    def _buckets(self, offsets: np.ndarray, bidirectional: bool) -> np.ndarray:
        count = self.num_buckets // 2 if bidirectional else self.num_buckets
        exact = count // 2
        if not 0 < exact < self.max_distance:
            raise ValueError(
                f"num_buckets is {self.num_buckets} and max_distance is {self.max_distance}, "
                "expected 2 to 2 × max_distance - 1 buckets for each direction."
            )
        distance = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
        # In float32 and with this epsilon, the edges of the buckets are where T5 has them.
        ratio = distance.astype(np.float32) / exact + np.finfo(np.float32).eps
        far = np.log(ratio) / np.log(self.max_distance / exact) * (count - exact)
        buckets = np.where(distance < exact, distance, exact + far.astype(np.int32))
        return np.minimum(buckets, count - 1) + count * (bidirectional & (offsets > 0))
