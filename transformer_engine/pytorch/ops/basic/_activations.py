"""Activations. A gated one activates the first half of the last dimension, times the second."""

from __future__ import annotations

from dataclasses import astuple
from typing import ClassVar

from torch import Tensor

from ..._checks import check_size
from ..._core.activation import Activate, activation_stage
from .._flow import Flow
from .._joining import piece_of
from .._stages import ActivateKeepingFp8, Deinterleave
from ..op import OperationContext
from ._base import BuiltIn, Gradients, recomputed


class _Activation(BuiltIn):
    _CHAIN_ATTRIBUTES = frozenset(
        ("cache_quantized_input", "glu_interleave_size", "limit", "alpha", "glu_linear_offset")
    )
    _NAME: ClassVar[str]
    glu_interleave_size: int | None = None

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        """`cache_quantized_input` keeps the input for the backward pass in FP8."""
        super().__init__()
        self.cache_quantized_input = cache_quantized_input
        self._build_chains()

    def _stage(self) -> Activate:
        return activation_stage(self._NAME, None)

    def _build_chains(self) -> None:
        stage, size = self._stage(), self.glu_interleave_size
        if size is not None:
            check_size("glu_interleave_size", size)
        if self.cache_quantized_input:
            stage = ActivateKeepingFp8(*astuple(stage))
        self._gated = stage.gated
        self._chain = piece_of(Deinterleave(int(size)), stage) if size else piece_of(stage)

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        shape = flow.inspect(self)
        if self._gated:
            if shape[-1] % (pair := 2 * (self.glu_interleave_size or 1)):
                raise ValueError(
                    f"The input of {type(self).__name__} has shape {list(shape)}, "
                    f"expected a last dimension that is a multiple of {pair}."
                )
            shape = (*shape[:-1], shape[-1] // 2)
        flow.add(self._chain, (), shape, flow.autocast_or(flow.dtype))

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

    def _stage(self) -> Activate:
        if not self.limit > 0:
            raise ValueError(f"limit is {self.limit}, expected a number above 0.")
        params = {name: getattr(self, name) for name in ("limit", "alpha", "glu_linear_offset")}
        return activation_stage("clamped_swiglu", params)
