"""Running a list of operations and ordinary modules."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..module._base import is_watched
from . import _channels, fuser
from ._custom import run_span
from ._flow import Flow

Options = dict[str, Any]
# A module, its keyword arguments, and whether it is a basic operation that may be fused.
Item = tuple[Any, Options, bool]


def _is_operation(module: Any) -> bool:
    return hasattr(type(module), "is_fused_op")


def items_of(
    modules: Iterable[Any], options: Sequence[Options] | None, opened: list[Any]
) -> list[Item]:
    """Fused operations give way to their parts. `options` go with `modules`. The operations that
    will not be called join `opened`, to be prepared when they run."""
    items: list[Item] = []
    for index, module in enumerate(modules):
        own = options[index] if options else {}
        if not _is_operation(module) or module._has_own_forward or is_watched(module):
            items.append((module, own, False))
            continue
        opened.append(module)
        if module.is_fused_op:
            items.extend(items_of(module._parts(), None, opened))
        else:
            items.append((module, own, True))
    return items


def run(
    owner: Any, items: list[Item], opened: list[Any], x: Any, extra_inputs: Sequence[Tensor]
) -> Any:
    """The output; in a tuple with the extra outputs, if there are any."""
    expected, routed = 0, False
    for module, _, fusible in items:
        if fusible or _is_operation(module):
            expected += module.num_extra_inputs
            routed = routed or (module._channels is not None and module is not owner)
    if routed:
        expected -= _channels.count_checked([op for op, _, _ in items if _is_operation(op)])
    if len(extra_inputs) != expected:
        raise ValueError(
            f"{type(owner).__name__} got {len(extra_inputs)} extra inputs, expected {expected}."
        )
    if torch.compiler.is_compiling() and not _is_traceable(items, x):
        from . import _compiled

        return _compiled.run_outside_graph(owner, items, opened, x, extra_inputs, routed)
    return run_items(owner, items, opened, x, extra_inputs, routed)


def _is_traceable(items: list[Item], x: Any) -> bool:
    traceable = not fuser.registered
    for op, options, fusible in items:
        if fusible:  # a built-in operation's options are buffers, which a graph would copy
            traceable = traceable and op._is_built_in and not options
            traceable = traceable and op._is_traceable() and not op._waiting(x)
    return traceable


def run_items(
    owner: Any, items: list[Item], opened: list[Any], x: Any, given: Sequence[Tensor], routed: bool
) -> Any:
    for op in opened:
        op._prepare(x)
    flow, extras = Flow(x), list(given)
    if fuser.registered or routed:
        _run_spans(owner, items, flow, _channels.Router(extras, routed))
    else:
        for item in items:
            _run_item(item, flow, extras)
    y = flow.value()
    return (y, *flow.extra_outputs) if flow.extra_outputs else y


def _taken(extras: list[Tensor], op: Any) -> list[Tensor]:
    return [extras.pop(0) for _ in range(op.num_extra_inputs)]


def _run_item(item: Item, flow: Flow, extras: list[Tensor]) -> None:
    module, options, fusible = item
    if fusible and module._is_built_in:
        if options:
            module._refuse(options)
            module._extend(flow, *_taken(extras, module), **options)
        else:
            module._extend(flow, *(_taken(extras, module) if extras else ()))
    elif fusible:
        run_span(fuser.span_of(module), flow, [_taken(extras, module)], [options])
    elif _is_operation(module):
        result = module(flow.value(), *_taken(extras, module), **options)
        y, *more = result if isinstance(result, tuple) else (result,)
        flow.set(y)
        flow.extra_outputs.extend(more)
    else:
        flow.set(module(flow.value()))


def _run_spans(owner: Any, items: list[Item], flow: Flow, router: _channels.Router) -> None:
    for span, own in _spans(owner, items):
        if span is None or span.is_unfused or router.connects(span.ops):
            for item in own:
                ops = [item[0]] if _is_operation(item[0]) else []
                _run_item(item, flow, router.inputs_of(item[0]) if ops else [])
                router.collect(ops, flow.extra_outputs)
        else:
            inputs = [router.inputs_of(op) for op in span.ops]
            run_span(span, flow, inputs, [options for _, options, _ in own])
            router.collect(span.ops, flow.extra_outputs)


def _spans(owner: Any, items: list[Item]) -> Iterator[tuple[fuser.Span | None, list[Item]]]:
    if not fuser.registered:
        yield None, items
        return
    frame = owner._memory.frame()
    for fusible, group in itertools.groupby(items, lambda item: item[2]):
        rest = list(group)
        if not fusible:
            yield None, rest
            continue
        for span in fuser.spans_of(tuple(item[0] for item in rest), frame, owner._memory.spans):
            yield span, rest[: len(span.ops)]
            del rest[: len(span.ops)]
