"""Matrix products as functions. `quantizer_set` comes from a module's `generate_quantizer_set`."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from . import _core
from ._core.chain import checked_axes
from ._core.stages import check_array
from ._mesh import axis_size, layout
from .cpp_extensions import CollectiveOp, CollectiveOpSet, noop_collective_op_set
from .quantize import QuantizerSet, noop_quantizer_set
from .sharding import _spec_of, global_mesh_resource

__all__ = ["dense"]


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Sequence[str | None] | None = None,
    kernel_axes: Sequence[str | None] | None = None,
    output_axes: Sequence[str | None] | None = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """Contract the given axes of `x` and `kernel`, and add `bias`.

    The result has the dtype and the other axes of `x`, then the kernel's other axes, which are also
    those of `bias`. The `*_axes` are logical axis names. A reduce-scatter in `collective_op_set`
    splits the result's sequence, which is axis 1, or 0 if `transpose_batch_sequence`.
    """
    if not isinstance(quantizer_set, QuantizerSet):
        raise TypeError(f"quantizer_set is {quantizer_set!r}, expected a QuantizerSet.")
    if not isinstance(collective_op_set, CollectiveOpSet):
        raise TypeError(f"collective_op_set is {collective_op_set!r}, expected a CollectiveOpSet.")
    if len(contracting_dims) != 2:
        raise ValueError(f"contracting_dims is {contracting_dims}, expected two tuples of axes.")
    shape = []
    for name, array, axes in zip(("the input", "the kernel"), (x, kernel), contracting_dims):
        check_array(name.capitalize(), array)
        contracted = checked_axes(name, axes, array.ndim)
        shape += [size for axis, size in enumerate(array.shape) if axis not in contracted]
    output = _layout_of(output_axes, shape, "output_axes")
    if output is None and collective_op_set.forward is CollectiveOp.REDUCE_SCATTER:
        output = _split_sequence(shape, 0 if transpose_batch_sequence else 1)
    return _core.dense(
        x,
        kernel,
        bias,
        contracting_dims,
        quantizer_set._inner,
        input_sharding=_layout_of(input_axes, x.shape, "input_axes"),
        kernel_sharding=_layout_of(kernel_axes, kernel.shape, "kernel_axes"),
        output_sharding=output,
    )


def _layout_of(
    names: Sequence[str | None] | None, shape: Sequence[int], source: str
) -> NamedSharding | None:
    return layout(_spec_of(names, len(shape), source), shape)


def _split_sequence(shape: Sequence[int], sequence: int) -> NamedSharding | None:
    name, free = global_mesh_resource().tpsp_resource, PartitionSpec.UNCONSTRAINED
    if axis_size(name, "tpsp_resource") == 1:
        return None
    entries = (name if axis == sequence else free for axis in range(len(shape)))
    return layout(PartitionSpec(*entries), shape)
