"""Quantized tensors at a module's edges: its output, and the gradient of its input.

Per-tensor scales are measured here even under delayed scaling, so no history is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast, Fp4Cast, Fp8, Scaling
from .._core.function import Call, apply_eagerly
from ..constants import DType
from ._tensor import straight_through
from .float8_blockwise_tensor import Float8BlockQuantizer
from .float8_tensor import Float8CurrentScalingQuantizer
from .identity_tensor import IdentityQuantizer
from .mxfp8_tensor import MXFP8Quantizer
from .nvfp4_tensor import NVFP4Quantizer


def _through(quantizer: Any, x: Tensor) -> Tensor:
    """A user's quantizer may make something that is no tensor, and may pass no gradient."""

    def cast(values: Tensor) -> Tensor:
        quantizer.set_usage(rowwise=True, columnwise=False)
        result = quantizer(values)
        return result if isinstance(result, Tensor) else result.dequantize().to(values.dtype)

    return straight_through(x, cast)


def quantizer_for(cast: Any, device: torch.device) -> Callable[[Tensor], Tensor]:
    """For one of a policy's `casts`. It makes the row-wise form."""
    if isinstance(cast, Fp4Cast):
        return NVFP4Quantizer._of(cast, columnwise=False)
    if not isinstance(cast, Cast):
        return functools.partial(_through, cast)
    if cast.scaling == Scaling.NONE:
        return IdentityQuantizer()
    dtype = DType.kFloat8E4M3 if cast.format == Fp8.E4M3 else DType.kFloat8E5M2
    options: Any = {"rowwise": True, "columnwise": False}
    if cast.scaling >= Scaling.MX_1D:
        return MXFP8Quantizer(dtype, with_2d_quantization=cast.scaling == Scaling.MX_2D, **options)
    options.update(force_pow_2_scales=cast.power_of_two, amax_epsilon=cast.epsilon)
    if cast.scaling <= Scaling.CURRENT:
        return Float8CurrentScalingQuantizer(dtype, device, **options)
    dim = 2 if cast.scaling == Scaling.BLOCK_2D else 1
    return Float8BlockQuantizer(dtype, block_scaling_dim=dim, **options)


class _QuantizeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Any) -> Tensor:
        ctx.cast = cast
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if grad.dtype == torch.float16:  # the cast saturates, so a GradScaler gets a NaN to find
            grad = grad + grad * 0
        return quantizer_for(ctx.cast, grad.device)(grad), None


class Edges(NamedTuple):
    """Which of the two are quantized."""

    output: bool
    gradient: bool

    def around(self, call: Call, tensors: Sequence[Any]) -> Any:
        policy, (x, *parameters) = call.plan.setting.policy, tensors
        assert policy is not None
        if self.gradient:
            x = _QuantizeGradient.apply(x, policy.casts[2])
        result = apply_eagerly(call, x, *parameters)
        if not self.output:
            return result
        quantize = quantizer_for(policy.casts[0], x.device)
        return (quantize(result[0]), *result[1:]) if isinstance(result, tuple) else quantize(result)
