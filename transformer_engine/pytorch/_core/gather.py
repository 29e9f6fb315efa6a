"""Gathering a sequence in FP8. The bytes are those of a cast of the whole sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common._formats import Scaling, ceil_div, round_up, scale_shape
from .._backend.reference.scaling import scale_from_amax
from .._collectives import Group, all_gather
from .operand import Operand, Request, allocate
from .run import Run

_BLOCK_LENGTHS = {Scaling.BLOCK_1D: 128, Scaling.MX_1D: 32}


def gathered(run: Run, x: Tensor, request: Request, group: Group) -> Operand:
    """All ranks' `x`, joined along dimension 0, as `request` asks."""
    scaling, tokens = request.cast.scaling, math.prod(x.shape[:-1])
    shape = (len(x) * group.size, *x.shape[1:])
    if not (request.plain or request.column_sum) and tokens:
        if scaling in (Scaling.TENSOR, Scaling.CURRENT):
            part = cast_alike(run, x, request, group)
            data = _joined(part.data, 0, group, _padded_size(shape, request))
            whole = Operand(shape, None, request.cast, data, part.scale_inv)
            return run.with_transpose(whole) if request.columnwise else whole
        block = _BLOCK_LENGTHS.get(scaling)
        # A block of the column-wise form is a run of tokens, which must lie on one rank.
        if block and not (request.columnwise and tokens % block):
            return _in_blocks(run, x, shape, request, group, block)
    return run.convert(all_gather(x, group), request)


def _joined(part: Tensor, dim: int, group: Group, shape: Sequence[int]) -> Tensor:
    """The ranks' matrices side by side along `dim`, and padded with zeros to `shape`."""
    whole = all_gather(part.contiguous(), group)
    if dim == 1:
        whole = whole.unflatten(0, (group.size, -1)).transpose(0, 1).flatten(1)
    if whole.shape == tuple(shape):
        return whole.contiguous()
    return F.pad(whole, (0, shape[1] - whole.shape[1], 0, shape[0] - whole.shape[0]))


def _padded_size(shape: Sequence[int], request: Request) -> tuple[int, int]:
    return round_up(math.prod(shape[:-1]), request.alignment), round_up(
        shape[-1], request.alignment
    )


def _shared_scale(run: Run, x: Tensor, request: Request, group: Group) -> Tensor:
    amax, cast = run.empty((1,), torch.float32).zero_(), request.cast
    run.ops.quantize(x, *allocate(x, x.shape, Request(plain=False), None, amax)[1])
    largest = all_gather(amax, group).amax(0, keepdim=True)
    return scale_from_amax(largest, cast.format.max, cast.power_of_two, cast.epsilon)


def cast_alike(run: Run, x: Tensor, request: Request, group: Group) -> Operand:
    """This rank's rows, unpadded, with one scale that is the same on all ranks."""
    delayed, amax = request.cast.scaling == Scaling.TENSOR, run.amaxes[request.slot]
    scale = run.scales[request.slot] if delayed else _shared_scale(run, x, request, group)
    rows = Request(request.cast._replace(scaling=Scaling.TENSOR), False, True)
    part, sink = allocate(x, x.shape, rows, scale, amax, empty=run.empty)
    run.ops.quantize(x, *sink)
    if delayed:
        # Each rank records the whole sequence's amax, so that their scales stay equal whether or
        # not they are in one amax_reduction_group.
        both = all_gather(torch.stack([scale, scale if amax is None else amax], 1), group)
        message = "The ranks of tp_group have different FP8 scales. Load the same state on each."
        torch._assert_async((both[:, 0] == scale).all(), message)
        if amax is not None:
            amax.copy_(both[:, 1].amax())
    return part


def _in_blocks(
    run: Run, x: Tensor, shape: Sequence[int], request: Request, group: Group, block: int
) -> Operand:
    part, scaling = run.convert(x, request), request.cast.scaling
    tokens, (rows, columns) = math.prod(x.shape[:-1]), _padded_size(shape, request)
    dim = int(scaling == Scaling.BLOCK_1D)  # that of the scales which follows the data's rows
    whole = Operand(shape, None, request.cast)
    if request.rowwise:
        whole.data = _joined(part.data[:tokens], 0, group, (rows, columns))
        scales = part.scale_inv.narrow(dim, 0, tokens)
        whole.scale_inv = _joined(scales, dim, group, scale_shape(scaling, rows, columns))
    if request.columnwise:
        whole.data_t = _joined(part.data_t[:, :tokens], 1, group, (columns, rows))
        scales = part.scale_inv_t.narrow(1 - dim, 0, ceil_div(tokens, block))
        whole.scale_inv_t = _joined(scales, 1 - dim, group, scale_shape(scaling, columns, rows))
    return whole
