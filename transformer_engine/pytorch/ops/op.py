"""The base classes of operations."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common.recipe import Recipe
from .._checks import check_choice, check_recipe
from .._scaling.custom import QuantizerRole
from ..module._base import StatelessModule
from ..tensor import Quantizer
from . import _pipeline, _quantizers
from ._channels import NO_CHANNELS, Channels, check_binding, rebound
from ._custom import OperationContext
from ._memory import Memory

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]

ByOperation = Sequence[Iterable[Any]]  # tensors for each basic operation

_PASSES = {"op_forward", "op_backward", "fuser_forward", "fuser_backward"}
_PASSES |= {"pre_first_fuser_forward", "pre_fuser_forward"}


class FusibleOperation(torch.nn.Module, metaclass=abc.ABCMeta):
    """An operation that a `Sequential` may fuse with its neighbours."""

    _has_own_forward = False
    _channels: Channels | None = None
    _is_built_in = False  # it runs through `_extend`, and not through its passes

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__[: cls.__mro__.index(FusibleOperation)]
        foreign = (base for base in bases if not base.__module__.startswith("transformer_engine."))
        overridden = {name for base in foreign for name in vars(base)}
        cls._has_own_forward = "forward" in overridden
        if overridden & _PASSES:
            cls._is_built_in = False

    def __init__(self) -> None:
        super().__init__()
        self._memory = Memory()

    @property
    @abc.abstractmethod
    def is_fused_op(self) -> bool:
        """Whether it stands for its `basic_ops`."""

    def _tensor(self, name: str) -> Any:
        own = self._parameters.get(name)  # quicker than the attribute, where it is there
        return getattr(self, name) if own is None else own

    def _prepare(self, x: Any) -> None:
        """Get the parameters ready for a call that begins with `x`."""

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: Sequence[Sequence[Tensor]],
        prev_op_grad_output_quantizer: Quantizer | None,
        next_op_input_quantizer: Quantizer | None,
        basic_op_kwargs: list[dict[str, Any]],
    ) -> tuple[Tensor, ByOperation]:
        """The output, and the extra outputs. Each list has an entry for each basic operation.

        It runs under `no_grad`. The quantizers are always None: neighbours quantize for themselves.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define fuser_forward.")

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: Sequence[Sequence[Tensor]],
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        """The gradients of the input, of each basic operation's `parameters()`, and of its extra
        inputs."""
        raise NotImplementedError(f"{type(self).__name__} does not define fuser_backward.")


class BasicOperation(FusibleOperation, StatelessModule):
    """One operation, which owns its parameters.

    A subclass defines `op_forward` and `op_backward`. One that sets `num_extra_inputs` or
    `num_extra_outputs` defines `fuser_forward` and `fuser_backward` instead.
    """

    num_extra_inputs: int = 0
    num_extra_outputs: int = 0
    _has_run = False
    _rereads_parameters = False  # its backward pass needs them, and its context does not hold them

    @property
    def is_fused_op(self) -> bool:
        return False

    def _differentiated(self) -> list[Tensor]:
        """What its backward pass gives the gradients of, besides inputs."""
        return list(self.parameters())

    def pre_first_fuser_forward(self) -> None:
        """Called once, before its first forward pass."""

    def pre_fuser_forward(self, *, requires_grad: bool) -> None:
        """Called before each forward pass."""

    def set_extra_input_channel(self, index: int, channel: str | None) -> BasicOperation:
        """In a `Sequential`, take extra input `index` from the earlier operation that writes to
        `channel`, and not from the caller. None undoes that."""
        check_binding(self, "input", index, channel)
        old = self._channels or NO_CHANNELS
        self._channels = old._replace(inputs=rebound(old.inputs, index, channel))
        return self

    def set_extra_output_channel(
        self, index: int, channel: str | None, *, output_to_caller: bool = True
    ) -> BasicOperation:
        """In a `Sequential`, give extra output `index` to the later operations that read `channel`,
        and only to them unless `output_to_caller`. None undoes that."""
        check_binding(self, "output", index, channel)
        check_choice("output_to_caller", output_to_caller, (True, False))
        old, bound = self._channels or NO_CHANNELS, channel and (channel, bool(output_to_caller))
        self._channels = old._replace(outputs=rebound(old.outputs, index, bound))
        return self

    def num_quantizers(self, mode: str) -> int:
        """How many quantizers it wants for the pass `mode`, which is "forward" or "backward"."""
        return 0

    def get_quantizer_roles(self, mode: str) -> list[QuantizerRole] | None:
        """What each quantizer is for. With None, the forward ones are in turn for an input, a
        weight and an output, and the backward ones for gradients."""
        return None

    def reset_recipe_state(self, *, recipe: Recipe | None) -> None:
        """Make the quantizers of `recipe`, where None means no FP8. It is called before a pass
        whose recipe is not that of the last."""
        check_recipe(recipe)
        self._memory.quantizers = None if recipe is None else _quantizers.made_for(self, recipe)

    def get_quantizer(self, mode: str, index: int) -> Quantizer | None:
        """In either of its passes: a quantizer of the forward pass's recipe, or None without FP8.
        Under delayed scaling it measures its own scale."""
        check_choice("mode", mode, _quantizers.TENSOR_TYPES)
        if not 0 <= index < (count := self.num_quantizers(mode)):
            name = type(self).__name__
            raise IndexError(f"index is {index}, but {name} has {count} {mode} quantizers.")
        quantizers = self._memory.quantizers
        return None if quantizers is None else quantizers[mode][index]

    def get_input_quantizer(self) -> Quantizer | None:
        """Its first forward quantizer, if it has any."""
        return self.get_quantizer("forward", 0) if self.num_quantizers("forward") else None

    def get_grad_output_quantizer(self) -> Quantizer | None:
        """Its first backward quantizer, if it has any."""
        return self.get_quantizer("backward", 0) if self.num_quantizers("backward") else None

    def op_forward(
        self,
        ctx: OperationContext,
        input_: Tensor,
        *,
        prev_op_grad_output_quantizer: Quantizer | None,
        next_op_input_quantizer: Quantizer | None,
        **kwargs: Any,
    ) -> Tensor:
        """The output. See `fuser_forward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define op_forward.")

    def op_backward(
        self, ctx: OperationContext, grad_output: Tensor
    ) -> tuple[Tensor, Iterable[Tensor | None]]:
        """The gradients of the input and of `parameters()`."""
        raise NotImplementedError(f"{type(self).__name__} does not define op_backward.")

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        self._check_no_extras("fuser_forward")
        quantizers = {name: value for name, value in given.items() if name.endswith("quantizer")}
        (options,) = given["basic_op_kwargs"]
        return self.op_forward(basic_op_ctxs[0], input_, **quantizers, **options), [()]

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        self._check_no_extras("fuser_backward")
        result = self.op_backward(basic_op_ctxs[0], grad_output)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"{type(self).__name__}.op_backward returned a {type(result).__name__}, expected "
                "a pair: the input's gradient, and a sequence of the parameters' gradients."
            )
        return result[0], [result[1]], [()]

    def _check_no_extras(self, method: str) -> None:
        if self.num_extra_inputs or self.num_extra_outputs:
            name = type(self).__name__
            raise NotImplementedError(f"{name} has extra tensors, so it must define {method}.")

    def forward(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        """The output; in a tuple with the extra outputs, if it has any."""
        return _pipeline.run(self, [(self, kwargs, True)], [self], input, extra_inputs)


class FusedOperation(FusibleOperation):
    """Stands for neighbouring `basic_ops`, which keep their parameters.

    A subclass defines `fuser_forward`, `fuser_backward` or both, and these run where a registered
    fusion has put it. Called directly or placed in a `Sequential`, it is the same as its parts.
    """

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        self.basic_ops: Any = torch.nn.ModuleList(basic_ops)
        if not self.basic_ops or not all(isinstance(op, FusibleOperation) for op in self.basic_ops):
            raise ValueError(
                f"basic_ops is {list(self.basic_ops)}, expected one or more operations."
            )

    @property
    def is_fused_op(self) -> bool:
        return True

    def _parts(self) -> Iterable[Any]:
        """`basic_ops`, in a fraction of the host time."""
        parts: Any = self._modules["basic_ops"]
        return parts._modules.values()

    @property
    def num_extra_inputs(self) -> int:
        """Those that no channel gives."""
        bound = sum(len(op._channels.inputs) for op in self._parts() if op._channels)
        return sum(op.num_extra_inputs for op in self._parts()) - bound

    def get_input_quantizer(self) -> Quantizer | None:
        """That of its first operation."""
        return self.basic_ops[0].get_input_quantizer()

    def get_grad_output_quantizer(self) -> Quantizer | None:
        """That of its last operation."""
        return self.basic_ops[-1].get_grad_output_quantizer()

    def forward(
        self,
        input: Tensor,
        *extra_inputs: Tensor,
        basic_op_kwargs: list[dict[str, Any]] | None = None,
    ) -> Any:
        """As `Sequential`. `basic_op_kwargs` has the keyword arguments of each basic operation."""
        if basic_op_kwargs is not None and len(basic_op_kwargs) != len(self.basic_ops):
            raise ValueError(
                f"basic_op_kwargs has {len(basic_op_kwargs)} entries, "
                f"expected {len(self.basic_ops)}."
            )
        opened: list[Any] = [self]
        items = _pipeline.items_of(self._parts(), basic_op_kwargs, opened)
        return _pipeline.run(self, items, opened, input, extra_inputs)
