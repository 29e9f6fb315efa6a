"""Fusions that users register, and what they make of a list of basic operations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

__all__ = [
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]

Fusion = Callable[..., Sequence[Any]]
Pass = list[tuple[Any, slice]]  # operations, each with the basic ones that it stands for

_MOST_KEPT = 16

registered: list[tuple[str, Fusion]] = []


def _register(kind: str, function: Fusion, prepend: bool) -> None:
    if not callable(function):
        raise TypeError(f"op_fusion_func is {function!r}, expected a function.")
    registered.insert(0 if prepend else len(registered), (kind, function))


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Let `op_fusion_func(ops, recipe=...)` replace neighbours in a list of operations with a
    `FusedOperation` that has both passes. It returns the new list. `recipe` is None without FP8.

    These fusions come before those of one pass. Within a kind they run in the order in which they
    were registered, or first with `prepend`.
    """
    _register("both", op_fusion_func, prepend)


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """As `register_forward_backward_fusion`, for the forward pass alone. The fused operation must
    leave in each context what its basic operation would."""
    _register("forward", op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """As `register_forward_backward_fusion`, for the backward pass alone. The fused operation finds
    in each context what its basic operation left."""
    _register("backward", op_fusion_func, prepend)


class Span(NamedTuple):
    """Basic operations between two places that no fusion of either pass reaches across."""

    ops: Sequence[Any]
    forward: Pass
    backward: Pass

    @property
    def is_unfused(self) -> bool:
        """Whether its operations may just run in turn, and so fuse as the built-in ones do."""
        return all(not op.is_fused_op or op._is_built_in for op, _ in self.forward + self.backward)


def span_of(op: Any) -> Span:
    alone = [(op, slice(0, 1))]
    return Span((op,), alone, alone)


def spans_of(ops: tuple[Any, ...], frame: Any, kept: dict[Any, list[Span]]) -> list[Span]:
    """The fusions are asked once for each recipe."""
    key = (ops, frame.policy if frame.enabled else None, tuple(id(f) for _, f in registered))
    if key not in kept:
        if len(kept) == _MOST_KEPT:
            kept.clear()
        kept[key] = _new_spans(ops, frame.recipe if frame.enabled else None)
    return kept[key]


def _new_spans(ops: tuple[Any, ...], recipe: Any) -> list[Span]:
    joint = _fused("both", ops, recipe)
    passes = [_placed(_fused(kind, joint, recipe)) for kind in ("forward", "backward")]
    cuts = sorted({0} | set.intersection(*({at.stop for _, at in each} for each in passes)))
    return [
        Span(
            ops[start:stop],
            *(_placed([op for op, at in each if start <= at.start < stop]) for each in passes),
        )
        for start, stop in itertools.pairwise(cuts)
    ]


def _basic(ops: Sequence[Any]) -> list[Any]:
    return [
        part
        for op in ops
        for part in (_basic(op.basic_ops) if getattr(op, "is_fused_op", False) else [op])
    ]


def _placed(ops: Sequence[Any]) -> Pass:
    ends = itertools.accumulate((len(_basic([op])) for op in ops), initial=0)
    return [(op, slice(*pair)) for op, pair in zip(ops, itertools.pairwise(ends))]


def _fused(kind: str, ops: Sequence[Any], recipe: Any) -> Sequence[Any]:
    basic = _basic(ops)
    for function in [function for its_kind, function in registered if its_kind == kind]:
        ops = function(list(ops), recipe=recipe)
        if not isinstance(ops, (list, tuple)) or _basic(ops) != basic:
            raise RuntimeError(
                f"The fusion {getattr(function, '__name__', function)} returned {ops!r}, expected "
                f"a list that stands for the same operations in the same order: {basic!r}."
            )
    return ops
