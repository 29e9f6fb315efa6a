"""Lowers a call, and tells XLA's partitioner how to run it on shards."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from . import layout
from .call import Call, Shard
from .layout import WHOLE, Axes, Labels

_NO_MESH = AbstractMesh((), ())


def _add_up(x: Array, summed: Axes, scatters: Sequence[Axes]) -> Array:
    for dimension, axes in enumerate(scatters):
        if axes:
            x = lax.psum_scatter(x, axes, scatter_dimension=dimension, tiled=True)
    rest = tuple(axis for axis in summed if not any(axis in axes for axes in scatters))
    return lax.psum(x, rest) if rest else x


def _partition(call: Call, mesh: Mesh, operands: Any, results: Any) -> tuple[Any, ...]:
    ins = [layout.dimensions(labels, x) for (_, labels), x in zip(call.operands, operands)]
    outs = [layout.dimensions(labels, x) for (_, labels), x in zip(call.results, results)]
    splits = layout.choose_splits(
        mesh,
        [*itertools.chain(*ins)],
        [*itertools.chain(*outs)],
        dict(call.pinned),
        dict(call.follows),
    )
    own = {label: axes for label, axes in splits.items() if not label.startswith("mapped")}
    shard = Shard(call.target, own)
    sums = [
        tuple(
            axis for axis in shard.axes() if name in call.summed and axis not in shard.axes(labels)
        )
        for name, labels in call.results
    ]
    scatters = [layout.scatters(mesh, splits, *pair) for pair in zip(outs, sums)]

    def sharding(dimensions: list[layout.Dimension], more: Any = None) -> NamedSharding:
        more = more or [()] * len(dimensions)
        spec = (splits.get(d.label, ()) + axes or None for d, axes in zip(dimensions, more))
        return NamedSharding(mesh, PartitionSpec(*spec))

    late = [name == "addend" and bool(sums[0]) for name, _ in call.operands]

    def on_shards(*arrays: Array) -> list[Array]:
        # This is traced while XLA compiles, when a mesh with explicit axes may be in force.
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            parts = call.run(own, *(None if skip else x for x, skip in zip(arrays, late)))
            results = list(map(_add_up, parts, sums, scatters))
            return [results[0] + arrays[late.index(True)]] if any(late) else results

    made = list(map(sharding, outs, scatters))
    return (
        mesh,
        on_shards,
        made,
        tuple(made[0] if skip else sharding(x) for x, skip in zip(ins, late)),
    )


def _partition_outside(call: Call, mesh: Mesh, *arrays: Any) -> tuple[Any, ...]:
    """XLA may propose part of an axis, which a PartitionSpec cannot say. That counts as none."""

    def decoded(x: Any) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec()
        if not mesh.empty and x.sharding is not None:
            with contextlib.suppress(AssertionError, ValueError):
                spec = parse_flatten_op_sharding(x.sharding._hlo_sharding, mesh)[0]
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    return _partition(call, mesh, *jax.tree.map(decoded, arrays))


def _partition_inside(call: Call, around: Any, _: Mesh, *arrays: Any) -> tuple[Any, ...]:
    """In a `shard_map` over some of the axes. XLA then numbers the devices of the others in an
    order of its own, which tells their axis only if there is one. With more, nothing is split."""
    sizes = {name: n for name, n in around.mesh.shape.items() if name not in around.manual_axes}
    free = [name for name, size in sizes.items() if size > 1]
    axis = free[0] if len(free) == 1 else None
    part = Mesh(around.mesh.devices.flat[: math.prod(sizes.values())], (axis or "free",))

    def decoded(x: Any) -> jax.ShapeDtypeStruct:
        tiles = x.sharding._hlo_sharding.tile_assignment_dimensions() if x.sharding else []
        spec = PartitionSpec(*(axis if count == part.size else None for count in tiles[: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(part, spec))

    return around.mesh, *_partition(call, part, *jax.tree.map(decoded, arrays))[1:]


def _sharding_rule(call: Call) -> SdyShardingRule:
    unique = (f"whole{i}" for i in itertools.count())

    def mappings(arrays: Sequence[tuple[str, Labels]], *own: str) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(*(next(unique) if label in own else label for label in labels))
            for _, labels in arrays
        )

    return SdyShardingRule(
        mappings(call.operands, WHOLE), mappings(call.results, WHOLE, *call.loose)
    )


def _check_partitioner(around: Any) -> None:
    """JAX would end the process."""
    config: Any = jax.config
    if not config.jax_use_shardy_partitioner and set(around.mesh.shape) - around.manual_axes:
        raise NotImplementedError(
            "A shard_map over only some mesh axes needs jax_use_shardy_partitioner, which is off."
        )


def lower(context: Any, *values: Any, call: Call) -> Any:
    """On one device, or in a `shard_map` over every axis, the function is simply inlined."""
    if call.target.gpu and "cpu" in context.module_context.platforms:  # arrays kept on the CPU
        call = replace(call, target=call.target._replace(native=False, gpu=False))
    whole = jax.jit(functools.partial(call.run, {}))  # custom_partitioning allows no constants
    function = custom_partitioning(lambda *arrays: whole(*arrays))
    around = context.module_context.axis_context
    if getattr(around, "manual_axes", None):
        _check_partitioner(around)
        split = functools.partial(_partition_inside, call, around)
    else:
        split = functools.partial(_partition_outside, call)

    def results_follow(mesh: Mesh, operands: Any, results: Any) -> Any:
        """For GSPMD, the partitioner before Shardy, which reads no sharding rule."""
        return split(mesh, operands, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results])[2]

    rule = _sharding_rule(call)
    function.def_partition(split, results_follow, decode_shardings=False, sharding_rule=rule)
    return mlir.lower_fun(function)(context, *values)
