"""Where a program's tokens are, in any layout.

A token's *place* counts the real tokens of its sequence, so windows and ALiBi go by places and
never meet padding. Its *index* is where it is stored. A program *holds* one tile of queries or
keys, and *streams* the tiles of the other side past it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

_BAND = tl.constexpr(16)


class View(NamedTuple):
    """[sequences or pages, tokens, heads, size], with its strides."""

    data: Any
    sequence: Any  # these three are in multiples of `unit`, since Triton itself knows only of 16
    token: Any
    head: Any
    value: Any
    unit: Any
    size: Any
    width: Any  # the power of two that holds `size`
    reach: Any  # the integer type that holds an offset within a tile


class Side(NamedTuple):
    """The queries, or the keys."""

    tokens: Any  # the room of one sequence, or of all if they are packed
    packed: Any
    spans: Any  # [sequences, 2], the start and the length; None if all tokens are real
    order: Any  # [sequences, tokens + 1], each place's index and then the length; or None
    pages: Any  # [sequences, pages for each], or None
    table_stride: Any  # of `order` or `pages`
    page_size: Any  # 0 if a sequence has one page


class Tile(NamedTuple):
    """The tokens at the places `first + lane`."""

    sequence: Any
    head: Any  # one, or one for each lane
    start: Any  # of the sequence
    length: Any
    first: Any
    lane: Any


@triton.jit
def spans_kernel(
    spans: tl.tensor, offsets: tl.tensor, starts: tl.tensor, sequences: tl.tensor,
    tokens: tl.tensor, longest: tl.tensor, out: tl.tensor, out_size: tl.tensor,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill `Side.spans`. Offsets that fall or overflow give lengths of -1, and NaN in `out`.

    The other kernels can then trust them, and the host never has to look.
    """
    lane = tl.arange(0, STEP)
    faults = tl.full((STEP,), 0, tl.int32)
    for first in range(0, sequences, STEP):
        at = tl.minimum(first + lane, sequences - 1)
        length = tl.load(offsets + at + 1) - tl.load(offsets + at)
        faults |= (length < 0) | (length > longest)
        if starts is not None:
            start, stop = tl.load(starts + at), tl.load(starts + at + 1)
            faults |= (start < 0) | (stop > tokens) | (start > stop) | (length > stop - start)
    sound = tl.max(faults, 0) == 0
    for first in range(0, sequences, STEP):
        at = tl.minimum(first + lane, sequences - 1)
        length = tl.load(offsets + at + 1) - tl.load(offsets + at)
        tl.store(spans + 2 * at, 0 if starts is None else tl.where(sound, tl.load(starts + at), 0))
        tl.store(spans + 2 * at + 1, tl.where(sound, length, -1))
    for done in range(0, tl.where(sound, 0, out_size).to(tl.int64), STEP):
        tl.store(out + done + lane, float("nan"), lane < out_size - done)


@triton.jit
def order_kernel(
    order: tl.tensor, padding: tl.tensor, sequence_stride: tl.tensor, token_stride: tl.tensor,
    tokens: tl.tensor, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Fill one sequence's `Side.order` from a mask in which padding may be anywhere."""
    sequence = tl.program_id(0).to(tl.int64)
    order += sequence * (tokens + 1)
    length = tl.full((), 0, tl.int32)
    for first in range(0, tokens, STEP):
        index = first + tl.arange(0, STEP)
        offset = sequence * sequence_stride + index.to(tl.int64) * token_stride
        real = (tl.load(padding + offset, index < tokens, other=1) == 0).to(tl.int32)
        tl.store(order + length + tl.cumsum(real, 0) - 1, index, real != 0)
        length += tl.sum(real, 0)
    tl.store(order + tokens, length)


@triton.jit
def _first_slot(side: Side, sequence: tl.tensor, SIZE: tl.constexpr, PACK: tl.constexpr) -> Any:
    """One spare slot for each sequence leaves room for its last, partial tile."""
    return (tl.load(side.spans + 2 * sequence).to(tl.int64) * PACK // SIZE).to(tl.int32) + sequence


@triton.jit
def find_work(
    side: Side, sequences: tl.tensor, heads: tl.tensor, slots: tl.tensor,
    SIZE: tl.constexpr, PACK: tl.constexpr, LAST_FIRST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """This program's sequence, head and tile number, which is negative if it has none.

    A band of heads goes through the tiles together, the longest jobs first. That keeps what
    they stream in the cache, and ends the launch on short jobs.
    """
    columns = heads if side.packed else heads * sequences
    band, turn = tl.program_id(0) // (_BAND * slots), tl.program_id(0) % (_BAND * slots)
    width = tl.minimum(columns - band * _BAND, _BAND)
    column, slot = band * _BAND + turn % width, turn // width
    if LAST_FIRST:
        slot = slots - 1 - slot
    sequence = column // heads
    if side.packed:
        stop = sequence + sequences
        while stop - sequence > 1:
            middle = (sequence + stop) // 2
            reached = _first_slot(side, middle, SIZE, PACK) <= slot
            sequence, stop = tl.where(reached, middle, sequence), tl.where(reached, stop, middle)
        slot -= _first_slot(side, sequence, SIZE, PACK)
    return sequence.to(tl.int64), (column % heads).to(tl.int64), slot


@triton.jit
def tile_of(
    side: Side, sequence: tl.tensor, head: tl.tensor, first: tl.tensor, lane: tl.tensor
) -> Tile:
    start, length = tl.full((), 0, tl.int32), tl.cast(side.tokens, tl.int32)
    if side.order is not None:
        length = tl.load(side.order + sequence * side.table_stride + side.tokens)
    elif side.spans is not None:
        length = tl.load(side.spans + 2 * sequence + 1)
        if side.packed:
            start = tl.load(side.spans + 2 * sequence)
    return Tile(sequence, head, start, length, tl.cast(first, tl.int32), lane)


@triton.jit
def moved(tile: Tile, head: tl.tensor, first: tl.tensor) -> Tile:
    return Tile(tile.sequence, head, tile.start, tile.length, first, tile.lane)


@triton.jit
def inside(tile: Tile) -> tl.tensor:
    return tile.lane < tile.length - tile.first


@triton.jit
def indices(side: Side, tile: Tile) -> tl.tensor:
    """Counted from the start of the sequence."""
    index = tile.first + tile.lane
    if side.order is not None:
        index = tl.load(side.order + tile.sequence * side.table_stride + index, inside(tile), 0)
    return index.to(tl.int64)


@triton.jit
def _addresses(view: View, side: Side, tile: Tile) -> tl.tensor:
    holder, base = tile.sequence, view.data
    if side.pages is not None:
        table = side.pages + tile.sequence * side.table_stride
        if side.page_size == 0:
            holder = tl.load(table).to(tl.int64)
        else:
            page = (tile.first + tile.lane) // side.page_size
            holder = tl.load(table + page, inside(tile), 0).to(tl.int64)
    if side.order is not None:
        rows = indices(side, tile) * view.token
    elif side.page_size != 0:
        rows = (tile.first + tile.lane).to(tl.int64) % side.page_size * view.token
    else:
        base += (tile.start + tile.first).to(tl.int64) * view.token * view.unit
        rows = tile.lane.to(view.reach) * view.token
    base += (holder * view.sequence + tile.head * view.head) * view.unit
    values = tl.arange(0, view.width).to(view.reach) * view.value
    return (base + rows * view.unit)[:, None] + values[None, :]


@triton.jit
def load(view: View, side: Side, tile: Tile, EDGE: tl.constexpr) -> tl.tensor:
    """[lanes, width], with zeros past the head's size and, for an EDGE tile, past the sequence."""
    addresses = _addresses(view, side, tile)
    within = (tl.arange(0, view.width) < view.size)[None, :]
    if EDGE:
        values = tl.load(addresses, inside(tile)[:, None] & within, 0.0)
    elif view.size < view.width:
        values = tl.load(addresses, within, 0.0)
    else:
        values = tl.load(addresses)
    return values


@triton.jit
def store(view: View, side: Side, tile: Tile, values: tl.tensor) -> None:
    within = (tl.arange(0, view.width) < view.size)[None, :]
    values = values.to(view.data.dtype.element_ty)
    tl.store(_addresses(view, side, tile), values, inside(tile)[:, None] & within)


@triton.jit
def row_numbers(side: Side, tile: Tile, heads: tl.tensor) -> tl.tensor:
    """Offsets into [sequences, heads, tokens] by place, or into [1, heads, tokens] if packed."""
    row = tile.head if side.packed else tile.sequence * heads + tile.head
    return row * side.tokens + tile.start + tile.first + tile.lane


class Stream(NamedTuple):
    """The tiles that a held tile meets. Those from `inner` to `outer` need no mask."""

    begin: Any
    inner: Any
    outer: Any
    edges: Any  # how many others there are


@triton.jit
def stream_of(
    low: tl.tensor, high: tl.tensor, before: tl.tensor, after: tl.tensor, length: tl.tensor,
    STEP: tl.constexpr, SPLIT: tl.constexpr,
) -> Stream:  # fmt: skip
    """For held tokens that line up with places `low` to `high`. Without SPLIT, all are edges."""
    begin = tl.maximum(low - before, 0) // STEP * STEP
    end = tl.maximum(tl.minimum(high + after + 1, length), begin)
    inner, outer = begin, begin
    if SPLIT:
        inner = tl.cdiv(tl.maximum(high - before, 0), STEP) * STEP
        outer = tl.maximum(tl.minimum(low + after + 1, length) // STEP * STEP, inner)
    return Stream(begin, inner, outer, tl.cdiv(end - begin - (outer - inner), STEP))


@triton.jit
def edge(stream: Stream, number: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The first place of that edge tile."""
    first = stream.begin + number * STEP
    return tl.multiple_of(
        tl.where(first < stream.inner, 0, stream.outer - stream.inner) + first, STEP
    )
