"""The orders in which hipBLASLt may read MX scales, which depend on the card and the release.

Two orders share one scale mode, so a wrong one gives wrong numbers and no error. Hence an order is
used only after it has given the right answer on a small GEMM.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_VEC32_UE8M0, _BLK32_UE8M0_32_8_EXT = 2, 1001  # of hipblasLtMatmulMatrixScale_t

# m, n and k. The rows differ and are no multiples of 128, to show a library that expects padding.
TRIAL = (160, 96, 512)


class MxLayout(NamedTuple):
    """Scales [rows, blocks] are cut into tiles, whose axes are then put in another order."""

    mode: int
    rows: tuple[int, ...] = ()  # the sizes that a tile's rows are split into
    blocks: tuple[int, ...] = ()
    order: tuple[int, ...] = (0, 1)
    padded: bool = True  # the rows of padding are reordered too, and not left at the end

    def shape(self, rows: int, blocks: int) -> tuple[int, ...] | None:
        """What `order` applies to; None if the tiles do not fit."""
        (down, spare), (across, over) = (
            divmod(rows, math.prod(self.rows)),
            divmod(blocks, math.prod(self.blocks)),
        )
        return None if spare or over else (down, *self.rows, across, *self.blocks)


MX_LAYOUTS = {
    "rows": MxLayout(_VEC32_UE8M0),
    "chunks": MxLayout(_VEC32_UE8M0, (), (4,), (1, 0, 2), padded=False),
    # In a tile of 32 rows by 8 blocks, each lane of a wave finds its four scales together.
    "tiles": MxLayout(_BLK32_UE8M0_32_8_EXT, (2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
}
