"""What a stage is, and what it is told when its chain is planned."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from ...common._arch import Arch
from ...common._policy import Policy
from .._backend.memory import PLAIN_TYPES
from .operand import AS_IS, Operand, Request
from .run import Run


class Setting(NamedTuple):
    """The circumstances of a call."""

    policy: Policy | None
    enabled: bool  # false while calibrating without FP8
    caches_weights: bool
    dtype: torch.dtype  # of activations
    device: torch.device
    arch: Arch


@dataclass(slots=True)
class Step:
    """A stage's part of a plan. Fixed once the plan is built."""

    stage: Stage
    setting: Setting
    parameters: slice  # of the chain's tensors
    width: int  # of its input
    needs_dx: bool
    needs_grads: tuple[bool, ...]  # of its parameters
    grad_dtypes: tuple[torch.dtype, ...]
    before: Step | None = None  # in its chain
    x: Request = AS_IS  # how it wants its input
    dy: Request = AS_IS  # and the gradient of its output
    y: Request = AS_IS  # how the next stage wants its output
    dx: Request = AS_IS  # how the previous stage wants the gradient of its input
    differentiated: bool = False  # anything here or before it needs a gradient
    own: Any = None  # whatever else the stage works out ahead


Shapes = dict[str, tuple[int, ...]]
Saved = tuple[Any, ...]


@dataclass(frozen=True)
class Stage:
    """One differentiable piece of a chain. Stages are plain data, compared by value."""

    unchecked: ClassVar[tuple[str, ...]] = ()  # those of its tensors that its module checks
    # It only allocates, launches and calls PyTorch. Each subclass has to say so again. See tape.py
    taped: ClassVar[bool] = False

    def parameters(self, width: int) -> Shapes:
        """The names and shapes of its tensors, for inputs of this width. Any may be None."""
        return {}

    def output_width(self, width: int) -> int:
        return width

    def plan(self, step: Step) -> None:
        """Set `step.x`, `step.dy` and `step.own`, where the defaults do not do."""

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        """The output as `step.y` asks, and the tensors that `backward` needs."""
        raise NotImplementedError

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        """The input gradient as `step.dx` asks, if it is needed, and the parameters' gradients.

        It pops what `forward` returned off the end of `saved`.
        """
        raise NotImplementedError


def as_dtype(tensor: Any, dtype: torch.dtype) -> Any:
    """In plain, dense memory and of this dtype, with no copy if it already is. None stays None."""
    if tensor is None:
        return None
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor():
        tensor = _materialized(tensor)
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def as_input(tensor: Any, dtype: torch.dtype) -> Any:
    """As `as_dtype`, and aligned to 16 bytes: the order of a kernel's sums follows addresses."""
    tensor = as_dtype(tensor, dtype)
    return tensor.clone() if type(tensor) in PLAIN_TYPES and tensor.data_ptr() & 15 else tensor


def _materialized(tensor: Any) -> torch.Tensor:
    """Kernels read memory as it is, and some tensors only stand for their values."""
    if hasattr(tensor, "_operand"):  # quantized
        return tensor.dequantize()
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        return tensor.trigger_wait()
    return tensor.clone() if type(tensor) in PLAIN_TYPES else tensor
