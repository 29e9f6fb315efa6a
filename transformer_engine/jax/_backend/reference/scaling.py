"""FP8 bytes and their scales, to and from float32."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....common._formats import MX_ONE, Cast, Fp8, Scaling, round_up
from ..quantized import Quantized

# By the value of an `Fp8`.
FP8_DTYPES = (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz)
_EXPONENT, _MANTISSA, _MX_NAN = 0x7F800000, 0x7FFFFF, 255


def padded(matrix: Array, shape: tuple[int, ...], value: int = 0) -> Array:
    widths = [(0, wanted - size) for wanted, size in zip(shape, matrix.shape)]
    return matrix if matrix.shape == shape else jnp.pad(matrix, widths, constant_values=value)


def encode(values: Array, format: Fp8) -> Array:
    """Saturates."""
    return values.clip(-format.max, format.max).astype(FP8_DTYPES[format]).view(jnp.uint8)


def largest(x: Array, axes: tuple[int, ...] | None = None) -> Array:
    """Of magnitudes, by their bits: XLA's maximum of floats may drop a NaN."""
    return jnp.abs(x).view(jnp.int32).max(axes, initial=0).view(jnp.float32)


def scale_from_amax(amax: Array, cast: Cast) -> Array:
    amax = jnp.maximum(amax, cast.epsilon)
    scale = jnp.minimum(cast.format.max / amax, jnp.finfo(jnp.float32).max)
    if cast.power_of_two:
        scale = (scale.view(jnp.int32) & _EXPONENT).view(jnp.float32)
    return jnp.where(jnp.isfinite(amax) & (amax > 0), scale, 1.0)


def _mx_exponent(amax: Array, format: Fp8) -> Array:
    """Of amax / format.max, rounded up. In integers, since XLA would multiply by 1 / format.max."""
    ratio = amax.view(jnp.int32) - np.float32(format.max).view(np.int32)
    exponent = jnp.maximum(((ratio + _MANTISSA) >> 23) + MX_ONE, 0)
    return jnp.where(jnp.isfinite(amax), exponent, jnp.where(jnp.isnan(amax), _MX_NAN, 254))


def _power_of_two(exponent: Array) -> Array:
    return jnp.where(exponent == _MX_NAN, jnp.nan, (exponent.astype(jnp.int32) << 23).view("f4"))


def _in_blocks(matrix: Array, scaling: Scaling) -> Array:
    """Zero-padded, as [blocks down, height, blocks across, width]."""
    (height, width), (rows, columns) = scaling.block, map(round_up, matrix.shape, scaling.block)
    return padded(matrix, (rows, columns)).reshape(rows // height, height, columns // width, width)


def _times(matrix: Array, factors: Array, scaling: Scaling) -> Array:
    """With one factor for each block."""
    blocks = _in_blocks(matrix, scaling) * factors[:, None, :, None]
    down, height, across, width = blocks.shape
    return blocks.reshape(down * height, across * width)[: matrix.shape[0], : matrix.shape[1]]


def quantize_blocks(x: Array, cast: Cast) -> tuple[Array, Array]:
    amax = largest(_in_blocks(x, cast.scaling), (1, 3))
    if cast.scaling >= Scaling.MX_1D:
        exponent = _mx_exponent(amax, cast.format)
        inverse = _power_of_two(jnp.where(exponent == _MX_NAN, _MX_NAN, 2 * MX_ONE - exponent))
        # The scale of a block with an infinity is subnormal, and as zero it would make a NaN.
        scale = jnp.where(exponent == 0, 1.0, jnp.maximum(inverse, 2.0**-126))
        scale_inv = exponent.astype(jnp.uint8)
    else:
        scale = scale_from_amax(amax, cast)
        scale_inv = 1 / scale
    return encode(_times(x, scale, cast.scaling), cast.format), scale_inv


def unscaled(x: Quantized) -> Array:
    return x.data.view(FP8_DTYPES[x.cast.format])


def decoded(x: Quantized) -> Array:
    """The float32 values of a matrix."""
    assert x.scale_inv is not None
    values, scaling = unscaled(x).astype(jnp.float32), x.cast.scaling
    if scaling <= Scaling.CURRENT:
        return values * x.scale_inv
    factors = _power_of_two(x.scale_inv) if scaling >= Scaling.MX_1D else x.scale_inv
    return _times(values, factors, scaling)


def rounded(x: Array, dtype: jnp.dtype) -> Array:
    """XLA skips a rounding that is widened again, unless a barrier hides that."""
    return x if x.dtype == dtype else lax.optimization_barrier(x.astype(dtype))
