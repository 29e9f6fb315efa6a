"""Where each sequence's keys and values lie."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from ...common._formats import ceil_div
from .._backend.device import current_device
from ._step import (
    Lengths,
    fixed_zeros,
    may_be_replayed,
    move_attributes,
    moved,
    new_tokens,
    on_host,
    upload,
)

Pages = tuple[int, ...]


class KVCacheManager:
    """The base of an `InferenceParams`' `custom_cache_manager`.

    It is built with the keywords of `NonPagedKVCacheManager`, or under `is_paged` with those of
    `PagedKVCacheManager`, whose `page_table` it must then have too.

    Attributes:
        cache: The (keys, values) of each layer number.
        sequences: The length of each sequence, in the order of the batch.
    """

    def __init__(self) -> None:
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()

    def reset(self) -> None:
        """Forget every sequence, and keep the memory."""
        self.sequences = OrderedDict()

    def allocate_memory(self, layer_number: int) -> None:
        """Fill in `cache[layer_number]`."""
        raise NotImplementedError(f"{type(self).__name__} must define allocate_memory")

    def pre_step(self, step_dict: Lengths) -> OrderedDict[Hashable, int]:
        """Make room for a step, and return `sequences` as they are with its tokens."""
        raise NotImplementedError(f"{type(self).__name__} must define pre_step")

    def step(
        self,
        layer_number: int,
        new_k: Tensor,
        new_v: Tensor,
        cu_new_seqlens: Tensor,
        cu_cached_seqlens: Tensor,
        qkv_format: str,
    ) -> tuple[Tensor, Tensor]:
        """Store a step's tokens, and return all keys and values.

        They are [batch, length, heads, d], or if paged [pages, page_size, heads, d]. The offsets
        are int32 [max_batch_size + 1], and repeat on the device what `pre_step` took and returned.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def _move(self, device: torch.device) -> None:
        move_attributes(self, device)
        for layer, (k, v) in self.cache.items():
            self.cache[layer] = moved(k, device), moved(v, device)


class _PageWriter(KVCacheManager):
    """The host works out where each token goes once a step, so a layer only has to copy."""

    def __init__(
        self, pages: int, page_size: int, heads: int, sizes: tuple[int, int], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.num_heads, self.dtype = heads, dtype
        self.head_dim_k, self.head_dim_v = sizes
        self._shape = pages, page_size, heads
        # For each new token: its number, row and place in the input, then its page and slot.
        self._routes = fixed_zeros((pages * page_size, 5), torch.int64, current_device())
        self._tokens = 0

    def allocate_memory(self, layer_number: int) -> None:
        k = fixed_zeros((*self._shape, self.head_dim_k), self.dtype, self._routes.device)
        v = fixed_zeros((*self._shape, self.head_dim_v), self.dtype, self._routes.device)
        self.cache[layer_number] = k, v

    def _grown(self, step_dict: Lengths) -> OrderedDict[Hashable, int]:
        return OrderedDict((name, self.sequences.get(name, 0) + n) for name, n in step_dict.items())

    def _plan(self, step_dict: Lengths, table: Tensor) -> Tensor:
        """The routes of a step, given the [rows, pages for each] that it has on the host."""
        past = [self.sequences.get(name, 0) for name in step_dict]
        token, row, place, position = new_tokens(past, list(step_dict.values()))
        pages, page_size, _ = self._shape
        if len(token):
            page = table[row, position // page_size]
            return torch.stack((token, row, place, page, position % page_size), 1)
        # A graph stores something even so, and that must land where no sequence has a token.
        full = {page for own, n in zip(table.tolist(), past) for page in own[: n // page_size]}
        if len(full) == pages:
            raise RuntimeError("The KV cache is full, and step_dict has no token; drop a sequence")
        return on_host([[0, 0, 0, min(set(range(pages)) - full), page_size - 1]])

    def _begin(self, step_dict: Lengths, routes: Tensor) -> OrderedDict[Hashable, int]:
        upload(self._routes[: len(routes)], routes)
        # A graph stores as many tokens as its input has room for: the surplus repeats the first.
        self._routes[len(routes) :] = self._routes[0]
        self._tokens, self.sequences = sum(step_dict.values()), self._grown(step_dict)
        return self.sequences

    def step(
        self,
        layer_number: int,
        new_k: Tensor,
        new_v: Tensor,
        cu_new_seqlens: Tensor,
        cu_cached_seqlens: Tensor,
        qkv_format: str,
    ) -> tuple[Tensor, Tensor]:
        room = new_k.shape[0] * (1 if qkv_format == "thd" else new_k.shape[1])
        count = room if may_be_replayed(new_k.device) else self._tokens
        token, row, place, page, slot = self._routes[:count].unbind(1)
        source = {"thd": (token,), "bshd": (row, place), "sbhd": (place, row)}[qkv_format]
        k, v = self.cache[layer_number]
        k[page, slot], v[page, slot] = new_k.detach()[source], new_v.detach()[source]
        pages = self._pages_to_return(new_k, qkv_format)
        return k[:pages], v[:pages]

    def _destinations(self) -> Tensor:
        """[2, tokens]: the page and the slot of each new token."""
        return self._routes[: self._tokens, 3:].T

    def _pages_to_return(self, new_k: Tensor, qkv_format: str) -> int:
        return self._shape[0]


class NonPagedKVCacheManager(_PageWriter):
    """Keys and values of [max_batch_size, max_seqlen, num_heads, d], in the order of the batch.

    When a sequence changes its row, `pre_step` copies its tokens there in every layer.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_seqlen: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
    ) -> None:
        sizes = head_dim_k, head_dim_v or head_dim_k
        super().__init__(max_batch_size, max_seqlen, num_heads, sizes, dtype)
        self.max_batch_size, self.max_seqlen = max_batch_size, max_seqlen

    def pre_step(self, step_dict: Lengths) -> OrderedDict[Hashable, int]:
        routes = self._plan(step_dict, torch.arange(len(step_dict), device="cpu")[:, None])
        self._change_rows(list(step_dict))
        return self._begin(step_dict, routes)

    def _change_rows(self, names: Sequence[Hashable]) -> None:
        old = {name: row for row, name in enumerate(self.sequences)}
        moves = [(old[name], row) for row, name in enumerate(names) if old.get(name, row) != row]
        if not moves:
            return
        length = max(self.sequences[names[row]] for _, row in moves)
        source, target = upload(self._routes.new_empty((len(moves), 2)), on_host(moves)).unbind(1)
        for pair in self.cache.values():
            for cache in pair:
                cache[target, :length] = cache[source, :length]

    def _pages_to_return(self, new_k: Tensor, qkv_format: str) -> int:
        return self.max_batch_size if qkv_format == "thd" else new_k.shape[qkv_format.find("b")]


class PagedKVCacheManager(_PageWriter):
    """Keys and values of [total_num_pages, page_size, num_heads, d], which never move.

    Attributes:
        page_table: Int32 [max_batch_size, pages for each]: each row's pages, and then zeros.
        allocated_pages, free_pages: The pages of each sequence, and those of none.
    """

    def __init__(
        self,
        total_num_pages: int,
        page_size: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        max_batch_size: int,
        max_seqlen: int,
        head_dim_v: int | None = None,
    ) -> None:
        sizes = head_dim_k, head_dim_v or head_dim_k
        super().__init__(total_num_pages, page_size, num_heads, sizes, dtype)
        self.total_num_pages, self.page_size = total_num_pages, page_size
        self.max_batch_size, self.max_seqlen = max_batch_size, max_seqlen
        self.max_pages_per_seq = ceil_div(max_seqlen, page_size)
        shape = max_batch_size, self.max_pages_per_seq
        self.page_table = fixed_zeros(shape, torch.int32, self._routes.device)
        self.allocated_pages: dict[Hashable, Pages] = {}
        self.free_pages = list(range(total_num_pages))
        self._host_table = torch.zeros(shape, dtype=torch.int32, device="cpu")

    def reset(self) -> None:
        super().reset()
        self.allocated_pages, self.free_pages = {}, list(range(self.total_num_pages))
        self._host_table = torch.zeros_like(self._host_table)
        self.page_table.zero_()

    def pre_step(self, step_dict: Lengths) -> OrderedDict[Hashable, int]:
        allocated, free = self._share_out(self._grown(step_dict))
        table = self._table_of(list(allocated.values()))
        routes = self._plan(step_dict, table)
        if table is not self._host_table:
            upload(self.page_table, table)
        self.allocated_pages, self.free_pages, self._host_table = allocated, free, table
        return self._begin(step_dict, routes)

    def _share_out(self, lengths: Lengths) -> tuple[dict[Hashable, Pages], list[int]]:
        """What `allocated_pages` and `free_pages` would be for sequences of these lengths."""
        counts = {name: ceil_div(length, self.page_size) for name, length in lengths.items()}
        if sum(counts.values()) > self.total_num_pages:
            raise RuntimeError(
                f"The KV cache is full: step_dict needs {sum(counts.values())} pages, but "
                f"total_num_pages is {self.total_num_pages}; drop a sequence, or add pages"
            )
        held = self.allocated_pages
        free = [page for name in held if name not in counts for page in held[name]]
        free += self.free_pages
        allocated, taken = {}, 0
        for name, count in counts.items():
            own = held.get(name, ())
            allocated[name] = own + tuple(free[taken : taken + count - len(own)])
            taken += count - len(own)
        return allocated, free[taken:]

    def _table_of(self, rows: list[Pages]) -> Tensor:
        """Most steps change no row, and turning them all into a tensor takes milliseconds."""
        table, old = self._host_table, list(self.allocated_pages.values())
        for row, (before, pages) in enumerate(zip_longest(old, rows, fillvalue=())):
            if pages != before:
                table = table.clone() if table is self._host_table else table
                table[row] = on_host(pages + (0,) * (self.max_pages_per_seq - len(pages)))
        return table

    def print_cache(self) -> None:
        """Log who has which pages, at the debug level of the logger "transformer_engine"."""
        logger = logging.getLogger("transformer_engine")
        logger.debug("%d of %d pages are free", len(self.free_pages), self.total_num_pages)
        for name, pages in self.allocated_pages.items():
            logger.debug("Sequence %r has %d tokens in pages %s", name, self.sequences[name], pages)

    def _move(self, device: torch.device) -> None:
        table = self._host_table
        super()._move(device)
        self._host_table = table
