"""Each attention back end by itself, forward and backward, against unfused float32 on the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...common._attention_backends import why_off
from .._backend.device import arch_of
from ..attention import _backends, _unfused
from ..attention._masks import alibi_slopes
from ..attention._request import Request, Side
from .check import DTYPES, Check, Declined, Steps, assert_within, describe, relative_error

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # relative, in L2

_FP8_TOLERANCE = 4e-2  # the kernel also rounds the weights
_BATCH, _HEADS, _PAGE = 2, 4, 16
_LENGTHS = (150, 1, 52)  # of packed sequences
_CPU = torch.device("cpu")


class Case(NamedTuple):
    queries: int = 203  # more than a tile of any library, and no multiple of one
    keys: int = 203
    qkv_format: str = "bshd"
    groups: int = _HEADS
    window: tuple[int, int] = (-1, 0)
    bottom_right: bool = False
    bias: str = ""  # "fixed", "trained" or "alibi"
    dropout: float = 0.0
    extra: str = ""  # "masks", "softcap" with sinks, "pages" or "fp8"


CASES = {
    "full": Case(keys=331, window=(-1, -1)),
    "causal": Case(256, 256, "sbhd"),
    "bottom-right": Case(queries=77, bottom_right=True),
    "window": Case(window=(45, 0)),
    "gqa": Case(groups=2),
    "bias": Case(bias="fixed"),
    "dbias": Case(bias="trained", window=(-1, -1)),
    "alibi": Case(bias="alibi"),
    "packed": Case(sum(_LENGTHS), sum(_LENGTHS), "thd", groups=2),
    "dropout": Case(keys=256, window=(-1, -1), dropout=0.25),
    "masks": Case(extra="masks"),
    "softcap": Case(window=(45, 9), extra="softcap"),
    "pages": Case(3, 208, groups=1, bottom_right=True, extra="pages"),
    "fp8": Case(208, 208, extra="fp8"),
}


def _inputs(case: Case, dtype: torch.dtype, size: int) -> dict[str, Tensor]:
    """q, k, v and perhaps a bias, on the CPU."""
    inputs = {}
    for name in "qkv":
        tokens, heads = (case.queries, _HEADS) if name == "q" else (case.keys, case.groups)
        sizes = {"b": _BATCH, "s": tokens, "t": tokens, "h": heads, "d": size}
        inputs[name] = torch.randn([sizes[letter] for letter in case.qkv_format]).to(dtype)
    if case.bias in ("fixed", "trained"):
        inputs["bias"] = torch.randn(1, _HEADS, case.queries, case.keys).to(dtype)
    if case.extra == "pages":
        inputs |= {name: inputs[name].view(-1, _PAGE, case.groups, size) for name in "kv"}
    return inputs


def _with_extra(request: Request, case: Case, device: torch.device) -> Request:
    keys = torch.arange(case.keys, device=device)
    if case.extra == "masks":
        padding = keys < torch.tensor([70, 0], device=device).view(-1, 1, 1, 1)
        request.queries.padding = request.keys.padding = padding
        request.hidden = (keys[:, None] * keys) % 5 == 1
    elif case.extra == "softcap":
        request.softcap, request.sinks = 2.0, torch.linspace(-1, 2, _HEADS, device=device)
    elif case.extra == "pages":
        pages = torch.arange(_BATCH * case.keys // _PAGE, dtype=torch.int32, device=device)
        offsets = pages.new_tensor([0, 37, 37 + case.keys])
        request.keys = Side(offsets, None, case.keys, pages=pages.flip(0).view(_BATCH, -1))
    request.fp8 = case.extra == "fp8"
    return request


def _request(case: Case, q: Tensor, bias: Tensor | None) -> Request:
    offsets = longest = slopes = None
    if case.qkv_format == "thd":
        totals = [0, *itertools.accumulate(_LENGTHS)]
        offsets, longest = torch.tensor(totals, dtype=torch.int32, device=q.device), max(_LENGTHS)
    if case.bias == "alibi":
        slopes = alibi_slopes(_HEADS, q.device)
    request = Request(
        qkv_format=case.qkv_format,
        left=case.window[0],
        right=case.window[1],
        bottom_right=case.bottom_right,
        queries=Side(offsets, offsets, longest),
        keys=Side(offsets, offsets, longest),
        softcap=0.0,
        bias_type={"": "no_bias", "alibi": "alibi"}.get(case.bias, "post_scale_bias"),
        bias=bias,
        slopes=slopes,
        padded=offsets is not None,
        scale=q.shape[-1] ** -0.5,
        dropout=case.dropout,
    )
    return _with_extra(request, case, q.device)


def _leaves(
    case: Case, inputs: dict[str, Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    frozen = ("k", "v") if case.extra == "pages" else ("bias",) if case.bias == "fixed" else ()
    return {
        name: x.to(device, dtype, copy=True).requires_grad_(name not in frozen)
        for name, x in inputs.items()
    }


def _attend(backend: _backends.Backend, case: Case, leaves: dict[str, Tensor], seed: int) -> Tensor:
    q, k, v = (leaves[name] for name in "qkv")
    request = _request(case, q, leaves.get("bias"))
    if reason := why_off(backend.name) or backend.decline(q, k, v, request):
        raise Declined(reason)
    torch.manual_seed(seed)
    return backend.run(q, k, v, request)[0]


def _kept(backend: _backends.Backend, case: Case, leaves: dict[str, Tensor], seed: int) -> Tensor:
    """Which weights survive dropout under a seed, as [b, h, queries, keys].

    With queries of zero the weights are equal, and values that are columns of the identity
    copy a head's worth of them to the output.
    """
    q, v = torch.zeros_like(leaves["q"]).requires_grad_(), leaves["v"]
    parts = []
    for columns in torch.eye(case.keys).split(v.shape[-1], 1):
        probe = columns[:, None].to(v).expand_as(v).contiguous().requires_grad_()
        out = _attend(backend, case, leaves | {"q": q, "v": probe}, seed)
        parts.append(out.detach().cpu().unflatten(2, (_HEADS, -1)) != 0)
    return torch.cat(parts, 3).transpose(1, 2)


def _check_statistics(kept: Tensor, under_next_seed: Tensor, dropout: float) -> None:
    """There are 400,000 weights, so a share's tolerance is over ten standard deviations."""
    dropped = 1 - kept.float().mean().item()
    assert_within("the share of dropped weights", abs(dropped - dropout), 0.01)
    axes = ("sequence", "head", "query", "key")
    others = {axis: kept.roll(1, dim) for dim, axis in enumerate(axes)} | {"seed": under_next_seed}
    for axis, other in others.items():
        error = abs((kept != other).float().mean().item() - 2 * dropout * (1 - dropout))
        assert_within(f"the share of weights dropped alike for the next {axis}", error, 0.05)


def _with_dropout(q: Tensor, k: Tensor, v: Tensor, factors: Tensor) -> Tensor:
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights * factors, v).flatten(2)


def _results(out: Tensor, leaves: dict[str, Tensor], cotangent: Tensor) -> dict[str, Tensor]:
    trained = {f"d{name}": x for name, x in leaves.items() if x.requires_grad}
    gradients = torch.autograd.grad(out, list(trained.values()), cotangent.to(out))
    return {"out": out, **dict(zip(trained, gradients))}


def _compare(
    backend: _backends.Backend,
    case: Case,
    dtype: torch.dtype,
    size: int,
    device: torch.device,
    seed: int,
) -> Steps:
    if case.extra == "fp8" and (reason := arch_of(device).why_no_fp8):
        raise Declined(reason)
    inputs = _inputs(case, dtype, size)
    cotangent = torch.randn(inputs["q"].shape).flatten(-2).to(dtype)
    leaves, wide = _leaves(case, inputs, device, dtype), _leaves(case, inputs, _CPU, torch.float32)
    options = {"format": case.qkv_format, "window": case.window, "dropout": case.dropout or None}
    yield describe([*inputs.items(), *options.items()])
    got = _results(_attend(backend, case, leaves, seed), leaves, cotangent)
    q, k, v = (wide[name] for name in "qkv")
    if case.dropout:  # the backward pass has to drop what the forward pass did
        kept = _kept(backend, case, leaves, seed)
        _check_statistics(kept, _kept(backend, case, leaves, seed + 1), case.dropout)
        exact = _with_dropout(q, k, v, kept / (1 - case.dropout))
    else:
        exact = _unfused.run(q, k, v, _request(case, q, wide.get("bias")))[0]
    for name, want in _results(exact, wide, cotangent).items():
        if (got[name].shape, got[name].dtype) != (want.shape, dtype):
            raise AssertionError(f"{describe([(name, got[name])])}, expected {list(want.shape)}")
        tolerance = _FP8_TOLERANCE if case.extra == "fp8" else TOLERANCES[dtype]
        assert_within(name, relative_error(got[name], want), tolerance)


def checks() -> Iterator[tuple[str, Check]]:
    kinds = [("bf16", 64), ("bf16", 128), ("fp16", 64), ("fp16", 128)]
    for backend, (i, (name, case)) in itertools.product(
        _backends.BACKENDS, enumerate(CASES.items())
    ):
        # Each of ours compiles three kernels from one source, so the kinds take turns.
        for label, size in [kinds[i % 4]] if backend.name == "triton" else kinds:
            check = partial(_compare, backend, case, DTYPES[label], size)
            yield f"attention/{backend.name}/{name}-{label}-{size}", check
