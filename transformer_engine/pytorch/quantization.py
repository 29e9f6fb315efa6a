"""Turning FP8 on, and asking whether a device has it."""

from __future__ import annotations

from contextlib import ContextDecorator
from types import TracebackType
from typing import Any

import torch

from ..common.recipe import DelayedScaling, Recipe
from ._backend.device import arch_of, current_device
from ._checks import check_recipe
from ._collectives import group_of
from ._scaling import exchange, region
from ._scaling.custom import DelayedScalingRequest as DelayedScalingRequest
from ._scaling.custom import QuantizerRequest as QuantizerRequest
from ._scaling.custom import QuantizerRole as QuantizerRole
from ._tracing import assume_constant, never_compile
from .tensor import _model_init

_DEFAULT_RECIPE = DelayedScaling(backward_override=None)


def _why_no_fp8() -> str:
    try:
        return arch_of(current_device()).why_no_fp8
    except ValueError as error:  # a card that the architecture table lacks
        return str(error)


assume_constant(_why_no_fp8)


def _answer(reason: str, return_reason: bool) -> bool | tuple[bool, str]:
    return (not reason, reason) if return_reason else not reason


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU has FP8, and if asked, why not. With no GPU, the CPU emulates it."""
    return _answer(_why_no_fp8(), return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether `Float8BlockScaling` runs. It does wherever FP8 does."""
    return is_fp8_available(return_reason)


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether `MXFP8BlockScaling` runs. It does wherever FP8 does, but only MX hardware is fast."""
    return is_fp8_available(return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """True: `NVFP4BlockScaling` is exact on every device, and fast on none."""
    return _answer("", return_reason)


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current device has bfloat16."""
    lacks = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(False)
    return _answer("This GPU has no bfloat16 instructions." if lacks else "", return_reason)


def get_default_recipe() -> Recipe:
    """A new instance of the recipe that `autocast` uses when given none."""
    return DelayedScaling(backward_override=None)


class autocast(ContextDecorator):
    """Run the modules inside with FP8 matrix products. Call `backward` outside it.

    `calibrating` records amaxes for delayed scaling even with `enabled=False` or under `no_grad`.
    `amax_reduction_group` is the process group whose ranks share their delayed amaxes; None means
    all ranks. Delayed scales are updated when the outermost autocast ends, and when a backward
    pass does. The setting belongs to the current thread.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
    ) -> None:
        check_recipe(recipe)
        if isinstance(enabled, Recipe):
            raise TypeError("enabled is a recipe, expected a bool. Write autocast(recipe=...).")
        if _graph:
            raise NotImplementedError("_graph is True, expected False. Use make_graphed_callables.")
        self._enabled, self._calibrating = bool(enabled), bool(calibrating)
        self._recipe = _DEFAULT_RECIPE if recipe is None else recipe
        self._group = amax_reduction_group

    def __enter__(self) -> None:
        if self._enabled and (reason := _why_no_fp8()) and self._recipe._policy.needs_fp8:
            raise RuntimeError(reason)
        policy = self._recipe._policy if self._enabled or self._calibrating else None
        shares = policy is not None and policy.history is not None and policy.history.reduce
        group = group_of(self._group) if shares else None
        given = (self._recipe, self._group)
        frame = region.Frame(policy, self._enabled, self._calibrating, group, *given)
        if policy is not None and policy.factory is not None:
            frame.offered_group = group_of(self._group)
        region.enter(frame)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        region.leave(failed=kind is not None)


# After a graph break these two run on their own, and the compiler must not make graphs of them.
never_compile(autocast.__enter__, autocast.__exit__)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """`autocast`, with the names that its arguments used to have."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


quantized_model_init = fp8_model_init = _model_init.quantized_model_init


class _QuantizationState:
    __slots__ = ()  # a write would have no effect, so it fails

    @property
    def autocast_depth(self) -> int:
        """How many autocasts are open on this thread, enabled or not."""
        depth, frame = 0, region.local.thread.frame
        while frame.outer is not None:
            depth, frame = depth + 1, frame.outer
        return depth


class FP8GlobalStateManager:
    """Reports the `autocast` and the `quantized_model_init` that are in force on this thread."""

    quantization_state = _QuantizationState()

    @classmethod
    def reset(cls) -> None:
        """Forget which modules share amaxes. Call it on all ranks. Modules keep their scales."""
        exchange.forget_groups()

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        return region.local.thread.frame.enabled

    @classmethod
    def is_fp8_calibration(cls) -> bool:
        return region.local.thread.frame.calibrating

    @classmethod
    def get_fp8_recipe(cls) -> Recipe:
        """The default recipe outside any autocast."""
        recipe = region.local.thread.frame.recipe
        return get_default_recipe() if recipe is None or recipe is _DEFAULT_RECIPE else recipe

    @classmethod
    def get_fp8_group(cls) -> Any:
        """The `amax_reduction_group`."""
        return region.local.thread.frame.process_group

    @classmethod
    def with_fp8_parameters(cls) -> bool:
        return _model_init.local.format is not None

    @classmethod
    def with_high_precision_init_val(cls) -> bool:
        weights = _model_init.local.format
        return weights is not None and weights.keeps_initial_values


def check_fp8_support() -> tuple[bool, str]:
    """`is_fp8_available(return_reason=True)`."""
    reason = _why_no_fp8()
    return not reason, reason


def check_nvfp4_support() -> tuple[bool, str]:
    """`is_nvfp4_available(return_reason=True)`."""
    return True, ""


check_mxfp8_support = check_fp8_block_scaling_support = check_fp8_support
