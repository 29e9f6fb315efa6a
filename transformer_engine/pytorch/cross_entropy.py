"""Cross entropy over a vocabulary that is split among ranks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..common._checks import check_probability
from ._checks import check_tensor, prepared_input
from ._collectives import Group, all_gather, group_of

__all__ = ["parallel_cross_entropy"]

_VALUES_AT_ONCE = 1 << 26  # bounds the float32 copy of the logits


class _Options(NamedTuple):
    smoothing: float
    group: Group | None
    first: int  # the class of this rank's first column
    classes: int  # on all ranks together
    overwrites: bool


def _in_parts(logits: Tensor, *others: Tensor) -> Any:
    rows = max(1, _VALUES_AT_ONCE // logits.shape[1])
    return zip(*(t.split(rows) for t in (logits, *others)))


def _statistics(logits: Tensor, column: Tensor, here: Tensor, smooths: bool) -> Tensor:
    """[1, 4, rows]: the log of the sum of exponentials, the target's logit, the sum, the width."""
    log_sum = torch.cat([part.float().logsumexp(1) for (part,) in _in_parts(logits)])
    chosen = torch.where(here, logits.gather(1, column), 0).float().squeeze(1)
    total = logits.sum(1, dtype=torch.float32) if smooths else torch.zeros_like(chosen)
    return torch.stack([log_sum, chosen, total, torch.full_like(total, logits.shape[1])])[None]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, counts: Tensor, own: _Options) -> Tensor:
        width, local = logits.shape[1], target[:, None] - own.first
        column = local.clamp(0, width - 1)
        here = column == local
        by_rank = _statistics(logits, column, here, own.smoothing > 0)
        if own.group is not None:
            by_rank = all_gather(by_rank, own.group)
            equal = (by_rank[:, 3] == width).all()
            torch._assert_async(equal, "inp must have the same number of classes on every rank.")
        known = ((target >= 0) & (target < own.classes)) | ~counts
        torch._assert_async(
            known.all(), "target holds a value that is no class and not ignore_idx."
        )
        log_sum, (chosen, total) = by_rank[:, 0].logsumexp(0), by_rank[:, 1:3].sum(0)
        ctx.save_for_backward(logits, log_sum, column, here, counts)
        ctx.own = own
        loss = log_sum - (1 - own.smoothing) * chosen - own.smoothing / own.classes * total
        return torch.where(counts, loss, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (logits, log_sum, column, here, counts), own = ctx.saved_tensors, ctx.own
        apart = logits.stride(1) == 1 and logits.stride(0) >= logits.shape[1]  # not so if expanded
        result = logits if own.overwrites and apart else logits.new_empty(logits.shape)
        at_target = here.float() * (own.smoothing - 1)
        by_row = (log_sum[:, None], column, at_target, grad[:, None], ~counts[:, None])
        for part, out, shift, index, step, weight, ignored in _in_parts(logits, result, *by_row):
            slope = (part - shift).exp_().scatter_add_(1, index, step)
            if own.smoothing:
                slope -= own.smoothing / own.classes
            torch.mul(slope, weight, out=out).masked_fill_(ignored, 0)
        return result, None, None, None


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    _input: Tensor | None = None,
) -> Tensor:
    """Logits [..., classes] and integer targets, [...] or flat, to float32 losses [...].

    Each rank of `dist_process_group` holds an equal run of the classes, in order; None means that
    this rank holds them all. A target of `ignore_idx` gives no loss and no gradient. `reduce_loss`
    returns the mean over the others. `overwrite_input` lets the backward pass write the gradient
    over the logits. It never waits for the GPU, whatever `is_cg_capturable` is. `_input` is an
    older name of `inp`.
    """
    inp = prepared_input("inp", inp if _input is None else _input)
    check_tensor("inp", inp)
    check_probability("label_smoothing", label_smoothing)
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}, expected a tensor.")
    if target.is_floating_point() or target.dtype == torch.bool:
        raise TypeError(f"target has dtype {target.dtype}, expected integers.")
    if target.device != inp.device:
        raise ValueError(f"inp is on {inp.device}, but target is on {target.device}.")
    lead = inp.shape[:-1]
    if inp.ndim == 0 or inp.shape[-1] == 0 or target.shape not in (lead, (math.prod(lead),)):
        raise ValueError(
            f"inp has shape {list(inp.shape)}, expected that of target, {list(target.shape)}, "
            "and then the classes."
        )
    group, width = dist_process_group and group_of(dist_process_group), inp.shape[-1]
    rank, ranks = (dist_process_group.rank(), group.size) if group else (0, 1)
    options = _Options(label_smoothing, group, rank * width, ranks * width, overwrite_input)
    flat = target.flatten().long()
    counts = flat != ignore_idx
    loss = _CrossEntropy.apply(inp.reshape(-1, width), flat, counts, options)
    return loss.sum() / counts.sum().clamp(min=1) if reduce_loss else loss.view(lead)
