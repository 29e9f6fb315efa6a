"""FP8 encodings, the ways to scale them, and the shapes of their scales."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Fp8(IntEnum):
    """An 8-bit encoding. FNUZ has a bias larger by one, a single NaN and no negative zero."""

    E4M3 = 0
    E5M2 = 1
    E4M3_FNUZ = 2
    E5M2_FNUZ = 3

    @property
    def max(self) -> float:
        """The largest finite value."""
        return (448.0, 57344.0, 240.0, 57344.0)[self]

    def in_flavour(self, flavour: str) -> Fp8:
        """The encoding with these exponent bits on a card of this flavour."""
        return Fp8(self % 2 + 2 * (flavour == "fnuz"))


class Scaling(IntEnum):
    """Which values share a scale, and where it comes from."""

    NONE = 0  # not quantized
    TENSOR = 1  # one scale, given by the caller
    CURRENT = 2  # one scale, from the tensor's own amax
    BLOCK_1D = 3  # a float32 for 1 x 128 values
    BLOCK_2D = 4  # a float32 for 128 x 128
    MX_1D = 5  # an E8M0 byte for 1 x 32
    MX_2D = 6  # an E8M0 byte for 32 x 32, repeated for each row

    @property
    def family(self) -> str:
        """The name that `arch.json` uses. The operands of a GEMM are of one family."""
        return ("none", "tensor", "tensor", "block", "block", "mx", "mx")[self]

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale, if it is not the whole tensor's."""
        return {3: (1, 128), 4: (128, 128), 5: (1, 32), 6: (32, 32)}[self]


class Cast(NamedTuple):
    """How one tensor is quantized."""

    scaling: Scaling
    format: Fp8 = Fp8.E4M3
    power_of_two: bool = False  # round float32 scales down to a power of two
    epsilon: float = 0.0  # the least amax that a scale is computed from


class Fp4Cast(NamedTuple):
    """How one tensor is rounded to NVFP4."""

    square: bool = False  # 16 x 16 values share a scale, not 1 x 16
    stochastic: bool = False
    hadamard: bool = False  # the column-wise form is of transformed values
    random_signs: bool = True  # in that transform
    by_row: bool = False  # each row has a float32 scale of its own
    four_or_six: str | None = None  # "MAE" or "MSE" chooses what a block's amax becomes
    largest_scale: int = 448  # of a block
    amax_after_transform: bool = True


PLAIN = Cast(Scaling.NONE)
MX_ONE = 127  # the E8M0 byte of a scale of 1


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def scale_shape(scaling: int, rows: int, columns: int) -> tuple[int, ...]:
    """The shape of the inverse scales of a [rows, columns] matrix, with blocks along its rows.

    The padding is what vendor GEMMs ask for. Mirrors `check_scales` in csrc/kernels/scaling.h.
    """
    if scaling <= Scaling.CURRENT:
        return (1,)
    if scaling == Scaling.BLOCK_1D:
        return (ceil_div(columns, 128), round_up(rows, 4))
    if scaling == Scaling.BLOCK_2D:
        return (ceil_div(rows, 128), round_up(ceil_div(columns, 128), 4))
    return (round_up(rows, 128), round_up(ceil_div(columns, 32), 4))
