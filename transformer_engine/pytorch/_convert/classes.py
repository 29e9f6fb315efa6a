"""A module is converted by giving it a subclass of its class.

So it stays the same object, with its parameters, its hooks and its place in every parent.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch


class Converted(torch.nn.Module):
    """The base of the mixins that `class_for` puts ahead of a module's own class."""

    _mixin: ClassVar[type[Converted]]
    _original: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(module)(...)` builds what it built before: a module that is not converted."""
        self.__class__ = original = self._original
        original.__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle could not find the class by its name."""
        if "_original" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, (self._mixin, self._original), self.__getstate__()

    def _get_name(self) -> str:
        return f"te.{type(self).__name__}"

    @classmethod
    def _members_for(cls, original: Any) -> dict[str, Any]:
        """What the class that joins this mixin and `original` defines itself."""
        return {}


@functools.cache
def class_for(mixin: type[Converted], original: type) -> Any:
    """It has the name of `original`, by which libraries choose the layers to shard or to reset."""
    members = {"_mixin": mixin, "_original": original, "__module__": mixin.__module__}
    return type(original.__name__, (mixin, original), members | mixin._members_for(original))


def _blank(mixin: Any, original: Any) -> Any:
    return object.__new__(class_for(mixin, original))


def become(module: Any, mixin: Any, state: dict[str, Any]) -> None:
    """`state` is added where the module has no attribute of that name."""
    module.__class__ = class_for(mixin, module.__class__)
    vars(module).update(state | vars(module))


def original_class(module: Any) -> Any:
    return getattr(type(module), "_original", type(module))


def only_argument(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Models name a layer's one input in many ways."""
    given = (*args, *kwargs.values())
    if len(given) != 1:
        raise TypeError(f"{type(module).__name__} takes one input, but got {len(given)}.")
    return given[0]
