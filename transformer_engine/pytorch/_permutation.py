"""Moving rows by a map, differentiably. Each of the two moves is the other's gradient.

`places` is int32 [tokens, columns]: rows of the permuted matrix, each at most once, or -1.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend.moe.ops import moe_ops
from ._checks import FLOATS, prepared_input
from ._core.stage import as_dtype


def checked_values(
    name: str, value: Any, shape: tuple[int | None, ...], like: Any = None
) -> Tensor:
    """A float tensor of this shape, in which None is any size, on the device of `like`."""
    value = prepared_input(name, value)
    if value.dtype not in (*FLOATS, torch.float64):
        raise TypeError(f"{name} has dtype {value.dtype}, expected a floating-point one.")
    check_shape(name, value, shape, like)
    return value


def check_shape(name: str, value: Any, shape: tuple[int | None, ...], like: Any = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor.")
    wrong = (want is not None and want != size for want, size in zip(shape, value.shape))
    if value.ndim != len(shape) or any(wrong):
        sizes = ", ".join("any" if want is None else str(want) for want in shape)
        raise ValueError(f"{name} has shape {list(value.shape)}, expected [{sizes}].")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, expected {like.device}.")


def dense(x: Any) -> Any:
    """In memory that a kernel can read. None stays None."""
    if x is None:
        return None
    return x.contiguous() if torch.compiler.is_compiling() else as_dtype(x, x.dtype)


def _scatter(
    x: Tensor, places: Tensor, rows: int, weights: Any, extra: Any, other: Any = None
) -> tuple[Any, ...]:
    x, extra = dense(x), dense(extra)
    out, out_extra = (
        x.new_empty((rows, x.shape[1])),
        None if extra is None else extra.new_empty(rows),
    )
    dots = None if other is None else weights.new_empty(places.shape)
    moe_ops(x).scatter(out, out_extra, dots, x, places, dense(weights), extra, dense(other))
    return out, out_extra, dots


def _gather(x: Tensor, places: Tensor, weights: Any, extra: Any) -> tuple[Any, Any]:
    x, extra = dense(x), dense(extra)
    out = x.new_empty((places.shape[0], x.shape[1]))
    out_extra = None if extra is None else extra.new_empty(places.shape)
    moe_ops(x).gather(out, out_extra, x, places, dense(weights), extra)
    return out, out_extra


class Scatter(torch.autograd.Function):
    """Copies each token to its places among `rows` rows, and `extra` [tokens, columns] likewise."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, rows: int, extra: Any) -> tuple[Any, ...]:
        ctx.save_for_backward(places)
        return _scatter(x, places, rows, None, extra)[:2]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, extra_grad: Any) -> tuple[Any, ...]:
        extra_grad = extra_grad if ctx.needs_input_grad[3] else None
        dx, dextra = _gather(grad, ctx.saved_tensors[0], None, extra_grad)
        return dx, None, None, dextra


class Gather(torch.autograd.Function):
    """Sums the rows at each token's places, times `weights`, and collects `extra` [rows]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, weights: Any, extra: Any) -> tuple[Any, Any]:
        ctx.save_for_backward(places, weights, x if ctx.needs_input_grad[2] else None)
        ctx.rows = x.shape[0]
        return _gather(x, places, weights, extra)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, extra_grad: Any) -> tuple[Any, ...]:
        places, weights, x = ctx.saved_tensors
        extra_grad = extra_grad if ctx.needs_input_grad[3] else None
        dx, dextra, dweights = _scatter(grad, places, ctx.rows, weights, extra_grad, x)
        return dx, None, dweights, dextra
