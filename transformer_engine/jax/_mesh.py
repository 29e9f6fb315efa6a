"""The mesh that a trace runs under, and layouts on it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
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


def layout(spec: PartitionSpec, shape: Sequence[int]) -> NamedSharding | None:
    """`spec` on the current mesh, or None if it splits nothing.

    It leaves out the axes that `shard_map` has split already, and those that do not divide their
    size in `shape`, as with the batch of one that `init` is often given.
    """
    mesh = current_mesh()
    for name in (name for entry in spec for name in names_in(entry)):
        axis_size(name, f"An axis in {spec}")
    spec = _only(spec, {*mesh.axis_names} - {*jax.sharding.get_abstract_mesh().manual_axes})
    entries = [
        None if size % math.prod(mesh.shape[name] for name in names_in(entry)) else entry
        for entry, size in zip(spec, shape)
    ]
    return NamedSharding(mesh, PartitionSpec(*entries)) if any(map(names_in, entries)) else None


def constrain(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Lay `x` out as `layout` says."""
    if (sharding := layout(spec, x.shape)) is None:
        return x
    mesh, spec = sharding.mesh, sharding.spec
    if isinstance(mesh, AbstractMesh) and not isinstance(x, jax.core.Tracer):
        x = jax.jit(jnp.asarray)(x)  # JAX 0.8 cannot constrain an array that is not on the mesh
    if explicit := mesh.abstract_mesh.explicit_axes:
        closed = (names_in(entry) or None for entry in _only(spec, explicit))
        x = jax.sharding.reshard(x, PartitionSpec(*closed))
        spec = _only(spec, mesh.abstract_mesh.auto_axes)
    if not any(map(names_in, spec)):
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))


def names_in(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return (entry,) if isinstance(entry, str) else entry


def _only(spec: PartitionSpec, axes: Collection[str]) -> PartitionSpec:
    def kept(entry: Any) -> Any:
        return tuple(name for name in names_in(entry) if name in axes) or None

    return PartitionSpec(*(kept(entry) if names_in(entry) else entry for entry in spec))
