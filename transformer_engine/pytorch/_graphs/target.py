"""A callable that is to be graphed, with the options that are its own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._scaling import region
from ..quantization import autocast

FIRST = "is_first_microbatch"
_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


class Target:
    """`setting` holds the arguments of its autocast. If `ordered`, its graphs will stand in for
    the whole call of a module, and not just for `forward`."""

    def __init__(
        self, given: Any, setting: tuple[Any, ...], hooks: Mapping[str, Any] | None, ordered: bool
    ) -> None:
        if not callable(given):
            raise TypeError(f"modules has a {type(given).__name__}, expected a module or function.")
        if unknown := sorted(set(hooks or ()) - set(_HOOKS)):
            raise ValueError(f"capture_time_hooks has the keys {unknown}, expected only {_HOOKS}.")
        self.given, self.setting, self.hooks, self.ordered = given, setting, hooks or {}, ordered
        self.module = given if isinstance(given, torch.nn.Module) else None
        forward = given if self.module is None else given.forward
        self.eager = getattr(forward, "ungraphed", forward)
        if ordered and self.module is not None and any(getattr(given, f"_{h}") for h in _HOOKS):
            raise RuntimeError(
                f"A {type(given).__name__} has hooks, which graphs for an _order would not run. "
                "Remove them, or pass them as capture_time_hooks."
            )

    def takes_first(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether a call like this sample can have the keyword `is_first_microbatch`."""
        try:
            names = list(inspect.signature(self.eager).parameters)
        except ValueError:  # a built-in function
            names = []
        return FIRST in kwargs or FIRST in names[len(args) :]

    def autocast(self) -> autocast:
        return autocast(*self.setting)

    def is_set_as(self, frame: region.Frame) -> bool:
        enabled, calibrating, recipe, _ = self.setting
        policy = recipe._policy if enabled or calibrating else None
        return (frame.enabled, frame.calibrating, frame.policy) == (enabled, calibrating, policy)

    def run_hooks(self, kind: str) -> None:
        for hook in self.hooks.get(kind, {}).values():
            if hook(self.given) is not None:
                raise RuntimeError(f"One of capture_time_hooks' {kind} returned a value.")
