"""Self-attention with its projections, and a layer's MLP too, as one chain.

That is one autograd node and one tape each way, which saves a third of the host's time.
Joined and apart, a call saves different tensors, so a recomputation does as its first pass did.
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

from .._backend.device import compute_dtype
from .._backend.memory import PLAIN_TYPES
from .._checks import check_tensor
from .._core.dense import Dense, numbered
from .._core.function import Call, apply_eagerly
from .._core.norm import Norm
from .._core.plan import Chain, chain_of
from .._scaling import region, replay
from .._scaling.start import start
from .._tracing import never_compile
from ..module import LayerNormLinear, LayerNormMLP, Linear
from ..module._base import is_watched
from ..module._parallel import with_bias
from . import _backends, _decoding
from ._cached_call import CachedCall, Options
from ._request import make_request
from ._rotation import Packing
from ._stage import Choices, Chosen, SelfAttention
from .dot_product_attention import DotProductAttention

_NORM = ("layer_norm_weight", "layer_norm_bias")
_VALUES = {type(None), bool, int, float, str, tuple, Packing}

OWN_FORWARDS: set[Any] = {
    kind.forward for kind in (Linear, LayerNormLinear, LayerNormMLP, DotProductAttention)
}

# The attributes that `_choose` depends on.
_BAND = ("attn_mask_type", "window_size", "bottom_right_diagonal", "softcap")
_OF_ATTENTION = operator.attrgetter(*_BAND, "qkv_format", "hidden_size", "_packing")
_OF_CORE = operator.attrgetter(
    *_BAND, "softmax_scale", "softmax_type", "return_max_logit", "attention_type", "_heads"
)

_MOST_CHOICES = 8
_of_modules: weakref.WeakKeyDictionary[Any, Choices] = weakref.WeakKeyDictionary()


def run(
    attention: Any, x: Tensor, table: Any, options: Options, first: bool | None, cache: Any,
    mlp: Any = None,
) -> Any:  # fmt: skip
    """What `attention` gives, or with `mlp` what their layer does. None if they must run apart."""
    if options["attention_mask"] is not None or not _VALUES.issuperset(map(type, options.values())):
        return None
    if type(x) not in PLAIN_TYPES or x.is_meta or not (table is None or type(table) in PLAIN_TYPES):
        return None
    if not (linears := _linears(attention, mlp)):
        return None
    check_tensor("hidden_states", x)
    core = attention._modules["core_attention"]
    if cache is not None and not _decoding.can_join(cache, core, x):
        return None
    qkv, proj, frame = linears[0], linears[1], region.local.thread.frame
    if earlier := region.in_backward() and qkv._scaler.log.find(peek=True):
        if earlier.modules != len(linears):
            return None
        frame = replay.frame_to_follow(frame, earlier)
    elif must_call(core, *linears, *([attention] if mlp else ())):
        return None
    if frame.policy is not None and (frame.policy.fp8_attention or not frame.policy.is_uniform):
        return None
    layout = (attention._packing, attention.qkv_format == "bshd", attention.rotary_pos_interleaved)
    late_bias = mlp is not None and proj.use_bias and proj.return_bias
    block = mlp._biased_block_chain if late_bias else mlp and mlp._block_chain
    stage = SelfAttention if cache is None else _decoding.CachedAttention
    if (chain := _chain_for(qkv._chain, stage, layout, proj._chain, block)) is None:
        return None

    norm = qkv._named(_NORM) if attention.input_layernorm else []
    tensors = [x, *norm, *qkv._weight_and_bias()]
    dtype = compute_dtype(x)[0]
    trains = torch.is_grad_enabled() and (
        x.requires_grad or any(t is not None and t.requires_grad for t in tensors)
    )
    if (chosen := _chosen(attention, x, dtype, table, options, trains, cache)) is None:
        return None
    tensors += table, *chosen.tensors
    if cache is not None:
        tensors += cache.cache_manager.cache[core.layer_number]
    tensors += proj._weight_and_bias()
    if late_bias:
        tensors.append(proj._joined(proj.bias_names).to(dtype))
    if mlp is not None:
        tensors += mlp._block_tensors()

    if (
        first is not None
        and not first
        and frame.enabled
        and not earlier
        and _caches_differ(linears)
    ):
        return None
    call = start(linears, chain, tensors, first is not None)
    call.passes = chosen.passes
    if cache is not None:
        cache._writers[core.layer_number] = id(core)
    caches = [] if first is None else [m._weight_cache(call.plan.setting, first) for m in linears]
    if call.plan.setting.caches_weights:
        y = _with_cached_weights(call, tensors, linears, caches)
    else:
        y = apply_eagerly(call, *tensors)
    return with_bias(y, proj._joined(proj.bias_names)) if mlp is None and proj.return_bias else y


def _linears(attention: Any, mlp: Any) -> Sequence[Any]:
    """The modules with GEMMs, unless a part does what no stage can."""
    if attention.attention_type != "self" or attention.tp_size > 1 or attention.q_norm is not None:
        return ()
    parts, normed = attention._modules, attention.input_layernorm
    qkv = parts.get("layernorm_qkv" if normed else "qkv")
    core, proj = parts.get("core_attention"), parts.get("proj")
    kinds = (LayerNormLinear if normed else Linear, DotProductAttention, Linear)
    if (type(qkv), type(core), type(proj)) != kinds or (core.training and core.attention_dropout):
        return ()
    if core._context is not None or core.softmax_offset is not None or qkv.return_bias:
        return ()
    linears = (qkv, proj) if mlp is None else (qkv, proj, mlp)
    for module in linears:  # a backward pass for some weights would write the others' main_grad
        if module._backlog or module.fuse_wgrad_accumulation or module.tp_size > 1:
            return ()
    return linears


def must_call(*parts: Any) -> bool:
    """Whether a hook, a patch or a compiled form of one of them would be missed."""
    for part in parts:
        if type(part).forward not in OWN_FORWARDS:
            return True
    return is_watched(*parts)


@functools.lru_cache(maxsize=256)
def _chain_for(
    qkv: Chain, stage: type[SelfAttention], layout: tuple[Any, ...], proj: Chain, mlp: Chain | None
) -> Chain | None:
    if {type(each) for each in qkv.stages + proj.stages} - {Norm, Dense}:
        return None
    stages: list[Any] = [*qkv.stages, stage(*layout), *proj.stages]
    if mlp is not None:
        if not isinstance(stages[0], Norm):
            return None
        stages[0] = replace(stages[0], shares_input=True)
        stages += [replace(s, adds_skip=True) if isinstance(s, Norm) else s for s in mlp.stages]
    return chain_of(qkv.width, *numbered(stages))


def _chosen(
    attention: Any, x: Tensor, dtype: torch.dtype, table: Any, options: Options, trains: bool,
    cache: Any,
) -> Chosen | None:  # fmt: skip
    values = *options.values(), *_OF_ATTENTION(attention)
    values += _OF_CORE(attention._modules["core_attention"])
    kind: Any = (x.shape, x.device, dtype, trains, values, _backends.circumstances())
    if table is not None:
        check_tensor("rotary_pos_emb", table)
        kind += (table.shape, table.device, table.requires_grad and torch.is_grad_enabled())
    if cache is None:
        choices = _of_modules.get(attention) or _of_modules.setdefault(attention, [])
    else:
        choices = _decoding.choices_in(cache)
    for known, chosen in choices:
        if known == kind:
            return chosen
    if not _VALUES.issuperset(map(type, values)):  # a list could change unseen
        return None
    with _disable_current_modes():  # selective checkpointing counts the ops that it sees
        chosen = _choose(attention, x, dtype, table, dict(options), trains, cache)
    choices[:] = [(kind, chosen), *choices][:_MOST_CHOICES]
    return chosen


def _choose(
    attention: Any, x: Tensor, dtype: torch.dtype, table: Any, options: Options, trains: bool,
    cache: Any,
) -> Chosen | None:  # fmt: skip
    """Check the call as the modules would, and ask the back ends about stand-ins for q, k and v."""
    attention._prepare(x, None, table, cache, options)
    core, extent, packing = attention.core_attention, attention._extent(x, None), attention._packing
    heads = tuple((packing.groups * count, packing.head_size) for count in packing.heads)
    if core._heads != heads or core.attention_type != "self" or core.softmax_type != "vanilla":
        return None
    if core.return_max_logit or options["core_attention_bias_type"] != "no_bias":
        return None
    options |= {name: getattr(core, name) for name in _BAND if options[name] is None}
    call = None if cache is None else CachedCall(cache, core, extent, dtype, options)
    request = make_request(extent, **options) if call is None else call.request
    core._complete(request, extent)
    if table is None:
        width = packing.groups * sum(packing.heads) * packing.head_size
        parts = packing.split(x.new_empty((*x.shape[:2], width), dtype=dtype))
    else:
        parts = [x.new_empty((*x.shape[:2], *own), dtype=dtype) for own in heads]
    q, k, v = (part.detach().requires_grad_(trains) for part in parts)
    if call is not None:
        return _decoding.choose(call, q)
    passes = _backends.choose(q, k, v, request).passes(q, k, v, request)
    return None if passes is None else Chosen(passes)


def _caches_differ(linears: Sequence[Any]) -> bool:
    """A chain either uses the FP8 weights of all its modules, or makes them all."""
    kept = (module._cached_weights for module in linears)
    return len({key if weights else None for key, weights in kept}) > 1


def _with_cached_weights(call: Call, tensors: Any, linears: Sequence[Any], caches: Any) -> Any:
    """Each module keeps its own, as it does when it runs alone."""
    call.weight_cache = weights = [w for cache in caches for w in cache] if all(caches) else []
    try:
        return apply_eagerly(call, *tensors)
    finally:  # a checkpoint ends its recomputation with an exception
        rest = iter(weights)
        for module, cache in zip(linears, caches):
            own = list(itertools.islice(rest, module._GEMMS))
            cache[:] = cache or own


never_compile(run)  # where Dynamo has given up on a module's own frame
