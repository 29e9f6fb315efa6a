"""Running a chain under `torch.compile`. Imported only while the compiler traces.

Dynamo sees one opaque call. AOTAutograd traces through it: the same plan and stages as in eager
mode, over `torch.library` ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common import _policy
from .._backend import library
from .._backend.device import compute_dtype
from .._core import plan
from .._core.function import Call, ChainFunction
from .._scaling import custom, in_graph, region
from .._tracing import assume_constant
from . import _compiled_main_grad
from ._base import GemmModule


class _NoBackward:
    """A context that keeps nothing."""

    def save_for_backward(self, *tensors: Any) -> None:
        pass


@torch.compiler.allow_in_graph
def apply_chain(
    chain_key: str,
    policy_key: str | None,
    enabled: bool,
    dtypes: tuple[torch.dtype, bool],
    tensors: Sequence[Tensor | None],
    delayed: Sequence[Any] = (),
    fused: Sequence[Any] = (),
) -> Any:
    policy = None if policy_key is None else _policy.BY_KEY[policy_key]
    chosen = plan.BY_KEY[chain_key].new_plan(plan.Mode(policy, enabled, False, *dtypes), tensors)
    call = Call(chosen, library.ops)
    if delayed:
        handle, order, *rest = delayed
        rest = [policy_key, enabled, *rest, torch.is_grad_enabled()]
        call.tracker = in_graph.TracedTracker(handle, chosen.gemms, rest, order)
    if fused:
        return _compiled_main_grad.apply(call, tensors, *fused)
    if not torch.is_grad_enabled():  # where an autograd function would pass for a checkpoint
        return ChainFunction.forward(_NoBackward(), call, *tensors)
    return ChainFunction.apply(call, *tensors)


def _delay_of(policy_key: str) -> tuple[bool, bool]:
    """Whether its scaling is delayed, and whether ranks share their amaxes."""
    history = _policy.BY_KEY[policy_key].history
    return history is not None, history is not None and history.reduce


assume_constant(_delay_of)


def run(
    module: GemmModule,
    chain: plan.Chain,
    tensors: Sequence[Any],
    first: bool | None = None,
    edges: Any = None,
) -> Any:
    frame, key = region.frame_for_graph(), None
    if frame.policy is not None:
        key = frame.policy.key
        if frame.policy.factory is not None:
            key = custom.resolved_key(key, *module._roles())
    if _needs_python(module, frame, edges) or key == "":
        return _run_eagerly(module, chain, tensors, first, edges)
    if first and module._cached_weights[0] is not None:
        module._cached_weights = (None, None)

    delayed: tuple[Any, ...] = ()
    is_delayed, shares = (False, False) if key is None else _delay_of(key)
    if is_delayed:
        order = in_graph.ORDER if frame.in_graph else None
        group = (shares and (frame.group or frame.offered_group)) or ("", 1)
        delayed = (module._scaler.handle, order, frame.calibrating, *group, module.training)
    fused: tuple[Any, ...] = ()
    if module.fuse_wgrad_accumulation and torch.is_grad_enabled() and any(_trained(module)):
        marks = [t is not None and hasattr(t, "grad_added_to_main_grad") for t in tensors]
        fused = (_compiled_main_grad.SINK, first is not True, marks)
    dtypes = compute_dtype(tensors[0])
    return apply_chain(chain.key, key, frame.enabled, dtypes, tensors, delayed, fused)


def _trained(module: GemmModule) -> list[bool]:
    return [p.requires_grad for p in module._parameters.values() if p is not None and p.ndim == 2]


def _needs_python(module: GemmModule, frame: region.Frame, edges: Any) -> bool:
    """A graph cannot leave work for later, hold quantized tensors, or go through experts one by
    one. Nor can an op take a list of `main_grad`s with gaps."""
    if module._backlog is not None or module._weight_format is not None:
        return True
    if frame.enabled and edges is not None:
        return True
    if module._roles()[0] == "linear":
        return False
    one_by_one = frame.policy is not None and bool(frame.policy.roundings)
    return one_by_one or (module.fuse_wgrad_accumulation and len(set(_trained(module))) > 1)


_run_eagerly = torch.compiler.disable(GemmModule._run_eagerly)
run_outside_graph = run
