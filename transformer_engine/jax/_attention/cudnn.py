"""Attention by cuDNN, through JAX's own primitives.

`jax.nn.dot_product_attention` has no backward pass against a given logsumexp, which sinks and
context parallelism need. So this binds the private primitives below it, if they are as expected.
"""

from __future__ import annotations

import importlib
import inspect
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from .call import Call, Gradients, Operands, Outcome, Partial
from .composed import without_padding
from .library import Kernels, head_size, slots_for, why_not_by_spans
from .spans import Side, Spans, is_ragged

_OPERANDS = "query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
_OPTIONS = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
_SIGNATURES = {
    "fwd": f"{_OPERANDS} {_OPTIONS} is_training",
    "bwd": f"{_OPERANDS} activation fwd_output grad_output {_OPTIONS}",
}
_OLDEST = 91000  # the rules below leave out the limits of earlier releases


@cache
def _internals() -> Any:
    """JAX's module, or None if it has changed or finds no recent cuDNN."""
    try:
        module = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
        for name, expected in _SIGNATURES.items():
            rule = getattr(module, f"_dot_product_attention_{name}_abstract")
            known = list(inspect.signature(rule).parameters) == expected.split()
            if not (known and hasattr(module, f"_dot_product_attention_{name}_p")):
                return None
        return module if module.check_cudnn_version() >= _OLDEST else None
    except (ImportError, AttributeError, RuntimeError):
        return None


def _why_not(x: Operands, call: Call, packed: bool) -> str:
    band, queries, keys = call.library_band, x.q.shape[1], x.k.shape[1]
    if x.q.dtype not in (jnp.bfloat16, jnp.float16):
        return "it takes float16 and bfloat16 only"
    if call.dropout:
        return "JAX gives it no key for dropout"
    if call.settings.deterministic and call.training:
        return "its backward pass is not deterministic"
    if band.limited and (band.right != 0 or band.bottom_right):
        return "through JAX, its masks and windows end at the diagonal from the top left"
    if min(queries, keys) == 1 or (band.left >= 0 and queries > keys):
        return "it has no kernel for these lengths"
    if x.bias is not None and (packed or x.bias.shape[2:] != (queries, keys)):
        return "it takes a bias only for all the scores, and not for packed sequences"
    if packed and x.q.shape[0] * max(queries, keys) * x.q.shape[2] * head_size(x) >= 1 << 31:
        return "its offsets into packed sequences have 32 bits"
    return ""


def _why_not_on_card(x: Operands, call: Call, packed: bool) -> str:
    jax_cudnn = _internals()
    q, k = (ShapeDtypeStruct((*each.shape[:3], head_size(x)), each.dtype) for each in (x.q, x.k))
    try:
        jax_cudnn.check_is_flash_attention(
            q, k, k, 0, jax_cudnn.check_cudnn_version(), x.bias is not None, call.training, packed
        )
    except NotImplementedError as error:
        return str(error)
    return "" if jax_cudnn.check_compute_capability("8.0") else "it needs Ampere or later"


def accept(x: Operands, call: Call) -> Kernels | str:
    if not call.target.gpu or call.target.arch.platform != "cuda":
        return "it needs an NVIDIA GPU"
    if _internals() is None:
        return "it needs cuDNN 9.10 or later, and the interface to it of JAX 0.8 to 0.11"
    if reason := why_not_by_spans(x, call):
        return reason
    # Without offsets, which older cards and a bias rule out, each row has one span, from its start.
    for slots in (slots_for(x, call) if is_ragged(x) else 1, 1):
        reason = _why_not(x, call, slots > 1) or _why_not_on_card(x, call, slots > 1)
        if not reason:
            return Kernels(partial(_forward, call), partial(_backward, call), slots, _fits)
        if call.segments > 1:
            break
    return reason


def _fits(spans: Spans) -> Array | bool:
    if spans.queries.starts.shape[1] > 1:
        return True
    return ((spans.queries.lengths == 0) | (spans.queries.starts + spans.keys.starts == 0)).all()


def _offsets(side: Side, x: Array) -> Array:
    """In elements, and then the end. The primitive reads the number of spans off the shape."""
    batch, length, heads, size = x.shape
    flat = jnp.append(side.in_batch(length), jnp.full(batch, batch * length, jnp.int32))
    return flat.reshape(batch, -1) * (heads * size)


def _bind(
    name: str, call: Call, x: Operands, spans: Spans | None, *more: Array, **options: Any
) -> Any:
    jax_cudnn, band = _internals(), call.library_band
    absent = jnp.zeros(0, x.q.dtype)
    lengths = offsets = [absent, absent]
    if spans is not None:
        lengths = [side.lengths for side in spans]
        if lengths[0].shape[1] > 1:
            offsets = [_offsets(spans.queries, x.q), _offsets(spans.keys, x.k)]
        else:
            lengths = [each[:, 0] for each in lengths]
    mask = "_".join(["PADDING"] * (spans is not None) + ["CAUSAL"] * band.limited) or "NO_MASK"
    return getattr(jax_cudnn, f"_dot_product_attention_{name}_p").bind(
        without_padding(x.q, x.query_ids),  # it reads whole tiles
        without_padding(x.k, x.key_ids),
        without_padding(x.v, x.key_ids),
        absent if x.bias is None else x.bias,
        *lengths,
        *offsets,
        absent,
        absent,
        *more,
        scale=call.scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(x.bias is not None, call.bias_gradient),
        mask_type=jax_cudnn.MaskType[mask],
        layout=jax_cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=band.left + 1 if band.left >= 0 else None,
        **options,
    )


def _forward(call: Call, x: Operands, spans: Spans | None) -> Partial:
    out, lse = _bind("fwd", call, x, spans, is_training=True)
    if spans is not None and len(lse) > len(out):
        lse = spans.queries.rows_by_token(lse)
    return Partial(out, lse)


def _backward(call: Call, x: Operands, spans: Spans | None, outcome: Outcome) -> Gradients:
    out, lse, dout = outcome
    if spans is not None and spans.queries.starts.shape[1] > 1:
        lse = spans.queries.rows_by_span(lse)
    return Gradients(*_bind("bwd", call, x, spans, lse, out, without_padding(dout, x.query_ids)))
