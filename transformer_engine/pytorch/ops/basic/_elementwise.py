"""Operations on each value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....common._checks import check_probability
from ..._backend.device import Device
from ..._checks import check_size, divide
from ..._collectives import group_of
from ..._core import plumbing
from ...module._parameters import Spec
from ...tensor._edges import _QuantizeGradient, quantizer_for
from .._flow import Flow
from .._joining import piece_of
from .._stages import Drop
from ..op import OperationContext
from ._base import BuiltIn, Gradients, WithParameters, alone


class Bias(WithParameters):
    """Adds `bias` [size] along the last dimension, in the input's dtype. With `tensor_parallel`,
    each rank of `tensor_parallel_group` has its part of the size."""

    bias: Tensor

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: Any = None,
    ) -> None:
        super().__init__()
        check_size("size", size)
        group = group_of(tensor_parallel_group) if tensor_parallel else None
        self.tensor_parallel, self.tensor_parallel_size = bool(group), group.size if group else 1
        self.local_size = divide("size", int(size), "the group's size", self.tensor_parallel_size)
        spec = Spec((self.local_size,), torch.nn.init.zeros_, 0 if group else None)
        self._create({"bias": spec}, dtype, device)

    def _build_chains(self) -> None:
        self._chain = piece_of(plumbing.Bias(""))

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        shape, bias = flow.inspect(self, self.local_size), self._tensor("bias")
        if not flow.gemm_takes_bias(bias):
            flow.add(self._chain, (bias,), shape, flow.dtype)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return grad_output, (grad_output.reshape(-1, self.local_size).sum(0, dtype=torch.float32),)

    def extra_repr(self) -> str:
        return str(self.local_size)


class ConstantScale(BuiltIn):
    """`x * scale`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        flow.set(flow.plain() * self.scale)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return grad_output * self.scale, ()

    def extra_repr(self) -> str:
        return str(self.scale)


class Dropout(BuiltIn):
    """In training, zeroes each value with probability `p`, and divides the rest by `1 - p`."""

    _CHAIN_ATTRIBUTES = frozenset(("dropout_probability",))

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout_probability = p
        self._build_chains()

    def _build_chains(self) -> None:
        check_probability("p", self.dropout_probability)
        self._drops = bool(self.dropout_probability)
        self._chain = piece_of(Drop(float(self.dropout_probability)))

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        if self.training and self._drops:
            shape = flow.inspect(self)
            seed = Drop.new_seed(flow.source.device)
            flow.add(self._chain, (seed,), shape, flow.autocast_or(flow.dtype))

    def _output(self, ctx: OperationContext, x: Tensor) -> Tensor:
        factors = alone(self._extend, torch.ones_like(x))
        ctx.save_for_backward(factors)
        return x.to(factors.dtype) * factors

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return grad_output * ctx.saved_tensors[0], ()

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"


class Quantize(BuiltIn):
    """Under `autocast`, makes the output (`forward`) or the input's gradient (`backward`) a
    quantized tensor in the recipe's format. It measures its scale, also under delayed scaling.
    Under a `CustomRecipe` it changes nothing."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self._forward, self._backward = bool(forward), bool(backward)

    def _is_traceable(self) -> bool:
        return False  # a graph cannot hold quantized tensors

    def num_quantizers(self, mode: str) -> int:
        return int(self._forward if mode == "forward" else self._backward)

    def _casts(self, x: Tensor) -> tuple[Any, Any]:
        """Of the value and of its gradient. None leaves one as it is."""
        frame = self._memory.frame()
        if frame.policy is None or not frame.enabled or frame.policy.factory is not None:
            return None, None
        forward = self._forward and not hasattr(x, "_operand")
        backward = self._backward and frame.policy.backward_override is None
        value, _, gradient = frame.policy.casts
        return value if forward else None, gradient if backward else None

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        x = flow.value()
        cast, gradient_cast = self._casts(x)
        if gradient_cast is not None:
            x = _QuantizeGradient.apply(x, gradient_cast)
        flow.set(_quantized(x, cast))

    def _output(self, ctx: OperationContext, x: Tensor) -> Tensor:
        cast, ctx.gradient_cast = self._casts(x)
        return _quantized(x, cast)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return _quantized(grad_output, ctx.gradient_cast), ()


def _quantized(x: Tensor, cast: Any) -> Tensor:
    return x if cast is None else quantizer_for(cast, x.device)(x)
