"""The KV cache: what attention keeps of earlier tokens while a model generates."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._backend.device import current_device
from .._checks import FLOATS, check_choice, check_size, check_tensor
from ._cache_managers import KVCacheManager, NonPagedKVCacheManager, PagedKVCacheManager
from ._sequences import FORMATS, check_device
from ._step import (
    Lengths,
    Step,
    checked_lengths,
    fixed_zeros,
    is_capturing,
    move_attributes,
    new_tokens,
    on_host,
    upload,
)

__all__ = ["InferenceParams", "KVCacheManager", "NonPagedKVCacheManager", "PagedKVCacheManager"]


class InferenceParams:
    """The keys and values of a batch of sequences, for every layer of a model.

    Call `pre_step`, then the model with `inference_params=` this; each layer needs a
    `layer_number` of its own. The cache settles on the device of the first tokens that it gets.

    Args:
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens in a sequence, with its prompt.
        num_heads_kv: Key and value heads, on this tensor-parallel rank.
        head_dim_k, head_dim_v: The head sizes. The second is by default the first.
        dtype: That of the activations: float32, float16 or bfloat16. Like `num_heads_kv` and
            `head_dim_k`, it is required.
        is_paged: Sequences take pages of `page_size` tokens, as they grow, from `total_num_pages`.
            Otherwise each has a row of the greatest length, and those two have no effect.
        qkv_format, max_ctx_len: If the format is "thd", the most tokens that one step gives a
            sequence. Each call has its own format.
        custom_cache_manager: A subclass of `KVCacheManager`, to lay out the cache.

    Attributes:
        sequences, sequences_pre_step: Each sequence's length with this step, and before it.
        cu_seqlens_q, cu_seqlens_kv: Int32 [max_batch_size + 1], the running totals of the new
            lengths and of the whole ones.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: type[KVCacheManager] | None = None,
    ) -> None:
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("dtype", dtype, FLOATS)
        self.max_batch_size = _size("max_batch_size", max_batch_size)
        self.max_sequence_length = _size("max_sequence_length", max_sequence_length)
        self.num_heads_kv = _size("num_heads_kv", num_heads_kv)
        self.head_dim_k = _size("head_dim_k", head_dim_k)
        self.head_dim_v = _size("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v)
        self.dtype, self.is_paged = dtype, is_paged
        self.max_ctx_len = self.max_sequence_length
        if qkv_format == "thd":
            self.max_ctx_len = _size("max_ctx_len", max_ctx_len)
        layout, capacity = {}, max_batch_size * max_sequence_length
        if is_paged:
            self.total_num_pages = _size("total_num_pages", total_num_pages)
            self.page_size = _size("page_size", page_size)
            layout = {"total_num_pages": total_num_pages, "page_size": page_size}
            capacity = self.total_num_pages * self.page_size
        self.cache_manager = _manager_class(custom_cache_manager, is_paged)(
            max_batch_size=max_batch_size,
            max_seqlen=max_sequence_length,
            num_heads=num_heads_kv,
            head_dim_k=head_dim_k,
            head_dim_v=self.head_dim_v,
            dtype=dtype,
            **layout,
        )
        self._custom = custom_cache_manager is not None
        self._make_tensors(capacity, current_device())
        self._settled = False
        self._forget()

    def _make_tensors(self, capacity: int, device: torch.device) -> None:
        rows = self.max_batch_size
        self.cu_seqlens_q = fixed_zeros((rows + 1,), torch.int32, device)
        self.cu_seqlens_kv = fixed_zeros((rows + 1,), torch.int32, device)
        self.pre_step_seqlens = fixed_zeros((rows,), torch.int32, device)
        self._last_positions = fixed_zeros((rows,), torch.int64, device)
        self._packed_positions = fixed_zeros((capacity,), torch.int64, device)
        # The page table of a cache that is not paged: each row is one page.
        self._rows = fixed_zeros((rows, 1), torch.int32, device)
        self._rows.copy_(torch.arange(rows, device=device)[:, None])

    def _forget(self) -> None:
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()
        self.sequences_pre_step: OrderedDict[Hashable, int] = OrderedDict()
        self.batch_size = 0
        self._step: Step | None = None
        self._writers: dict[int, int] = {}  # the id of the module that has each layer in this step

    def __repr__(self) -> str:
        names = ["max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "dtype"]
        names += ["head_dim_v", "is_paged", *("total_num_pages", "page_size") * bool(self.is_paged)]
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)}' for n in names)})"

    def reset(self) -> None:
        """Forget every sequence. The memory stays where it is, so captured graphs remain valid."""
        self.cache_manager.reset()
        self._forget()
        self._publish([], [])

    def allocate_memory(self, layer_number: int) -> None:
        """Make a layer's cache, unless it has one. Otherwise its first step does."""
        if layer_number in self.cache_manager.cache:
            return
        if is_capturing(self._rows.device):
            raise RuntimeError(
                f"Layer {layer_number} has no KV cache yet, and a CUDA graph would make a new one "
                "at each replay; call allocate_memory, or run a step, before the capture"
            )
        self.cache_manager.allocate_memory(layer_number)

    def pre_step(self, step_dict: Lengths) -> None:
        """Say which sequences the next forward pass has, in its order, and their new tokens.

        An unknown id starts a sequence, one that is left out ends, and a count of 0 keeps one
        waiting. A step that does not fit raises an error and changes nothing.
        """
        lengths = checked_lengths(step_dict)
        self._check_fit(lengths)
        totals = self.cache_manager.pre_step(OrderedDict(lengths))
        self.sequences = OrderedDict((name, totals[name]) for name in lengths)
        self.sequences_pre_step = OrderedDict(
            (name, totals[name] - n) for name, n in lengths.items()
        )
        past, new = list(self.sequences_pre_step.values()), list(lengths.values())
        self.batch_size, self._step, self._writers = len(new), Step.of(past, new), {}
        self._publish(past, new)

    def _check_fit(self, lengths: Lengths) -> None:
        if is_capturing(self._rows.device):
            raise RuntimeError("pre_step cannot be captured in a CUDA graph; call it before replay")
        if len(lengths) > self.max_batch_size:
            raise ValueError(
                f"step_dict has {len(lengths)} sequences, "
                f"but max_batch_size is {self.max_batch_size}"
            )
        for name, count in lengths.items():
            if (total := self.sequences.get(name, 0) + count) > self.max_sequence_length:
                raise ValueError(
                    f"step_dict takes sequence {name!r} to {total} tokens, but max_sequence_length "
                    f"is {self.max_sequence_length}; leave it out, which ends it"
                )
            if count > self.max_ctx_len:
                raise ValueError(
                    f"step_dict[{name!r}] is {count}, but max_ctx_len is {self.max_ctx_len}; "
                    "give the tokens in several steps"
                )

    def _publish(self, past: list[int], new: list[int]) -> None:
        """Tell the device. Rows past the batch are empty sequences."""
        positions = new_tokens(past, new)[3]
        upload(self._packed_positions.zero_()[: len(positions)], positions)
        idle = [0] * (self.max_batch_size - len(new))
        totals = [before + count for before, count in zip(past, new)] + idle
        for state, values in (
            (self.cu_seqlens_q, [0, *accumulate(new + idle)]),
            (self.cu_seqlens_kv, [0, *accumulate(totals)]),
            (self.pre_step_seqlens, past + idle),
            (self._last_positions, [max(total - 1, 0) for total in totals]),
        ):
            upload(state, on_host(values, state.dtype))

    def get_seqlens_pre_step(self) -> Tensor:
        """Return int32 [max_batch_size], each row's length before this step: where RoPE starts."""
        return self.pre_step_seqlens

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        """Return a copy of a layer's keys and values, as [batch, max_sequence_length, heads, d].

        What lies past a sequence's length is undefined.
        """
        if layer_number not in self.cache_manager.cache:
            known = list(self.cache_manager.cache)
            raise ValueError(f"layer_number is {layer_number}, but the cache has layers {known}")
        pages, length = self._pages(self.batch_size), self.max_sequence_length
        k, v = (x[pages].flatten(1, 2)[:, :length] for x in self.cache_manager.cache[layer_number])
        return k.contiguous(), v.contiguous()

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Store a layer's new keys and values, as attention does. To repeat this changes nothing.

        Args:
            new_k, new_v: [b, s, heads, d], [s, b, heads, d] or [tokens, heads, d], by `qkv_format`,
                with any padding last.

        Returns:
            The keys and the values, as [b, max_sequence_length, heads, d] or if paged
            [total_num_pages, page_size, heads, d]; `cu_seqlens_q`; `cu_seqlens_kv`;
            `max_sequence_length`; and "bshd", "sbhd_2bshd" or "thd_2bshd".
        """
        check_choice("qkv_format", qkv_format, FORMATS)
        check_tensor("new_k", new_k)
        check_tensor("new_v", new_v)
        if new_k.ndim != len(qkv_format) or new_k.shape[:-1] != new_v.shape[:-1]:
            raise ValueError(
                f"new_k and new_v have shapes {list(new_k.shape)} and {list(new_v.shape)}, "
                f"expected the dimensions {qkv_format!r} and a value for each key"
            )
        if new_v.dtype != new_k.dtype:
            raise TypeError(f"new_v is {new_v.dtype}, but new_k is {new_k.dtype}")
        check_device("new_v", new_v, new_k.device)
        self._check_heads((*new_k.shape[-2:], new_v.shape[-1]), new_k.dtype)
        self._admit(qkv_format, new_k.shape[:-2], new_k.device)
        self.allocate_memory(layer_number)
        self._settled = True
        offsets = self.cu_seqlens_q, self.cu_seqlens_kv
        k, v = self.cache_manager.step(layer_number, new_k, new_v, *offsets, qkv_format)
        both = qkv_format if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return k, v, *offsets, self.max_sequence_length, both

    def _check_heads(self, heads: tuple[int, ...], dtype: torch.dtype) -> None:
        own = self.num_heads_kv, self.head_dim_k, self.head_dim_v
        if heads != own:
            raise ValueError(
                f"inference_params has (num_heads_kv, head_dim_k, head_dim_v) = {own}, "
                f"but the keys and values have {heads}"
            )
        if dtype != self.dtype:
            raise TypeError(
                f"inference_params has dtype {self.dtype}, but the keys and values are {dtype}; "
                "give the cache the dtype of the activations"
            )

    def _admit(self, qkv_format: str, shape: Sequence[int], device: torch.device) -> Step:
        """Require an input whose leading dimensions hold this step, on the cache's device."""
        step = self._step
        if step is None:
            raise RuntimeError("inference_params has no step; call pre_step before the model")
        if qkv_format == "thd":
            if shape[0] < step.tokens:
                raise ValueError(
                    f"The input has {shape[0]} tokens, but step_dict has {step.tokens}"
                )
        else:
            rows, width = shape[qkv_format.find("b")], shape[qkv_format.find("s")]
            # Each size of the step that is read here makes torch.compile compile once more.
            enough = rows == self.max_batch_size or step.sequences <= rows < self.max_batch_size
            if not enough or width < step.widest:
                raise ValueError(
                    f"The input has {rows} sequences of {width} tokens in {qkv_format!r}, but "
                    f"step_dict has {step.sequences} of up to {step.widest}, and max_batch_size "
                    f"is {self.max_batch_size}"
                )
        if device != self._rows.device:
            if self._settled:
                raise ValueError(
                    f"inference_params is on {self._rows.device}, but the input is on {device}; "
                    "use one for each device"
                )
            self.cache_manager._move(device)
            move_attributes(self, device)
        return step

    def _pages(self, rows: int) -> Tensor:
        table: Tensor = self.cache_manager.page_table if self.is_paged else self._rows
        return table[:rows]


def _size(name: str, value: Any) -> int:
    check_size(name, value)
    return int(value)


def _manager_class(custom: type[KVCacheManager] | None, is_paged: bool) -> Any:
    if custom is None:
        return PagedKVCacheManager if is_paged else NonPagedKVCacheManager
    if not callable(custom):
        raise TypeError(
            f"custom_cache_manager is a {type(custom).__name__}, "
            "expected a subclass of KVCacheManager: the class itself, not an instance"
        )
    return custom
