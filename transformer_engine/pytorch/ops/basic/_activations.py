"""Activations. A gated one activates the first half of the last dimension, times the second."""

from __future__ import annotations

import math
from dataclasses import astuple
from numbers import Real
from typing import Any, ClassVar

from torch import Tensor

from ..._checks import check_size
from ..._core.activation import Activate, activation_stage
from ..._core.stage import Stage
from .._activation_stages import Formula, SiTU, SiTUKeepingFp8
from .._flow import Flow, Shape
from .._joining import piece_of
from .._stages import ActivateKeepingFp8, Deinterleave
from ..op import OperationContext
from ._base import BuiltIn, Gradients, recomputed


class _Elementwise(BuiltIn):
    """An activation, scaled or not."""

    _CHAIN_ATTRIBUTES = frozenset(
        {"cache_quantized_input", "glu_interleave_size", "activation_recompute_in_mlp"}
        | {"limit", "alpha", "glu_linear_offset", "beta1", "beta2", "tanh_clamp_scale"}
    )
    _NAME: ClassVar[str]
    glu_interleave_size: int | None = None

    def _stage(self) -> Activate | Formula:
        return activation_stage(self._NAME, None)

    def _wrapped(self, stage: Activate | Formula) -> Stage:
        raise NotImplementedError

    def _build_chains(self) -> None:
        inner, size = self._stage(), self.glu_interleave_size
        if size is not None:
            check_size("glu_interleave_size", size)
        self._gated, stage = inner.gated, self._wrapped(inner)
        self._chain = piece_of(Deinterleave(int(size)), stage) if size else piece_of(stage)

    def _output_shape(self, flow: Flow) -> Shape:
        shape = flow.inspect(self)
        if not self._gated:
            return shape
        if shape[-1] % (pair := 2 * (self.glu_interleave_size or 1)):
            raise ValueError(
                f"The input of {type(self).__name__} has shape {list(shape)}, "
                f"expected a last dimension that is a multiple of {pair}."
            )
        return (*shape[:-1], shape[-1] // 2)


def positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}, expected a finite number above 0.")
    return float(value)


def clamped_stage(op: Any) -> Activate:
    if not op.limit > 0:
        raise ValueError(f"limit is {op.limit}, expected a number above 0.")
    params = {name: getattr(op, name) for name in ("limit", "alpha", "glu_linear_offset")}
    return activation_stage("clamped_swiglu", params)


def situ_stage(op: Any) -> SiTU:
    return SiTU(positive("beta1", op.beta1), positive("beta2", op.beta2))


class _Activation(_Elementwise):
    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        """`cache_quantized_input` keeps the input for the backward pass in FP8."""
        super().__init__()
        self.cache_quantized_input = cache_quantized_input
        self._build_chains()

    def _wrapped(self, stage: Activate | Formula) -> Stage:
        keeping = SiTUKeepingFp8 if isinstance(stage, SiTU) else ActivateKeepingFp8
        return keeping(*astuple(stage)) if self.cache_quantized_input else stage

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        flow.add(self._chain, (), self._output_shape(flow), flow.autocast_or(flow.dtype))

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        ctx.save_for_backward(x)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return recomputed(self._extend, grad_output, ctx.saved_tensors[0])


class GELU(_Activation):
    """GELU in its tanh approximation."""

    _NAME = "gelu"


class GEGLU(_Activation):
    """`gelu(a) * b`, in the tanh approximation."""

    _NAME = "geglu"


class GLU(_Activation):
    """`sigmoid(a) * b`. PyTorch's GLU has the halves the other way round."""

    _NAME = "glu"


class QGELU(_Activation):
    """`x * sigmoid(1.702 * x)`."""

    _NAME = "qgelu"


class QGEGLU(_Activation):
    """`a * sigmoid(1.702 * a) * b`."""

    _NAME = "qgeglu"


class ReLU(_Activation):
    """`max(x, 0)`."""

    _NAME = "relu"


class ReGLU(_Activation):
    """`max(a, 0) * b`."""

    _NAME = "reglu"


class SReLU(_Activation):
    """`max(x, 0) ** 2`."""

    _NAME = "srelu"


class SReGLU(_Activation):
    """`max(a, 0) ** 2 * b`."""

    _NAME = "sreglu"


class SiLU(_Activation):
    """`x * sigmoid(x)`."""

    _NAME = "silu"


class SwiGLU(_Activation):
    """`silu(a) * b`. With `glu_interleave_size`, blocks of that many values of `a` and of `b`
    alternate along the last dimension."""

    _NAME = "swiglu"

    def __init__(
        self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None
    ) -> None:
        self.glu_interleave_size = glu_interleave_size
        super().__init__(cache_quantized_input=cache_quantized_input)


class ClampedSwiGLU(_Activation):
    """`a * sigmoid(alpha * a) * (b + glu_linear_offset)`, with `a` clamped to at most `limit`, and
    `b` to within it of 0. The other options are those of `SwiGLU`."""

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset
        self.glu_interleave_size = glu_interleave_size
        super().__init__(cache_quantized_input=cache_quantized_input)

    _stage = clamped_stage


class SiTUGLU(SwiGLU):
    """`beta1 * tanh(a / beta1) * sigmoid(a) * beta2 * tanh(b / beta2)`. The other options are those
    of `SwiGLU`."""

    def __init__(
        self,
        *,
        beta1: float = 4.0,
        beta2: float = 25.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        self.beta1, self.beta2 = beta1, beta2
        super().__init__(
            cache_quantized_input=cache_quantized_input, glu_interleave_size=glu_interleave_size
        )

    _stage = situ_stage
