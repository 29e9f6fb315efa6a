"""Collectives along dimension 0. A group of one rank leaves the value as it is."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._checks import divide
from ..._collectives import COLLECTIVES, Group, all_gather, check_same_shape, group_of
from ..._core.plumbing import Communicate
from ..._core.stage import as_dtype
from .._flow import Flow, Shape
from .._joining import piece_of
from ..op import OperationContext
from ._base import BuiltIn, Gradients


def communicated(collective: str, x: Tensor, group: Group | None) -> Tensor:
    if group is None:
        return x
    function = all_gather if collective == "all_gather" else COLLECTIVES[collective]
    return function(as_dtype(x, x.dtype), group)


def shape_after(op: Any, collective: str, flow: Flow, shape: Shape, group: Group) -> Shape:
    """What becomes of a value of `shape`, which is checked so that no rank is left waiting."""
    if collective not in ("all_gather", "reduce_scatter"):
        return shape
    name, x = f"the input of {type(op).__name__}", flow.source
    if len(shape) < 2:
        raise ValueError(f"There is one dimension in {name}, expected tokens and features.")
    if collective == "reduce_scatter":
        rows = divide(f"The first dimension of {name}", shape[0], "the group's size", group.size)
        return (rows, *shape[1:])
    # On a GPU only the first call is checked, because the host has to wait for the answer.
    if not torch.compiler.is_compiling() and (x.is_cpu or (x.is_cuda and not op._has_checked)):
        check_same_shape(name, x.new_empty(()).expand(shape), group)
        op._has_checked = True
    return (shape[0] * group.size, *shape[1:])


class _Collective(BuiltIn):
    _THERE: ClassVar[str]
    _BACK: ClassVar[str]
    _has_checked = False

    def __init__(self, process_group: Any = None) -> None:
        """`process_group` None means all ranks."""
        super().__init__()
        self._group = group = group_of(process_group)
        self.process_group_size = 1 if group is None else group.size
        if group is not None:
            self._chain = piece_of(Communicate(group, self._THERE, self._BACK))

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        if self._group is None:
            return
        if len(shape := flow.inspect(self)) > 1:
            shape = shape_after(self, self._THERE, flow, shape, self._group)
            flow.add(self._chain, (), shape, flow.dtype)
        else:  # stages keep the last dimension, so a vector goes as a column
            flow.set(flow.value()[:, None])
            self._extend(flow)
            flow.set(flow.value()[:, 0])

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return communicated(self._BACK, grad_output, self._group), ()


class AllGather(_Collective):
    """[n, ...] from each rank to [ranks * n, ...]."""

    _THERE, _BACK = "all_gather", "reduce_scatter"


class ReduceScatter(_Collective):
    """This rank's [n, ...] of the sum of the ranks' [ranks * n, ...]."""

    _THERE, _BACK = "reduce_scatter", "all_gather"


class AllReduce(_Collective):
    """The sum over the ranks. They must all go on to compute the same, since the gradient passes
    unreduced, whatever `reduce_in_backward` says."""

    _THERE, _BACK = "all_reduce", "identity"

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)
