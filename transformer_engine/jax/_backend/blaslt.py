"""A call of the BLASLt adapter. Whether it will serve is settled while the program is lowered."""

from __future__ import annotations

import concurrent.futures
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from ...common._arch import ARCHS, Arch
from ...common._formats import MX_ONE, Cast, Scaling, round_up
from ...common._gemm_faults import Fault, faults
from ...common._mx_layouts import MX_LAYOUTS, TRIAL, MxLayout
from . import ffi, reference
from .device import Target, default_device
from .native import for_kernel
from .quantized import Quantized, scales_shape
from .reference.scaling import padded


def _arch(target: Target) -> Arch:
    """The CPU may follow a card's formats, but the host loop has none of that card's limits."""
    return ARCHS["cpu"] if ffi.core().blas_name == "host loop" else target.arch


def _device_number() -> int:
    return default_device().local_hardware_id or 0


def known_faults(target: Target) -> list[Fault]:
    """Under the host loop there is no version, so the CPU takes every route of its card."""
    if not target.native or not target.arch.gemm_faults:
        return []
    return faults(target.arch, ffi.core().blas_version(_device_number()))


def has_scaling(target: Target, scaling: Scaling) -> bool:
    return target.native and scaling.family in ("none", *_arch(target).blaslt_scalings)


def declines(operands: dict[str, Any]) -> str:
    """Why the library has no algorithm for these operands of `gemm_with`; empty if it has."""
    return ffi.core().why_no_gemm(_device_number(), operands)


def options(target: Target, a: Cast, b: Cast, fast: bool) -> dict[str, Any]:
    """The operands that every call has."""
    workspace = ShapeDtypeStruct((_arch(target).workspace_mib << 20,), jnp.uint8)
    formats = {"a_format": a.format, "b_format": b.format, "fast": fast}
    return {"workspace": workspace, "a_scaling": a.scaling, "b_scaling": b.scaling, **formats}


def _arranged(layout: MxLayout, scales: Array, rows: int) -> Array | None:
    used = scales if layout.padded else scales[:rows]
    if (shape := layout.shape(*used.shape)) is None:
        return None
    tiles = used.reshape(shape).transpose(layout.order).reshape(used.shape)
    return tiles if layout.padded else jnp.concatenate((tiles, scales[rows:]))


def _call(
    target: Target,
    layout: MxLayout | None,
    a: Quantized,
    b: Quantized,
    dtype: jnp.dtype,
    fast: bool,
    **terms: Array | None,
) -> Array | None:
    step = 1 if a.scale_inv is None else target.arch.gemm_alignment
    m, n, k = (round_up(size, step) for size in (len(a.data), *b.data.shape))
    operands = options(target, a.cast, b.cast, fast) | {"out": ShapeDtypeStruct((m, n), dtype)}
    for name, x, rows in (("a", a, m), ("b", b, n)):
        operands[name], scales = for_kernel(x, (rows, k))
        if layout and scales is not None:
            operands["mx_mode"], scales = layout.mode, _arranged(layout, scales, rows)
            if scales is None:
                return None
        operands[f"{name}_scale_inv"] = scales
    for name, term in terms.items():
        if term is not None:
            operands[name] = padded(term, (m, n)[-term.ndim :])
    if declines(operands):
        return None
    return ffi.call("gemm_with", **operands)["out"][: len(a.data), : len(b.data)]


def gemm(
    target: Target, a: Quantized, b: Quantized, dtype: jnp.dtype, fast: bool, **terms: Array | None
) -> Array | None:
    """a[m, k] @ b[n, k].T plus the terms, `bias` and `addend`; None if the library cannot."""
    if not has_scaling(target, a.cast.scaling):
        return None
    if a.cast.scaling < Scaling.MX_1D or not _arch(target).mx_layouts:
        return _call(target, None, a, b, dtype, fast, **terms)
    layout = mx_layout(target)
    return None if layout is None else _call(target, layout, a, b, dtype, fast, **terms)


def _trial_factor(generator: np.random.Generator, rows: int, k: int) -> Quantized:
    """Every sum of their products is exact in float32, in any order."""
    data = generator.integers(-1, 2, (rows, k)).astype(jnp.float8_e4m3fn).view(np.uint8)
    shape = scales_shape(Scaling.MX_1D, (rows,), (k,))
    scales = generator.integers(MX_ONE - 1, MX_ONE + 2, shape, np.uint8)
    return Quantized(jnp.asarray(data), jnp.asarray(scales), Cast(Scaling.MX_1D))


def _is_right(target: Target, layout: MxLayout, device: Any) -> bool:
    generator, (m, n, k), dtype = np.random.default_rng(0), TRIAL, jnp.dtype(jnp.bfloat16)
    with jax.default_device(device):
        a, b = _trial_factor(generator, m, k), _trial_factor(generator, n, k)
        expected = jax.jit(lambda a, b: reference.gemm(target, a, b, dtype))(a, b)
        try:
            found = jax.jit(lambda a, b: _call(target, layout, a, b, dtype, False))(a, b)
            return found is not None and bool(jnp.allclose(found, expected, rtol=2**-7, atol=0))
        except (RuntimeError, ValueError):  # a kernel that it fails to generate is an error
            return False


@functools.cache
def mx_layout(target: Target) -> MxLayout | None:
    """The first of the card's layouts that the library gets right.

    It is tried on another thread, which knows nothing of this one's trace and mesh.
    """
    names = _arch(target).mx_layouts if target.native else []
    device, layouts = default_device(), (MX_LAYOUTS[name] for name in names)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return next(
            (x for x in layouts if pool.submit(_is_right, target, x, device).result()), None
        )
