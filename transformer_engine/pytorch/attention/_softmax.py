"""The `softmax_forward` and `softmax_backward` ops under autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backend import ops_for
from .._backend.dispatch import ops_on
from .._backend.reference.softmax import softmax_gradient
from .._tracing import assume_constant


def has_kernels(device: torch.device) -> bool:
    """The CPU does without them, since its unfused attention is what they are checked against."""
    if device.type != "cuda":
        return False
    try:
        ops_on(device)
    except (RuntimeError, ValueError):  # attention also works on a card that the core lacks
        return False
    return True


assume_constant(has_kernels)


def scaled_softmax(
    scores: Tensor, hidden: Tensor | None, scale: float, causal: bool, bottom_right: bool
) -> Tensor:
    """`softmax(scores * scale)` of [b, h, sq, skv], over what a bool mask and causality leave."""
    if hidden is not None:
        # Inductor cannot view bools as bytes in PyTorch 2.11, and fuses a cast away.
        hidden = hidden.byte() if torch.compiler.is_compiling() else hidden.view(torch.uint8)
        hidden = hidden[(None,) * (4 - hidden.ndim)].expand(-1, -1, -1, scores.shape[3])
        hidden = hidden if hidden.stride(3) == 1 else hidden.contiguous()
    out: Tensor = _Softmax.apply(scores.contiguous(), hidden, float(scale), causal, bottom_right)
    return out


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool, bottom_right: bool
    ) -> Tensor:
        y = torch.empty_like(x)
        ops_for(x).softmax_forward(x, mask, y, scale, causal, bottom_right)
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # under create_graph=True
            dx = softmax_gradient(dy, y, ctx.scale).to(y.dtype)
        else:
            dx = torch.empty_like(y)
            ops_for(y).softmax_backward(dy.contiguous(), y, dx, ctx.scale)
        return dx, None, None, None, None
