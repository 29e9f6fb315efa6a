"""The autograd function that runs a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling, is_dynamo_compiling

from .._backend.memory import PLAIN_TYPES, Empty, allocator
from .._tracing import never_compile
from .dense import Dense, MainGrads
from .grouped import GroupedDense
from .matmul import _allows_tf32
from .operand import Operand
from .plan import Plan
from .postponed import Postponed
from .rounded import RoundedDense
from .run import NO_SLOTS, Run
from .stage import as_dtype, as_input

Slots = tuple[Sequence[Any], Sequence[Any]]  # scales and amaxes

_SPECIAL = (GroupedDense, RoundedDense)


class Tracker(Protocol):
    """A call's link to delayed scaling."""

    def forward_slots(self, x: Tensor) -> Slots: ...
    def after_forward(self, y: Tensor) -> None: ...
    def backward_slots(self, dy: Tensor) -> Slots: ...
    def after_backward(self, grads: Sequence[Any]) -> None: ...


@dataclass(slots=True)
class Call:
    """Everything about a call but its tensors. It is one argument, since `apply` pays for each."""

    plan: Plan
    ops: Any
    tracker: Tracker | None = None
    weight_cache: list[Operand] | None = None  # FP8 weights to use; if empty, to fill
    main_grads: MainGrads | None = None
    postponed: Postponed | None = None
    passes: Any = None


def _prepared_weights(run: Run, plan: Plan, tensors: Sequence[Any]) -> list[Operand]:
    """Ordinary weights of ordinary layers are cast in one launch."""
    weights = []
    for step in plan.gemms:
        weight = tensors[step.parameters.start]
        if type(weight) not in PLAIN_TYPES or isinstance(step.stage, _SPECIAL):
            each: Any = plan.gemms
            return [s.stage.prepared_weights(run, s, tensors[s.parameters]) for s in each]
        weights.append(as_dtype(weight, weight.dtype if step.own.fp8 else plan.setting.dtype))
    if len(weights) == 1:
        return [run.convert(weights[0], step.own.weight)]
    return run.convert_many(weights, [step.own.weight for step in plan.gemms])


def _forward_pass(
    tensors: list[Any], ops: Any, empty: Empty, call: Call, slots: Slots
) -> tuple[list[Tensor], list[Any]]:
    """The outputs, and what the backward pass needs."""
    plan, cache = call.plan, call.weight_cache
    run = Run(ops, empty, plan.workspace_bytes, slots)
    run.passes, run.ready = call.passes, plan.ready
    first = plan.steps[0]
    alone = len(plan.gemms) == 1 and type(first.stage) is Dense and first.own.fp8
    if alone and cache is None and type(tensors[1]) in PLAIN_TYPES:  # one launch can cast both
        both = [as_dtype(tensors[1], tensors[1].dtype), tensors[0]]
        *run.weights, value = run.convert_many(both, [first.own.weight, first.x])
    else:
        if plan.gemms:
            run.weights = cache or _prepared_weights(run, plan, tensors)
        if cache is not None:
            cache[:] = run.weights
        value = run.convert(tensors[0], first.x)
    saved: list[Any] = []
    for step in plan.steps:
        value, kept = step.stage.forward(run, step, value, tensors[step.parameters])
        if step.differentiated:
            saved += kept
    return [value.plain, *run.extras], saved


def _backward_pass(
    saved: list[Any], ops: Any, empty: Empty, call: Call, slots: Slots, extras: Sequence[Any]
) -> list[Any]:
    """The gradients of the chain's tensors. `saved` starts with that of its output."""
    plan, last = call.plan, call.plan.steps[-1]
    run = Run(ops, empty, plan.workspace_bytes, slots)
    run.main_grads, run.extras, run.passes = call.main_grads, list(extras), call.passes
    if call.postponed is not None:
        run.postponed = call.postponed.begin()

    result: list[Any] = [None] * last.parameters.stop
    value = run.convert(saved[0], last.dy)
    for step in plan.backward_steps:
        value, result[step.parameters] = step.stage.backward(run, step, value, saved)
    if plan.steps[0].needs_dx:
        result[0] = value.plain
    return result


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Any, *others: Any) -> Tensor | tuple[Tensor, ...]:
        plan, tracker, cache = call.plan, call.tracker, call.weight_cache
        slots = NO_SLOTS if tracker is None else tracker.forward_slots(x)
        dtype = plan.setting.dtype
        if plan.tapes is None or cache == [] or is_compiling():
            given = [as_input(x, dtype), *others]
            outputs, saved = _forward_pass(given, call.ops, allocator(given[0]), call, slots)
        else:
            given = [x, *others, *slots[0], *slots[1]]
            for w in cache or ():
                given += (w.plain, w.data, w.scale_inv, w.data_t, w.scale_inv_t)
            rest = dtype is torch.float32 and _allows_tf32(), call.passes
            if (result := plan.tapes[0].again(given, call.ops, rest, plan.ready)) is None:
                given[0] = as_input(x, dtype)
                result = plan.tapes[0].run(_forward_pass, given, call.ops, rest, call, slots)
            outputs, saved = result
        call.weight_cache = None  # the graph must not keep them alive
        if tracker is not None:
            tracker.after_forward(outputs[0])
        ctx.save_for_backward(*saved)
        ctx.call = call
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # The wrapper makes a second derivative an error, but costs time that most calls can save.
        run = _backward_once if torch.is_grad_enabled() else _backward
        if is_dynamo_compiling():  # it has met a backward pass whose forward pass was eager
            run = torch.compiler.disable(run)
        return run(ctx, *grads)


def _backward(ctx: Any, grad: Any, *extras: Any) -> tuple[Tensor | None, ...]:
    call, saved = ctx.call, ctx.saved_tensors  # which may recompute, and so comes first
    plan, tracker, dtype = call.plan, call.tracker, call.plan.setting.dtype
    if call.main_grads is not None:
        call.main_grads.check(plan.gemms)
    slots = NO_SLOTS if tracker is None else tracker.backward_slots(grad)
    compiling = is_compiling()
    plain = call.main_grads is None and call.postponed is None and not compiling
    tapes = plan.tapes[1] if plain and plan.tapes is not None else None
    given = [grad, *extras, *(() if tapes is None else (*slots[0], *slots[1])), *saved]
    del saved
    if not compiling:  # unless the graph is retained, each then goes after its last use
        ctx.maybe_clear_saved_tensors()
    if tapes is None:
        given[0] = as_input(grad, dtype)
        result = _backward_pass(given, call.ops, allocator(given[0]), call, slots, extras)
    else:
        rest = dtype is torch.float32 and _allows_tf32(), call.passes
        if (result := tapes.again(given, call.ops, rest, False)) is None:
            given[0] = as_input(grad, dtype)
            result = tapes.run(_backward_pass, given, call.ops, rest, call, slots, extras)
    if tracker is not None:
        tracker.after_backward(result)
    return None, *result


def _backward_once(ctx: Any, *grads: Any) -> Any:
    """The wrapper acts only if it sees a tensor that needs a gradient, but ours depend on the saved
    tensors too."""
    wrapped = once_differentiable(lambda ctx, _: _backward(ctx, *grads))
    return wrapped(ctx, torch.empty(0, device="cpu", requires_grad=True))


# Dynamo would read the saved tensors as it traces, and a checkpoint would recompute them there.
never_compile(ChainFunction.backward)

_apply_in_c = super(torch.autograd.Function, ChainFunction).apply


def apply_eagerly(*arguments: Any) -> Any:
    """`ChainFunction.apply`, less its search of the arguments for functorch's wrappers."""
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("These modules do not support torch.func transforms.")
    return _apply_in_c(*arguments)
