"""The mesh that a trace runs under, and layouts on it."""

from __future__ import annotations

import jax
from jax._src import mesh as mesh_internals
from jax.sharding import AbstractMesh, Mesh, PartitionSpec


def current_mesh() -> Mesh | AbstractMesh:
    """The mesh of `jax.set_mesh`, `shard_map` or `with mesh:`. It is `empty` if there is none."""
    mesh = jax.sharding.get_abstract_mesh()
    # JAX has no public way to find the mesh of a `with mesh:` block.
    return mesh_internals.thread_resources.env.physical_mesh if mesh.empty else mesh


def axis_size(name: str | None, source: str) -> int:
    """The number of devices along a mesh axis: 1 for None, or with no mesh."""
    mesh = current_mesh()
    if name is None or mesh.empty:
        return 1
    if name not in mesh.shape:
        raise ValueError(f"{source} is {name!r}, expected an axis of the mesh: {mesh.axis_names}.")
    return mesh.shape[name]


def constrain(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Lay `x` out as `spec` says, apart from axes that `shard_map` has split already."""
    mesh = current_mesh()
    manual = jax.sharding.get_abstract_mesh().manual_axes
    groups = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    for name in (name for group in groups for name in group):
        axis_size(name, f"An axis in {spec}")
    groups = [tuple(name for name in group if name not in manual) for group in groups]
    if mesh.empty or not any(groups):
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*(group or None for group in groups)))
