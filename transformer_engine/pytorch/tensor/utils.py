"""Quantized weights whose master weights are split among ranks, as with Megatron's `fp8_param`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common._formats import Scaling
from .._checks import check_tensor
from .._collectives import all_reduce, group_of
from ._fp8_storage import Fp8Storage
from ._operands import matrix_shape
from ._storage import replacement
from ._tensor import QuantizedTensor
from .nvfp4_tensor import NVFP4TensorStorage

__all__ = [
    "cast_master_weights_to_fp8",
    "post_all_gather_processing",
    "quantize_master_weights",
    "replace_raw_data",
]


def _check_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, (Fp8Storage, NVFP4TensorStorage)) or not isinstance(weight, Tensor):
        raise TypeError(f"{name} is a {type(weight).__name__}, expected an FP8 or NVFP4 tensor.")
    if weight._whole is not None or weight._rowwise_data is None:
        raise ValueError(f"{name} is a view or lacks row-wise data, expected a whole weight.")


@torch.no_grad()
def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Move the row-wise bytes into `new_raw_data`, a contiguous uint8 tensor with room for them."""
    weight: Any = tensor
    _check_weight("tensor", weight)
    old = weight._rowwise_data
    weight._rowwise_data = replacement(old, new_raw_data).copy_(old)


class _Part:
    """This rank's range of one flattened weight."""

    def __init__(self, i: int, weight: Any, master: Any, start: Any, target: Any) -> None:
        _check_weight(f"model_weights[{i}]", weight)
        if master is None:
            master, start, target = torch.empty(0, device=weight.device), 0, None
        check_tensor(f"master_weights[{i}]", master)
        self.weight, self.master, self.target = weight, master.detach().flatten(), target
        if start is None or not 0 <= start <= weight.numel() - master.numel():
            raise ValueError(
                f"start_offsets[{i}] is {start}, expected one at which {master.numel()} values fit "
                f"into the weight's {weight.numel()}."
            )
        self.values = self.bytes = slice(start, start + master.numel())
        if isinstance(weight, NVFP4TensorStorage):
            self._check_nvfp4(i)
            self.bytes = slice(start // 2, self.values.stop // 2)
        count = self.bytes.stop - self.bytes.start
        found = getattr(target, "dtype", None), isinstance(target, Tensor) and target.numel()
        if target is not None and found != (torch.uint8, count):
            raise ValueError(f"fsdp_shard_model_weights[{i}] is not a tensor of {count} uint8.")

    def _check_nvfp4(self, i: int) -> None:
        if self.weight._fp4.cast.four_or_six:
            raise NotImplementedError(f"model_weights[{i}] uses 4over6, which needs whole blocks.")
        if self.weight.shape[-1] % 16 or self.values.start % 2 or self.values.stop % 2:
            raise ValueError(
                f"model_weights[{i}] is NVFP4, which needs rows of whole blocks, and a master "
                "weight of even start and length."
            )

    def _block(self) -> tuple[int, int]:
        if isinstance(self.weight, NVFP4TensorStorage):
            return 16 if self.weight._fp4.cast.square else 1, 16
        return self.weight._operand.cast.scaling.block

    def _has_one_scale(self) -> bool:
        operand = self.weight._operand
        return operand is not None and operand.cast.scaling <= Scaling.CURRENT

    def _among(self, others: Tensor) -> Tensor:
        """Rounded to the weight's dtype first, as it would be without quantized weights."""
        others.view(-1)[self.values] = self.master
        return others

    def amaxes(self) -> Tensor:
        """For each scale, of the values that this rank has."""
        m, n = matrix_shape(self.weight.shape)
        if self._has_one_scale():
            amaxes = F.pad(self.master, (0, 1)).abs().amax().view(1, 1).to(self.weight.dtype)
        else:
            height, width = self._block()
            own = self._among(self.master.new_zeros((m, n), dtype=self.weight.dtype)).abs_()
            own = F.pad(own, (0, -n % width, 0, -m % height))
            amaxes = own.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))
        return amaxes.float().nan_to_num(torch.inf, torch.inf)

    def write(self, amaxes: Tensor) -> None:
        """Each value of another rank is stood in for by its block's amax. An ordinary cast then
        finds the scales of the whole weight, the same on every rank."""
        weight, (m, n) = self.weight, matrix_shape(self.weight.shape)
        height, width = (m, n) if self._has_one_scale() else self._block()
        spread = amaxes.to(weight.dtype).repeat_interleave(height, 0).repeat_interleave(width, 1)
        fresh: Any = torch.empty_like(weight)
        fresh.update_usage(columnwise_usage=False)
        fresh.quantize_(self._among(spread[:m, :n].contiguous()).view(weight.shape))
        target = weight._rowwise_data.view(-1)[self.bytes] if self.target is None else self.target
        target.copy_(fresh._rowwise_data.view(-1)[self.bytes].view(target.shape))
        weight._rowwise_scale_inv.copy_(fresh._rowwise_scale_inv)
        if isinstance(weight, NVFP4TensorStorage):
            weight._amax_rowwise.copy_(fresh._amax_rowwise)


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[Tensor | None] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Cast each rank's part of the master weights into the row-wise bytes of the model's weights.

    A master weight holds the values from its start offset on, of the flattened weight, or is None.
    The ranks of `group` agree on all scales in one collective, so once the caller has gathered the
    bytes, each weight is what a cast of the whole would give. `fsdp_shard_model_weights`, uint8,
    take the bytes instead. Column-wise forms are dropped, or with
    `manual_post_all_gather_processing` left for `post_all_gather_processing` to bring up to date.
    """
    targets = fsdp_shard_model_weights or [None] * len(model_weights)
    lists = (model_weights, master_weights, start_offsets, targets)
    if len({len(entries) for entries in lists}) > 1:
        raise ValueError(f"The lists have {[*map(len, lists)]} entries, expected equally many.")
    parts = [_Part(i, *entries) for i, entries in enumerate(zip(*lists, strict=True))]
    amaxes, ranks = [part.amaxes() for part in parts], group_of(group)
    if parts and ranks is not None:
        shared = all_reduce(torch.cat([own.flatten() for own in amaxes]), ranks, "max")
        pieces = shared.split([own.numel() for own in amaxes])
        amaxes = [piece.view_as(own) for piece, own in zip(pieces, amaxes, strict=True)]
    for part, own in zip(parts, amaxes, strict=True):
        part.write(own)
        if not manual_post_all_gather_processing:
            part.weight.update_usage(columnwise_usage=False)
        if hasattr(part.weight, "clear_high_precision_init_val"):  # the master weights have them
            part.weight.clear_high_precision_init_val()


cast_master_weights_to_fp8 = quantize_master_weights


@torch.no_grad()
def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Make any column-wise forms again, in place, from row-wise bytes that have been gathered."""
    weights: Any = [model_weights] if isinstance(model_weights, Tensor) else model_weights
    for weight in weights:
        quantized = isinstance(weight, (Fp8Storage, NVFP4TensorStorage))
        if quantized and all(weight.get_usages().values()):
            rows = weight.clone()
            rows.update_usage(columnwise_usage=False)
            weight.copy_(rows)
