"""The start of an eager call: its plan, and its link to the scales of the modules in its chain.

Most calls are like an earlier one. Those are told by one comparison, and do what that one did.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._backend import ops_for
from .._backend.device import compute_dtype
from .._core import plan as planning
from .._core.function import Call
from .._core.plan import Chain, Mode, Plan
from . import custom, joint, region, replay
from .scaler import StateTracker
from .state import ScalingState

_OF_FRAME = operator.attrgetter("policy", "enabled", "calibrating", "group")
_OF_MODULE = operator.attrgetter("_scaler.state", "_scaler.enabled", "_scaler.calibrating")
_task, _hooks = torch._C._current_graph_task_id, replay.saved_tensor_hooks
_has_forward_mode, _autocasts = torch._C._is_fwd_grad_enabled, torch._C._is_any_autocast_enabled


class _Decided(NamedTuple):
    """For a first pass that will not be repeated. With delayed scaling, it is one that trains."""

    kind: tuple[Any, ...]
    fit: Callable[..., bool]  # the chain's guard of its tensors
    present: Sequence[bool]
    plan: Plan
    ops: Any
    states: dict[ScalingState, None]


def start(modules: Sequence[Any], chain: Chain, tensors: Sequence[Any], caches: bool) -> Call:
    """`caches`: whether FP8 weights are kept from one microbatch to the next."""
    frame, scaler = region.local.thread.frame, modules[0]._scaler
    kind = (
        before := [*map(_OF_MODULE, modules)],
        [*map(type, tensors)],
        (chain.epoch, planning.observers, caches, _OF_FRAME(frame), _task(), _hooks(False)),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), _has_forward_mode()),
        _autocasts() and compute_dtype(tensors[0]),
    )
    if scaler.decided is not None:
        known, fit, present, plan, ops, states = scaler.decided
        if kind == known and fit(*itertools.compress(tensors, present)):
            if frame.group is not None and plan.backward_steps:
                frame.region.differentiated.add(frame.group)
            if not states:
                return Call(plan, ops)
            frame.region.trains = True
            return Call(plan, ops, StateTracker(states, frame.region, True, None))

    call = _afresh(modules, chain, tensors, caches, frame)
    # What has changed a module's state cannot stand for a later call, which would have to as well.
    is_steady = call.plan.ready and before == [*map(_OF_MODULE, modules)]
    if is_steady and not (region.in_backward() or replay.may_be_repeated()):
        scaler.decided = _for_next_time(modules, chain, frame, kind, call) or scaler.decided
    return call


def _afresh(
    modules: Sequence[Any], chain: Chain, tensors: Sequence[Any], caches: bool, frame: region.Frame
) -> Call:
    x, firsts, owners = tensors[0], [], modules
    if region.in_backward():
        firsts = [module._scaler.log.find() for module in modules]
        frame = replay.frame_to_follow(frame, firsts[0])
    if len(modules) > 1:
        owners = [module for module in modules for _ in range(module._GEMMS)]
    elif frame.policy is not None and frame.policy.factory is not None:
        frame = custom.resolved(frame, modules[0]._scaler, *modules[0]._roles())
    mode = Mode(frame.policy, frame.enabled, frame.enabled and caches, *compute_dtype(x))
    plan = chain.plan(mode, tensors, owners)
    return Call(plan, ops_for(x), joint.begin(modules, frame, firsts, plan, x))


def _for_next_time(
    modules: Sequence[Any], chain: Chain, frame: region.Frame, kind: Any, call: Call
) -> _Decided | None:
    plan, _, present, fit = chain.latest
    if plan is not call.plan or fit is None:  # another thread came in between
        return None
    if planning.observers or plan.setting.policy is not frame.policy:  # as under a custom recipe
        return None
    if call.tracker is not None and not (torch.is_grad_enabled() or frame.calibrating):
        return None
    states = {} if call.tracker is None else {module._scaler.state: None for module in modules}
    return _Decided(kind, fit, present, plan, call.ops, states)
