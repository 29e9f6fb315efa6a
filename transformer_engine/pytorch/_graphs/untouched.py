"""Warm-up runs a model for real. This puts aside all that it would change, and then back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.postponed import Backlog
from .._scaling import registry
from . import gpu


class Untouched(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}
        self._main_grads = self.enter_context(contextlib.ExitStack())
        self._scratch: dict[Any, Tensor] = {}
        self._trained: list[Tensor] = []
        self._by_alias: dict[int, Tensor] = {}
        self._buffers: dict[tuple[Any, str], Any] = {}  # by module and name, as they were at first

    def protect_globals(self, device: torch.device) -> None:
        """Random streams and delayed scales. Modules that run get scales that are the graph's."""
        for generator in gpu.generators(device):
            self.callback(generator.set_state, generator.get_state())
        for scaler in filter(None, map(registry.find, range(registry.count()))):
            self._replace(scaler, "state", None)
            self._replace(scaler, "enabled", scaler.enabled)
        # Casts that torch.autocast keeps would outlive a change of the weights.
        self.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        if warns := getattr(torch._C, "_warn_on_accumulate_grad_stream_mismatch", None):
            switch = torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch
            self.callback(switch, warns())  # it is about the capture, which `_untie` protects
            switch(False)

    def protect_module(self, module: Any) -> None:
        if not self._is_new(module):
            return
        self.protect_leaves(module.parameters(recurse=False))
        self._buffers |= {(module, name): buffer for name, buffer in module._buffers.items()}
        for buffer in filter(self._is_new, module.buffers(recurse=False)):
            self.callback(buffer.data.copy_, buffer.detach().clone())
        if hasattr(module, "_cached_weights"):
            self._replace(module, "_cached_weights", (None, None))
        if getattr(module, "_backlog", None) is not None:
            self._replace(module, "_backlog", Backlog())

    def protect_leaves(self, leaves: Iterable[Any]) -> None:
        """Their gradients, and their hooks, which run when a replay hands a gradient over."""
        for leaf in filter(self._is_new, leaves):
            self._replace(leaf, "grad", None)
            self._trained += [leaf] * leaf.requires_grad
            for hooks in filter(None, (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)):
                self.callback(hooks.update, hooks.copy())
                hooks.clear()
            if hasattr(leaf, "grad_added_to_main_grad"):
                self._replace(leaf, "grad_added_to_main_grad", False)
            if isinstance(total := getattr(leaf, "main_grad", None), Tensor):
                self._main_grads.callback(setattr, leaf, "main_grad", total)
                leaf.main_grad = self._scratch_like(total)

    def end_warm_up(self) -> None:
        """A capture changes no values, and needs each `main_grad` at its real address."""
        self._main_grads.close()
        self._scratch.clear()
        for leaf in self._trained:
            self._untie(leaf)

    def _untie(self, leaf: Any) -> None:
        """A leaf's autograd node keeps the stream that it was made on, for as long as anything
        holds it. One from an earlier loss would spoil the capture, and one from the capture would
        make later steps wait. So an alias has the leaf's own node meanwhile. That comes after
        warm-up, since a view that a module then stores must stay tied to the leaf."""
        alias = leaf.detach().requires_grad_()
        if hasattr(leaf, "grad_dtype"):  # from PyTorch 2.10
            alias.grad_dtype = leaf.grad_dtype
        torch._C._swap_tensor_impl(leaf, alias)
        self.callback(torch._C._swap_tensor_impl, leaf, alias)
        self._by_alias[id(alias)] = leaf

    def owners_of(self, leaves: Iterable[Tensor]) -> list[Tensor]:
        """In the capture, a view that was made earlier leads to its parameter's alias."""
        return [self._by_alias.get(id(leaf), leaf) for leaf in leaves]

    @contextlib.contextmanager
    def refusing_new_buffers(self) -> Iterator[None]:
        """Around the capture. Warm-up may fill a cache, but a replay would not assign again."""
        held = {(module, name): module._buffers.get(name) for module, name in self._buffers}
        yield
        replaced = [(m, name) for (m, name), was in held.items() if m._buffers.get(name) is not was]
        for module, name in replaced:
            module._buffers[name] = self._buffers[module, name]
        if replaced:
            raise RuntimeError(
                f"Each call assigns a new tensor to the buffer {type(module).__name__}.{name}, "
                "which a graph cannot do. Update it in place."
            )

    def _scratch_like(self, tensor: Tensor) -> Tensor:
        kind = (tensor.shape, tensor.dtype, tensor.device)
        if kind not in self._scratch:
            self._scratch[kind] = torch.zeros_like(tensor)
        return self._scratch[kind]

    def _is_new(self, thing: Any) -> bool:
        known, self._seen[id(thing)] = id(thing) in self._seen, thing
        return not known

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)
