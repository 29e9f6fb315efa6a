"""Attention over a KV cache as the stage of a chain, for a step whose input has no padding.

Where the tokens go and what they see is the same for all layers. The first works it out, and the
others hand the same tensors to the same tape.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._backend import report
from .._backend.flash.ops import flash_ops
from .._core.operand import Operand
from .._core.run import Run
from .._core.stage import Saved, Step
from .._core.tape import as_one
from . import _backends, _triton
from ._cache_managers import NonPagedKVCacheManager, PagedKVCacheManager
from ._cached_call import CachedCall
from ._stage import Choices, Chosen, SelfAttention
from ._step import is_capturing
from ._triton_function import Call, merged, row_shape, spans_and_order
from .inference import InferenceParams

_OF_STEP = ("positions", "page", "slot", "query_spans", "key_spans", "pages")
_OWN_MANAGERS = (NonPagedKVCacheManager, PagedKVCacheManager)
_OWN_STEPS = (InferenceParams.step, PagedKVCacheManager.step)


@dataclass(frozen=True)
class CachedAttention(SelfAttention):
    """It has no backward pass. The last two of its tensors are the layer's cache."""

    unchecked, taped = (*SelfAttention.unchecked, *_OF_STEP, "keys", "values"), True

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        parts, _ = self._split(run, x, *parameters[:2])
        out = as_one(run.ops, run.passes.forward, *parts, *parameters[2:])
        return run.convert(out.flatten(2), step.y), ()


@dataclass(frozen=True)
class _Pass:
    call: Call

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Tensor:
        page, slot, query_spans, key_spans, pages, keys, values = tensors
        report.note("attention", "triton")
        keys.index_put_((page, slot), k)
        values.index_put_((page, slot), v)
        call, tables = self.call, (query_spans, key_spans, None, None, pages)
        problem = call.problem(q, keys, values, *tables, *(None,) * 4)
        heads, parted = q.shape[2] * call.key_parts, call.key_parts > 1
        out = q.new_empty(
            (*q.shape[:2], heads, q.shape[3]), dtype=torch.float32 if parted else None
        )
        log_sums = q.new_empty(row_shape(problem, heads), dtype=torch.float32)
        flash_ops(q).forward(out, log_sums, *(None,) * 6, *problem)
        return merged(call, out, log_sums).to(q.dtype) if parted else out


_of_steps: weakref.WeakKeyDictionary[InferenceParams, tuple[object, int, Choices]]
_of_steps = weakref.WeakKeyDictionary()


def can_join(cache: Any, core: Any, x: Tensor) -> bool:
    """Whether this is a later step of a cache that is all ours. If it is not, or is in error, the
    modules have to see the call."""
    if type(cache) is not InferenceParams or type(cache.cache_manager) not in _OWN_MANAGERS:
        return False
    for owner in cache, cache.cache_manager:  # a patch has to see each token that is stored
        if getattr(owner.step, "__func__", None) not in _OWN_STEPS:
            return False
    step, layer = cache._step, core.layer_number
    if step is None or not (step.has_past and cache._settled) or torch.is_grad_enabled():
        return False
    if layer not in cache.cache_manager.cache or cache._writers.get(layer, id(core)) != id(core):
        return False
    if x.ndim != 3 or step.tokens != x.shape[0] * x.shape[1]:
        return False
    return not is_capturing(x.device)


def choices_in(cache: InferenceParams) -> Choices:
    """Those that earlier layers have made in this step."""
    step, version, choices = _of_steps.get(cache, (None, 0, []))
    if step is not cache._step or version != cache.cu_seqlens_kv._version:
        _of_steps[cache] = cache._step, cache.cu_seqlens_kv._version, (choices := [])
    return choices


def choose(call: CachedCall, q: Tensor) -> Chosen | None:
    """`q` stands in for the queries. None unless our Triton kernel is to read the cache."""
    manager, request = call.params.cache_manager, call.request
    keys, values = manager.cache[call.layer]
    call.point_to_cache(keys)
    if _backends.choose(q, keys, values, request).run is not _triton.run:
        return None
    if _triton.runnable(q, keys, values)[0] is not q:
        return None
    own = _triton.call_of(q, keys, values, request)
    spans = [
        spans_and_order(q, len(q), longest, None, side.offsets, None)[0]
        for side, longest in zip((request.queries, request.keys), own.longest)
    ]
    places = manager._destinations().view(2, call.rows, call.widest)
    page, slot = (places if request.qkv_format == "bshd" else places.mT).contiguous()
    tensors = (call.positions(), page, slot, *spans, request.keys.pages)
    # The spans have the keys' lengths now, so longer keys need no new tape.
    return Chosen(_Pass(own._replace(longest=(call.widest, 0))), tensors)
