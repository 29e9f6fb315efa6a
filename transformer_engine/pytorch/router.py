"""Choosing each token's experts, and the loss that balances their load.

Scores are computed in float32. Of equal scores the first expert wins, and a NaN beats them all.
"""

from __future__ import annotations

from enum import IntEnum
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._backend.moe.layout import SCORES, Routing
from ._backend.moe.ops import moe_ops
from ._checks import check_choice, check_size, check_tensor, divide
from ._permutation import check_shape, checked_values, dense
from ._splits import is_readable

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


class RoutingMapFormat(IntEnum):
    """How a routing map is stored. Its name in lower case serves too."""

    BYTEMAP = 0  # bool [..., experts]
    BITMAP_U8 = 1  # uint8 [..., ceil(experts / 8)], with the first expert in the lowest bit


_FORMATS = ("bytemap", "bitmap_u8", *RoutingMapFormat)  # PyTorch 2.11 cannot trace this unpacking


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Any, routing: Routing) -> tuple[Tensor, Tensor]:
        x = dense(logits)
        probs = x.new_empty(x.shape, dtype=torch.float32 if routing.keep_all else x.dtype)
        chosen = x.new_empty(x.shape, dtype=torch.bool)
        moe_ops(x).route(probs, chosen, x, dense(bias), *routing)
        ctx.routing = routing
        ctx.save_for_backward(x, chosen.clone())  # frameworks edit the map in place
        ctx.mark_non_differentiable(chosen)
        return probs, chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
        logits, chosen = ctx.saved_tensors
        dlogits, grad = logits.new_empty(logits.shape), dense(grad)
        moe_ops(grad).route_backward(dlogits, grad, chosen, logits, *ctx.routing)
        return dlogits, None, None


class _Balance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, probs: Tensor, counts: Tensor, total: Any, known_total: float, factor: float
    ) -> Tensor:
        probs, counts = dense(probs), dense(counts)
        loss = probs.new_empty(())
        scale = probs.new_empty((), dtype=torch.promote_types(probs.dtype, torch.float32))
        moe_ops(probs).balance(loss, scale, probs, counts, dense(total), known_total, factor)
        ctx.shape = probs.shape
        ctx.save_for_backward(scale, counts)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        grad = dense(grad)
        dprobs = grad.new_empty(ctx.shape)
        moe_ops(grad).balance_backward(dprobs, grad, *ctx.saved_tensors)
        return dprobs, None, None, None, None


def _check_router(logits: Tensor, topk: int, score_function: str, format: Any) -> None:
    check_tensor("logits", logits)
    check_size("topk", topk)
    if logits.ndim == 0 or topk > logits.shape[-1]:
        raise ValueError(f"topk is {topk}, but logits has shape {list(logits.shape)}.")
    check_choice("score_function", score_function, SCORES)
    check_choice("routing_map_format", format, _FORMATS)


def _in_format(chosen: Tensor, format: Any) -> Tensor:
    if format in ("bytemap", RoutingMapFormat.BYTEMAP):
        return chosen
    bits = F.pad(chosen.byte(), (0, -chosen.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8, device=bits.device)).sum(-1).byte()


def _groups(experts: int, topk: int, groups: Any, group_topk: Any) -> tuple[int, int]:
    if not group_topk or group_topk == -1:  # as frameworks say that there are no groups
        return 1, 1
    check_size("num_groups", groups)
    check_size("group_topk", group_topk)
    size = divide("The number of experts", experts, "num_groups", groups)
    if group_topk > min(groups, topk) or topk > group_topk * size:
        raise ValueError(
            f"group_topk is {group_topk}, expected at most num_groups and topk ({groups} and "
            f"{topk}), and enough groups of {size} to hold topk experts."
        )
    return int(groups), int(group_topk)


def _as_indices(chosen: Tensor, out: Tensor, topk: int) -> Tensor:
    check_shape("topk_indices", out, (*chosen.shape[:-1], topk), chosen)
    check_choice("The dtype of topk_indices", out.dtype, (torch.int16, torch.int32, torch.int64))
    return out.copy_((~chosen).byte().argsort(dim=-1, stable=True)[..., :topk])


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | str | int = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose `topk` experts by `logits` [..., experts]. Returns their probabilities times
    `scaling_factor`, like `logits` with 0 elsewhere, and the routing map.

    "softmax" is over the chosen experts, or over all with `use_pre_softmax`. "sigmoid" and
    "sqrtsoftplus" always come first, and are normalized over the chosen if `topk` is over 1; their
    `expert_bias` [experts] sways only the choice. With `group_topk`, the choice is among that many
    of `num_groups` groups: those whose `topk // group_topk` best scores have the largest sum.

    `topk_indices`, integers [..., topk], takes the experts' numbers in rising order, and is
    returned instead of the map. The `qb_*` arguments are not supported.
    """
    if any(each is not None for each in (qb_histogram, qb_bin_bounds, qb_histogram_mode)):
        raise NotImplementedError("A qb_* argument is given, but quantile balancing is not there.")
    _check_router(logits, topk, score_function, routing_map_format)
    if score_function == "softmax":
        over = "all" if use_pre_softmax else "chosen"
    else:
        over = "chosen" if topk > 1 else "none"
    if expert_bias is not None:
        check_choice("score_function with expert_bias", score_function, SCORES[1:])
        expert_bias = checked_values("expert_bias", expert_bias, (logits.shape[-1],), logits)
    if topk_indices is not None:
        check_choice("routing_map_format with topk_indices", routing_map_format, ("bytemap", 0))
    groups = _groups(logits.shape[-1], topk, num_groups, group_topk)
    scale = 1.0 if scaling_factor is None else float(scaling_factor)
    routing = Routing(score_function, over, False, scale, int(topk), *groups)
    probs, chosen = _Route.apply(logits, expert_bias, routing)
    if topk_indices is not None:
        return probs, _as_indices(chosen, topk_indices, topk)
    return probs, _in_format(chosen, routing_map_format)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | str | int = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """The map of the `topk` best of `logits` [..., experts], with no groups or bias, and every
    expert's score in float32, normalized over all."""
    _check_router(logits, topk, score_function, routing_map_format)
    routing = Routing(score_function, "all", True, 1.0, int(topk), 1, 1)
    scores, chosen = _Route.apply(logits, None, routing)
    return _in_format(chosen, routing_map_format), scores


def _totals(total: Any, device: torch.device) -> tuple[Tensor | None, Any]:
    """The number of tokens as a tensor on the device, or else as a number."""
    if not isinstance(total, Tensor):
        if not isinstance(total, (Real, torch.SymInt)):
            raise TypeError(f"total_num_tokens is {total!r}, expected a number or a tensor.")
        return None, total if isinstance(total, (int, torch.SymInt)) else float(total)
    if total.numel() != 1:
        raise ValueError(f"total_num_tokens has shape {list(total.shape)}, expected one number.")
    if total.device != device and is_readable(total):
        return None, total.item()
    return total.detach().reshape(()).to(device), 1


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
) -> Tensor:
    """The load-balancing loss, a scalar of the dtype of `probs` [tokens, columns]:
    `sum(probs * tokens_per_expert) * num_experts * coeff / (topk * total_num_tokens ** 2)`.

    `tokens_per_expert` is [columns]. With no tokens the loss is 0.
    """
    probs = checked_values("probs", probs, (None, None))
    check_shape("tokens_per_expert", tokens_per_expert, (probs.shape[1],), probs)
    check_size("num_experts", num_experts)
    check_size("topk", topk)
    counts, factor = tokens_per_expert.detach(), num_experts * float(coeff) / topk
    return _Balance.apply(probs, counts, *_totals(total_num_tokens, probs.device), factor)
