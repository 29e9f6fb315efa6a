"""Attention and RoPE as their definitions state them, one sequence at a time, on the CPU."""

import torch

from transformer_engine.pytorch._selftest.attention import TOLERANCES
from transformer_engine.pytorch._selftest.check import relative_error


def rotated(x, angles, interleaved=False):
    """Rotate [s, h, d] by [s, r] angles."""
    r = angles.shape[-1]
    head, angles = x[..., :r], angles[:, None].to(x.dtype)
    if interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., r // 2 :], head[..., : r // 2]), -1)
    return torch.cat((head * angles.cos() + turned * angles.sin(), x[..., r:]), -1)


def attended(
    q,
    k,
    v,
    *,
    window=(-1, -1),
    bottom_right=False,
    hidden=None,
    scale=None,
    pre=0,
    post=0,
    slopes=None,
    softcap=0,
    sinks=None,
    factors=1,
    largest=None,
):
    """Attend from [sq, h, d] to [skv, groups, d], and return [sq, h * d].

    `factors` are those of dropout. Each head's largest score is appended to the list `largest`.
    """
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("ihd,jhd->hij", q, k) + pre) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
    behind += len(k) - len(q) if bottom_right else 0
    scores = scores + post - (0 if slopes is None else slopes[:, None, None] * behind.abs())
    visible = ((behind <= window[0]) | (window[0] < 0)) & ((-behind <= window[1]) | (window[1] < 0))
    scores = scores.masked_fill(~visible if hidden is None else ~visible | hidden, -torch.inf)
    if largest is not None and scores.numel():
        largest.append(scores.detach().amax((1, 2)))
    weights = scores.exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hij,jhd->ihd", weights / total.where(total > 0, 1) * factors, v).flatten(1)


def exact(*tensors):
    """Return float64 leaves on the CPU with the same values."""
    return [x.detach().cpu().double().requires_grad_() for x in tensors]


def assert_same_function(got, inputs, want, exact_inputs):
    """Compare two outputs, and their gradients for one random cotangent, by relative L2 error."""
    tolerance = TOLERANCES[got.dtype]
    cotangent = torch.randn(got.shape).to(got.dtype)
    grads = torch.autograd.grad(got, inputs, cotangent.to(got.device))
    exact_grads = torch.autograd.grad(want, exact_inputs, cotangent.to(want))
    for index, (a, b) in enumerate(zip((got, *grads), (want, *exact_grads), strict=True)):
        assert a.shape == b.shape
        error = relative_error(a, b, least_norm=0.1)
        assert error <= tolerance, f"result {index} is off by {error:.1e}"
