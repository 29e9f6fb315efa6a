"""What a graph knows of its modules' weights: where they are, and their cached FP8 forms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import ops_for
from .._backend.memory import allocator
from .._core.dense import FORWARD_SLOTS, groups_of
from .._core.function import _prepared_weights
from .._core.operand import Operand
from .._core.plan import Plan
from .._core.run import NO_SLOTS, Run


def _tensors_in(operands: Iterable[Operand]) -> list[Tensor]:
    fields = (getattr(operand, name) for operand in operands for name in Operand.__slots__)
    return [field for field in fields if isinstance(field, Tensor)]


def _place_of(tensor: Any) -> Any:
    if tensor is None:
        return None
    held, total = getattr(tensor, "_operand", None), tensor.__dict__.get("main_grad")
    data = tensor.data_ptr() if held is None else (held.data.data_ptr(), held.scale_inv.data_ptr())
    return id(tensor), data, tensor.requires_grad, total is not None and total.data_ptr()


class Addresses:
    """Of parameters and buffers. A graph cannot follow them when they move."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._entries = [
            (module, table, name, tensor, _place_of(tensor))
            for module in modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]

    def check(self) -> None:
        for module, table, name, _, place in self._entries:
            if _place_of(table.get(name)) != place:
                raise RuntimeError(
                    f"{type(module).__name__}.{name} has been replaced, moved, frozen or unfrozen, "
                    "or has another main_grad, since its graph was captured. Change tensors in "
                    "place, or call make_graphed_callables again."
                )


def weights_of(module: Any, plan: Plan) -> dict[int, Tensor]:
    """Those of a module's GEMMs, by their places among its chain's tensors."""
    return {
        place: module._joined(module.weight_names) if name == "weight" else getattr(module, name)
        for step in plan.gemms
        for place, name in enumerate(step.stage.parameters(step.width), step.parameters.start)
        if place - step.parameters.start < groups_of(step)
    }


class CachedWeights:
    """The FP8 weights that a graph reads in place of a module's own. They are filled outside it."""

    def __init__(self, module: Any, plan: Plan) -> None:
        self._module, self._plan = module, plan
        self._key, self._operands = module._cached_weights
        for operand in self._operands:  # a joined weight holds its parts' nodes, and their stream
            if getattr(operand.plain, "grad_fn", None) is not None:
                operand.plain = operand.plain.detach()
        self._slots: Any = NO_SLOTS
        if self._key[0].history is not None:  # a chain may have other modules' GEMMs before these
            gemm: Any = plan.gemms[0].stage
            others = (None,) * (FORWARD_SLOTS * gemm.index)
            self._slots = [others + own for own in module._scaler.state.forward._slots]

    def bring_up_to_date(self, first: bool) -> None:
        key, operands = self._module._cached_weights
        if operands is self._operands and not first:
            return
        if first or key != self._key or not operands:
            operands = self._quantized()
        pairs = zip(_tensors_in(self._operands), _tensors_in(operands), strict=True)
        moved = [(to, source) for to, source in pairs if to.data_ptr() != source.data_ptr()]
        if moved:  # not so for a weight that is FP8 already
            torch._foreach_copy_([to for to, _ in moved], [source for _, source in moved])
        self._module.__dict__["_cached_weights"] = (self._key, self._operands)

    def _quantized(self) -> Sequence[Operand]:
        module, plan = self._module, self._plan
        weights = weights_of(module, plan)
        tensors = [weights.get(place) for place in range(plan.steps[-1].parameters.stop)]
        like = _tensors_in(self._operands)[0]
        return _prepared_weights(Run(ops_for(like), allocator(like), 0, self._slots), plan, tensors)
