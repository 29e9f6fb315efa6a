"""The attention back ends, best first, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...common._attention_backends import (
    any_is_off,
    debug_level,
    explain,
    listed,
    variables,
    why_off,
)
from .._tracing import assume_constant
from . import _aiter_triton, _cudnn, _flash_attn, _sdpa, _triton, _unfused, _vendor
from ._dense import Attend, Result
from ._request import Request
from ._stage import Passes


class Backend(NamedTuple):
    """`decline` gives a reason, or None if `run` can serve q, k and v in the request's format.

    With dropout, the answer must not depend on whether gradients are on: a reentrant checkpoint
    runs first without them, and each back end drops other weights.
    """

    name: str
    decline: Callable[[Tensor, Tensor, Tensor, Request], str | None]
    run: Attend
    # For the stage of a chain, which is given a request that `decline` has accepted.
    passes: Callable[[Tensor, Tensor, Tensor, Request], Passes | None] = lambda *call: None


def _of_library(name: str) -> Backend:
    decline, run = partial(_vendor.decline, name), partial(_vendor.run, name)
    return Backend(name, decline, run, partial(_vendor.passes, name))


# ORDER in common/_attention_backends.py has the same names.
BACKENDS = (
    Backend("aiter-triton", _aiter_triton.decline, _aiter_triton.run),
    *map(_of_library, ("aiter", "ck", "aotriton")),
    Backend("flash-attn", _flash_attn.decline, _flash_attn.run),
    Backend("cudnn", _cudnn.decline, _cudnn.run, _cudnn.passes),
    Backend("triton", _triton.decline, _triton.run, _triton.passes),
    Backend("sdpa", _sdpa.decline, _sdpa.run, _sdpa.passes),
    Backend("unfused", _unfused.decline, _unfused.run),
)
_UNFUSED = BACKENDS[-1]

_SETTINGS = (
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_sdp_priority_order,
    torch._C._get_deterministic_algorithms,
    torch._C._get_deterministic_algorithms_warn_only,
)


def choose(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Backend:
    """The first back end that is on and accepts."""
    if request.problem is not None:  # from the first pass, if this is a recomputation
        request.problem = None
    reasons: list[str] = []
    any_off = any_is_off()
    for backend in BACKENDS:
        reason = (any_off and why_off(backend.name)) or backend.decline(q, k, v, request)
        if not reason:
            if debug_level():
                _explain(q.device, q.dtype, request.qkv_format, *reasons)
            return backend
        reasons.append(reason)
    if q.numel() == 0 or k.numel() == 0:  # there are no scores, so it costs no memory
        return _UNFUSED
    raise RuntimeError(f"No attention back end accepts this call.{listed(_names(), reasons)}")


def attend(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    return choose(q, k, v, request).run(q, k, v, request)


def circumstances() -> tuple[object, ...]:
    """All that a choice depends on, besides the operands and the request."""
    return (
        BACKENDS,
        *variables(),
        *[read() for read in _SETTINGS],
        torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing(),
    )


def _names() -> list[str]:
    return [backend.name for backend in BACKENDS]


def _explain(device: torch.device, dtype: torch.dtype, qkv_format: str, *declined: str) -> bool:
    explain(f"{device} ({dtype}, {qkv_format})", _names(), declined)
    return True  # torch.compile calls this as it traces, and needs a constant for a result


assume_constant(any_is_off, why_off, debug_level, _explain)
