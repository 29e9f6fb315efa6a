"""The one primitive: a function of local shards, under `jit`, `vmap`, `shard_map` and any mesh."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import dispatch
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from . import layout, manual
from .device import Target, target
from .layout import WHOLE, Axes, Labels

_NO_MESH = AbstractMesh((), ())


class Shard(NamedTuple):
    """What a local function knows about where it runs."""

    target: Target
    splits: Mapping[str, Axes]  # the mesh axes of each label that is split

    def axes(self, labels: Collection[str] | None = None) -> Axes:
        """Those of some labels, or of all."""
        chosen = self.splits if labels is None else labels
        return tuple(dict.fromkeys(a for label in chosen for a in self.splits.get(label, ())))


@dataclass(frozen=True)
class Call:
    """The primitive's parameter."""

    local: Callable[..., Mapping[str, Array]]
    static: tuple[Any, ...]
    target: Target
    operands: tuple[tuple[str, Labels], ...]
    results: tuple[tuple[str, Labels], ...]
    summed: frozenset[str]
    pinned: tuple[tuple[str, Axes], ...]
    follows: tuple[tuple[str, str], ...]
    loose: frozenset[str]
    mapped: tuple[tuple[int | None, ...], ...] = ()  # the in_axes of each vmap, innermost first

    def __repr__(self) -> str:
        return self.local.__name__.strip("_")

    def run(self, splits: Mapping[str, Axes], *arrays: Array) -> list[Array]:
        def function(*arrays: Array) -> list[Array]:
            named = {name: array for (name, _), array in zip(self.operands, arrays)}
            results = self.local(Shard(self.target, splits), *self.static, **named)
            return [results[name] for name, _ in self.results]

        return functools.reduce(jax.vmap, self.mapped, function)(*arrays)


def partitioned(
    local: Callable[..., Mapping[str, Array]],
    static: tuple[Any, ...],
    arrays: Mapping[str, Array | None],
    labels: Mapping[str, str],
    result_labels: Mapping[str, str],
    whole: Collection[str] = (),
    summed: Collection[str] = (),
    pinned: Mapping[str, Axes] | None = None,
    follows: Mapping[str, str] | None = None,
    loose: Collection[str] = (),
) -> dict[str, Array]:
    """Run `local(shard, *static, **arrays)` on each device's part. It has no gradient.

    `local` is a module's function and `static` is hashable, since traces are cached by them.
    Arrays that are None are left out. `local` returns a dict, of which the keys of `result_labels`
    are kept. A string of labels, such as "b s h d", names each dimension. Dimensions with one label
    are split alike, and only into parts that divide them all. The labels in `whole`, and "_", are
    never split. A result in `summed` is added up over the labels that it lacks; any other result
    must not depend on those. A label in `pinned` is split over the mesh axes given there.
    One in `follows` is split as the label given there is, if its size allows, and else not at all.
    XLA is not told that a label in `loose` is the same in the results as in the operands.
    """

    def parse(text: str) -> Labels:
        return tuple(WHOLE if label in whole else label for label in text.split())

    given = {name: array for name, array in arrays.items() if array is not None}
    operands = tuple((name, parse(labels[name])) for name in given)
    results = tuple((name, parse(text)) for name, text in result_labels.items())
    ties = (tuple((pinned or {}).items()), tuple((follows or {}).items()), frozenset(loose))
    call = Call(local, static, target(), operands, results, frozenset(summed), *ties)
    values = manual.vary(list(given.values()), manual.varying(given))
    return dict(zip(result_labels, op_p.bind(*values, call=call)))


def _bare(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _result_types(*types: Any, call: Call) -> list[Any]:
    first = types[0]  # all vary over the same manual axes
    unsplit = first.sharding.update(spec=PartitionSpec())
    results = jax.eval_shape(functools.partial(call.run, {}), *map(_bare, types))
    return [
        first.update(shape=r.shape, dtype=r.dtype, weak_type=False, sharding=unsplit)
        for r in results
    ]


@functools.partial(jax.jit, static_argnames="call")
def _eagerly(*arrays: Array, call: Call) -> list[Array]:
    return op_p.bind(*arrays, call=call)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], call: Call) -> tuple[Any, Any]:
    """The new dimension comes first, and can be split like any other."""
    label = f"mapped{len(call.mapped)}"
    in_axes = tuple(None if axis is None else 0 for axis in axes)
    operands = tuple(
        (name, labels if axis is None else (label, *labels))
        for (name, labels), axis in zip(call.operands, axes)
    )
    results = tuple((name, (label, *labels)) for name, labels in call.results)
    call = replace(call, operands=operands, results=results, mapped=(*call.mapped, in_axes))
    moved = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes))
    return op_p.bind(*moved, call=call), [0] * len(results)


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

    def on_shards(*arrays: Array) -> list[Array]:
        # This is traced while XLA compiles, when a mesh with explicit axes may be in force.
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return list(map(_add_up, call.run(own, *arrays), sums, scatters))

    return mesh, on_shards, list(map(sharding, outs, scatters)), tuple(map(sharding, ins))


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
        tiles = x.sharding._hlo_sharding.tile_assignment_dimensions()[: x.ndim]
        spec = PartitionSpec(*(axis if count == part.size else None for count in tiles))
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


def _lower(context: Any, *values: Any, call: Call) -> Any:
    if call.target.gpu and "cpu" in context.module_context.platforms:  # arrays kept on the CPU
        call = replace(call, target=call.target._replace(native=False, gpu=False))
    whole = jax.jit(functools.partial(call.run, {}))  # custom_partitioning allows no constants
    function = custom_partitioning(lambda *arrays: whole(*arrays))
    around = context.module_context.axis_context
    if getattr(around, "manual_axes", None):
        split = functools.partial(_partition_inside, call, around)
    else:
        split = functools.partial(_partition_outside, call)
    function.def_partition(split, decode_shardings=False, sharding_rule=_sharding_rule(call))
    return mlir.lower_fun(function)(context, *values)


op_p = Primitive("transformer_engine")
op_p.multiple_results = True
op_p.def_impl(_eagerly)
op_p.def_abstract_eval(_result_types)
batching.primitive_batchers[op_p] = _batch
mlir.register_lowering(op_p, _lower)
dispatch.prim_requires_devices_during_lowering.add(op_p)  # custom_partitioning does
