"""How tensors travel among the ranks that share a sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._collectives import Group, all_gather, all_to_all, reduce_scatter, start_passing_on, wait


class Ring:
    """Each rank's keys and values visit the others in turn, and their gradients follow.

    The next ones travel while these are worked on.
    """

    def __init__(self, kv: Tensor, group: Group, rank: int) -> None:
        self._next, self._group, self._rank = kv[None], group, rank
        self._sum: Tensor | None = None

    def take(self, step: int) -> tuple[int, Tensor]:
        """The rank whose turn it is, and its tensor."""
        kv = self._next if step == 0 else wait(self._next)
        if step + 1 < self._group.size:
            self._next = start_passing_on(kv, self._group, self._rank)
        return (self._rank - step) % self._group.size, kv[0]

    def give(self, gradient: Tensor) -> None:
        """This rank's share of the gradient of what it took last."""
        total = gradient[None] if self._sum is None else gradient[None] + wait(self._sum)
        self._sum = start_passing_on(total, self._group, self._rank)

    def own_gradient(self) -> Tensor:
        assert self._sum is not None
        return wait(self._sum)[0]


class Gather:
    """The same service by one collective in each direction."""

    def __init__(self, kv: Tensor, group: Group, rank: int) -> None:
        self._all, self._group = all_gather(kv[None], group), group
        self._gradients: list[Tensor] = []

    def take(self, step: int) -> tuple[int, Tensor]:
        return step, self._all[step]

    def give(self, gradient: Tensor) -> None:
        self._gradients.append(gradient)

    def own_gradient(self) -> Tensor:
        return reduce_scatter(torch.stack(self._gradients), self._group)[0]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_to_all(x.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient.contiguous(), ctx.group), None


def exchange(x: Tensor, group: Group, scatter: int, gather: int) -> Tensor:
    """Divide the dimension `scatter` among the ranks, and join what they send along `gather`."""
    parts = x.unflatten(scatter, (group.size, x.shape[scatter] // group.size)).movedim(scatter, 0)
    return _Exchange.apply(parts, group).movedim(0, gather).flatten(gather, gather + 1)


class _Reorder(torch.autograd.Function):
    """Autograd's own gradient of a selection would clear a tensor and add to it with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(inverse)
        return x.index_select(dim, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.index_select(ctx.dim, ctx.saved_tensors[0]), None, None, None


class Order:
    """A permutation of tokens, or None for the identity."""

    def __init__(self, indices: Tensor | None) -> None:
        self._indices = None if indices is None else (indices, indices.argsort())

    def apply(self, x: Tensor, dim: int) -> Tensor:
        return x if self._indices is None else _Reorder.apply(x, dim, *self._indices)

    def undo(self, x: Tensor, dim: int) -> Tensor:
        return x if self._indices is None else _Reorder.apply(x, dim, *self._indices[::-1])
