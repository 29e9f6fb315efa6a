"""Operations that move values about: reshaping, and the two ends of a residual connection."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..._checks import prepared_input
from .._custom import run_span
from .._flow import Flow
from ..fuser import span_of
from ..op import ByOperation, OperationContext
from ._base import BuiltIn, Gradients


class Identity(BuiltIn):
    """Returns its input."""

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        pass

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return grad_output, ()


class Reshape(BuiltIn):
    """As `torch.reshape`."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self._shape = tuple(shape)

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        flow.set(flow.plain().reshape(self._shape))

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        ctx.input_shape = x.shape

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return grad_output.reshape(ctx.input_shape), ()

    def extra_repr(self) -> str:
        return str(self._shape)


class AddExtraInput(BuiltIn):
    """Adds an extra input. With `in_place`, the sum overwrites that and shares its memory."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self._in_place = bool(in_place)

    def _is_traceable(self) -> bool:
        return not self._in_place

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        (extra,) = extra_inputs
        if not (self._in_place and isinstance(extra, Tensor)):  # a quantized one takes the sum too
            extra = prepared_input("The extra input", extra)
            if not flow.gemm_takes_addend(extra):
                flow.set(extra + flow.plain())
        elif extra.is_leaf or extra._base is not None:
            # Autograd would refuse to write to it, or tie a reused buffer to this step's graph.
            run_span(span_of(self), flow, [[extra]], [{}])
        else:
            flow.set(extra.add_(flow.plain()))

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        self._refuse(given["basic_op_kwargs"][0])
        ((extra,),) = given["basic_op_extra_inputs"]
        basic_op_ctxs[0].input_shape = input_.shape
        return extra.add_(input_) if self._in_place else extra + input_, [()]

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        shape = getattr(basic_op_ctxs[0], "input_shape", grad_output.shape)
        return grad_output.sum_to_size(shape), [()], [(grad_output,)]


class MakeExtraOutput(BuiltIn):
    """Also returns its input, as an extra output. `in_place` is a speed hint, and has no effect."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        flow.extra_outputs.append(flow.value())

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        self._refuse(given["basic_op_kwargs"][0])
        return input_, [(input_,)]

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        ((extra,),) = given["basic_op_grad_extra_outputs"]
        return grad_output + extra, [()], [()]
