"""What the optimizers share: gradients, and saving and loading."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._lists import check_like, check_writable, local

Group = dict[str, Any]


class FusedOptimizer(torch.optim.Optimizer):
    """A step checks all its tensors before it changes one, and so does loading."""

    _ATTRIBUTES: ClassVar[tuple[str, ...]]  # those of a subclass that a copy needs
    use_decoupled_grad = False

    def __init__(self, params: Any, defaults: Group, set_grad_none: bool | None) -> None:
        self._check_group(defaults)
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        if set_grad_none is not None:
            message = "set_grad_none is deprecated. Give set_to_none to zero_grad instead."
            warnings.warn(message, DeprecationWarning, stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("set_grad_none", *self._ATTRIBUTES)}
        return {**super().__getstate__(), **own}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients, or fill them with zeros if `set_to_none` is False."""
        asked = {bool(choice) for choice in (set_to_none, self.set_grad_none) if choice is not None}
        if len(asked) > 1:
            raise ValueError(
                f"set_to_none is {set_to_none}, but set_grad_none was {self.set_grad_none}."
            )
        drop = False not in asked
        if not self.use_decoupled_grad:
            super().zero_grad(drop)
            return
        for param in (param for group in self.param_groups for param in group["params"]):
            grad = getattr(param, "decoupled_grad", None)
            param.decoupled_grad = None if drop or grad is None else grad.detach().zero_()

    def _check_group(self, group: Group) -> None:
        """Options of `torch.optim` arrive with its state dicts, and would go unnoticed."""
        for name in ("amsgrad", "maximize"):
            if group.get(name):
                raise RuntimeError(f"{name} is True, which {type(self).__name__} does not support.")

    def _gradients(self, group: Group) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter that has a gradient, once, with this rank's shard of that."""
        self._check_group(group)
        field = "decoupled_grad" if self.use_decoupled_grad else "grad"
        for param in dict.fromkeys(group["params"]):
            if (grad := getattr(param, field, None)) is None:
                continue
            shard = local(param)
            if shard is not param and getattr(grad, "placements", None) not in (
                None,
                param.placements,
            ):
                grad = grad.redistribute(placements=param.placements)
            check_like("A parameter", shard, shard)
            check_writable("A parameter", shard)
            check_like(f"A parameter's {field}", local(grad), shard)
            yield param, local(grad)

    def _saved_params(self, state_dict: dict[str, Any]) -> dict[Any, Tensor]:
        """The parameter that each key of a state dict stands for."""
        both = (state_dict["param_groups"], self.param_groups)
        saved, own = ([len(group["params"]) for group in groups] for groups in both)
        if saved != own:
            raise ValueError(f"The state dict has groups of {saved} parameters, expected {own}.")
        return dict(zip(*((p for group in groups for p in group["params"]) for groups in both)))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of the state of this class, or of its kin in `torch.optim`."""
        loaded: dict[str, Any] = {}

        # Between the user's hooks. PyTorch would cast each state to its parameter's dtype.
        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            params = self._saved_params(saved)
            states = {params[key]: state for key, state in saved["state"].items() if key in params}
            groups = [{**self.defaults, **group} for group in saved["param_groups"]]
            for group, own in zip(groups, self.param_groups):
                self._adopt_group(group, own["params"], states)
            loaded.update(self._loaded_attributes(states))
            others = {key: state for key, state in saved["state"].items() if key not in params}
            return {**saved, "state": others, "param_groups": groups}

        def install(_: Any) -> None:
            self.state.update(loaded.pop("state"))
            vars(self).update(loaded)

        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(install, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _adopt_group(self, group: Group, params: list[Tensor], states: dict[Tensor, Any]) -> None:
        """Check a saved group, and put it in this class's form."""
        self._check_group(group)

    def _loaded_attributes(self, states: dict[Tensor, Any]) -> dict[str, Any]:
        """New values for `state`, and for whatever goes with it."""
        raise NotImplementedError


def shard_for(name: str, value: Any, param: Tensor) -> Tensor:
    """This rank's part of a state that was saved or given, on the parameter's device."""
    shard, value = local(param), local(value)
    if not isinstance(value, Tensor) or value.shape != shard.shape:
        found = list(value.shape) if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{name} is {found}, expected its parameter's shape, {list(shard.shape)}.")
    return value.detach().to(shard.device)


def sharded_as(param: Any, shard: Tensor) -> Tensor:
    """A DTensor if the parameter is one, so that a distributed checkpoint can place it."""
    if local(param) is param:
        return shard
    layout = {"shape": param.shape, "stride": param.stride()}
    return type(param).from_local(shard, param.device_mesh, param.placements, **layout)


def evaluate(closure: Any) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
