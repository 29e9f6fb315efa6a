"""The `custom_vjp` that runs any chain of stages."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from .._backend import manual, ops
from .._backend.quantized import Forms
from .constraints import permuted
from .dense_stage import Dense
from .explicit import Spec, run_automatically, spec_of
from .quantizers import Quantizers
from .stages import AS_IS, Norm, Stage, Tap, Want, check_array, is_axis

Outputs = tuple[Array, tuple[Array, ...]]


def _input_wants(stages: Sequence[Stage], training: bool) -> list[Want]:
    """Of each stage, and then of the caller. A tap passes on what the next stage wants."""
    wants = [AS_IS]
    for stage in reversed(stages):
        request, scale = wants[0]
        tapped = (request._replace(plain=True), scale)
        wants.insert(0, tapped if isinstance(stage, Tap) else stage.wants_input(training))
    return wants


def _kept_apart(x: Forms, stage: Any) -> Forms:
    """XLA would merge the stage's products with others of a tapped input, by copying their kernels
    together. With a split kernel that stays, since the products then share a gather too."""
    alone = stage.quantizers.policy is None and stage.kernel_sharding is None
    return jax.lax.optimization_barrier(x) if alone else x


def _forward(skip: bool, x: Array, stages: Any, training: bool) -> tuple[Outputs, Any]:
    if skip:
        stages = (*stages[:-1], replace(stages[-1], addend=x))
    first, *wants = _input_wants(stages, training)
    forms, taps, saved = ops.quantize(x, *first), [], []
    for stage, after, want in zip(stages, (*stages[1:], None), wants):
        if isinstance(stage, Tap):
            taps.append(forms.plain)
            forms = _kept_apart(forms, after)
        else:
            forms, kept = stage.forward(forms, want, x.dtype, training)
            saved.append(kept)
    return (forms.plain, tuple(taps)), (stages, saved)


def _backward(skip: bool, residuals: Any, cotangents: Outputs) -> tuple[Array, tuple[Stage, ...]]:
    (stages, saved), (dy, taps) = residuals, cotangents
    places = [i for i, stage in enumerate(stages) if not isinstance(stage, Tap)]
    # What reaches a stage's input by another way, and is added by that stage's own kernel.
    extras = dict(zip((i + 1 for i in range(len(stages)) if i not in places), taps))
    extras |= {0: dy} if skip else {}
    *wants, last = [AS_IS, *(stages[i].wants_gradient(dy.dtype) for i in places)]
    forms, grads = ops.quantize(dy, *last), list(stages)
    for i, kept, want in reversed([*zip(places, saved, wants)]):
        forms, grads[i] = stages[i].backward(forms, kept, want, dy.dtype, extras.get(i))
    if skip:
        grads[-1] = replace(grads[-1], addend=None)
    return forms.plain, tuple(grads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(skip: bool, x: Array, stages: tuple[Stage, ...]) -> Outputs:
    return _forward(skip, x, stages, training=False)[0]


_chain.defvjp(functools.partial(_forward, training=True), _backward)


def _varying_alike(tree: Any) -> Any:
    """In a `shard_map`, so that JAX sums the gradients of shared arrays. Amaxes are not summed."""
    axes = manual.varying(tree)

    def is_quantizers(node: Any) -> bool:
        return isinstance(node, Quantizers)

    return jax.tree.map(
        lambda x: x if is_quantizers(x) else manual.vary(x, axes), tree, is_leaf=is_quantizers
    )


def _result_specs(spec: Spec, stages: Sequence[Stage]) -> Any:
    taps = []
    for stage in stages:
        spec = stage.output_spec(spec)
        taps += [PartitionSpec(*spec)] * isinstance(stage, Tap)
    return PartitionSpec(*spec), tuple(taps)


def chain(x: Array, *stages: Stage, skip: bool = False) -> Outputs:
    """Run the stages in the dtype of `x`. Returns the result, and the value at each `Tap`.

    With `skip`, `x` is added to the result. The first stage is then a Norm and the last a Dense.
    """
    assert not skip or (isinstance(stages[0], Norm) and isinstance(stages[-1], Dense))
    assert all(
        isinstance(b, Dense) for a, b in zip(stages, (*stages[1:], None)) if isinstance(a, Tap)
    )
    check_array("The input", x)
    functools.reduce(lambda shape, stage: stage.output_shape(shape), stages, x.shape)
    x, stages = _varying_alike(jax.tree.map(jnp.asarray, (x, stages)))
    run = functools.partial(_chain, skip)
    return run_automatically(run, (x, stages), lambda: _result_specs(spec_of(x), stages))


def checked_axes(name: str, axes: Sequence[int], rank: int) -> list[int]:
    is_sequence = isinstance(axes, Collection)
    found = [axis % rank for axis in axes if is_axis(axis, rank)] if is_sequence else []
    if not is_sequence or len(set(found)) < len(axes):
        raise ValueError(
            f"contracting_dims has {axes} for {name}, "
            f"expected distinct axes of an array of rank {rank}, in a tuple."
        )
    return found


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((-1,), (0,)),
    quantizers: Quantizers = Quantizers(),
    **options: Any,
) -> Array:
    """As `lax.dot_general` with no batch axes, plus a bias. The options are those of `Dense`."""
    x_axes = checked_axes("the input", contracting_dims[0], x.ndim)
    kernel_axes = checked_axes("the kernel", contracting_dims[1], kernel.ndim)
    if [x.shape[axis] for axis in x_axes] != [kernel.shape[axis] for axis in kernel_axes]:
        raise ValueError(
            f"contracting_dims is {contracting_dims}, but the input, of shape {list(x.shape)}, and "
            f"the kernel, of shape {list(kernel.shape)}, differ in size along those axes."
        )
    x_order = [axis for axis in range(x.ndim) if axis not in x_axes] + x_axes
    kernel_order = kernel_axes + [axis for axis in range(kernel.ndim) if axis not in kernel_axes]
    for name, order in (("input_sharding", x_order), ("kernel_sharding", kernel_order)):
        options[name] = permuted(options.get(name), order)
    stage = Dense(kernel.transpose(kernel_order), bias, quantizers, len(x_axes), **options)
    return chain(x.transpose(x_order), stage)[0]
