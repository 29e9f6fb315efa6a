"""Which mesh axis serves each kind of parallelism, and the logical axes of the layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
from flax import linen as nn
from jax.sharding import PartitionSpec

from ._mesh import axis_size, constrain, current_mesh

__all__ = [
    "BATCH_AXES",
    "HEAD_AXES",
    "HIDDEN_AXES",
    "HIDDEN_TP_AXES",
    "JOINED_AXES",
    "SEQLEN_AXES",
    "SEQLEN_CP_AXES",
    "SEQLEN_TP_AXES",
    "W_FSDP_AXES",
    "W_JOINED_AXES",
    "W_NO_SHARD_AXES",
    "W_TP_AXES",
    "MeshResource",
    "get_sharding_map_logic_axis_to_mesh_axis",
    "global_mesh_resource",
    "global_shard_guard",
    "with_sharding_constraint_by_logical_axes",
]

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"

_MeshAxes = str | tuple[str, ...] | None

# Part of the key of JAX's caches, so that a jitted function is traced again for another value.
_RESOURCE = jax.make_user_context(())


@dataclasses.dataclass
class MeshResource:
    """The name of the mesh axis for each kind of parallelism, or None.

    They are data, tensor, tensor with sequence, fully sharded data, pipeline, context and expert
    parallelism. No layer here is split over the pipeline or expert axis.
    """

    dp_resource: str | None = None
    tp_resource: str | None = None
    tpsp_resource: str | None = None
    fsdp_resource: str | None = None
    pp_resource: str | None = None
    cp_resource: str | None = None
    ep_resource: str | None = None


@contextmanager
def global_shard_guard(resource: MeshResource | None) -> Iterator[None]:
    """Make `resource` the current one in this thread. None leaves the current one as it is."""
    if resource is None:
        resource = global_mesh_resource()
    if not isinstance(resource, MeshResource):
        raise TypeError(f"mesh_resource is {resource!r}, expected a MeshResource.")
    for field, name in vars(resource).items():
        if name is not None and not isinstance(name, str):
            raise TypeError(f"{field} is {name!r}, expected the name of one mesh axis, or None.")
    with _RESOURCE(dataclasses.astuple(resource) if resource != MeshResource() else ()):
        yield


def global_mesh_resource() -> MeshResource:
    """A copy of the current resource. Outside any guard or `autocast`, all its fields are None."""
    return MeshResource(*_RESOURCE.value)


def get_sharding_map_logic_axis_to_mesh_axis() -> dict[str, _MeshAxes]:
    """The mesh axes that the current resource gives to each logical axis of the layers."""
    resource = global_mesh_resource()
    split = {field for field, name in vars(resource).items() if axis_size(name, field) > 1}
    if {"tp_resource", "tpsp_resource"} <= split:
        raise ValueError(
            f"tp_resource is {resource.tp_resource!r} and tpsp_resource is "
            f"{resource.tpsp_resource!r}, expected only one of them to have several devices."
        )
    with_sequence = "tpsp_resource" in split or resource.tp_resource is None
    tensor = resource.tpsp_resource if with_sequence else resource.tp_resource
    batch = tuple(dict.fromkeys(filter(None, (resource.dp_resource, resource.fsdp_resource))))
    whole = (SEQLEN_AXES, HIDDEN_AXES, JOINED_AXES, W_NO_SHARD_AXES, W_JOINED_AXES)
    return {
        BATCH_AXES: batch if len(batch) > 1 else next(iter(batch), None),
        SEQLEN_TP_AXES: resource.tpsp_resource,
        SEQLEN_CP_AXES: resource.cp_resource,
        W_FSDP_AXES: resource.fsdp_resource,
        **dict.fromkeys((HEAD_AXES, HIDDEN_TP_AXES, W_TP_AXES), tensor),
        **dict.fromkeys(whole),
    }


def with_sharding_constraint_by_logical_axes(
    x: jax.Array, logical_axis_names: Sequence[str | None] | None
) -> jax.Array:
    """Lay `x` out by Flax's logical axis rules, or else by the current resource.

    `logical_axis_names` has a name or None for each axis of `x`. If it is empty or None, or maps
    to no mesh axis, the layout is left to the compiler.
    """
    return constrain(x, _spec_of(logical_axis_names, x.ndim, "logical_axis_names"))


def _spec_of(names: Sequence[str | None] | None, rank: int, source: str) -> PartitionSpec:
    """The mesh axes for the logical axes `names`, which the argument `source` gave."""
    if names and (isinstance(names, str) or len(names) != rank):
        raise ValueError(f"{source} is {names!r}, expected a tuple of {rank} logical axis names.")
    if not names or current_mesh().empty:
        return PartitionSpec()
    rules = nn.get_logical_axis_rules() or (*get_sharding_map_logic_axis_to_mesh_axis().items(),)
    return nn.logical_to_mesh_axes(tuple(names), rules) or PartitionSpec()
