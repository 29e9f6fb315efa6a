"""The mesh that a trace runs under, and layouts on it."""

from __future__ import annotations

import jax
from jax._src import mesh as mesh_internals
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

_USE_AUTO = "Make the mesh with axis_types of jax.sharding.AxisType.Auto, or use shard_map."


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
    mesh, abstract = current_mesh(), jax.sharding.get_abstract_mesh()
    entries, is_split = list(spec), False
    for axis, entry in enumerate(spec):
        if entry is not None and entry is not PartitionSpec.UNCONSTRAINED:
            names = (entry,) if isinstance(entry, str) else entry
            for name in names:
                axis_size(name, f"An axis in {spec}")
                if name in abstract.explicit_axes:
                    raise ValueError(f"{spec} names the explicit mesh axis {name!r}. {_USE_AUTO}")
            entries[axis] = (
                tuple(name for name in names if name not in abstract.manual_axes) or None
            )
            is_split |= entries[axis] is not None
    return NamedSharding(mesh, PartitionSpec(*entries)) if is_split and not mesh.empty else None


def constrain(x: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Lay `x` out as `layout(spec)` says."""
    sharding = layout(spec)
    return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)


def check_auto(name: str, x: jax.Array) -> None:
    """Refuse an array whose type holds its sharding, as on `jax.make_mesh`'s default axes."""
    if any(jax.typeof(x).sharding.spec):
        raise ValueError(f"{name} is {jax.typeof(x)}, split over explicit mesh axes. {_USE_AUTO}")
