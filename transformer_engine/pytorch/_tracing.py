"""Hints for `torch.compile` that do not import the compiler, which is slow to load."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch


def assume_constant(*functions: Callable[..., object]) -> None:
    """What `torch.compiler.assume_constant_result` does."""
    for function in functions:
        vars(function)["_dynamo_marked_constant"] = True


def never_compile(*functions: Callable[..., object]) -> None:
    """Dynamo starts no graph at these functions or below them. It still traces into them."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def under_compiled_autograd() -> bool:
    """Whether the backward pass in progress is its graph, and not the engine's."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def fixed(number: float) -> float:
    """Under `dynamic=True` a module's floats are symbols, which no op of ours can take. This has
    the graph guard on the value instead."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def as_output(tensor: torch.Tensor) -> torch.Tensor:
    """For what an autograd function returns after an in-place op, or a cast that changed nothing.
    PyTorch 2.11's compiler gives a tensor that two ops have returned a gradient of zeros."""
    return tensor.detach() if torch.compiler.is_compiling() else tensor
