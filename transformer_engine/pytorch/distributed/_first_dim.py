"""The collectives of sequence parallelism, for use outside modules. They have no gradient."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._checks import divide
from .._collectives import check_same_shape, group_of
from .._core.stage import as_dtype
from ..tensor import Quantizer


def _result(name: str, given: Tensor | None, like: Tensor, rows: int) -> Tensor:
    shape = (rows, *like.shape[1:])
    if given is not None and (given.shape, given.dtype) != (shape, like.dtype):
        raise ValueError(
            f"{name} is {given.dtype} {list(given.shape)}, expected {like.dtype} {list(shape)}."
        )
    return like.new_empty(shape) if given is None else given


def gather_along_first_dim(
    inp: Tensor,
    process_group: Any,
    async_op: bool = False,
    quantizer: Quantizer | None = None,
    output_tensor: Tensor | None = None,
    external_coalescing: bool = False,
) -> tuple[Tensor, Any]:
    """[n, ...] from each rank to [ranks * n, ...], and with `async_op` the work to wait for.

    A `quantizer` is applied to the gathered tensor, which leaves nothing to wait for.
    """
    if external_coalescing:
        raise NotImplementedError("external_coalescing is True, which is not supported.")
    group, x, work = group_of(process_group), as_dtype(inp.detach(), inp.dtype), None
    out = _result("output_tensor", output_tensor, x, len(x) * (group.size if group else 1))
    if group is None:
        out.copy_(x)
    else:
        if x.is_cpu:
            check_same_shape("inp", x, group)
        work = dist.all_gather_into_tensor(out, x, process_group, async_op and quantizer is None)
    return (out, work) if quantizer is None else (quantizer(out), None)


def reduce_scatter_along_first_dim(
    inp: Tensor, tp_group: Any, async_op: bool = False, output: Tensor | None = None
) -> tuple[Tensor, Any]:
    """This rank's [n, ...] of the sum of [ranks * n, ...], and with `async_op` the work."""
    group, x = group_of(tp_group), as_dtype(inp.detach(), inp.dtype)
    rows = divide(
        "The first dimension of inp", len(x), "the group's size", group.size if group else 1
    )
    out = _result("output", output, x, rows)
    if group is None:
        return out.copy_(x), None
    return out, dist.reduce_scatter_tensor(out, x, group=tp_group, async_op=async_op)
