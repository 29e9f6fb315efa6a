"""What the built-in operations share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._backend.device import Device
from ..._checks import FLOATS, check_choice
from ...module import _parameters
from ...module._base import ChainModule
from .._flow import Flow
from ..op import BasicOperation, OperationContext

Gradients = tuple[Tensor, Iterable[Tensor | None]]


class BuiltIn(BasicOperation, ChainModule):
    """Its work is done by `_extend`. Its passes run only beside a user's fusion of one pass, or
    for a subclass that overrides them. `_chain`, if it has one, holds its stages."""

    _is_built_in = True
    _OPTIONS: ClassVar[tuple[str, ...]] = ()  # of a call, which `_extend` then takes

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        """Add stages to `flow`, or set its value."""
        raise NotImplementedError

    def _is_traceable(self) -> bool:
        return True

    def _waiting(self, x: Any) -> list[str]:
        """The parameters that a call with `x` has to give values."""
        return []

    def _refuse(self, options: dict[str, Any]) -> None:
        for name in options:
            if name not in self._OPTIONS:
                raise TypeError(f"{type(self).__name__} has no option {name!r}.")

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        """Leave in `ctx` what a backward pass needs."""

    def _output(self, ctx: OperationContext, x: Tensor) -> Tensor:
        return alone(self._extend, x)

    def op_forward(
        self,
        ctx: OperationContext,
        input_: Tensor,
        prev_op_grad_output_quantizer: Any = None,
        next_op_input_quantizer: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        self._refuse(kwargs)
        y = self._output(ctx, input_)
        if ctx.requires_grad:
            ctx.dtype = y.dtype
            self._save(ctx, input_)
        return y


def alone(extend: Callable[..., None], x: Tensor, *more: Any) -> Tensor:
    flow = Flow(x)
    extend(flow, *more)
    return flow.value()


def recomputed(extend: Callable[..., None], dy: Tensor, *tensors: Tensor) -> Gradients:
    """The gradients of an input and its parameters, from a second forward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad(), torch.autocast("cuda" if dy.is_cuda else "cpu", enabled=False):
        y = alone(extend, *leaves)
    dx, *grads = torch.autograd.grad(y, leaves, dy.to(y.dtype))
    return dx, grads


def _in_place_of(old: Any, new: Any) -> Any:
    """`old` with the values of `new`, so that optimizers and tied layers that hold it follow."""
    vars(new).update({**vars(old), **vars(new)})
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # a graph or a weak reference holds it
        return new
    return old


class WithParameters(BuiltIn):
    """Parameters that are still on the meta device get values at the first call with real data."""

    _specs: dict[str, _parameters.Spec]
    _weight_format: Any = None

    def _create(
        self, specs: dict[str, _parameters.Spec], dtype: torch.dtype | None, device: Device
    ) -> None:
        check_choice("dtype", dtype, (None, *FLOATS))
        self._specs = specs
        _parameters.create(self, specs, dtype, device)
        self._build_chains()
        self._initialize(specs, defer=next(self.parameters()).is_meta)

    def _fork_rng(self) -> Any:
        return contextlib.nullcontext()

    def _initialize(self, specs: dict[str, _parameters.Spec], defer: bool = False) -> None:
        waiting = {name: p for name in specs if not defer and (p := self._tensor(name)).is_meta}
        _parameters.initialize(self, specs, defer, self._fork_rng, self._weight_format)
        for name, old in waiting.items():
            self._parameters[name] = _in_place_of(old, self._tensor(name))

    def _own(self, ctx: OperationContext | None = None) -> list[Any]:
        """The tensors of `_specs`; given a context, those of its forward pass."""
        if ctx is not None and len(ctx._parameters) == len(self._specs):
            return list(ctx._parameters)
        return [self._tensor(name) for name in self._specs]

    def _differentiated(self) -> list[Tensor]:
        is_parametrized = any(name not in self._parameters for name in self._specs)
        return self._own() if is_parametrized else super()._differentiated()

    def reset_parameters(self) -> None:
        """Initialize the parameters again. Those on the meta device become real."""
        self._initialize(self._specs)

    def _waiting(self, x: Any) -> list[str]:
        names = []
        for name, parameter in self._parameters.items():
            waits = parameter is not None and parameter.is_meta and name in self._specs
            if waits and not getattr(x, "is_meta", False):
                names.append(name)
        return names

    def _prepare(self, x: Any) -> None:
        for name in self._waiting(x):
            with torch.inference_mode(False):  # they outlive an evaluation
                self._initialize({name: self._specs[name]})
