"""Attention by our own flash kernels, which take every option in memory linear in the length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._backend import report
from .._backend.flash.ops import FEW_QUERIES, Problem, flash_ops, why_absent
from .._tracing import assume_constant
from . import _fp8
from ._dense import Result
from ._request import Request, Side, wants_determinism
from ._stage import Passes
from ._step import may_be_replayed
from ._triton_function import Call, FlashAttention, gradients, row_shape

_WIDEST_HEAD = 256
_ENOUGH_PROGRAMS, _LEAST_PART = 128, 512
_MOST_TOKENS = 1 << 30  # places and windows are added in 32 bits

assume_constant(why_absent, wants_determinism)


def decline(q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if reason := why_absent(q.device):
        return reason
    if max(q.shape[-1], v.shape[-1]) > _WIDEST_HEAD:
        return f"its head sizes end at {_WIDEST_HEAD}"
    if (
        q.numel() == 0
        or k.numel() == 0
        or request.keys.longest == 0
        or request.queries.longest == 0
    ):
        return "there are no tokens"
    if max(*q.shape[:-2], *k.shape[:-2]) >= _MOST_TOKENS:
        return "it counts tokens in 30 bits"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it has no rules for torch.func or for forward-mode gradients"
    if request.keys.pages is not None:
        if request.keys.padding is not None:
            return "it takes no padding mask for a cache"
        if k.requires_grad or v.requires_grad:
            return "it has no gradient for a cache"
    return None


def _longest(x: Tensor, side: Side, qkv_format: str) -> int:
    if side.pages is not None:
        assert side.longest is not None
        return min(side.longest, side.pages.shape[1] * x.shape[1])
    if qkv_format == "thd" and side.longest is not None:
        return side.longest
    return x.shape[1 if qkv_format == "bshd" else 0]


def _bounds(side: Side, qkv_format: str) -> list[Tensor | None]:
    if side.padding is not None:
        return [side.padding[:, 0, 0], None, None]
    packed = qkv_format == "thd" and side.pages is None
    return [None, side.offsets, side.starts if packed else None]


def seeds(q: Tensor) -> Tensor:
    """One for each row of scores. From PyTorch's generator, they replay as its own dropout does."""
    rows = q.numel() // q.shape[-1]
    return torch.randint(-(1 << 31), (1 << 31) - 1, (rows,), dtype=torch.int32, device=q.device)


def _key_parts(k: Tensor, request: Request, longest: tuple[int, int], count: int) -> int:
    """In decoding, one program for each sequence and key head would leave most of a card idle."""
    if longest[0] > FEW_QUERIES or request.dropout > 0 or request.bias is not None:
        return 1
    if request.queries.padding is not None:  # the parts' sums go by place, and their outputs do not
        return 1
    # Outside a graph, the host takes as long to merge the parts as a program for some 10,000 keys.
    parts, least = 1, _LEAST_PART * (1 if may_be_replayed(k.device) else 8)
    for more in (4, 16):  # few choices, as each is a kernel to compile
        if count * k.shape[-2] * parts < _ENOUGH_PROGRAMS and longest[1] >= more * least:
            parts = more
    return parts


def sequences(q: Tensor, request: Request) -> int:
    offsets = request.queries.offsets
    return q.shape[request.qkv_format.find("b")] if offsets is None else offsets.shape[0] - 1


def options_of(request: Request) -> tuple[Any, ...]:
    """The fields of a Problem from `left` to `dropout`."""
    band = (int(request.left), int(request.right), bool(request.bottom_right))
    scaling = (float(request.scale), float(request.softcap), request.bias_type == "pre_scale_bias")
    return *band, *scaling, float(request.dropout)


def grids_of(request: Request) -> list[Tensor | None]:
    """The bias, the slopes and the mask, with four dimensions."""
    slopes = None if request.slopes is None else request.slopes[..., None, None]
    grids = (request.bias, slopes, request.hidden)
    return [x if x is None or x.ndim == 4 else x[(None,) * (4 - x.ndim)] for x in grids]


def runnable(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Triton's interpreter has no bfloat16 arithmetic."""
    if q.is_cpu and q.dtype == torch.bfloat16:
        return q.float(), k.float(), v.float()
    return q, k, v


def call_of(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Call:
    layout, queries, keys = request.qkv_format, request.queries, request.keys
    longest = _longest(q, queries, layout), _longest(k, keys, layout)
    same_sides = (
        keys.pages is None
        and (queries.padding is keys.padding and queries.offsets is keys.offsets)
        and (queries.starts is keys.starts and q.shape[0] == k.shape[0])
        and longest[0] == longest[1]
    )
    trained = (x is not None and x.requires_grad for x in (q, k, v, request.slopes, request.sinks))
    trains = torch.is_grad_enabled() and any(trained)
    parts = 1 if trains else _key_parts(k, request, longest, sequences(q, request))
    flags = (bool(same_sides), request.max_logit, wants_determinism(), request.fp8, parts)
    return Call(layout, longest, options_of(request), *flags)


def run(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    if not torch.compiler.is_compiling():
        report.note("attention", "triton-fp8" if request.fp8 else "triton")
    dtype, layout, queries, keys = q.dtype, request.qkv_format, request.queries, request.keys
    q, k, v = runnable(q, k, v)
    if request.fp8:
        q, k, v = _fp8.without_padding(q, k, v, request)
    call = call_of(q, k, v, request)
    bias, slopes, hidden = grids_of(request)
    tensors: list[Any] = [
        k,
        v,
        bias,
        slopes,
        request.sinks,
        keys.pages,
        hidden,
        seeds(q) if request.dropout > 0 else None,
        *_bounds(queries, layout),
        *([None] * 3 if call.same_sides else _bounds(keys, layout)),
    ]
    if torch.compiler.is_compiling():  # which refuses a tensor that is passed twice
        tensors = [None if x is None else x.view_as(x) for x in tensors]
    elif torch.is_grad_enabled():  # such as a mask from an evaluation, which cannot be saved
        tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
    out, largest = FlashAttention.apply(call, q, *tensors)
    return out.flatten(-2).to(dtype), None if largest is None else largest.to(dtype)


@dataclass(frozen=True)
class _Passes:
    call: Call
    keeps = 5

    def _problem(self, *operands: Tensor) -> Problem:
        return self.call.problem(*operands, *(None,) * 9)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        report.note("attention", "triton")
        problem, out = self._problem(q, k, v), q.new_empty(q.shape)
        log_sums = q.new_empty(row_shape(problem, q.shape[2]), dtype=torch.float32)
        flash_ops(q).forward(out, log_sums, *(None,) * 6, *problem)
        return out, q, k, v, out, log_sums

    def backward(self, dout: Tensor, *kept: Tensor) -> tuple[Any, ...]:
        problem, call, needs = self._problem(*kept[:3]), self.call, (True,) * 3 + (False,) * 3
        given = (dout, kept[3], kept[4], None, None)
        return tuple(gradients(problem, call.longest, call.deterministic, needs, *given)[:3])


def passes(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Passes | None:
    if runnable(q, k, v)[0] is not q:
        return None
    longest = (_longest(q, request.queries, request.qkv_format),) * 2
    flags = (True, False, wants_determinism(), False, 1)
    return _Passes(Call(request.qkv_format, longest, options_of(request), *flags))
