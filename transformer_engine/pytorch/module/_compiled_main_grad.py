"""`fuse_wgrad_accumulation` under `torch.compile`.

A `main_grad` is no input of the graph: frameworks make them views of one buffer, sometimes late,
and several microbatches write to each. Opaque ops find them while the backward pass runs, by a
*ticket* that the forward pass gave out.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._backend import library
from .._backend.dispatch import ops_on
from .._core.dense import MainGrads, groups_of
from .._core.function import Call, ChainFunction
from .._scaling.in_graph import TracedTracker, opaque_op

# The ops claim to write its gradient, so they are kept even where no other gradient is wanted.
with torch.inference_mode(False):
    SINK = torch.zeros(1, device="cpu", requires_grad=True)

_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_ops = torch.ops.transformer_engine
_TARGET = "Tensor(a!) anchor, Tensor ticket, int index, bool accumulate"


@opaque_op(
    "(Tensor[] weights) -> Tensor",
    lambda weights: torch.empty(len(weights), dtype=torch.int64, device="cpu"),
)
def ticket_for(weights: Sequence[Tensor]) -> Tensor:
    _weights.update({id(weight): weight for weight in weights})
    return torch.tensor([id(weight) for weight in weights], device="cpu")


def _main_grad(anchor: Tensor, ticket: Tensor, index: int) -> Tensor:
    anchor.zero_()
    weight: Any = _weights.get(int(ticket[index]))
    if weight is None or getattr(getattr(weight, "main_grad", None), "shape", None) != weight.shape:
        raise RuntimeError(
            "fuse_wgrad_accumulation needs each weight to have a main_grad tensor of its own shape."
        )
    if hasattr(weight, "grad_added_to_main_grad"):
        weight.grad_added_to_main_grad = True
    return weight.main_grad


@opaque_op(f"({_TARGET}, Tensor gradient) -> ()")
def add_to_main_grad(anchor: Tensor, ticket: Tensor, index: int, add: bool, grad: Tensor) -> None:
    total = _main_grad(anchor, ticket, index)
    (total.add_ if add else total.copy_)(grad)


@opaque_op(
    f"({_TARGET}, Tensor a, Tensor b, Tensor? a_scale_inv, Tensor? b_scale_inv, "
    "Tensor(b!)? workspace, bool a_transposed, bool b_transposed, int a_scaling, int b_scaling, "
    "int a_format, int b_format, bool fast) -> ()"
)
def gemm_into_main_grad(anchor: Tensor, ticket: Tensor, index: int, add: bool, *rest: Any) -> None:
    total = _main_grad(anchor, ticket, index)
    ops_on(total.device).gemm(*rest[:4], None, None, total, *rest[4:-1], add, rest[-1])


def _stand_in(like: Tensor, shape: Sequence[int], dtype: torch.dtype, marked: bool) -> Any:
    weight: Any = like.new_empty(shape, dtype=dtype)
    weight.main_grad = like.new_empty(shape, dtype=torch.float32)
    if marked:
        weight.grad_added_to_main_grad = False
    return weight


class _Accumulation:
    """One traced backward pass. The stages write to stand-ins, which ops add to the real thing.
    A GEMM that alone fills a stand-in goes straight there, and the stand-in is never allocated."""

    def __init__(self, call: Call, ticket: Tensor, like: Tensor) -> None:
        assert call.main_grads is not None
        kinds, self._accumulate = call.main_grads
        self.anchor, self._ticket = torch.empty(1, device="cpu"), ticket
        needs = [need for step in call.plan.gemms for need in step.needs_grads[: groups_of(step)]]
        stand_ins = [_stand_in(like, *kind) for kind in kinds]
        self._owed = {i: w.main_grad for i, w in enumerate(stand_ins) if needs[i]}
        ops = call.ops
        if call.plan.setting.dtype != torch.float16:  # where an overflow is marked afterwards
            ops = SimpleNamespace(**{**vars(ops), "gemm": self._gemm})
        self.call = replace(call, ops=ops, main_grads=MainGrads(stand_ins, False))

    def _gemm(self, *operands: Any) -> None:
        index = next((i for i, owed in self._owed.items() if owed is operands[6]), None)
        if index is None:
            return library.ops.gemm(*operands)
        del self._owed[index]
        target = (self.anchor, self._ticket, index, self._accumulate)
        return _ops.gemm_into_main_grad(*target, *operands[:4], *operands[7:-2], operands[-1])

    def finish(self) -> None:
        for index, gradient in self._owed.items():
            _ops.add_to_main_grad(self.anchor, self._ticket, index, self._accumulate, gradient)


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, ticket: Tensor, sink: Tensor, *tensors: Any) -> Any:
        ctx.ticket = ticket
        return ChainFunction.forward(ctx, call, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        accumulation = _Accumulation(ctx.call, ctx.ticket, grads[0])
        if isinstance(ctx.call.tracker, TracedTracker):
            ctx.call.tracker.last_anchor = accumulation.anchor
        inner = SimpleNamespace(call=accumulation.call, saved_tensors=ctx.saved_tensors)
        _, *result = ChainFunction.backward(inner, *grads)
        accumulation.finish()
        return None, None, accumulation.anchor, *result


def apply(call: Call, tensors: Sequence[Any], sink: Tensor, accumulate: bool, marks: Any) -> Any:
    """`marks` says which of `tensors` have Megatron's `grad_added_to_main_grad`."""
    places = MainGrads.of(call.plan.gemms, range(len(tensors)), accumulate).weights
    ticket = _ops.ticket_for([tensors[place] for place in places])
    kinds = [(tensors[place].shape, tensors[place].dtype, marks[place]) for place in places]
    call.main_grads = MainGrads(kinds, accumulate)
    return _Accumulating.apply(call, ticket, sink, *tensors)
