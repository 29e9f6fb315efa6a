"""A stand-in for `flash_attn.flash_attn_interface` 2.8: its signatures, checks and known faults.

On a GPU it runs the FlashAttention-2 kernels inside PyTorch, which lack softcap and ALiBi.
"""

import itertools
import math

import torch

USE_TRITON_ROCM = False
calls = []  # the `deterministic` of each


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    assert q.ndim == 4 and len(q) == len(k) and not return_attn_probs
    _check(q, k, v, len(q), dropout_p, window_size, softcap, alibi_slopes)
    calls.append(deterministic)
    if q.is_cuda and not softcap and alibi_slopes is None:
        sizes = (None, None, q.shape[1], k.shape[1])
        return _built_in(q, k, v, sizes, dropout_p, softmax_scale, causal, window_size)
    options = (dropout_p, softmax_scale, _window(window_size, causal, k.shape[1]), softcap)
    rows = zip(q, k, v, _slopes(alibi_slopes, len(q)), strict=True)
    return _checks_its_gradient(torch.stack([_attend(*row, *options) for row in rows]))


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    batch = len(cu_seqlens_q) - 1
    assert q.ndim == 3 and not return_attn_probs and block_table is None
    _check(q, k, v, batch, dropout_p, window_size, softcap, alibi_slopes)
    calls.append(deterministic)
    for offsets, longest, x in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert offsets.dtype == torch.int32 and offsets.shape == (batch + 1,)
        assert offsets.diff().max() <= longest and offsets[-1] <= len(x)
    if max_seqlen_q == 1 and q.shape[1] > k.shape[1]:  # it makes a sequence of each group of heads
        assert len(q) == batch and (cu_seqlens_q.diff() == 1).all()
    if q.is_cuda and not softcap and alibi_slopes is None:
        sizes = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return _built_in(q, k, v, sizes, dropout_p, softmax_scale, causal, window_size)
    options = (dropout_p, softmax_scale, _window(window_size, causal, max_seqlen_k), softcap)
    sides = ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    rows = zip(*itertools.starmap(_sequences, sides), _slopes(alibi_slopes, batch), strict=True)
    out = torch.full_like(q, math.nan)
    out[cu_seqlens_q[0] : cu_seqlens_q[-1]] = torch.cat([_attend(*row, *options) for row in rows])
    return _checks_its_gradient(out)


def _check(q, k, v, batch, dropout, window, softcap, slopes):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 256
    assert batch > 0 and q.shape[-2] % k.shape[-2] == 0
    assert dropout < 1 and not (softcap > 0 and dropout > 0)
    assert all(edge < 1 << 31 for edge in window)
    if slopes is not None:
        assert slopes.dtype == torch.float32 and slopes.stride(-1) == 1
        assert slopes.shape in ((q.shape[-2],), (batch, q.shape[-2]))
    for x in q, k, v:
        _check_alignment(x)


def _check_alignment(x):
    """The library copies only what has gaps in a head, or a head size to pad. The rest faults."""
    if x.stride(-1) == 1 and x.shape[-1] % 8 == 0:
        assert not any(step % 8 for step in (x.storage_offset(), *x.stride()[:-1]))


def _checks_its_gradient(out):
    out = out.view_as(out)
    if out.requires_grad:
        out.grad_fn.register_prehook(lambda grads: _check_alignment(grads[0]))
    return out


def _window(window, causal, keys):
    """Edges are held against the number of keys alone, which is wrong for more queries."""
    left, right = (-1 if edge >= keys else edge for edge in window)
    return left, 0 if causal else keys if left >= 0 > right else right


def _slopes(slopes, batch):
    return [None] * batch if slopes is None else slopes.detach().expand(batch, -1)


def _sequences(x, offsets):
    """Tokens of no sequence get a gradient that was never written."""
    x, token = x.view_as(x), torch.arange(len(x), device=x.device)[:, None, None]
    if x.requires_grad and torch.is_grad_enabled():
        idle = (token < offsets[0]) | (token >= offsets[-1])
        x.register_hook(lambda grad: grad.masked_fill(idle, math.nan))
    return [x[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def _attend(q, k, v, slopes, dropout, scale, window, softcap):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    queries, keys = (torch.arange(-len(x), 0, device=q.device) for x in (q, k))
    ahead, (left, right) = keys - queries[:, None], window
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    hidden = ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
    weights = scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("hij,jhd->ihd", torch.dropout(weights, dropout, True), v).to(q.dtype)


def _built_in(q, k, v, sizes, dropout, scale, causal, window):
    size = q.shape[-1]
    if size % 8:
        q, k, v = (torch.nn.functional.pad(x, (0, -size % 8)) for x in (q, k, v))
    edges = {"window_size_left": window[0], "window_size_right": window[1]}
    forward = torch.ops.aten._flash_attention_forward
    return forward(q, k, v, *sizes, dropout, causal, False, scale=scale, **edges)[0][..., :size]
