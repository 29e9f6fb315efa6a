"""The mesh that a trace runs under, and layouts on it."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import jax
from jax._src import mesh as mesh_internals
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec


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


def layout(spec: PartitionSpec) -> NamedSharding | None:
    """`spec` on the current mesh, less the axes that `shard_map` has split, if any is left."""
    mesh = current_mesh()
    for name in (name for entry in spec for name in _names(entry)):
        axis_size(name, f"An axis in {spec}")
    spec = _only(spec, {*mesh.axis_names} - {*jax.sharding.get_abstract_mesh().manual_axes})
    return NamedSharding(mesh, spec) if any(map(_names, spec)) else None


def constrain(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Lay `x` out as `layout(spec)` says."""
    if (sharding := layout(spec)) is None:
        return x
    mesh, spec = sharding.mesh, sharding.spec
    if explicit := mesh.abstract_mesh.explicit_axes:
        # An explicit axis cannot be left open, or split a size that it does not divide.
        entries = (
            None if size % math.prod(mesh.shape[name] for name in names) else names or None
            for names, size in zip(map(_names, _only(spec, explicit)), x.shape)
        )
        x = jax.sharding.reshard(x, PartitionSpec(*entries))
        spec = _only(spec, mesh.abstract_mesh.auto_axes)
    if not any(map(_names, spec)):
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def _names(entry: Any) -> tuple[str, ...]:
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return (entry,) if isinstance(entry, str) else entry


def _only(spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    def kept(entry: Any) -> Any:
        return tuple(name for name in _names(entry) if name in axes) or None

    return PartitionSpec(*(kept(entry) if _names(entry) else entry for entry in spec))
