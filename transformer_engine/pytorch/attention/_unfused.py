"""Attention step by step in float32: serves every request, in memory quadratic in the length."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._backend import report
from . import _fp8
from ._dense import Result, run_dense, without_autocast
from ._masks import Hidden, hidden_scores, places
from ._request import Request
from ._softmax import has_kernels, scaled_softmax


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    return None


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    if not torch.compiler.is_compiling():
        report.note("attention", "unfused")
    with without_autocast(q):
        return run_dense(kernel, q, k, v, request)


def kernel(
    q: Tensor, k: Tensor, v: Tensor, request: Request, hidden: Hidden, factors: Tensor | None = None
) -> Result:
    """`factors` multiply the weights, as a dropout that has been drawn already."""
    largest = None
    if request.fp8:
        q, k, v = _fp8.rounded(q), _fp8.rounded(k), _fp8.rounded(v)
    if _suits_the_kernels(q, request):
        weights = _fused_softmax(q, k, request, hidden)
    else:
        scores = masked_scores(q, k, request, hidden)
        weights = _softmax(scores, request.sinks)
        largest = _largest(scores.detach()).to(q.dtype) if request.max_logit else None
    if factors is not None:
        weights = weights * factors
    if request.dropout > 0:
        weights = torch.nn.functional.dropout(weights, request.dropout)
    return grouped_matmul(weights, v.float()).to(q.dtype), largest


def _suits_the_kernels(q: Tensor, request: Request) -> bool:
    if request.sinks is not None or request.max_logit or not has_kernels(q.device):
        return False
    # The ops have no rules for vmap or for forward-mode gradients.
    return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()


def _fused_softmax(q: Tensor, k: Tensor, request: Request, hidden: Hidden) -> Tensor:
    """The kernel scales, and makes a causal mask, wherever nothing else comes in between."""
    if request.bias_type == "no_bias" and request.softcap == 0:
        scores, scale = _products(q, k), request.scale
    else:
        scores, scale = _scores(q, k, request, hidden), 1.0
    if request.left < 0 and request.right == 0 and hidden.queries is None and hidden.keys is None:
        return scaled_softmax(scores, hidden.scores, scale, True, bool(request.bottom_right))
    return scaled_softmax(scores, hidden_scores(q, k, request, hidden), scale, False, False)


def grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """[b, h, s, m] @ [b, groups, m, n], without repeating `shared` for each head."""
    batch, heads, rows, width = x.shape
    groups = shared.shape[1]
    product = x.reshape(batch, groups, heads // groups * rows, width) @ shared
    return product.view(batch, heads, rows, shared.shape[3])


def _products(q: Tensor, k: Tensor) -> Tensor:
    return grouped_matmul(q.float(), k.float().transpose(2, 3))


def _scores(q: Tensor, k: Tensor, request: Request, hidden: Hidden) -> Tensor:
    scores = _products(q, k)
    if request.bias is not None and request.bias_type == "pre_scale_bias":
        scores = scores + request.bias
    scores = scores * request.scale
    if request.softcap > 0:
        scores = torch.tanh(scores / request.softcap) * request.softcap
    if request.bias is not None and request.bias_type == "post_scale_bias":
        scores = scores + request.bias
    if request.slopes is not None:
        queries, keys = places(q, k, request, hidden)
        scores = scores - request.slopes.float()[..., None, None] * (queries - keys).abs()
    return scores


def masked_scores(q: Tensor, k: Tensor, request: Request, hidden: Hidden) -> Tensor:
    scores, mask = _scores(q, k, request, hidden), hidden_scores(q, k, request, hidden)
    return scores if mask is None else scores.masked_fill(mask, -math.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is not None:
        column = sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat((scores, column), -1).softmax(-1)[..., :-1]
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def _largest(scores: Tensor) -> Tensor:
    if scores.numel() == 0:
        return scores.new_full((scores.shape[1],), -math.inf)
    return scores.amax((0, 2, 3))
