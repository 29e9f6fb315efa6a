"""Meshes with explicit axes, on which an array's sharding is part of its type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .._mesh import names_in

Spec = tuple[Any, ...]  # an entry for each axis


def spec_of(x: Any) -> Spec:
    return (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: x.ndim]


def joined(leading: Spec, features: Spec) -> Spec:
    """For a product. A mesh axis that both have stays with the rows, as under FSDP."""
    taken = {name for entry in leading for name in names_in(entry)}
    return (*leading, *(tuple(n for n in names_in(e) if n not in taken) or None for e in features))


def automatic(sharding: NamedSharding, entries: Sequence[Any]) -> NamedSharding:
    """Another layout on its mesh, as that is inside `run_automatically`."""
    mesh = sharding.mesh
    if explicit := mesh.abstract_mesh.explicit_axes:
        mesh = mesh.abstract_mesh.update_axis_types(dict.fromkeys(explicit, AxisType.Auto))
    return NamedSharding(mesh, PartitionSpec(*entries))


def run_automatically(
    function: Callable[..., Any], arguments: Sequence[Any], result_specs: Callable[[], Any]
) -> Any:
    """Let XLA lay out what is inside. `result_specs` gives a PartitionSpec for each result."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments))
    mesh = next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    results = jax.tree.map(lambda spec: NamedSharding(mesh, spec), result_specs())
    with jax.sharding.use_abstract_mesh(mesh):
        freed = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=results)
        return freed(*arguments)
