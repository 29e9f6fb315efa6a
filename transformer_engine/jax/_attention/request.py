"""From the arguments of `fused_attn` to a plan and its operands, with every check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from ...common._checks import divide
from .._mesh import axis_size, current_mesh
from .call import Band, Call, Operands
from .context import UNSPLIT, Context, bound_size, check_order, original_index
from .descriptor import SequenceDescriptor, needs_whole_rows, tokens_of
from .options import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    ReorderStrategy,
)

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_ENDLESS = 1 << 30  # a wider window would overflow the places of tokens


def as_array(name: str, x: Any) -> Array:
    if not hasattr(x, "dtype"):
        raise TypeError(f"{name} is {type(x).__name__}, expected an array.")
    return jnp.asarray(x)


def as_floats(name: str, x: Any) -> Array:
    if (x := as_array(name, x)).dtype.name not in _DTYPES:
        raise TypeError(f"{name} is {x.dtype}, expected {' or '.join(_DTYPES)}.")
    return x


def _unpack(name: str, x: Any, count: int, layout: QKVLayout) -> list[Array]:
    x = as_floats(name, x)
    if x.ndim < 4 or x.shape[2:-2] != ((count,) if count > 1 else ()):
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected [batch, length, "
            f"{f'{count}, ' * (count > 1)}heads, head_dim] under qkv_layout {layout.name}."
        )
    return list(jnp.unstack(x, axis=2)) if count > 1 else [x]


def counts_of(layout: QKVLayout) -> tuple[int, ...]:
    """How many of Q, K and V each of a layout's arrays holds."""
    return (3,) if layout.is_qkvpacked() else (1, 2) if layout.is_kvpacked() else (1, 1, 1)


def separate(qkv: Sequence[Any], layout: QKVLayout) -> Operands:
    counts = counts_of(layout)
    if not isinstance(qkv, (tuple, list)) or len(qkv) != len(counts):
        raise ValueError(f"qkv must be a tuple of {len(counts)} under qkv_layout {layout.name}.")
    parts = zip(("query", "key", "value"), qkv, counts)
    q, k, v = (x for name, packed, count in parts for x in _unpack(name, packed, count, layout))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"query, key and value are {q.dtype}, {k.dtype} and {v.dtype}, expected one dtype."
        )
    if (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]) or v.shape[:3] != k.shape[:3]:
        raise ValueError(
            f"query, key and value have shapes {list(q.shape)}, {list(k.shape)} and "
            f"{list(v.shape)}, expected [b, sq, h, d], [b, skv, g, d] and [b, skv, g, dv]."
        )
    divide("The number of query heads", q.shape[2], "that of the key", max(k.shape[2], 1))
    return Operands(q, k, v)


def band_of(mask_type: AttnMaskType, window: Any) -> Band:
    left, right = (side if side < _ENDLESS else -1 for side in window or (-1, -1))
    return Band(left, 0 if mask_type.is_causal() else right, mask_type.is_bottom_right())


def _simplest(band: Band, queries: int, keys: int) -> Band:
    """Without limits that hide nothing, since libraries have more kernels for fewer limits."""
    shift = (keys - queries) * band.bottom_right
    left = band.left if band.left < queries - 1 + shift else -1
    return Band(left, band.right if band.right < keys - 1 - shift else -1, shift != 0)


def _scores(x: Operands) -> tuple[int, ...]:
    return x.q.shape[0], x.q.shape[2], x.q.shape[1], x.k.shape[1]


def over_scores(name: str, value: Any, full: tuple[int, ...]) -> Array:
    """With the four axes of the scores. Further ones, of size 1, may follow the batch."""
    array = as_array(name, value)
    shape = array.shape
    if len(shape) > 4 and set(shape[1:-3]) == {1}:
        shape = (shape[0], *shape[-3:])
    # With fewer axes, [batch, keys] would pass for [queries, keys] whenever the sizes agree.
    if len(shape) != 4 or any(size not in (1, whole) for size, whole in zip(shape, full)):
        raise ValueError(
            f"{name} has shape {list(array.shape)}, expected [batch, heads, queries, keys], "
            f"which is {list(full)}, or 1 in place of any of them."
        )
    return array.reshape(shape)


def with_bias(x: Operands, bias: Any, kind: AttnBiasType, scale: float) -> Operands:
    if (bias is None) != (kind == AttnBiasType.NO_BIAS):
        verb = "needs a" if bias is None else "takes no"
        raise ValueError(f"attn_bias_type {kind.name.lower()!r} {verb} bias.")
    if bias is None:
        return x
    bias = over_scores("bias", as_floats("bias", bias), _scores(x))
    if kind == AttnBiasType.PRE_SCALE_BIAS:
        bias = bias * scale
    return x._replace(bias=bias.astype(x.q.dtype))


def sinks_of(kind: AttnSoftmaxType, offset: Any, heads: int) -> Array | None:
    """The logit that competes with the keys, float32 [1, h, 1, 1]."""
    if (offset is None) == (kind == AttnSoftmaxType.LEARNABLE_SOFTMAX):
        verb = "needs a" if offset is None else "takes no"
        raise ValueError(f"softmax_type {kind.name} {verb} softmax_offset.")
    shape = (1, heads, 1, 1)
    if offset is None:
        return None if kind == AttnSoftmaxType.VANILLA_SOFTMAX else jnp.zeros(shape, jnp.float32)
    if (offset := as_floats("softmax_offset", offset)).shape != shape:
        raise ValueError(f"softmax_offset has shape {list(offset.shape)}, expected {list(shape)}.")
    return offset.astype(jnp.float32)


def _shard_of(context: Context) -> tuple[Any, int]:
    """Which part of the sequence the caller's arrays hold, and how many parts there are."""
    return (lax.axis_index(context.axis), context.size) if context.bound else (0, 1)


def _is_initializing() -> bool:
    """Whether this is part of any Flax `init`, which people run with no mesh to find the shapes.

    MaxText's calls attention's `apply`, so the innermost module does not tell.
    """
    modules = nn.module._context.module_stack  # Flax has no public way to the outer ones
    return any(m is not None and m.scope is not None and m.is_initializing() for m in modules)


def _mesh_size(axis: str, x: Array) -> int:
    """With no mesh in force, the array may have one."""
    if not current_mesh().empty:
        return axis_size(axis, "context_parallel_axis")
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty and not _is_initializing():
        raise ValueError(
            f"context_parallel_axis is {axis!r}, but no mesh is in force. Call attention under "
            'jax.set_mesh or inside shard_map, or pass "" to leave the sequence whole.'
        )
    with jax.sharding.use_abstract_mesh(mesh):
        return axis_size(axis, "context_parallel_axis")


def context_of(
    x: Operands, axis: str, strategy: CPStrategy, balanced: bool, packed: bool, stripe: int | None
) -> Context:
    if not axis:
        return UNSPLIT
    size = bound_size(axis) or _mesh_size(axis, x.q)
    if size == 1:
        return Context(axis) if balanced else UNSPLIT
    bound = bound_size(axis) > 0
    # In a backward rule, all_gather does not find an axis of vmap. Nothing travels there anyway.
    mapped = bound and axis not in jax.sharding.get_abstract_mesh().manual_axes
    context = Context(axis, size, mapped or strategy == CPStrategy.RING, bound=bound)
    if x.q.shape[1] != x.k.shape[1]:
        raise ValueError(
            f"There are {x.q.shape[1]} queries and {x.k.shape[1]} keys, expected as many of each "
            "under context parallelism."
        )
    length = x.q.shape[1] * _shard_of(context)[1]
    divide("The sequence length", length, f"the size of axis {axis!r}", size)
    if not balanced:
        return context
    striped = packed or stripe is not None
    order = ReorderStrategy.Striped if striped else ReorderStrategy.DualChunkSwap
    return context._replace(order=order, stripe=check_order(order, size, stripe, length))


def with_noise(x: Operands, seed: Any, context: Context) -> Operands:
    if seed is None:
        raise ValueError("seed is None, expected a jax.random key, as dropout is on.")
    if not jax.dtypes.issubdtype(as_array("seed", seed).dtype, jax.dtypes.prng_key):
        seed = jax.random.wrap_key_data(seed)
    # Callers may pass a key for each device. One is enough.
    rows, columns = jax.random.split(jax.random.fold_in(seed.ravel()[0], _shard_of(context)[0]))
    batch, queries, heads, _ = x.q.shape
    return x._replace(
        query_noise=jax.random.bits(rows, (batch, heads, queries), jnp.uint32),
        key_noise=jax.random.bits(columns, x.k.shape[1:2], jnp.uint32),
    )


def _with_tokens(
    x: Operands, call: Call, descriptor: SequenceDescriptor, context: Context
) -> tuple[Operands, Call]:
    same = descriptor._same and x.q.shape[1] == x.k.shape[1]
    from_end = call.band.bottom_right and not same
    if context.size > 1 and needs_whole_rows(descriptor, from_end):
        raise ValueError(
            "Under context parallelism, separate segment_ids for q and kv need segment_pos, and "
            "a mask type that is not bottom-right. For self-attention, pass one array."
        )
    shard, parts = _shard_of(context)

    def tokens(side: int) -> tuple[Array, Array]:
        batch, length = x[side].shape[:2]
        index = original_index(
            shard * length + lax.iota(jnp.int32, length), parts * length, context
        )
        return tokens_of(descriptor, side, batch, index, from_end)

    queries, keys = tokens(0), tokens(1)
    x = x._replace(query_ids=queries[0], query_places=queries[1])
    x = x._replace(key_ids=keys[0], key_places=keys[1])
    return x, call._replace(band=call.band._replace(bottom_right=from_end), same_tokens=same)


def _places_from_end(seen: Array, length: int) -> Array:
    """Counted back from the last token for which `seen`, bool [b, length or 1], holds."""
    index = lax.iota(jnp.int32, length)
    return index - jnp.where(seen, index, 0).max(1, keepdims=True)


def _with_mask(x: Operands, mask: Any, mask_type: AttnMaskType) -> Operands:
    x = x._replace(hidden=over_scores("The mask", mask, _scores(x)) != 0)
    if mask_type != AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK:
        return x
    queries = _places_from_end(~x.hidden.all((1, 3)), x.q.shape[1])
    keys = _places_from_end(~x.hidden.all((1, 2)), x.k.shape[1])
    return x._replace(query_places=queries, key_places=keys)


def with_sequences(
    x: Operands, call: Call, described: Any, mask_type: AttnMaskType, context: Context
) -> tuple[Operands, Call]:
    """Add what a SequenceDescriptor, a mask or None says."""
    is_descriptor = isinstance(described, SequenceDescriptor)
    if context.size > 1 and not (x.bias is None and (is_descriptor or described is None)):
        raise ValueError(
            "Context parallelism takes no bias, and no mask array. Describe padding and packing "
            "with a SequenceDescriptor."
        )
    if is_descriptor:
        return _with_tokens(x, call, described, context)
    if described is not None:
        x = _with_mask(x, described, mask_type)
    if x.query_places is None:
        lengths = (each.shape[1] * _shard_of(context)[1] for each in (x.q, x.k))
        call = call._replace(band=_simplest(call.band, *lengths))
    plain = call.band == Band(right=0) and context.order != ReorderStrategy.Striped
    if context.size > 1 and call.band.limited and not plain:
        whole = jnp.full(x.q.shape[0], x.q.shape[1] * _shard_of(context)[1])
        return _with_tokens(x, call, SequenceDescriptor.from_seqlens(whole), context)
    return x, call
