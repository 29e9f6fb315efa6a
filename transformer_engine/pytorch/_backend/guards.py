"""Dynamo's test, in one native call, that tensors are like earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor


def guard_for(tensors: Sequence[Tensor], shapes: Any, strides: Any) -> Callable[..., bool]:
    """It compares types, dtypes, devices, `requires_grad` and dispatch keys, but misses some
    dispatch modes. A size or a stride that is None may be any."""
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    return cast("Callable[..., bool]", guard.check)
