"""Collectives along dimension 0. They name their group, so they run eagerly and in graphs alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Group(NamedTuple):
    name: str
    size: int


def group_of(process_group: Any) -> Group | None:
    """None for a group of one. `process_group` None means all ranks."""
    if process_group is None:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        process_group = torch.distributed.group.WORLD
    size = process_group.size()
    return Group(process_group.group_name, size) if size > 1 else None


def process_group_of(group: Group) -> Any:
    name: Any = group.name
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def gather_objects(value: Any, group: Group) -> list[Any]:
    values = [None] * group.size
    torch.distributed.all_gather_object(values, value, process_group_of(group))
    return values


def _run(name: str, *operands: Any) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(getattr(ops, name)(*operands))


def all_reduce(x: Tensor, group: Group, operation: str = "sum") -> Tensor:
    return _run("all_reduce", x, operation, group.name)


def all_gather(x: Tensor, group: Group) -> Tensor:
    return _run("all_gather_into_tensor", x, group.size, group.name)


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return _run("reduce_scatter_tensor", x, "sum", group.size, group.name)


COLLECTIVES: dict[str, Callable[[Tensor, Group], Tensor]] = {
    "identity": lambda x, group: x,
    "all_reduce": all_reduce,
    "reduce_scatter": reduce_scatter,
}


def check_same_shape(name: str, x: Tensor, group: Group) -> None:
    """Raise on every rank if they differ, since a gather would hang. It waits for the device."""
    sizes = all_gather(torch.tensor([[len(x), x.numel()]], device=x.device), group).tolist()
    if any(size != sizes[0] for size in sizes):
        raise ValueError(
            f"The first dimension and the size of {name} are {sizes} on the ranks of its group, "
            f"expected the same on each. Pad the sequence to a multiple of {group.size}."
        )
