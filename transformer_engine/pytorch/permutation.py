"""Sending tokens to their experts, and back.

Tokens are the rows of a matrix of any floating-point dtype. `row_id_map` is only for
`moe_unpermute` to read. Nothing waits for the GPU unless its docstring says so.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _splits
from ._backend.moe.layout import aligned_starts, moved, upload
from ._checks import check_choice, check_size
from ._permutation import Gather, Scatter, check_shape, checked_values
from ._splits import Splits

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]


def _places_by_mask(mask: Tensor) -> Tensor:
    routed = (mask != 0).T
    order = routed.flatten().cumsum(0, dtype=torch.int32).view(routed.shape)
    return (order * routed - 1).T.contiguous()


def _places_by_index(index: Tensor) -> Tensor:
    if index.dtype not in _splits.INTEGERS:
        raise TypeError(f"routing_map has dtype {index.dtype}, expected integers for 'index'.")
    experts = index.flatten().int()
    order = torch.where(experts < 0, torch.iinfo(torch.int32).max, experts).argsort(stable=True)
    ranks = torch.arange(experts.shape[0], dtype=torch.int32, device=index.device)
    places = torch.empty_like(ranks).scatter_(0, order, ranks)
    return torch.where(experts < 0, -1, places).view(index.shape)


def _permute(inp: Any, probs: Any, routing_map: Any, rows: Any, map_type: str) -> tuple[Any, ...]:
    x, probs = _checked(inp, probs, routing_map)
    try:
        rows = rows if isinstance(rows, int) else operator.index(rows)
    except TypeError:
        raise TypeError(f"num_out_tokens is {rows!r}, expected an integer.") from None
    if map_type == "index":
        places, rows = _places_by_index(routing_map), rows if rows > 0 else routing_map.numel()
    else:
        places = _places_by_mask(routing_map)
        rows = rows if rows >= 0 else int(routing_map.count_nonzero())
    places.masked_fill_(places >= rows, -1)
    return *Scatter.apply(x, places, rows, probs), places


def _checked(inp: Any, probs: Any, routing_map: Any) -> tuple[Tensor, Any]:
    x = checked_values("inp", inp, (None, None))
    check_shape("routing_map", routing_map, (x.shape[0], None), x)
    return x, probs if probs is None else checked_values("probs", probs, routing_map.shape, x)


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copy each row of `inp` [tokens, hidden] once for each of its experts, sorted by expert and
    then by token. Returns these, [num_out_tokens, hidden], and `row_id_map`.

    `routing_map` is a "mask" [tokens, experts], or an "index" [tokens, k] of experts, where a
    negative one is none. Copies past `num_out_tokens` are dropped, and rows left over are 0. With
    -1 it is counted, which for a mask waits for the GPU; so it is with 0 for an index.
    `max_token_num` is a speed hint, and has no effect.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    out, _, places = _permute(inp, None, routing_map, num_out_tokens, map_type)
    return out, places


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask. Between its two results comes each copy's entry of `probs`
    [tokens, experts], as [num_out_tokens]."""
    return _permute(inp, probs, routing_map, num_out_tokens, "mask")


def _padded(places: Tensor, pad_offsets: Tensor) -> Tensor:
    return torch.where(places < 0, -1, places + pad_offsets.int())


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with each expert's rows padded with 0 to a multiple of
    `align_size`. `tokens_per_expert` [experts] are the mask's column sums. It waits for the GPU.

    Two more results follow: `pad_offsets` for `moe_unpermute`, which is None if nothing was
    padded, and the padded counts, int64 [experts].
    """
    x, probs = _checked(inp, probs, routing_map)
    check_size("align_size", align_size)
    counts = routing_map.count_nonzero(0).tolist()
    given = _splits.as_list("tokens_per_expert", tokens_per_expert, len(counts))
    if given != counts:
        raise ValueError(f"tokens_per_expert is {given}, but routing_map has {counts}.")
    padded = [count + -count % align_size for count in counts]
    sizes, targets = upload(counts + padded, x).split(len(counts))
    row_id_map = places = _places_by_mask(routing_map)
    pad_offsets = None
    if padded != counts:
        pad_offsets = aligned_starts(sizes, align_size) - aligned_starts(sizes, 1)
        places = _padded(places, pad_offsets)
    out, out_probs = Scatter.apply(x, places, sum(padded), probs)
    return out, out_probs, row_id_map, pad_offsets, targets


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sum each token's rows of `inp` [rows, hidden] in float32, giving [tokens, hidden].

    `merging_probs` (once `probs`) weigh the rows, and have the shape of the routing map.
    `restore_shape`, if given, is the result's shape.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    if probs is not None and merging_probs is not None:
        raise ValueError("merging_probs and probs are both given. Pass only merging_probs.")
    x, weights = checked_values("inp", inp, (None, None)), merging_probs if probs is None else probs
    check_shape("row_id_map", row_id_map, (None, None), x)
    if row_id_map.dtype != torch.int32:
        raise TypeError(f"row_id_map has dtype {row_id_map.dtype}, expected moe_permute's int32.")
    places, shape = row_id_map.contiguous(), (row_id_map.shape[0], x.shape[1])
    if restore_shape is not None and tuple(restore_shape) != shape:
        raise ValueError(f"restore_shape is {list(restore_shape)}, expected {list(shape)}.")
    if weights is not None:
        weights = checked_values("merging_probs", weights, places.shape, x)
    if pad_offsets is not None:
        check_choice("map_type with pad_offsets", map_type, ("mask",))
        check_shape("pad_offsets", pad_offsets, (places.shape[1],), x)
        places = _padded(places, pad_offsets)
    return Gather.apply(x, places, weights, None)[0]


def _chunk_sources(split_sizes: Splits, sorted_index: Splits, x: Tensor) -> Tensor:
    """Each sorted row's row in `x`. Bad values on a GPU give places past its end, and so NaN."""
    rows = x.shape[0]
    sizes = _splits.on_device("split_sizes", split_sizes, None, rows, x)
    count = sizes.shape[0]
    if isinstance(sorted_index, Tensor) and not _splits.is_readable(sorted_index):
        order = _splits.unread("sorted_index", sorted_index, count, x.device)
    elif sorted(numbers := _splits.as_list("sorted_index", sorted_index, count)) == [*range(count)]:
        order = upload(numbers, x)
    else:
        raise ValueError(f"sorted_index is {numbers}, expected each of 0 to {count - 1} once.")
    if not count:
        return torch.full((rows, 1), rows, dtype=torch.int32, device=x.device)
    complete = order.sort().values == torch.arange(count, device=x.device)
    valid = (complete & (sizes >= 0)).all() & (sizes.sum() == rows)
    order = order.clamp(0, count - 1)
    _, sources = moved(sizes[order], aligned_starts(sizes, 1)[order], rows)
    return torch.where(valid, sources, rows).int()[:, None]


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Splits, sorted_index: Splits) -> Tensor:
    """Cut the rows of `inp` [tokens, hidden] into chunks of `split_sizes`, and join them in the
    order `sorted_index`. Both are integers [chunks]. If they are on a GPU and wrong, all is NaN."""
    x = checked_values("inp", inp, (None, None))
    return Gather.apply(x, _chunk_sources(split_sizes, sorted_index, x), None, None)[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Splits, sorted_index: Splits
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs` [tokens]."""
    x = checked_values("inp", inp, (None, None))
    probs = checked_values("probs", probs, (x.shape[0],), x)
    out, out_probs = Gather.apply(x, _chunk_sources(split_sizes, sorted_index, x), None, probs)
    return out, out_probs.squeeze(1)
