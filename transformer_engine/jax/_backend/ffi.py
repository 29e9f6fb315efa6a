"""The op table over XLA FFI. The other end is csrc/bindings/xla.cpp."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from ...common import _rebuild
from ...common._arch import ARCHS, Arch
from ...common._op_table import ALL_OPS, Attribute, Operand, Tensor
from .device import default_device, target

_PREFIX = "transformer_engine_"
_PLATFORMS = {"hip": "ROCM", "cuda": "CUDA", "host": "cpu"}

# The handlers of csrc/gemm/ that are not in the op table.
_GEMM = ALL_OPS["gemm"].operands
_OPERANDS: dict[str, Sequence[Operand]] = {name: op.operands for name, op in ALL_OPS.items()} | {
    "gemm_with": (*_GEMM, Attribute("algorithm", int), Attribute("mx_mode", int)),
    "grouped_gemm": (
        *_GEMM,
        Tensor("bounds", "int32", "groups 2"),
        Tensor("transposes", "uint8", "bytes", "scratch", optional=True),
    ),
}


class View(NamedTuple):
    """A part or a repetition of an array, for an operand that is read. All counts are elements."""

    array: Array
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0


def core() -> Any:
    """The compiled core, with its handlers registered, if it has code for the default device."""
    arch, _, gpu, _ = target()
    loaded = _load(arch if gpu else ARCHS["cpu"])
    if not gpu:
        loaded.set_wave_size(arch.wave_size)
    return loaded


@functools.cache
def _load(arch: Arch) -> Any:
    try:
        native = importlib.import_module("transformer_engine._native")
    except ImportError as error:
        raise RuntimeError(_rebuild.why_unloadable(error, arch)) from error
    if not hasattr(native, "xla_handlers"):
        raise RuntimeError(_rebuild.why_unloadable("it is older than the JAX package", arch))
    reason = _rebuild.why_not_built_for(arch, native.platform, native.targets.split(","))
    if not reason and (version := _rocm_version(default_device().client.platform_version)):
        reason = _rebuild.why_other_rocm(native.runtime_major, "JAX", version)
    if reason:
        raise RuntimeError(reason)
    _register(native)
    return native


def _register(native: Any) -> None:
    for name, handler in native.xla_handlers().items():
        jax.ffi.register_ffi_target(_PREFIX + name, handler, _PLATFORMS[native.platform])


def _rocm_version(platform_version: str) -> str | None:
    """From "rocm 70204", or HIP's "rocm 70253211". XLA does not promise either form."""
    found = re.search(r"rocm (\d\d?)(\d\d)(\d\d|\d{5})$", platform_version)
    return f"{found[1]}.{int(found[2])}" if found else None


class _Frame:
    """The buffers of one call. Arguments are numbered from 0 up, and results from -1 down."""

    def __init__(self) -> None:
        self.arguments: list[Array] = []
        self.results: list[ShapeDtypeStruct] = []
        self.aliases: dict[int, int] = {}

    def add(self, operand: Tensor, value: Any) -> int:
        if operand.access == "read":
            self.arguments.append(value)
            return len(self.arguments) - 1
        if not isinstance(value, ShapeDtypeStruct):
            self.aliases[len(self.arguments)] = len(self.results)
            self.arguments.append(value)
        self.results.append(ShapeDtypeStruct(value.shape, value.dtype))
        return -len(self.results)

    def place(self, operand: Tensor, value: Any) -> list[int]:
        """A buffer's number. For a view, then its offset, shape and strides."""
        if isinstance(value, View):
            return [self.add(operand, value.array), value.offset, *value.shape, *value.strides]
        if operand.dtype == "int64" and value.dtype.itemsize == 4 and value.shape[-1:] == (2,):
            return [self.add(operand, value), -1]  # pairs of words, as JAX has no int64 by default
        return [self.add(operand, value)]


def call(op: str, /, **operands: Any) -> dict[str, Array]:
    """Run an op on local arrays, and return what it wrote, by name. A batch has one item.

    An operand that is written is a ShapeDtypeStruct, and one that is updated may be that or an
    array. Optional tensors and attributes that are zero may be left out.
    """
    core()
    frame, written = _Frame(), []
    attributes: dict[str, Any] = {}
    for operand in _OPERANDS[op]:
        value = operands.pop(operand.name, None)
        if isinstance(operand, Attribute):
            attributes[operand.name] = (np.float32 if operand.type is float else np.int64)(
                value or 0
            )
        elif value is not None:
            attributes[operand.name] = np.array(frame.place(operand, value), np.int64)
            written += [operand.name] * (operand.access != "read")
    if operands:
        raise TypeError(f"{op} has no operand {next(iter(operands))!r}.")
    function = jax.ffi.ffi_call(
        _PREFIX + op, frame.results, vmap_method="sequential", input_output_aliases=frame.aliases
    )
    return dict(zip(written, function(*frame.arguments, **attributes)))
