"""Running operations whose passes are written in Python, under one autograd node."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._scaling import region
from ..tensor import prepare_for_saving, restore_from_saved
from ._flow import Flow
from .fuser import Span


class OperationContext:
    """Carries an operation's state from its forward pass to its backward pass.

    Tensors and quantized storages go through `save_for_backward` and come back as `saved_tensors`.
    Anything else may be set as an attribute. `requires_grad` says if a backward pass may follow.
    """

    def __init__(self, requires_grad: bool = True) -> None:
        self.requires_grad = requires_grad
        self.to_save: tuple[Tensor | None, ...] | None = None
        self.saved_tensors: Any = None
        self._parameters: Sequence[Any] = ()  # its operation's, as the forward pass found them

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.to_save = tensors


class _Record(NamedTuple):
    span: Span
    frame: region.Frame
    contexts: list[OperationContext]


def run_span(
    span: Span, flow: Flow, extra_inputs: list[list[Tensor]], options: list[dict[str, Any]]
) -> None:
    x, thread = flow.value(), region.local.thread
    # A recomputation finds the autocast of its first pass, wherever that was entered.
    outer, thread.frame = thread.frame, span.ops[0]._memory.frame()
    try:
        _run_forward(span, x, flow, extra_inputs, options)
    finally:
        thread.frame = outer


def _follow_recipe(ops: Iterable[Any], frame: region.Frame) -> None:
    policy = frame.policy if frame.enabled else None
    for op in ops:
        if op._memory.policy is not policy:
            op.reset_recipe_state(recipe=None if policy is None else frame.recipe)
            op._memory.policy = policy


def _run_forward(
    span: Span, x: Any, flow: Flow, extra_inputs: list[list[Tensor]], options: list[dict[str, Any]]
) -> None:
    frame, contexts = region.local.thread.frame, []
    _follow_recipe(span.ops, frame)
    for op in span.ops:
        if not op._has_run:
            op.pre_first_fuser_forward()
            op._has_run = True
    parameters = [op._differentiated() for op in span.ops]
    needed = False
    for op, own, extras in zip(span.ops, parameters, extra_inputs):
        needed = needed or any(getattr(t, "requires_grad", False) for t in (x, *own, *extras))
        contexts.append(OperationContext(needed and torch.is_grad_enabled()))
        contexts[-1]._parameters = own
        op.pre_fuser_forward(requires_grad=contexts[-1].requires_grad)
    if contexts[-1].requires_grad and frame.region is not None:
        frame.region.trains = True  # layers that a pass calls are under no_grad, but no evaluation

    # Ahead of the node, since a layer that runs inside one takes it for a reentrant checkpoint.
    y, extra_outputs = x, []
    with torch.no_grad():
        for op, at in span.forward:
            y, more = op.fuser_forward(
                contexts[at],
                y,
                basic_op_extra_inputs=extra_inputs[at],
                prev_op_grad_output_quantizer=None,
                next_op_input_quantizer=None,
                basic_op_kwargs=options[at],
            )
            if not isinstance(y, Tensor):
                name = type(op).__name__
                raise TypeError(f"{name} returned a {type(y).__name__}, expected a tensor.")
            counts = [basic.num_extra_outputs for basic in span.ops[at]]
            extra_outputs += _flat(_counted(op, "extra outputs", more, counts))

    record = _Record(span, frame, contexts)
    inputs = (x, *_flat(parameters), *_flat(extra_inputs))
    y, *extra_outputs = _Node.apply(record, [y, *extra_outputs], *inputs)
    flow.set(y)
    flow.extra_outputs += extra_outputs


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def _counted(op: Any, what: str, found: Iterable[Any], counts: list[int]) -> list[list[Any]]:
    """A list for each basic operation, of the right length. None stands for a list of them."""
    found = [each if each is None else list(each) for each in found]
    lengths = [len(each or ()) for each in found]
    if len(found) != len(counts) or any(
        each is not None and len(each) != count for each, count in zip(found, counts)
    ):
        raise RuntimeError(
            f"{type(op).__name__} returned {lengths} {what} for its basic operations, "
            f"expected {counts}."
        )
    return [each or [None] * count for each, count in zip(found, counts)]


def _split(values: Sequence[Any], counts: Iterable[int]) -> list[tuple[Any, ...]]:
    rest = iter(values)
    return [tuple(itertools.islice(rest, count)) for count in counts]


def _twin(shell: Any) -> Any:
    """A shallow copy that reads no data."""
    if shell is None:
        return None
    twin = object.__new__(type(shell))
    vars(twin).update(vars(shell))
    return twin


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: _Record, outputs: list[Any], *inputs: Any) -> tuple[Any, ...]:
        saved = [context.to_save or () for context in record.contexts]
        tensors, ctx.shells = prepare_for_saving(*_flat(saved))
        for context in record.contexts:
            context.to_save = None
        pairs = zip(record.span.ops, record.contexts)
        # Saved only so that autograd notices a change to them.
        watched = [context._parameters for op, context in pairs if op._rereads_parameters]
        ctx.save_for_backward(*tensors, *_flat(watched))
        ctx.record, ctx.saved_counts = record, [len(each) for each in saved]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Any, *extra_dys: Tensor) -> tuple[Any, ...]:
        span, frame, contexts = ctx.record
        parameter_counts = [len(context._parameters) for context in contexts]
        _follow_recipe(span.ops, frame)
        # The shells stay empty, or they would hold the data for as long as the graph lives.
        restored = restore_from_saved(list(map(_twin, ctx.shells)), ctx.saved_tensors)
        for context, saved in zip(contexts, _split(restored, ctx.saved_counts)):
            context.saved_tensors = saved
        given = _split(extra_dys, [op.num_extra_outputs for op in span.ops])
        extra_counts = [op.num_extra_inputs for op in span.ops]
        grads, extra_grads = ([[None] * n for n in ns] for ns in (parameter_counts, extra_counts))
        for op, at in reversed(span.backward):
            if not contexts[at][-1].requires_grad:
                dy = None
                break
            dy, own, extra = op.fuser_backward(
                contexts[at], dy, basic_op_grad_extra_outputs=given[at]
            )
            grads[at] = _counted(op, "gradients of parameters", own, parameter_counts[at])
            extra_grads[at] = _counted(op, "gradients of extra inputs", extra, extra_counts[at])
        for context in contexts:
            context.saved_tensors = None
        return None, None, dy, *_flat(grads), *_flat(extra_grads)
