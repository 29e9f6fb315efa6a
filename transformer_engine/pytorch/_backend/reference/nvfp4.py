"""NVFP4: E2M1 values, an E4M3 scale for each 16 of them, and a float32 scale over those.

It has no kernel, so every device runs this. Each step is one correctly rounded float32 operation,
in a fixed order, so that all give the same bits.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._formats import Fp4Cast, Fp8

BLOCK = 16
_LARGEST = 6.0
_HUGE = torch.finfo(torch.float32).max
_FLIPPED = 0b1101_0111_1110_1000  # bit i: the transform negates value i. The format fixes them


class Fp4(NamedTuple):
    """A matrix [m, n], with n padded to whole blocks. All three are float32."""

    elements: Tensor  # [m, n], each an E2M1 value
    block_scales: Tensor  # [m, n / 16], each an E4M3 value
    amax: Tensor  # [1], or [m] with a scale for each row

    def unscaled(self) -> Tensor:
        """Before the global scale. These have six significant bits, so bfloat16 holds them."""
        return (_blocks(self.elements) * self.block_scales[..., None]).flatten(1)


def global_scale(amax: Tensor, cast: Fp4Cast) -> Tensor:
    """What `Fp4.unscaled` is multiplied by, as a column."""
    return _quotient(amax, _LARGEST * cast.largest_scale)[:, None]


def _quotient(a: Tensor | float, b: Tensor | float) -> Tensor:
    """With a Python number, PyTorch may multiply by a reciprocal, which rounds twice."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return torch.div(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b)))


def _blocks(x: Tensor) -> Tensor:
    x = F.pad(x, (0, -x.shape[1] % BLOCK))
    return x.unflatten(1, (x.shape[1] // BLOCK, BLOCK))


def hadamard(x: Tensor, random_signs: bool, inverse: bool = False) -> Tensor:
    """The orthogonal transform of each block of a matrix's rows, padded to whole blocks."""
    y = _blocks(x.float())
    flipped = _FLIPPED * random_signs >> torch.arange(BLOCK, device=x.device) & 1
    signs = 0.25 - 0.5 * flipped.float()
    y = y if inverse else y * signs
    for _ in range(4):
        even, odd = y[..., 0::2], y[..., 1::2]
        y = torch.cat((even + odd, even - odd), -1)
    return (y * signs if inverse else y).flatten(1)


def transformed(x: Tensor, cast: Fp4Cast) -> Tensor:
    """What the column-wise form of a tensor is made from, given its transpose."""
    if not cast.hadamard:
        return x
    y = hadamard(x, cast.random_signs)
    return y.bfloat16() if x.dtype == torch.bfloat16 else y  # float16 could overflow


def amax_of(x: Tensor, cast: Fp4Cast) -> Tensor:
    """Of a matrix, or of each of its rows. It is NaN if a value is."""
    magnitudes = x.abs() if cast.by_row else x.abs().reshape(1, -1)
    if magnitudes.shape[1] == 0:
        return magnitudes.new_zeros(len(magnitudes), dtype=torch.float32)
    return magnitudes.amax(1).float()


def noise_for(x: Tensor, cast: Fp4Cast) -> Tensor | None:
    """What stochastic rounding needs for a matrix, from PyTorch's generator."""
    shape = (x.shape[0], (x.shape[1] + BLOCK - 1) // BLOCK, BLOCK)
    return torch.rand(shape, dtype=torch.float32, device=x.device) if cast.stochastic else None


def _to_e2m1(x: Tensor, noise: Tensor | None) -> Tensor:
    magnitude = x.abs().clamp(max=_LARGEST)
    step = 0.5 + 0.5 * (magnitude >= 2).float() + (magnitude >= 4).float()
    steps = magnitude / step
    steps = steps.round() if noise is None else steps.floor() + (steps.frac() > noise)
    return (steps * step).copysign(x)


def _by_square(x: Tensor) -> Tensor:
    """[m, k] as [m / 16, 16, k]."""
    return _blocks(x.T).permute(1, 2, 0)


def _error(elements: Tensor, scales: Tensor, x: Tensor, amax: Tensor, cast: Fp4Cast) -> Tensor:
    values = _quotient(elements * scales * amax, _LARGEST * cast.largest_scale)
    errors = (values - x).square() if cast.four_or_six == "MSE" else (values - x).abs()
    total = sum(errors.unbind(-1)[1:], errors[..., 0])
    if cast.square:
        total = _by_square(total)
        for half in (8, 4, 2, 1):
            total = total[:, :half] + total[:, half:]
        total = total[:, 0].repeat_interleave(BLOCK, 0)[: len(x)]
    return total[..., None]


def quantize(x: Tensor, amax: Tensor, noise: Tensor | None, cast: Fp4Cast) -> Fp4:
    """A matrix, with blocks along its rows. See `amax_of` and `noise_for`."""
    x, top = _blocks(x.float()), amax[:, None, None]
    largest = x.abs().amax(-1)
    if cast.square:
        largest = _by_square(largest).amax(1).repeat_interleave(BLOCK, 0)[: len(x)]
    largest = largest[..., None]
    encode = _quotient(_LARGEST * cast.largest_scale, top).clamp(max=_HUGE)
    encode = torch.where(encode == 0, 1.0, encode)
    decode = _quotient(1.0, encode)

    def with_scales(exact: Tensor) -> tuple[Tensor, Tensor]:
        scales = exact.clamp(max=Fp8.E4M3.max).to(torch.float8_e4m3fn).float()
        return _to_e2m1(x * _quotient(1.0, scales * decode).clamp(max=_HUGE), noise), scales

    if cast.four_or_six is None:
        elements, scales = with_scales(largest * (encode * (1 / _LARGEST)))
    else:  # a block's largest value becomes 4 or 6, whichever leaves the smaller error
        exact = _quotient(largest, _LARGEST) * encode
        four, six = with_scales(exact * 1.5), with_scales(exact)
        better = _error(*four, x, top, cast) < _error(*six, x, top, cast)
        elements, scales = (torch.where(better, a, b) for a, b in zip(four, six))
    return Fp4(elements.flatten(1), scales[..., 0], amax)


def pack(elements: Tensor) -> Tensor:
    """Two to a byte, the first in the low bits. E2M1 has no NaN: the scales carry it."""
    size = elements.abs().nan_to_num(0.0)
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4) + 8 * elements.signbit()
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def unpack(data: Tensor) -> Tensor:
    """The float32 values of packed bytes."""
    codes = torch.stack((data & 15, data >> 4), -1).flatten(1)
    size = (codes & 7).float()
    size = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)
    return torch.where(codes >= 8, -size, size)
