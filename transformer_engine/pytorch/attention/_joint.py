"""Self-attention with its projections, and a layer's MLP too, as one chain.

That is one autograd node and one tape each way, which halves the host's work in a small layer.
Whether a call is joined follows from the call and the modules alone, so a recomputation saves the
tensors that its first pass did.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._backend import ops_for
from .._backend.device import compute_dtype
from .._backend.memory import PLAIN_TYPES
from .._checks import check_tensor
from .._core.dense import Dense, MainGrads
from .._core.function import Call, apply_eagerly
from .._core.norm import Norm
from .._core.plan import Chain, Mode, chain_of
from .._scaling import joint, region
from ..module import LayerNormLinear, Linear
from ..module._base import is_watched
from ..module._parallel import with_bias
from . import _backends
from ._cached_call import Options
from ._request import make_request
from ._rotation import Packing
from ._stage import Attend, Passes
from .dot_product_attention import DotProductAttention

_NORM = ("layer_norm_weight", "layer_norm_bias")
_VALUES = {type(None), bool, int, float, str, tuple, Packing}

# The attributes that `_choose` depends on.
_BAND = ("attn_mask_type", "window_size", "bottom_right_diagonal", "softcap")
_OF_ATTENTION = operator.attrgetter(*_BAND, "qkv_format", "hidden_size", "_packing")
_OF_CORE = operator.attrgetter(
    *_BAND, "softmax_scale", "softmax_type", "return_max_logit", "attention_type", "_heads"
)

# By module, then by whether gradients are wanted: its latest kind of call, and that one's passes.
_latest: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()


def run(
    attention: Any, x: Tensor, table: Any, options: Options, first: bool | None, mlp: Any = None
) -> Any:
    """What `attention` gives, or with `mlp` what their layer does. None if they must run apart."""
    if options["attention_mask"] is not None or not _VALUES.issuperset(map(type, options.values())):
        return None
    if type(x) not in PLAIN_TYPES or x.is_meta or not (table is None or type(table) in PLAIN_TYPES):
        return None
    if not (linears := _linears(attention, mlp)):
        return None
    check_tensor("hidden_states", x)
    qkv, proj, frame = linears[0], linears[1], region.local.thread.frame
    recomputing = region.in_backward()
    if recomputing and not frame.recomputes and (earlier := qkv._scaler.log.find(peek=True)):
        frame = earlier.frame
    if frame.policy is not None and (frame.policy.fp8_attention or not frame.policy.is_uniform):
        return None
    layout = (attention._packing, attention.qkv_format == "bshd", attention.rotary_pos_interleaved)
    late_bias = mlp is not None and proj.use_bias and proj.return_bias
    block = mlp._biased_block_chain if late_bias else mlp and mlp._block_chain
    if (chain := _joined(qkv._chain, layout, proj._chain, block)) is None:
        return None

    norm = qkv._named(_NORM) if attention.input_layernorm else []
    tensors = [x, *norm, *qkv._weight_and_bias()]
    dtype, mixed = compute_dtype(x)
    trains = torch.is_grad_enabled() and (
        x.requires_grad or any(t is not None and t.requires_grad for t in tensors)
    )
    if (passes := _passes(attention, x, dtype, table, options, trains)) is None:
        return None
    tensors += table, *proj._weight_and_bias()
    if late_bias:
        tensors.append(proj._joined(proj.bias_names).to(dtype))
    if mlp is not None:
        tensors += mlp._block_tensors()

    mode = Mode(frame.policy, frame.enabled, frame.enabled and first is not None, dtype, mixed)
    plan = chain.plan(mode, tensors, linears if mlp is None else (*linears, mlp))
    firsts = [module._scaler.log.find() for module in linears] if recomputing else ()
    call = Call(plan, ops_for(x), joint.begin(linears, frame, firsts, plan, x), passes=passes)
    if qkv.fuse_wgrad_accumulation:
        call.main_grads = MainGrads.of(plan.gemms, tensors, accumulate=first is not True)
    if first is None:
        y = apply_eagerly(call, *tensors)
    else:
        y = _with_cached_weights(call, tensors, linears, first)
    return with_bias(y, proj._joined(proj.bias_names)) if mlp is None and proj.return_bias else y


def _linears(attention: Any, mlp: Any) -> Sequence[Any]:
    """The modules with GEMMs, unless a part has to be called, or does what no stage can."""
    if attention.attention_type != "self" or attention.tp_size > 1 or attention.q_norm is not None:
        return ()
    parts, normed = attention._modules, attention.input_layernorm
    qkv = parts.get("layernorm_qkv" if normed else "qkv")
    core, proj = parts.get("core_attention"), parts.get("proj")
    kinds = (LayerNormLinear if normed else Linear, DotProductAttention, Linear)
    if (type(qkv), type(core), type(proj)) != kinds or (core.training and core.attention_dropout):
        return ()
    if core._context is not None or is_watched(qkv, core, proj):
        return ()
    linears = (qkv, proj) if mlp is None else (qkv, proj, mlp)
    for module in linears:
        if module._backlog or module.fuse_wgrad_accumulation != qkv.fuse_wgrad_accumulation:
            return ()
    return () if qkv.return_bias or qkv.tp_size > 1 or proj.tp_size > 1 else linears


@functools.lru_cache(maxsize=256)
def _joined(qkv: Chain, layout: tuple[Any, ...], proj: Chain, mlp: Chain | None) -> Chain | None:
    if {type(stage) for stage in qkv.stages + proj.stages} - {Norm, Dense}:
        return None
    stages: list[Any] = [*qkv.stages, Attend(*layout), *proj.stages]
    if mlp is not None:
        if not isinstance(stages[0], Norm):
            return None
        stages[0] = replace(stages[0], shares_input=True)
        stages += [replace(s, adds_skip=True) if isinstance(s, Norm) else s for s in mlp.stages]
    count = itertools.count()
    stages = [replace(s, index=next(count)) if isinstance(s, Dense) else s for s in stages]
    return chain_of(qkv.width, *stages)


def _passes(
    attention: Any, x: Tensor, dtype: torch.dtype, table: Any, options: Options, trains: bool
) -> Passes | None:
    values = *options.values(), *_OF_ATTENTION(attention)
    values += _OF_CORE(attention._modules["core_attention"])
    kind: Any = (x.shape, x.device, dtype, values, _backends.circumstances())
    if table is not None:
        check_tensor("rotary_pos_emb", table)
        kind += (table.shape, table.device, table.requires_grad and torch.is_grad_enabled())
    latest = _latest.get(attention) or _latest.setdefault(attention, {})
    known, passes = latest.get(trains, (None, None))
    if kind != known:
        if not _VALUES.issuperset(map(type, values)):  # a list could change unseen
            return None
        with _disable_current_modes():  # selective checkpointing counts the ops that it sees
            passes = _choose(attention, x, dtype, table, dict(options), trains)
        latest[trains] = kind, passes
    return passes


def _choose(
    attention: Any, x: Tensor, dtype: torch.dtype, table: Any, options: Options, trains: bool
) -> Passes | None:
    """Check the call as the modules would, and ask the back ends about stand-ins for q, k and v."""
    attention._prepare(x, None, table, None, options)
    core, extent, packing = attention.core_attention, attention._extent(x, None), attention._packing
    heads = tuple((packing.groups * count, packing.head_size) for count in packing.heads)
    if core._heads != heads or core.attention_type != "self" or core.softmax_type != "vanilla":
        return None
    if core.return_max_logit or options["core_attention_bias_type"] != "no_bias":
        return None
    options |= {name: getattr(core, name) for name in _BAND if options[name] is None}
    request = make_request(extent, **options)
    core._complete(request, extent)
    if table is None:
        width = packing.groups * sum(packing.heads) * packing.head_size
        parts = packing.split(x.new_empty((*x.shape[:2], width), dtype=dtype))
    else:
        parts = [x.new_empty((*x.shape[:2], *own), dtype=dtype) for own in heads]
    q, k, v = (part.detach().requires_grad_(trains) for part in parts)
    return _backends.choose(q, k, v, request).passes(q, k, v, request)


def _with_cached_weights(call: Call, tensors: Any, linears: Sequence[Any], first: bool) -> Any:
    """Each module keeps its own, as it does when it runs alone."""
    caches = [module._weight_cache(call.plan.setting, first) for module in linears]
    if caches[0] is None:
        return apply_eagerly(call, *tensors)
    call.weight_cache = weights = [w for cache in caches for w in cache] if all(caches) else []
    y, rest = apply_eagerly(call, *tensors), iter(weights)
    for module, cache in zip(linears, caches):
        cache[:] = itertools.islice(rest, module._GEMMS)
    return y
