"""The built-in fusions that have a name.

Their operations fuse wherever they are neighbours, so none needs registering. Register a class's
function ahead of your own fusions to keep its pattern from them, or subclass it to change a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .basic import AddExtraInput, BasicLinear, Bias
from .basic._activations import _Activation
from .op import ByOperation, FusedOperation, FusibleOperation, OperationContext

__all__ = ["BackwardActivationBias", "ForwardLinearBiasActivation", "ForwardLinearBiasAdd"]


class _InTurn(FusedOperation):
    """Its own passes run only beside a user's fusion of one pass, or for a subclass."""

    _is_built_in = True

    def __init__(self, **parts: tuple[Any, Any]) -> None:
        for name, (op, kind) in parts.items():
            if not isinstance(op, kind):
                raise TypeError(f"{name} is {op!r}, which {type(self).__name__} cannot fuse.")
        super().__init__([op for op, _ in parts.values() if op is not None])

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        outputs: list[Any] = []
        for index, op in enumerate(self.basic_ops):
            own = {key: [given[key][index]] for key in ("basic_op_extra_inputs", "basic_op_kwargs")}
            input_, more = op.fuser_forward([basic_op_ctxs[index]], input_, **{**given, **own})
            outputs += more
        return input_, outputs

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        grads: list[Any] = [None] * len(self.basic_ops)
        extra_grads = list(grads)
        for index, op in reversed(list(enumerate(self.basic_ops))):
            if basic_op_ctxs[index].requires_grad:
                extra = [given["basic_op_grad_extra_outputs"][index]]
                grad_output, (grads[index],), (extra_grads[index],) = op.fuser_backward(
                    [basic_op_ctxs[index]], grad_output, basic_op_grad_extra_outputs=extra
                )
        return grad_output, grads, extra_grads


def _replaced(
    ops: Sequence[FusibleOperation], kinds: Sequence[type], make: Callable[..., FusedOperation]
) -> list[FusibleOperation]:
    """With `make(*run)` for each run of operations of these kinds."""
    result: list[FusibleOperation] = []
    for op in ops:
        result.append(op)
        run = result[-len(kinds) :]
        if len(run) == len(kinds) and all(map(isinstance, run, kinds)):
            result[-len(kinds) :] = [make(*run)]
    return result


class ForwardLinearBiasActivation(_InTurn):
    """A GEMM that adds its bias. An `activation` after it writes what the next operation reads."""

    def __init__(
        self, *, linear: BasicLinear, bias: Bias | None, activation: FusibleOperation | None
    ) -> None:
        super().__init__(
            linear=(linear, BasicLinear),
            bias=(bias, Bias | None),
            activation=(activation, _Activation | None),
        )

    @classmethod
    def fuse_forward_ops(
        cls, ops: Sequence[FusibleOperation], *, recipe: Any = None
    ) -> list[FusibleOperation]:
        """For `register_forward_fusion`: each `BasicLinear` with its `Bias`, under any recipe."""
        return _replaced(
            ops, (BasicLinear, Bias), lambda a, b: cls(linear=a, bias=b, activation=None)
        )


class ForwardLinearBiasAdd(_InTurn):
    """A GEMM that adds its bias and an extra input."""

    def __init__(self, *, linear: BasicLinear, bias: Bias | None, add: AddExtraInput) -> None:
        super().__init__(
            linear=(linear, BasicLinear), bias=(bias, Bias | None), add=(add, AddExtraInput)
        )

    @classmethod
    def fuse_forward_ops(
        cls, ops: Sequence[FusibleOperation], *, recipe: Any = None
    ) -> list[FusibleOperation]:
        """For `register_forward_fusion`: each such pair or triple, under any recipe."""
        triple, pair = (BasicLinear, Bias, AddExtraInput), (BasicLinear, AddExtraInput)
        ops = _replaced(ops, triple, lambda a, b, c: cls(linear=a, bias=b, add=c))
        return _replaced(ops, pair, lambda a, c: cls(linear=a, bias=None, add=c))


class BackwardActivationBias(_InTurn):
    """An activation whose backward kernel also sums the gradient of the bias before it."""

    def __init__(self, *, bias: Bias, activation: FusibleOperation) -> None:
        super().__init__(bias=(bias, Bias), activation=(activation, _Activation))

    @classmethod
    def fuse_backward_ops(
        cls, ops: Sequence[FusibleOperation], *, recipe: Any = None
    ) -> list[FusibleOperation]:
        """For `register_backward_fusion`: each `Bias` with its activation, under any recipe."""
        return _replaced(ops, (Bias, _Activation), lambda a, b: cls(bias=a, activation=b))
