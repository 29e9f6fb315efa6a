"""The ways in which q, k and v can be given to `DotProductAttention`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backend.device import autocast_dtype
from .._checks import check_choice, check_tensor
from ..module._base import prepared_input
from ._sequences import check_device

_NAMES = ("query_layer", "key_layer", "value_layer")


def unpack(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    qkv: Tensor | None,
    kv: Tensor | None,
    dim: int,
) -> tuple[Tensor, ...]:
    """Return q, k and v, as views if they came packed along `dim`."""
    if qkv is None and kv is None and q is not None and k is not None and v is not None:
        return q, k, v
    if k is None and v is None:
        if qkv is not None and q is None and kv is None:
            return _unbind("qkv_layer", qkv, 3, dim)
        if qkv is None and q is not None and kv is not None:
            return q, *_unbind("kv_layer", kv, 2, dim)
    raise ValueError(
        "give query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer"
    )


def _unbind(name: str, packed: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    check_tensor(name, packed)
    check_choice("qkv_interleave_dim", dim, (-3, -2))
    if packed.ndim < 4 or packed.shape[dim] != count:
        raise ValueError(
            f"{name} has shape {list(packed.shape)}, expected {count} at qkv_interleave_dim {dim}"
        )
    return prepared_input(name, packed).unbind(dim)


def checked(
    operands: tuple[Tensor, ...], qkv_format: str, heads: tuple[tuple[int, int], ...]
) -> tuple[Tensor, ...]:
    """Check q, k and v against the (count, size) of their `heads`; follow `torch.autocast`."""
    q, k, v = operands
    if not type(q) is type(k) is type(v) is Tensor:
        q, k, v = operands = tuple(prepared_input(name, x) for name, x in zip(_NAMES, operands))
    for name, x, (count, size) in zip(_NAMES, operands, heads):
        check_tensor(name, x)
        shape = x.shape
        if len(shape) != len(qkv_format) or shape[-2] != count or shape[-1] != size:
            expected = ", ".join([*qkv_format[:-2], str(count), str(size)])
            raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}]")
    batch = qkv_format.find("b")
    if k.shape[:-1] != v.shape[:-1] or (batch >= 0 and q.shape[batch] != k.shape[batch]):
        raise ValueError(
            f"query_layer, key_layer and value_layer have shapes {list(q.shape)}, {list(k.shape)} "
            f"and {list(v.shape)} in {qkv_format!r}, expected one batch size and a value a key"
        )
    device, dtype = q.device, autocast_dtype(q)
    check_device("key_layer", k, device)
    check_device("value_layer", v, device)
    if q.dtype == k.dtype == v.dtype == dtype:
        return operands
    if autocast_dtype(k) != dtype or autocast_dtype(v) != dtype:
        raise TypeError(
            f"query_layer, key_layer and value_layer are {q.dtype}, {k.dtype} and {v.dtype}, "
            "expected one dtype"
        )
    return q.to(dtype), k.to(dtype), v.to(dtype)


def is_aligned(x: Tensor) -> bool:
    """Fused kernels load 16 bytes at a time, and do not check every view for it. `x` is 4-D."""
    first, second, third, value = x.stride()
    whole = value == 1 and first % 8 + second % 8 + third % 8 == 0 and first * second * third > 0
    return whole and (torch.compiler.is_compiling() or x.storage_offset() % 8 == 0)


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
