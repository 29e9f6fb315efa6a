"""Quantized tensors at a module's edges: its output, and the gradient of its input.

Per-tensor scales are measured here even under delayed scaling, so no history is needed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast, Fp8, Scaling
from .._core.function import Call, apply_eagerly
from ..constants import DType
from ._quantizer import Quantizer
from .float8_blockwise_tensor import Float8BlockQuantizer
from .float8_tensor import Float8CurrentScalingQuantizer
from .mxfp8_tensor import MXFP8Quantizer


def quantizer_for(cast: Cast, device: torch.device) -> Quantizer:
    dtype = DType.kFloat8E4M3 if cast.format == Fp8.E4M3 else DType.kFloat8E5M2
    options: Any = {"rowwise": True, "columnwise": False}
    if cast.scaling >= Scaling.MX_1D:
        return MXFP8Quantizer(dtype, **options)
    options.update(force_pow_2_scales=cast.power_of_two, amax_epsilon=cast.epsilon)
    if cast.scaling <= Scaling.CURRENT:
        return Float8CurrentScalingQuantizer(dtype, device, **options)
    dim = 2 if cast.scaling == Scaling.BLOCK_2D else 1
    return Float8BlockQuantizer(dtype, block_scaling_dim=dim, **options)


class _QuantizeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Cast) -> Tensor:
        ctx.cast = cast
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return quantizer_for(ctx.cast, grad.device)(grad), None


class Edges(NamedTuple):
    """Which of the two are quantized."""

    output: bool
    gradient: bool

    def around(self, call: Call, tensors: Sequence[Any]) -> Any:
        policy, (x, *parameters) = call.plan.setting.policy, tensors
        assert policy is not None
        if self.gradient:
            x = _QuantizeGradient.apply(x, policy.gradient)
        result = apply_eagerly(call, x, *parameters)
        if not self.output:
            return result
        quantize = quantizer_for(policy.input, x.device)
        return (quantize(result[0]), *result[1:]) if isinstance(result, tuple) else quantize(result)
