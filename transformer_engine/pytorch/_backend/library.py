"""The op table as `torch.library` ops, for compiled code. Eager code skips the dispatcher."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from ...common._op_table import ALL_OPS, Op, Tensor, one_by_one
from .dispatch import ops_on

LIBRARY = torch.library.Library("transformer_engine", "FRAGMENT")


def register(name: str, parameters: str, function: Callable[..., None]) -> Any:
    """Define an op that writes to its operands and returns nothing."""
    LIBRARY.define(f"{name}({parameters}) -> ()")
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    LIBRARY.impl(name, lambda *operands: None, "Meta")
    return getattr(torch.ops.transformer_engine, name).default


def _parameters(op: Op) -> str:
    parts = []
    for i, operand in enumerate(op.operands):
        if isinstance(operand, Tensor):
            kind = "Tensor" if operand.access == "read" else f"Tensor(a{i}!)"
            kind += "?" * operand.optional
        else:
            kind = "int" if issubclass(operand.type, int) else "float"
            kind = "bool" if operand.type is bool else kind
        parts.append(f"{kind} {operand.name}")
    return ", ".join(parts)


def _aligned(spec: Any, x: Any) -> Any:
    """As eager code aligns a pass's input, whose address a trace does not know."""
    matrix = isinstance(x, torch.Tensor) and x.ndim > 1 and spec.access == "read"
    return x.clone() if matrix and x.data_ptr() & 15 and not spec.strided else x


def _run(op: Op, *operands: Any) -> None:
    function = getattr(ops_on(operands[0].device), op.name)
    operands = (*map(_aligned, op.operands[:2], operands), *operands[2:])
    function(*([v] if op.batched and isinstance(v, torch.Tensor) else v for v in operands))


def _traced(op: Op) -> Any:
    """A batch becomes one call for each item: a schema has no optional lists to write to."""
    overload = register(op.name, _parameters(op), functools.partial(_run, op))
    return functools.partial(one_by_one, overload) if op.batched else overload


ops = types.ModuleType(f"{__name__}.ops")
vars(ops).update({name: _traced(op) for name, op in ALL_OPS.items()})
