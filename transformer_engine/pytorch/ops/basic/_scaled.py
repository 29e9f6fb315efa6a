"""Activations times a factor for each row, such as its probability under a router."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..._checks import check_tensor, prepared_input
from ..._core.activation import Activate
from ..._core.stage import Stage
from .._activation_stages import Formula, Scaled, TanhSquaredReLU
from .._flow import Flow, Shape
from ..op import ByOperation, OperationContext
from ._activations import _Elementwise, clamped_stage, positive, situ_stage
from ._base import alone, recomputed


def row_scales(op: Any, given: Any, flow: Flow) -> Tensor:
    """After `flow.inspect`: the factors, in the shape of the value's leading dimensions."""
    name, lead = f"The scales of {type(op).__name__}", flow.shape[:-1]
    scales = prepared_input(name, given)
    check_tensor(name, scales)
    if scales.device != flow.source.device:
        raise ValueError(
            f"{name} are on {scales.device}, but the input is on {flow.source.device}."
        )
    shape = tuple(scales.shape)
    if shape == lead:
        return scales
    if shape == (*lead, 1) or shape == (math.prod(lead),):
        return scales.reshape(lead)
    if scales.numel() == 1:
        return scales.reshape(()).expand(lead)
    raise ValueError(f"{name} have shape {list(shape)}, expected {list(lead)}, one for each row.")


def summed_to(gradient: Tensor, shape: Shape) -> Tensor:
    """From the gradient of what `row_scales` returned to that of what it was given."""
    return (gradient.sum() if math.prod(shape) == 1 else gradient).reshape(shape)


class _Scaled(_Elementwise):
    num_extra_inputs = 1

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        """With `activation_recompute_in_mlp`, a `GroupedLinear` that follows does not keep this
        output, and computes it again in the backward pass."""
        super().__init__()
        self.activation_recompute_in_mlp = activation_recompute_in_mlp
        self._build_chains()

    def _wrapped(self, stage: Activate | Formula) -> Stage:
        return Scaled(stage, bool(self.activation_recompute_in_mlp))

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        shape = self._output_shape(flow)
        scales = row_scales(self, extra_inputs[0], flow)
        flow.add(self._chain, (scales,), shape, flow.autocast_or(flow.dtype))

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        self._refuse(given["basic_op_kwargs"][0])
        ((scales,),) = given["basic_op_extra_inputs"]
        basic_op_ctxs[0].save_for_backward(input_, scales)
        return alone(self._extend, input_, scales), [()]

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        dx, dscales = recomputed(self._extend, grad_output, *basic_op_ctxs[0].saved_tensors)
        return dx, [()], [dscales]


class ScaledSReLU(_Scaled):
    """`max(x, 0) ** 2 * scales`. The extra input `scales` has the shape of `x` without its last
    dimension, or one value for all rows, in any floating-point dtype that `x` may have."""

    _NAME = "srelu"


class ScaledTanhSReLU(_Scaled):
    """`(s * tanh(max(x, 0) / s)) ** 2 * scales`, where `s` is `tanh_clamp_scale`. `scales` is as
    for `ScaledSReLU`."""

    def __init__(
        self, *, tanh_clamp_scale: float, activation_recompute_in_mlp: bool = False
    ) -> None:
        self.tanh_clamp_scale = tanh_clamp_scale
        super().__init__(activation_recompute_in_mlp=activation_recompute_in_mlp)

    def _stage(self) -> Formula:
        return TanhSquaredReLU(positive("tanh_clamp_scale", self.tanh_clamp_scale))


class _ScaledGated(_Scaled):
    def __init__(
        self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False
    ) -> None:
        self.glu_interleave_size = glu_interleave_size
        super().__init__(activation_recompute_in_mlp=activation_recompute_in_mlp)


class ScaledSwiGLU(_ScaledGated):
    """`SwiGLU` times `scales`, which is as for `ScaledSReLU`."""

    _NAME = "swiglu"


class ScaledClampedQGeGLU(_ScaledGated):
    """`ClampedSwiGLU` times `scales`, which is as for `ScaledSReLU`."""

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset
        super().__init__(
            glu_interleave_size, activation_recompute_in_mlp=activation_recompute_in_mlp
        )

    _stage = clamped_stage


class ScaledSiTUGLU(_ScaledGated):
    """`SiTUGLU` times `scales`, which is as for `ScaledSReLU`."""

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        beta1: float = 4.0,
        beta2: float = 25.0,
    ) -> None:
        self.beta1, self.beta2 = beta1, beta2
        super().__init__(
            glu_interleave_size, activation_recompute_in_mlp=activation_recompute_in_mlp
        )

    _stage = situ_stage
