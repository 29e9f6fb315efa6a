"""The attention back ends, best first, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...common._attention_backends import any_is_off, debug_level, explain, listed, why_off
from .._tracing import assume_constant
from . import _aiter_triton, _cudnn, _flash_attn, _sdpa, _triton, _unfused, _vendor
from ._dense import Attend, Result
from ._request import Request


class Backend(NamedTuple):
    """`decline` gives a reason, or None if `run` can serve q, k and v in the request's format.

    With dropout, the answer must not depend on whether gradients are on: a reentrant checkpoint
    runs first without them, and each back end drops other weights.
    """

    name: str
    decline: Callable[[Tensor, Tensor, Tensor, Request], str | None]
    run: Attend


# ORDER in common/_attention_backends.py has the same names.
BACKENDS = (
    Backend("aiter-triton", _aiter_triton.decline, _aiter_triton.run),
    *(
        Backend(library, partial(_vendor.decline, library), partial(_vendor.run, library))
        for library in ("aiter", "ck", "aotriton")
    ),
    Backend("flash-attn", _flash_attn.decline, _flash_attn.run),
    Backend("cudnn", _cudnn.decline, _cudnn.run),
    Backend("triton", _triton.decline, _triton.run),
    Backend("sdpa", _sdpa.decline, _sdpa.run),
    Backend("unfused", _unfused.decline, _unfused.run),
)


def attend(q: Tensor, k: Tensor, v: Tensor, request: Request) -> Result:
    """Run the first back end that is on and accepts."""
    if request.problem is not None:  # from the first pass, if this is a recomputation
        request.problem = None
    reasons: list[str] = []
    any_off = any_is_off()
    for backend in BACKENDS:
        reason = (any_off and why_off(backend.name)) or backend.decline(q, k, v, request)
        if not reason:
            if debug_level():
                _explain(q.device, q.dtype, request.qkv_format, *reasons)
            return backend.run(q, k, v, request)
        reasons.append(reason)
    if q.numel() == 0 or k.numel() == 0:  # there are no scores, so it costs no memory
        return _unfused.run(q, k, v, request)
    raise RuntimeError(f"No attention back end accepts this call.{listed(_names(), reasons)}")


def _names() -> list[str]:
    return [backend.name for backend in BACKENDS]


def _explain(device: torch.device, dtype: torch.dtype, qkv_format: str, *declined: str) -> bool:
    explain(f"{device} ({dtype}, {qkv_format})", _names(), declined)
    return True  # torch.compile calls this as it traces, and needs a constant for a result


assume_constant(any_is_off, why_off, debug_level, _explain)
