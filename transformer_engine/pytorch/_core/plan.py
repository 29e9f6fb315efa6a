"""A chain of stages, and its plan for one kind of call.

Planning checks every tensor and settles which forms each stage hands to the next. A later call
of the same kind only looks its plan up.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._policy import Policy
from .._backend.device import arch_of
from .._backend.guards import guard_for
from .._backend.memory import PLAIN_TYPES
from .._checks import check_tensor
from .dense import Dense
from .stage import Setting, Stage, Step
from .tape import Tapes
from .variants import variant

_MOST_PLANS = 64

BY_KEY: weakref.WeakValueDictionary[str, Chain] = weakref.WeakValueDictionary()


class Plan(NamedTuple):
    setting: Setting
    steps: tuple[Step, ...]
    backward_steps: tuple[Step, ...]  # last first, as far as anything needs a gradient
    gemms: tuple[Step, ...]
    workspace_bytes: int
    tapes: tuple[Tapes, Tapes] | None  # forward and backward
    ready: bool = False  # kernels can read this call's parameters as they are


# Each may stand another plan in for that of an eager call, given the call's `owners`.
observers: tuple[Callable[[Plan, Sequence[Any]], Plan], ...] = ()


class Mode(NamedTuple):
    """What a module decides about a call. The rest of a Setting follows from the tensors."""

    policy: Policy | None
    enabled: bool
    caches_weights: bool
    dtype: torch.dtype
    mixed_dtypes: bool  # tensors may differ from `dtype`, and are cast to it


class _Latest(NamedTuple):
    """A chain's last call. Once two in a row are alike, `fit` knows the next by its tensors."""

    plan: Any = None
    kind: tuple[Any, ...] = ()
    present: Sequence[bool] = ()  # which of its tensors are not None
    fit: Callable[..., bool] | None = None


class Chain:
    """Stages that run under one autograd node, on inputs whose last dimension is `width`."""

    def __init__(self, width: int, stages: tuple[Stage, ...]) -> None:
        self.width, self.stages = width, stages
        self.key = repr((width, stages))  # names the chain inside a compiled graph
        # Whether each tensor's shape is checked, and so is part of a plan's key.
        self._checked = [True] + [n not in s.unchecked for s in stages for n in s.parameters(0)]
        self.forget()

    def forget(self) -> None:
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self.latest = _Latest()
        self.epoch = object()  # stands for this chain, with the plans that it makes from now on

    def __reduce__(self) -> tuple[Any, ...]:
        return chain_of, (self.width, *self.stages)

    def plan(self, mode: Mode, tensors: Sequence[Any], owners: Sequence[Any] = ()) -> Plan:
        """`tensors` are the input, then each stage's parameters. `owners` are the module of each
        GEMM, or the one that has them all."""
        plan: Plan
        plan, kind, present, fit = self.latest
        own = mode, torch.is_grad_enabled(), *map(type, tensors)
        if fit is None or own != kind or not fit(*itertools.compress(tensors, present)):
            before, plan = plan, self._looked_up(mode, tensors)
            present = [t is not None for t in tensors]
            fit = _guard_for(*itertools.compress(tensors, present)) if plan is before else None
            plan = plan._replace(ready=True) if fit else plan
            self.latest = _Latest(plan, own, present, fit)
        for observer in observers:
            plan = observer(plan, owners)
        return plan

    def _looked_up(self, mode: Mode, tensors: Sequence[Any]) -> Plan:
        # Of the input and any residual, the leading dimensions do not matter.
        shape = tensors[0].shape
        key: Any = [mode, torch.is_grad_enabled(), shape and shape[-1]]
        for t, checked in zip(tensors, self._checked):
            if t is None:
                key += (None,)
            else:
                size = checked and ((own := t.shape) == shape or own)
                key += (t.dtype, t.device, t.requires_grad, size)
        plan = self._plans.get(key := tuple(key))
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self.new_plan(mode, tensors)
        return plan

    def new_plan(self, mode: Mode, tensors: Sequence[Any]) -> Plan:
        x = tensors[0]
        check_tensor("The input", x)
        if x.ndim == 0 or x.shape[-1] != self.width:
            raise ValueError(
                f"The input has shape {list(x.shape)}, expected a last dimension of {self.width}."
            )
        arch = arch_of(x.device)
        if mode.enabled and arch.why_no_fp8 and mode.policy and mode.policy.needs_fp8:
            raise RuntimeError(arch.why_no_fp8)
        setting = Setting(
            mode.policy, mode.enabled, mode.caches_weights, mode.dtype, x.device, arch
        )

        needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
        steps, width, first = [], self.width, 1
        for stage, its_setting in (variant(stage, setting) for stage in self.stages):
            shapes = stage.parameters(width)
            own = slice(first, first + len(shapes))
            for (name, shape), tensor in zip(shapes.items(), tensors[own], strict=True):
                if name not in stage.unchecked:
                    _check_parameter(name, tensor, shape, x, mode)
            dtypes = tuple(_grad_dtype(tensor, mode.dtype) for tensor in tensors[own])
            steps.append(
                Step(stage, its_setting, own, width, any(needs[:first]), tuple(needs[own]), dtypes)
            )
            steps[-1].before = steps[-2] if len(steps) > 1 else None
            steps[-1].differentiated = any(needs[: own.stop])
            stage.plan(steps[-1])
            width, first = stage.output_width(width), own.stop
        for earlier, later in itertools.pairwise(steps):
            earlier.y, later.dx = later.x, earlier.dy

        backward = tuple(step for step in reversed(steps) if step.differentiated)
        gemms = tuple(step for step in steps if isinstance(step.stage, Dense))
        taped = all(vars(type(step.stage)).get("taped") for step in steps)
        tapes = (Tapes(), Tapes()) if taped else None
        return Plan(setting, tuple(steps), backward, gemms, arch.workspace_mib << 20, tapes)


def chain_of(width: int, *stages: Stage) -> Chain:
    """Equal layers share a chain, and so its plans and its compiled code."""
    chain = Chain(width, stages)
    return BY_KEY.setdefault(chain.key, chain)


def _guard_for(x: Tensor, *others: Tensor) -> Callable[..., bool] | None:
    """None unless the tensors are distinct, and the others are dense and plain."""
    if torch._C._len_torch_dispatch_stack() or type(x) not in PLAIN_TYPES:
        return None
    if len({*map(id, (x, *others))}) <= len(others):
        return None
    for t in others:
        if type(t) not in PLAIN_TYPES or not t.is_contiguous() or t.is_neg() or t._is_zerotensor():
            return None
    shapes: list[Any] = [list(t.shape) for t in (x, *others)]
    if shapes[0] not in shapes[1:]:  # or that is a residual
        shapes[0][:-1] = [None] * (x.ndim - 1)
    strides = [[None] * x.ndim, *(list(t.stride()) for t in others)]
    return guard_for((x, *others), shapes, strides)


def _grad_dtype(parameter: Tensor | None, dtype: torch.dtype) -> torch.dtype:
    """A float32 master weight gets its gradient unrounded."""
    return torch.float32 if parameter is not None and parameter.dtype == torch.float32 else dtype


def _check_parameter(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor, mode: Mode
) -> None:
    if tensor is None:
        return
    check_tensor(name, tensor)
    if shape[0] < 0:
        shape = tuple(x.shape)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}.")
    if tensor.device != x.device:
        raise ValueError(f"The input is on {x.device}, but {name} is on {tensor.device}.")
    if tensor.dtype != mode.dtype and not mode.mixed_dtypes:
        raise TypeError(
            f"The input has dtype {x.dtype}, but {name} has {tensor.dtype}. "
            "Cast one of them, or run under torch.autocast."
        )
