"""The op table's checks in Python, for ops that do not pass through the binding.

The errors are those of csrc/operands.h and csrc/bindings/reader.h, less the op's name.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

import torch

from ...common._op_table import Attribute, Op, Operand, Tensor
from .._checks import FLOATS

_NAMED_DTYPES = (torch.uint8, torch.int32, torch.int64, *FLOATS)
_KINDS: dict[type, tuple[Any, str]] = {bool: (bool, "a bool"), float: (float | int, "a number")}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _name_of(dtype: torch.dtype) -> str:
    known = dtype in _NAMED_DTYPES
    return str(dtype).removeprefix("torch.") if known else "of an unsupported dtype"


def _check_type(spec: Operand, value: Any) -> None:
    if isinstance(spec, Tensor):
        kind, expected = torch.Tensor | None, "a tensor"
    else:
        kind, expected = _KINDS.get(spec.type, (int, "an int"))
    if not isinstance(value, kind):
        raise TypeError(f"{spec.name} is a {type(value).__name__}, expected {expected}")
    if isinstance(spec, Attribute) and issubclass(spec.type, IntEnum):
        last = len(spec.type) - 1
        require(0 <= value <= last, f"{spec.name} is {int(value)}, expected 0 to {last}")


def _check_dtype(spec: Tensor, dtype: torch.dtype, shared: torch.dtype) -> None:
    if spec.dtype in ("T", "float") and dtype not in FLOATS:
        expected = "float32, float16 or bfloat16"
    elif spec.dtype in ("any", "float"):
        return
    else:
        wanted = shared if spec.dtype == "T" else getattr(torch, spec.dtype)
        if dtype == wanted:
            return
        expected = _name_of(wanted)
    raise ValueError(f"{spec.name} is {_name_of(dtype)}, expected {expected}")


def _check_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_contiguous():
        return
    for i in reversed(range(tensor.dim())):
        dense = tensor.shape[i] == 1 or tensor.stride(i) == math.prod(tensor.shape[i + 1 :])
        require(dense, f"{name} is not contiguous in dimension {i}")


def _check_shape(spec: Tensor, shape: torch.Size, sizes: dict[str, int]) -> None:
    """A size that is not yet in `sizes` takes the tensor's."""
    names = spec.shape.lstrip("*").split()
    leading = len(shape) - len(names) + 1
    if leading >= 0 if spec.shape[0] == "*" else leading == 1:
        actual = (math.prod(shape[:leading]), *shape[leading:])
        if all(sizes.setdefault(name, size) == size for name, size in zip(names, actual)):
            return
    expected = " ".join(str(sizes.get(name, "any")) for name in names)
    raise ValueError(f"{spec.name} has shape {list(shape)}, expected ({spec.shape}) = {expected}")


def check_operands(op: Op, operands: tuple[Any, ...]) -> dict[str, int]:
    """Returns the table's sizes by name. The first operand gives the device and the dtype T."""
    if len(operands) != len(op.operands):
        raise TypeError(f"got {len(operands)} operands, expected {len(op.operands)}")
    first, sizes = operands[0], {"1": 1}
    for spec, value in zip(op.operands, operands):
        _check_type(spec, value)
        if not isinstance(spec, Tensor) or (value is None and spec.optional):
            continue
        require(value is not None, f"{spec.name} is required")
        if value.device != first.device:
            problem = f"is on {value.device}, but earlier operands are on {first.device}"
            raise ValueError(f"{spec.name} {problem}")
        _check_dtype(spec, value.dtype, first.dtype)
        _check_dense(spec.name, value)
        if spec.shape:
            _check_shape(spec, value.shape, sizes)
    return sizes
