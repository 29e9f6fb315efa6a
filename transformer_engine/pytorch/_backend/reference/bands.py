"""Cuts large matrices into bands of rows, so that float32 temporaries stay small.

A large temporary falls out of the caches, and malloc maps it afresh each time: its page faults
then cost more than the arithmetic does.
"""

from __future__ import annotations

import math

from torch import Tensor

from ....common._formats import round_up

WHOLE = slice(0, None)
TILE = 128  # rows. No block of scales crosses a multiple of it
BAND_VALUES = 1 << 17  # half a MiB of float32


def cut(length: int, step: int, like: Tensor) -> list[slice]:
    """At least one band. The last has no end, so it also takes a padded form's padding."""
    if length <= step or not like.is_cpu:  # a GPU would only pay for more launches
        return [WHOLE]
    *starts, last = range(0, length, step)
    return [*(slice(start, start + step) for start in starts), slice(last, None)]


def bands(x: Tensor, multiple: int = TILE) -> list[slice]:
    """Of the first dimension. Each starts at a multiple of `multiple`."""
    rows = BAND_VALUES // (math.prod(x.shape[1:]) or 1)
    return cut(x.shape[0], round_up(rows or 1, multiple), x)


def tile_sums(band: Tensor) -> list[Tensor]:
    """The column sums of each tile. Their total does not depend on where the bands were cut."""
    return [tile.sum(0) for tile in band.split(TILE)]
