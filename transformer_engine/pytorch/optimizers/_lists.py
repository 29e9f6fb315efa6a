"""From a user's tensors to the operands of a batched op."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._op_table import OPS
from ...common._op_table import Tensor as TensorOperand
from .._backend import ops_for
from .._backend.memory import PLAIN_TYPES
from .._checks import FLOATS
from ..tensor import QuantizedTensor

Row = Sequence[Any]  # the tensors that belong together, in the op's order; None for an absent one


def local(tensor: Any) -> Any:
    """A DTensor's shard, or else the tensor."""
    return tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)


def check_like(name: str, tensor: Any, like: Any, dtypes: Collection[torch.dtype] = FLOATS) -> None:
    """Raise unless an op can take `tensor` beside `like`, which is checked first."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, expected {' or '.join(map(str, dtypes))}.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise RuntimeError(f"{name} is sparse or nested, expected a dense tensor.")
    if tensor is not like and (tensor.numel() != like.numel() or tensor.device != like.device):
        raise ValueError(
            f"{name} is {list(tensor.shape)} on {tensor.device}, "
            f"expected {like.numel()} elements on {like.device}."
        )


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride())
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory. Clone it first.")


def check_range(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ValueError(f"{name} is {value}, expected at least 0 and under {below}.")


def one_number(name: str, tensor: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of one element, as an op reads it."""
    if not isinstance(tensor, Tensor) or tensor.numel() != 1:
        found = list(tensor.shape) if isinstance(tensor, Tensor) else repr(tensor)
        raise TypeError(f"{name} is {found}, expected a tensor of one element.")
    return tensor.detach().to(device, dtype).view(1)


def _is_ready(tensor: Tensor | None) -> bool:
    return tensor is None or (tensor.is_contiguous() and not isinstance(tensor, QuantizedTensor))


def _dense(tensor: Any) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        return tensor.dequantize(dtype=torch.float32)
    return tensor.contiguous()


@torch.no_grad()
def launch(name: str, rows: Sequence[Row], **shared: Any) -> None:
    """Run an op on checked rows of one device. `shared` has its other operands, or leaves out
    optional ones. A tensor that is not dense goes by way of a copy."""
    if not rows:
        return
    operands: list[Any] = []
    copies, written = [], []
    specs: Sequence[Any] = OPS[name].operands
    for spec, column in zip(specs, zip(*rows)):
        dense = [tensor if _is_ready(tensor) else _dense(tensor) for tensor in column]
        operands.append(dense)
        if spec.access != "read" and (spec.name != "grad" or shared.get("inv_scale") is not None):
            written += [tensor for tensor in column if tensor is not None]
            copies += [pair for pair in zip(column, dense) if pair[0] is not pair[1]]
    for spec in specs[len(operands) :]:
        if isinstance(spec, TensorOperand):
            tensor = shared.get(spec.name)
            operands.append(None if tensor is None else [tensor] * len(rows))
        else:
            operands.append(spec.type(shared[spec.name]))
    getattr(ops_for(operands[0][0]), name)(*operands)
    for tensor, values in copies:
        tensor.copy_(values.view(tensor.shape))
    torch.autograd.graph.increment_version(written)  # so that a stale backward pass is noticed
