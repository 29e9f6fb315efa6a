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


def wait(x: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(x)


def _run(name: str, *operands: Any) -> Tensor:
    return wait(getattr(torch.ops._c10d_functional, name)(*operands))


def all_reduce(x: Tensor, group: Group, operation: str = "sum") -> Tensor:
    return _run("all_reduce", x, operation, group.name)


def all_gather(x: Tensor, group: Group) -> Tensor:
    return _run("all_gather_into_tensor", x, group.size, group.name)


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return _run("reduce_scatter_tensor", x, "sum", group.size, group.name)


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """`x` has a row for each rank."""
    return _run("all_to_all_single", x, [1] * group.size, [1] * group.size, group.name)


def start_passing_on(x: Tensor, group: Group, rank: int) -> Tensor:
    """Send `x` to the next rank. `wait` for the result, which is that of the rank before."""
    taken, sent = (
        [x.shape[0] if other == (rank + step) % group.size else 0 for other in range(group.size)]
        for step in (-1, 1)
    )
    return torch.ops._c10d_functional.all_to_all_single(x, taken, sent, group.name)


COLLECTIVES: dict[str, Callable[[Tensor, Group], Tensor]] = {
    "identity": lambda x, group: x,
    "all_reduce": all_reduce,
    "reduce_scatter": reduce_scatter,
}


def differing_sizes(sizes: list[int], device: torch.device, *groups: Group) -> list[Any] | None:
    """Those of all ranks of a grid of groups, unless they agree. It waits for the device."""
    gathered = torch.tensor([sizes], device=device)
    for group in groups:
        gathered = all_gather(gathered, group)
    found = gathered.tolist()
    return found if any(each != sizes for each in found) else None


def check_same_shape(name: str, x: Tensor, group: Group) -> None:
    """Raise on every rank if they differ, since a gather would hang. It waits for the device."""
    if sizes := differing_sizes([len(x), x.numel()], x.device, group):
        raise ValueError(
            f"The first dimension and the size of {name} are {sizes} on the ranks of its group, "
            f"expected the same on each. Pad the sequence to a multiple of {group.size}."
        )
