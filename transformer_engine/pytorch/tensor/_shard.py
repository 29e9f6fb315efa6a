"""FSDP2's shard of a quantized weight: kept unquantized, and cast for each gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...common._formats import Scaling
from .._core.operand import Operand

_aten = torch.ops.aten

# What FSDP, `Module.to` and DTensor do to a shard on the way to making it a parameter.
_KEEP_THE_TYPE = frozenset(
    (
        *(_aten.detach, _aten.alias, _aten.clone, _aten._to_copy, _aten._pin_memory),
        *(
            _aten.view,
            _aten.slice,
            _aten.as_strided,
            _aten.split,
            _aten.empty_like,
            _aten.new_zeros,
        ),
    )
)


class WeightShard(Tensor):
    """Behaves as `values`, which so serve the optimizer as master weights."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _plain: Tensor
    _quantizer: Any

    def __new__(cls, values: Tensor, quantizer: Any) -> WeightShard:
        kind: Any = {"dtype": values.dtype, "device": values.device}
        self = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), **kind
        )
        self._plain, self._quantizer = values, quantizer
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)  # a checkpoint holds plain tensors

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard({self._plain})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_plain"], self._quantizer

    @staticmethod
    def __tensor_unflatten__(inner: Any, quantizer: Any, *layout: Any) -> WeightShard:
        return WeightShard(inner["_plain"], quantizer)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain, options = tree_map_only(cls, lambda shard: shard._plain, (args, kwargs or {}))
        result = func(*plain, **options)
        if func.overloadpacket in _KEEP_THE_TYPE:
            return tree_map_only(Tensor, lambda values: cls(values, args[0]._quantizer), result)
        return result

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        """What to gather, and what `fsdp_post_all_gather` needs beside it."""
        values, ranks, quantizer = self._plain, mesh.size(), self._quantizer
        by_rows = values.shape[1:] == outer_size[1:]
        if by_rows and (missing := -(outer_size[0] // -ranks) - len(values)):
            values = F.pad(values, (0, 0, 0, missing))
        scaling = quantizer._cast(values.device).scaling
        if scaling == Scaling.CURRENT:
            quantizer = quantizer._shared_by(mesh.get_group(), values.device)
        elif not (by_rows and _holds_whole_blocks(scaling, outer_size[0], ranks)):
            return (values.to(mp_policy.param_dtype or values.dtype),), None
        part = quantizer._content(values, True, False)
        if scaling == Scaling.CURRENT:
            return (part.data,), (outer_size, part.cast, part.scale_inv)
        return (part.data, part.scale_inv[: len(values)]), (outer_size, part.cast, None)

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], notes: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        """The whole weight, over FSDP's buffers. Later gathers refill those of `out`."""
        if notes is None:
            return None if out is not None else (gathered[0], ())
        shape, cast, scale_inv = notes
        if out is not None:
            if scale_inv is not None:
                out._operand.scale_inv.data.copy_(scale_inv)
            return None
        data = gathered[0].view(-1, shape[1])[: shape[0]]
        whole = Operand(shape, None, cast, data, gathered[1] if scale_inv is None else scale_inv)
        return self._quantizer._TENSOR._wrap(whole, dtype, self._quantizer), ()


def _holds_whole_blocks(scaling: Scaling, rows: int, ranks: int) -> bool:
    """Whether the shards' scales, one after another, are the whole weight's."""
    if scaling >= Scaling.MX_1D:
        return rows % 128 == 0 and rows % (scaling.block[0] * ranks) == 0
    return scaling == Scaling.BLOCK_2D and rows % (128 * ranks) == 0
