"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend.device import resolve_device
from .._checks import check_choice, check_size, check_tensor
from ._rotation import Packing, Rotation, angles_of, check_reach, rotate, split_and_rotate
from ._sequences import (
    FORMATS,
    check_indices,
    check_offsets,
    free_to_read,
    in_whole_sequence,
    locate,
)

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the table of angles for `apply_rotary_pos_emb` and for `rotary_pos_emb` arguments.

    Args:
        dim: The head size.
        rotary_percent: The share of each head that is rotated, in (0, 1].
        seq_len_interpolation_factor: With `pretrained_max_position_embeddings`, positions are
            divided by this factor, or by more if the sequence would still be longer than that.
        pretrained_max_position_embeddings: The sequence length that the model was trained on.
        rotary_base: Pair i of r / 2 turns by `rotary_base ** (-2 i / r)` a position.
        interleaved: A pair is two neighbours, not two values r / 2 apart.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: int | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        check_size("dim", dim)
        if not 0 < rotary_percent <= 1:
            raise ValueError(f"rotary_percent is {rotary_percent}, expected a share in (0, 1]")
        for name, value in (
            ("rotary_base", rotary_base),
            ("seq_len_interpolation_factor", seq_len_interpolation_factor),
            ("pretrained_max_position_embeddings", pretrained_max_position_embeddings),
        ):
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value}, expected a positive number")
        if seq_len_interpolation_factor is not None and pretrained_max_position_embeddings is None:
            raise ValueError(
                "seq_len_interpolation_factor has no effect without "
                "pretrained_max_position_embeddings; give both or neither"
            )
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self._width = int(dim * rotary_percent)
        self.register_buffer("inv_freq", self._frequencies(resolve_device("cuda")))

    def _frequencies(self, device: torch.device) -> Tensor:
        even = torch.arange(0, self._width, 2, dtype=torch.float32, device=device)
        return (self.rotary_base ** (even / self._width)).reciprocal()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Only the device changes: in bfloat16, far positions would be off by whole radians."""
        old = self.inv_freq
        super()._apply(*arguments, **options)
        device = self.inv_freq.device
        self.inv_freq = self._frequencies(device) if old.is_meta else old.to(device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Return float32 [max_seq_len, 1, 1, r], the angles of the positions from `offset` on."""
        if max_seq_len < 0:
            raise ValueError(f"max_seq_len is {max_seq_len}, expected 0 or more")
        positions = torch.arange(max_seq_len, device=self.inv_freq.device).float() + offset
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / max(factor, max_seq_len / trained)
        angles = positions[:, None] * self.inv_freq.float()
        pairs = torch.stack((angles, angles), -1 if self.interleaved else -2)
        return pairs.flatten(1)[:, None, None]


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate the first r values of each head of `t`, into a new tensor of its shape and dtype.

    Args:
        t: [s, b, h, d], [b, s, h, d] or [tokens, h, d]; float32, float16 or bfloat16.
        freqs: [length, 1, 1, r] angles, with r even and at most d. On a GPU, a position that
            `start_positions` or `cu_seqlens` puts outside the table gives NaN.
        tensor_format: "sbhd", "bshd" or "thd".
        start_positions: [b] integers, the position of each sequence's first token. Zeros may
            follow, as in `InferenceParams.get_seqlens_pre_step()`.
        interleaved: A pair is two neighbours, not two values r / 2 apart.
        fused: A speed hint. The fused kernel always runs.
        cu_seqlens: [b + 1] integers, where each whole sequence starts; for "thd" only.
        cp_size: Each sequence was cut into `2 * cp_size` chunks, and `t` holds two of them.
        cp_rank: Those two are this far from the front and from the back.
    """
    positions = _positions("t", t, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    rotation = _rotation("freqs", freqs, t, t.shape[-1], tensor_format, positions, interleaved)
    return rotate(t, rotation)


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split a projection into contiguous q, k and v of [..., heads, d], with q and k rotated.

    Other arguments are those of `apply_rotary_pos_emb`.

    Args:
        qkv: [..., groups, (n + 2) * d]: each group's n query heads, then its key and its value.
        q_freqs, k_freqs: The angles for q, and for k.
        qkv_split_arg_list: [n * d, d, d].
    """
    positions = _positions("qkv", qkv, tensor_format, start_positions, cu_seqlens, cp_size, cp_rank)
    packing = _packing(qkv, qkv_split_arg_list)
    options = (qkv, packing.head_size, tensor_format, positions, interleaved)
    query = _rotation("q_freqs", q_freqs, *options)
    key = query if k_freqs is q_freqs else _rotation("k_freqs", k_freqs, *options)
    return split_and_rotate(qkv.flatten(-2), packing, query, key)


def _packing(qkv: Tensor, widths: Sequence[int]) -> Packing:
    for width in widths:
        check_size("an item of qkv_split_arg_list", width)
    alike = len(widths) == 3 and widths[1] == widths[2] and widths[0] % widths[1] == 0
    if not alike or sum(widths) != qkv.shape[-1]:
        raise ValueError(
            f"qkv_split_arg_list is {list(widths)}, expected [n * d, d, d] "
            f"that add up to {qkv.shape[-1]}, the last size of qkv"
        )
    return Packing(qkv.shape[-2], (widths[0] // widths[1], 1, 1), widths[1])


def _rotation(
    name: str,
    table: Tensor,
    t: Tensor,
    head_size: int,
    tensor_format: str,
    positions: Tensor | None,
    interleaved: bool,
) -> Rotation:
    angles, batch_first = angles_of(name, table, head_size, t.device), tensor_format == "bshd"
    check_reach(name, angles, positions, t.shape[1 if batch_first else 0])
    return Rotation(angles, positions, batch_first, interleaved)


def _positions(
    name: str,
    t: Tensor,
    tensor_format: str,
    start_positions: Tensor | None,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
) -> Tensor | None:
    """Check the layout of `t`, and return its tokens' positions unless they count from 0."""
    check_tensor(name, t)
    check_choice("tensor_format", tensor_format, FORMATS)
    if t.ndim != len(tensor_format):
        raise ValueError(
            f"{name} has shape {list(t.shape)}, expected the dimensions {tensor_format!r}"
        )
    check_size("cp_size", cp_size)
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank is {cp_rank}, expected 0 to {cp_size - 1}")
    if tensor_format == "thd":
        if cu_seqlens is None:
            raise ValueError("tensor_format 'thd' needs cu_seqlens")
        return _packed_positions(t, cu_seqlens, start_positions, cp_size, cp_rank)
    if cu_seqlens is not None:
        raise ValueError(f"cu_seqlens is for tensor_format 'thd', not {tensor_format!r}")
    return _padded_positions(t, tensor_format == "bshd", start_positions, cp_size, cp_rank)


def _starts(start_positions: Tensor, batch: int, device: torch.device) -> Tensor:
    """`InferenceParams.get_seqlens_pre_step` has zeros for the rows that a batch leaves unused."""
    check_indices("start_positions", start_positions, None, device)
    unused = start_positions[batch:]
    if len(start_positions) < batch or (free_to_read(unused) and unused.any()):
        raise ValueError(
            f"start_positions has shape {list(start_positions.shape)}, expected [{batch}]"
        )
    return start_positions[:batch]


def _padded_positions(
    t: Tensor, batch_first: bool, start_positions: Tensor | None, cp_size: int, cp_rank: int
) -> Tensor | None:
    if start_positions is None and cp_size == 1:
        return None
    batch, length = (t.shape[0], t.shape[1]) if batch_first else (t.shape[1], t.shape[0])
    if cp_size > 1 and length % 2:
        raise ValueError(f"A sequence has {length} tokens, but cp_size > 1 needs two equal chunks")
    positions = torch.arange(length, device=t.device).expand(batch, length)
    if cp_size > 1:
        positions = in_whole_sequence(positions, length // 2, cp_size, cp_rank)
    if start_positions is not None:
        positions = positions + _starts(start_positions, batch, t.device)[:, None]
    return (positions if batch_first else positions.T).contiguous()


def _packed_positions(
    t: Tensor, cu_seqlens: Tensor, start_positions: Tensor | None, cp_size: int, cp_rank: int
) -> Tensor:
    check_offsets("cu_seqlens", cu_seqlens, None, t.shape[0] * cp_size, t.device)
    starts = cu_seqlens // cp_size if cp_size > 1 else cu_seqlens
    lengths = starts.diff()
    sequence, positions, _ = locate(starts, lengths, t.shape[0])
    if cp_size > 1:
        positions = in_whole_sequence(positions, lengths[sequence] // 2, cp_size, cp_rank)
    if start_positions is not None:
        positions = positions + _starts(start_positions, len(lengths), t.device)[sequence]
    return positions[:, None]
