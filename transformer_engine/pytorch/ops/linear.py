"""`Linear`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._backend.device import Device
from .._checks import check_choice, check_size, divide
from .._collectives import group_of
from .basic import AllReduce, BasicLinear, Bias, ReduceScatter
from .op import FusedOperation, FusibleOperation

_NAMES = ("weight", "bias")  # each is also that of a parameter of the basic operation at its index


class Linear(FusedOperation):
    """`y = x @ weight.T + bias`: a `BasicLinear`, whose options it has, and a `Bias`.

    `weight` and `bias` are theirs, and the state dict has them as `basic_ops.0.weight` and
    `basic_ops.1.bias`. It loads either spelling. With `tensor_parallel_mode="row"`, each rank adds
    a bias of its own before the ranks' outputs are summed.
    """

    weight: Any
    bias: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        check_size("in_features", in_features)
        check_choice("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        ranks, split = tensor_parallel_group, tensor_parallel_mode == "column"
        reduction = []
        if tensor_parallel_mode == "row":
            size = getattr(group_of(ranks), "size", 1)
            in_features = divide("in_features", in_features, "the group's size", size)
            reduction = [(ReduceScatter if sequence_parallel else AllReduce)(ranks)]
        place: Any = {"device": device, "dtype": dtype, "tensor_parallel_group": ranks}
        ops: list[FusibleOperation] = [
            BasicLinear(
                in_features,
                out_features,
                tensor_parallel_mode="column" if split else None,
                sequence_parallel=sequence_parallel,
                rng_state_tracker_function=rng_state_tracker_function,
                accumulate_into_main_grad=accumulate_into_main_grad,
                **place,
            )
        ]
        if bias:
            ops.append(Bias(out_features, tensor_parallel=split, **place))
        super().__init__([*ops, *reduction])
        self._names = _NAMES[: len(ops)]
        self._parameters.update(dict.fromkeys(_NAMES))
        self._follow_owners()
        self.register_load_state_dict_post_hook(Linear._follow_owners)  # for `assign=True`

    @property
    def name(self) -> str | None:
        """Its `BasicLinear`'s, for the factory of a `CustomRecipe`. It may be set."""
        return self.basic_ops[0].name

    @name.setter
    def name(self, name: str | None) -> None:
        self.basic_ops[0].name = name

    def _owners(self) -> Iterable[tuple[str, Any]]:
        return zip(self._names, self._parts())

    def _follow_owners(self, *_: Any) -> None:
        for name, op in self._owners():
            self._parameters[name] = getattr(op, name)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """A new `weight` or `bias` also goes to its basic operation."""
        if name in _NAMES and (param is None) == (name in self._names):
            raise ValueError(f"{name} cannot be added to a Linear or removed. Build a new one.")
        super().register_parameter(name, param)
        if name in self._names:
            setattr(self.basic_ops[self._names.index(name)], name, param)

    def _prepare(self, x: Any) -> None:
        for name, op in self._owners():
            own = self._tensor(name)
            if own.is_meta:
                op._prepare(x)
                self._parameters[name] = getattr(op, name)
            elif own is not op._tensor(name):
                raise RuntimeError(
                    f"The {name} of a Linear is no longer that of its {type(op).__name__}. Assign "
                    "a parameter to the Linear itself. To parametrize one, use a BasicLinear."
                )

    def reset_parameters(self) -> None:
        """Initialize the parameters again. Those on the meta device become real."""
        for _, op in self._owners():
            op.reset_parameters()
        self._follow_owners()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._follow_owners()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._names:
            destination.pop(prefix + name, None)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        for index, name in enumerate(self._names):
            if prefix + name in state_dict:
                values = state_dict.pop(prefix + name)
                state_dict.setdefault(f"{prefix}basic_ops.{index}.{name}", values)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        missing[:] = [key for key in missing if key not in [prefix + name for name in self._names]]
