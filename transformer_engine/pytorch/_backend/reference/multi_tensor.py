"""The optimizers' steps, and the scaling and norms of gradients."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._op_table import NORM_CHUNK, one_by_one
from .scaling import scale_from_amax


def _batched(single: Callable[..., None]) -> Callable[..., None]:
    return functools.partial(one_by_one, single)


def _write(*pairs: tuple[Tensor | None, Tensor]) -> None:
    for target, values in pairs:
        if target is not None:
            target.copy_(values)


def with_remainder(rounded: Tensor, remainder: Tensor) -> Tensor:
    """The float32 whose bits are those of a bfloat16 plus a signed 16-bit remainder."""
    low = remainder.view(torch.int16)
    low = torch.where(rounded == 0, low.clamp(min=0), low)  # a borrow from zero would give NaN
    return (rounded.float().view(torch.int32) + low).view(torch.float32)


def _split_remainder(values: Tensor) -> tuple[Tensor, Tensor]:
    bits = values.view(torch.int32).masked_fill(values.isnan(), 0x7FC00000)
    high, low = (part.short().view(torch.bfloat16) for part in ((bits + 0x8000) >> 16, bits))
    return high, low


@_batched
def adam(*operands: Any) -> None:
    grad, param, exp_avg, exp_avg_sq, copy, remainder, skip, device_step, device_lr = operands[:9]
    inv_scale, lr, step, beta1, beta2, eps, weight_decay, decoupled, bias_correction = operands[9:]
    if skip is not None and skip.item():
        return
    lr = lr if device_lr is None else device_lr.item()
    step = max(step if device_step is None else device_step.item(), 1)
    beta1, beta2 = array("f", (beta1, beta2))  # as a kernel gets them: it shows in 1 - beta
    bias1, bias2 = (1 - beta**step * bias_correction for beta in (beta1, beta2))
    g = grad.float() if inv_scale is None else grad.float() * inv_scale.item()
    p = param.float() if remainder is None else with_remainder(param, remainder)

    total = g if decoupled else g.add(p, alpha=weight_decay)
    m = (exp_avg.float() * beta1).add_(total, alpha=1 - beta1)
    v = (exp_avg_sq.float() * beta2).addcmul_(total, total, value=1 - beta2)
    update = (m / bias1).div_((v / bias2).sqrt_().add_(eps))
    p = p.sub(update.add_(p, alpha=weight_decay) if decoupled else update, alpha=lr)

    _write((None if inv_scale is None else grad, g), (copy, p), (exp_avg, m), (exp_avg_sq, v))
    _write(*zip((param, remainder), (p,) if remainder is None else _split_remainder(p)))


@_batched
def sgd(*operands: Any) -> None:
    grad, param, velocity, copy, skip, lr, momentum, dampening, weight_decay = operands[:9]
    inv_scale, nesterov, decay_after_momentum, first = operands[9:]
    if skip is not None and skip.item():
        return
    p, after = param.float(), weight_decay * decay_after_momentum
    v = total = (grad.float() * inv_scale).add_(p, alpha=weight_decay - after)
    if velocity is not None and not first:
        v = (velocity.float() * momentum).add_(total, alpha=1 - dampening)
    update = total.add(v, alpha=momentum) if nesterov else v
    p = p.sub(update.add(p, alpha=after), alpha=lr)
    _write((param, p), (velocity, v), (copy, p))


@_batched
def rescale(
    x: Tensor, out: Tensor, device_factor: Tensor | None, overflow: Tensor, factor: float
) -> None:
    overflow.masked_fill_(~x.isfinite().all(), 1)
    out.copy_(x.float() * (factor if device_factor is None else device_factor.item()))


@_batched
def partial_norms(x: Tensor, inv_scale: Tensor | None, norms: Tensor, overflow: Tensor) -> None:
    values = x.flatten().float() * (1 if inv_scale is None else inv_scale)
    stride = len(norms) * NORM_CHUNK
    squares = F.pad(values.square_(), (0, -len(values) % stride))
    norms.copy_(squares.view(-1, len(norms), NORM_CHUNK).sum((0, 2)).sqrt())
    overflow.masked_fill_(~norms.isfinite().all(), 1)


@_batched
def compute_scales(amax: Tensor, scale: Tensor, scale_inv: Tensor, *options: Any) -> None:
    values = scale_from_amax(amax, *options)
    _write((scale, values), (scale_inv, values.reciprocal()))
