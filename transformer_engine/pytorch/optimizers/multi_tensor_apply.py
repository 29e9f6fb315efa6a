"""The calling convention of the `multi_tensor_*` functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ._lists import local


class MultiTensorApply:
    """Calls `op(chunk_size, noop_flag_buffer, tensor_lists, *args)` with each DTensor's shard."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self,
        op: Callable[..., Any],
        noop_flag_buffer: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        *args: Any,
    ) -> Any:
        shards = [[local(tensor) for tensor in tensors] for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, shards, *args)


multi_tensor_applier = MultiTensorApply(1 << 16)
