"""The one primitive: a function of local shards, under `jit`, `vmap`, `shard_map` and any mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from . import manual, spmd
from .call import Call, Shard
from .device import target
from .layout import WHOLE, Axes, Labels

__all__ = ["Shard", "partitioned"]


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
    An array named "addend" is a term of the only result. `local` gets it if it has the whole sum.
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
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    arrays, axes = list(arrays), list(axes)
    for i, (name, _) in enumerate(call.operands):
        if name == "addend" and axes[i] is None:  # it keeps the result's shape
            arrays[i], axes[i] = lax.broadcast(arrays[i], (size,)), 0
    in_axes = tuple(None if axis is None else 0 for axis in axes)
    operands = tuple(
        (name, labels if axis is None else (label, *labels))
        for (name, labels), axis in zip(call.operands, axes)
    )
    results = tuple((name, (label, *labels)) for name, labels in call.results)
    call = replace(call, operands=operands, results=results, mapped=(*call.mapped, in_axes))
    moved = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes))
    return op_p.bind(*moved, call=call), [0] * len(results)


op_p = Primitive("transformer_engine")
op_p.multiple_results = True
op_p.def_impl(_eagerly)
op_p.def_abstract_eval(_result_types)
batching.primitive_batchers[op_p] = _batch
mlir.register_lowering(op_p, spmd.lower)
dispatch.prim_requires_devices_during_lowering.add(op_p)  # custom_partitioning does
