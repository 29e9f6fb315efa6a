"""`Sequential`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from . import _pipeline
from ._memory import Memory
from .op import BasicOperation


class Sequential(Module):
    """Runs its modules in turn, and fuses neighbouring operations. Any module may be among them.

    It takes the modules, or one dict of them by name, and is edited as a list is. A module keeps
    its name, and so its keys in the state dict, when an earlier one is deleted.
    """

    _modules: dict[str, Any]

    def __init__(self, *args: Any) -> None:
        super().__init__()
        self._memory = Memory()
        if len(args) == 1 and isinstance(args[0], dict):
            for name, module in args[0].items():
                self.add_module(name, _checked(module))
        else:
            self.extend(args)

    def _names(self, index: int | slice) -> list[str]:
        names = list(self._modules)
        if isinstance(index, slice):
            return names[index]
        if not -len(names) <= index < len(names):
            raise IndexError(f"The index is {index}, but there are {len(names)} modules.")
        return [names[index]]

    def __getitem__(self, index: int | slice) -> Any:
        modules = [self._modules[name] for name in self._names(index)]
        return Sequential(*modules) if isinstance(index, slice) else modules[0]

    def __setitem__(self, index: int, module: Module) -> None:
        (name,) = self._names(index)
        self.add_module(name, _checked(module))

    def __delitem__(self, index: int | slice) -> None:
        for name in self._names(index):
            del self._modules[name]

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __iadd__(self, modules: Iterable[Module]) -> Sequential:
        return self.extend(modules)

    def __add__(self, modules: Iterable[Module]) -> Sequential:
        return Sequential(*self, *modules)

    def append(self, module: Module) -> Sequential:
        last = max((int(name) for name in self._modules if name.isdecimal()), default=-1)
        self.add_module(str(last + 1), _checked(module))
        return self

    def extend(self, modules: Iterable[Module]) -> Sequential:
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, idx: int, module: Module) -> Sequential:
        modules = list(self)
        modules.insert(idx, module)
        self.append(module)
        self._modules.update(zip(list(self._modules), modules))
        return self

    def pop(self, idx: int | slice) -> Module:
        module = self[idx]
        del self[idx]
        return module

    def forward(
        self,
        input: Tensor,
        *extra_inputs: Tensor,
        op_kwargs: Mapping[Module | int, dict[str, Any]] | None = None,
    ) -> Any:
        """The output; in a tuple with the operations' extra outputs, if there are any.

        The operations take `extra_inputs` in turn. `op_kwargs` has keyword arguments for basic
        operations, each given by its index or as itself.
        """
        options = self._options(op_kwargs) if op_kwargs else None
        opened: list[Any] = []
        items = _pipeline.items_of(self._modules.values(), options, opened)
        return _pipeline.run(self, items, opened, input, extra_inputs)

    def _options(self, op_kwargs: Mapping[Any, dict[str, Any]]) -> list[dict[str, Any]]:
        options: dict[str, dict[str, Any]] = {name: {} for name in self._modules}
        for key, given in op_kwargs.items():
            own = [name for name, module in self._modules.items() if module is key]
            names = self._names(key) if isinstance(key, int) else own
            if not (names and isinstance(self._modules[names[0]], BasicOperation)):
                raise ValueError(
                    f"op_kwargs has the key {key!r}, expected a basic operation of this "
                    "Sequential, or the index of one."
                )
            for name in names:
                options[name].update(given)
        return list(options.values())


def _checked(module: Any) -> Module:
    if not isinstance(module, Module):
        raise TypeError(f"Sequential got {module!r}, expected an operation or a torch.nn.Module.")
    return module
