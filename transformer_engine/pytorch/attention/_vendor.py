"""Attention by AMD's libraries, through the core's adapters: AITER's assembly, CK and AOTriton."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common import _attention_rules as rules
from ...common._attention_rules import VECTOR, Problem
from ...common._formats import round_up
from .._backend import report
from .._backend.device import arch_of, compute_units
from .._backend.dispatch import ops_on
from .._tracing import assume_constant
from ._dense import Result
from ._operands import aligned, is_aligned
from ._packing import is_packed, is_square, pack, spans_of, why_not_by_offsets
from ._request import Request, wants_determinism, why_not_fused, why_not_slopes
from ._stage import Passes
from ._vendor_function import Call, VendorAttention, attend, differentiate

_DTYPES = {getattr(torch, name): short for name, short in rules.DTYPES.items()}
_NO_EXTRAS = (None,) * 7


def _why_absent(library: str, device: torch.device) -> str:
    if device.type == "meta":
        return "it needs a device"
    try:
        reason = rules.why_absent(library, arch_of(device))
    except ValueError as error:  # a card that the table lacks can still use PyTorch's attention
        return str(error)
    if not reason and not hasattr(ops_on(device), "attention_forward"):
        return rules.NO_ADAPTERS
    return reason


def _has_forward_assembly(device: torch.device) -> bool:
    return rules.has_forward_assembly(arch_of(device), compute_units(device))


assume_constant(_why_absent, _has_forward_assembly, rules.is_built, wants_determinism)


def _bias_kind(request: Request) -> str:
    if request.bias is None:
        return "nobias" if request.slopes is None else "alibi"
    return "dbias" if request.bias.requires_grad and torch.is_grad_enabled() else "bias"


def _problem(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Problem:
    """Worked out once for the three libraries, except in traced code, which may change nothing."""
    if torch.compiler.is_compiling():
        return _describe(q, k, v, request)
    if request.problem is None:
        request.problem = _describe(q, k, v, request)
    return request.problem


def _describe(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Problem:
    queries, keys = spans_of(q, k, request)
    heads, bias, packed = q.shape[-2], _bias_kind(request), is_packed(request)
    head_size = round_up(max(q.shape[-1], v.shape[-1]), VECTOR)
    axis = 1 if request.qkv_format == "bshd" else 0
    dense = heads * head_size * (queries.sequences if request.qkv_format == "sbhd" else 1)
    needs_grads = q.requires_grad or k.requires_grad or v.requires_grad or bias == "dbias"
    eager_on_gpu = q.is_cuda and not torch.compiler.is_compiling()
    return Problem(
        dtype=_DTYPES[q.dtype],
        head_size=head_size,
        heads=heads,
        grouped=bool(k.shape[-2] != heads),
        tokens=queries.tokens,
        sequences=queries.sequences,
        queries=queries.longest,
        keys=keys.longest,
        token_stride=max(dense, q.stride(axis), k.stride(axis), v.stride(axis)),
        packed=packed,
        gaps=queries.gaps or keys.gaps,
        square=is_square(request, queries, keys),
        left=request.left,
        right=request.right,
        bottom_right=request.bottom_right,
        bias=bias,
        dropout=request.dropout > 0,
        # A reentrant checkpoint first runs without gradients, and libraries drop differently.
        training=(needs_grads and torch.is_grad_enabled()) or request.dropout > 0,
        deterministic=wants_determinism(),
        capturing=eager_on_gpu and torch.cuda.is_current_stream_capturing(),
    )


def decline(library: str, q: Tensor, k: Tensor, v: Tensor, request: Request) -> str | None:
    if absent := _why_absent(library, q.device):
        return absent
    if (
        reason := why_not_fused(q, k, request)
        or why_not_by_offsets(request)
        or why_not_slopes(request)
    ):
        return reason
    if request.bias_type == "pre_scale_bias":
        return "it adds a bias only after the scale"
    if request.bias is not None and request.bias.dtype != q.dtype:
        return "the bias would have to be rounded to the dtype of q"
    choice = rules.choose(library, _problem(q, k, v, request), _has_forward_assembly(q.device))
    return choice if isinstance(choice, str) else None


def _operand(x: Tensor, problem: Problem, qkv_format: str) -> Tensor:
    """With four dimensions. Zeros at the end of a head change no score."""
    if x.shape[-1] != problem.head_size:
        x = F.pad(x, (0, problem.head_size - x.shape[-1]))
    if problem.packed:
        x = (x.transpose(0, 1) if qkv_format == "sbhd" else x).flatten(0, -3)[None]
    return aligned(x)


def _bias(bias: Tensor, problem: Problem) -> Tensor:
    """[b, h, sq, skv], where each row is dense and starts at a multiple of 16 bytes."""
    distinct = problem.distinct_bias_rows
    bias = bias[(None,) * (4 - bias.ndim)]
    bias = bias.expand(-1, -1, problem.queries if distinct else -1, problem.keys)
    if distinct and bias.stride(2) < problem.keys:
        bias = bias.contiguous()
    if problem.keys % VECTOR:
        bias = F.pad(bias, (0, -problem.keys % VECTOR))
    rows = aligned(bias)[..., : problem.keys]
    return rows.expand(problem.sequences, problem.heads, problem.queries, -1)


def _call(library: str, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Call:
    problem = _problem(q, k, v, request)
    libraries = rules.choose(library, problem, _has_forward_assembly(q.device))
    assert not isinstance(libraries, str)
    sequence_first = request.qkv_format == "sbhd" and not problem.packed
    return Call(problem, *libraries, sequence_first, float(request.scale), float(request.dropout))


def run(library: str, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    call = _call(library, q, k, v, request)
    problem, layout = call.problem, request.qkv_format
    if not torch.compiler.is_compiling():
        report.note("attention", library)
    bounds: list[Any] = [None] * 4
    background = slopes = None
    if problem.packed:
        bounds, sound = pack(request, *spans_of(q, k, request), q.device)
        background = torch.where(sound, 0.0, math.nan)
    if request.slopes is not None:
        slopes = request.slopes.float().expand(problem.sequences, problem.heads).contiguous()
    bias = None if request.bias is None else _bias(request.bias, problem)
    seed = torch.randint(1 << 62, (2,), device=q.device) if problem.dropout else None
    operands = [_operand(x, problem, layout) for x in (q, k, v)]
    out = VendorAttention.apply(call, background, *operands, bias, slopes, *bounds, seed)
    if layout == "sbhd" and problem.packed:
        out = out[0].unflatten(0, (problem.sequences, problem.queries)).transpose(0, 1)
    return out[..., : v.shape[-1]].reshape(*q.shape[:-2], -1), None


@dataclass(frozen=True)
class _Passes:
    library: str
    call: Call
    keeps = 5

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        report.note("attention", self.library)
        out, lse = attend(self.call, None, q, k, v, *_NO_EXTRAS)
        return out, q, k, v, out, lse

    def backward(self, dout: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
        return differentiate(self.call, dout, *kept, *_NO_EXTRAS)[:3]


def passes(library: str, q: Tensor, k: Tensor, v: Tensor, request: Request) -> Passes | None:
    if q.shape[-1] % VECTOR or not all(map(is_aligned, (q, k, v))):
        return None
    return _Passes(library, _call(library, q, k, v, request))
