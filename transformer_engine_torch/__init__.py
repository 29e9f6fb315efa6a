"""What programs take from NVIDIA's PyTorch binding: its dtypes, and a data loaders' function."""

from __future__ import annotations

from torch import Tensor

from transformer_engine.pytorch.attention._context.split import Split as _Split
from transformer_engine.pytorch.attention._context.split import held as _held
from transformer_engine.pytorch.attention._sequences import check_offsets as _check_offsets
from transformer_engine.pytorch.constants import DType

__all__ = ["DType", "thd_get_partitioned_indices"]


def thd_get_partitioned_indices(
    cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int
) -> Tensor:
    """Return int32 [total_tokens / world_size]: the packed tokens of a context-parallel rank.

    `cu_seqlens` is [sequences + 1], where each sequence starts, in multiples of `2 * world_size`.
    On a GPU they are not read, and bad ones give indices that are in range but mean nothing.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, expected 0 to world_size - 1, which is {world_size - 1}")
    split = _Split(world_size, rank, True)
    _check_offsets("cu_seqlens", cu_seqlens, None, total_tokens, cu_seqlens.device)
    if total_tokens % split.chunks or (cu_seqlens.is_cpu and (cu_seqlens % split.chunks).any()):
        raise ValueError(
            f"total_tokens is {total_tokens} and cu_seqlens is {cu_seqlens}, "
            f"expected multiples of {split.chunks}, twice world_size"
        )
    indices = _held(split, cu_seqlens, total_tokens // world_size, cu_seqlens.device)
    return indices.clamp(0, max(total_tokens - 1, 0)).int()
