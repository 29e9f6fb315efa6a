"""A value on its way through operations.

Operations add their stages to it, and nothing runs until someone needs the value. Then all the
stages that wait run as one chain, which is all there is to the fusion of built-in operations.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend import ops_for
from .._backend.device import compute_dtype
from .._checks import check_tensor, prepared_input
from .._core.dense import MainGrads
from .._core.function import Call, apply_eagerly
from .._core.plan import Chain, Mode
from .._core.postponed import Postponed
from .._scaling import custom, joint, region, replay
from ._joining import by_gemm, joined

Shape = tuple[int, ...]


class Flow:
    shape: Shape  # of the value, once `inspect` has been called
    dtype: torch.dtype

    def __init__(self, x: Any) -> None:
        self.extra_outputs: list[Tensor] = []
        self.set(x)

    def set(self, x: Any) -> None:
        self.source = x  # what the waiting stages start from
        self._pieces: list[str] = []
        self._tensors: list[Any] = []
        self._linears: list[Any] = []
        self._ends_in_gemm = False  # so the last two tensors are its bias and its addend

    def value(self) -> Any:
        """As it comes, which after an ordinary module may be anything."""
        if self._pieces:
            chain = (tuple(self._pieces), self.dtype, (self.source, *self._tensors), self._linears)
            if torch.compiler.is_compiling():
                from . import _compiled

                self.set(_compiled.run_chain(*chain))
            else:
                self.set(_run_chain(*chain))
        return self.source

    def plain(self) -> Tensor:
        """The value, dequantized."""
        return prepared_input("input", self.value())

    def inspect(self, op: object, width: int | None = None) -> Shape:
        """The value's shape, checked as the input of a stage of `op`."""
        if not self._pieces:
            x = self.source = prepared_input("input", self.source)
            check_tensor("input", x)
            self.shape, self.dtype = tuple(x.shape), x.dtype
        if not self.shape or (width is not None and self.shape[-1] != width):
            expected = "at least one dimension" if width is None else f"a last dimension of {width}"
            raise ValueError(
                f"The input of {type(op).__name__} has shape {list(self.shape)}, "
                f"expected {expected}."
            )
        return self.shape

    def autocast_or(self, dtype: torch.dtype) -> torch.dtype:
        chosen, is_on = compute_dtype(self.source)
        return chosen if is_on else dtype

    def add(self, piece: Chain, tensors: Sequence[Any], shape: Shape, dtype: torch.dtype) -> None:
        """After `inspect`: stages that compute in `dtype`, and whose output has `shape`."""
        if dtype != self.dtype:
            self.value()
        self._pieces.append(piece.key)
        self._tensors.extend(tensors)
        self.shape, self.dtype, self._ends_in_gemm = shape, dtype, False

    def add_gemm(self, linear: Any, weight: Tensor, shape: Shape) -> None:
        # A chain's weight gradients all go one way.
        if self._linears and self._linears[0]._into_main_grad != linear._into_main_grad:
            self.value()
        self.add(linear._chain, (weight, None, None), shape, self.autocast_or(weight.dtype))
        self._linears.append(linear)
        self._ends_in_gemm = not linear._sums_over_ranks

    def run_experts(
        self, linear: Any, tensors: Sequence[Any], shape: Shape, dtype: torch.dtype
    ) -> None:
        """A grouped product ends its chain, in which it is the only GEMM."""
        if self._linears:
            self.value()
        self.add(linear._chain, tensors, shape, dtype)
        self._linears.append(linear)
        self.value()

    def gemm_takes_bias(self, bias: Tensor) -> bool:
        """Give it to the GEMM that makes the value, if there is one."""
        takes = self._ends_in_gemm and self._tensors[-2] is None
        if takes:
            self._tensors[-2] = bias
        return takes

    def gemm_takes_addend(self, addend: Tensor) -> bool:
        """Likewise, for a tensor that needs no broadcast or cast."""
        takes = (
            self._ends_in_gemm
            and (addend.dtype, addend.device) == (self.dtype, self.source.device)
            and tuple(addend.shape) == self.shape
        )
        if takes:
            self._tensors[-1], self._ends_in_gemm = addend, False
        return takes


def _run_chain(
    pieces: tuple[str, ...], dtype: torch.dtype, tensors: Sequence[Any], linears: Sequence[Any]
) -> Tensor:
    frame = region.local.thread.frame if linears else region.OFF
    firsts = [op._scaler.log.find() for op in linears] if region.in_backward() else []
    frame = replay.frame_to_follow(frame, firsts[0]) if firsts else frame
    if frame.policy is None or frame.recipe is None or not frame.recipe.custom():
        return _run_under(frame, pieces, dtype, tensors, linears, firsts)

    # The factory is asked about each operation apart, and its answers need not go together.
    x = tensors[0]
    for index, (op, (own, at)) in enumerate(zip(linears, by_gemm(pieces))):
        first = firsts[index : index + 1]
        its = replay.frame_to_follow(frame, first[0]) if first else frame
        if its.policy is not None and its.policy.factory is not None:
            its = custom.resolved(its, op._scaler, *op._roles())
        x = _run_under(its, own, dtype, (x, *tensors[at]), [op], first)
    return x


def _run_under(
    frame: region.Frame,
    pieces: tuple[str, ...],
    dtype: torch.dtype,
    tensors: Sequence[Any],
    linears: Sequence[Any],
    firsts: Sequence[Any],  # in a recomputation, how each linear operation ran
) -> Tensor:
    x, mode = tensors[0], Mode(frame.policy, frame.enabled, False, dtype, True)
    plan = joined(x.shape[-1], pieces).plan(mode, tensors, linears)
    call = Call(plan, ops_for(x), joint.begin(linears, frame, firsts, plan, x))
    if linears:
        _route_weight_gradients(call, linears[0], tensors)
    return apply_eagerly(call, *tensors)


def _route_weight_gradients(call: Call, linear: Any, tensors: Sequence[Any]) -> None:
    if linear._into_main_grad:
        call.main_grads = MainGrads.of(call.plan.gemms, tensors, accumulate=True)
    if linear._backlog is not None:
        call.postponed = Postponed(linear._backlog, (None, *tensors[1:]))


def unquantized_gradients(
    linear: Any, tensors: Sequence[Any], weights: Sequence[Any], dy: Tensor
) -> list[Any]:
    """Of the `tensors` of one operation's chain, from a second forward pass. `weights` are the
    parameters themselves, which a saved tensor may only be a copy of."""
    needs = [True, *[t is not None and t.requires_grad for t in tensors[1:]]]
    leaves: Any = [t if t is None else t.detach().requires_grad_(n) for t, n in zip(tensors, needs)]
    with torch.enable_grad():
        chain = joined(leaves[0].shape[-1], (linear._chain.key,))
        call = Call(chain.plan(Mode(None, False, False, dy.dtype, True), leaves), ops_for(dy))
        _route_weight_gradients(call, linear, (None, *weights))
        y = apply_eagerly(call, *leaves)
    wanted = list(itertools.compress(leaves, needs))
    found = iter(torch.autograd.grad(y, wanted, dy, allow_unused=True))
    return [next(found) if needed else None for needed in needs]
