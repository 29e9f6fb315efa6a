"""The `rope` op under autograd, on one tensor or on a packed QKV projection."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend import ops_for
from .._checks import check_tensor
from .._permutation import dense
from ._sequences import check_device, free_to_read

_LONGEST_ROTATION = 2048  # the kernel keeps one token's sines in shared memory


class Packing(NamedTuple):
    """A token's projection: `groups` times, `heads[i]` heads of each operand i in turn."""

    groups: int
    heads: tuple[int, ...]
    head_size: int

    def split(self, packed: Tensor) -> list[Tensor]:
        """Split [..., width] into [..., heads, head_size]; copies only what no view can give."""
        shape = (*packed.shape[:-1], self.groups, sum(self.heads), self.head_size)
        return [
            part.flatten(-3, -2) for part in packed.view(shape).split_with_sizes(self.heads, -2)
        ]


class Rotation(NamedTuple):
    """The operands of `rope` that say how far each token turns."""

    angles: Tensor  # float32 [length, r]
    positions: Tensor | None  # int64 [outer, inner]
    batch_first: bool
    interleaved: bool


def angles_of(name: str, table: Tensor, head_size: int, device: torch.device) -> Tensor:
    """Check a [length, 1, 1, r] table, and return it as the op takes it."""
    check_tensor(name, table)
    shape = table.shape
    if len(shape) != 4 or shape[1] != 1 or shape[2] != 1:
        raise ValueError(
            f"{name} has shape {list(shape)}, expected [length, 1, 1, width] "
            "as from RotaryPositionEmbedding"
        )
    widest = min(head_size, _LONGEST_ROTATION)
    if shape[3] % 2 or shape[3] > widest:
        raise ValueError(f"{name} has width {shape[3]}, expected an even one of at most {widest}")
    check_device(name, table, device)
    if table.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"the gradient of {name} is not implemented; detach it")
    return dense(table.flatten(1).float())


def check_reach(name: str, angles: Tensor, positions: Tensor | None, tokens: int) -> None:
    """Require a row of `angles` for each token. Positions on a GPU are left to the kernel."""
    if positions is not None:
        if not free_to_read(positions) or not positions.numel():
            return
        if positions.min() < 0:
            raise ValueError(f"a position in {name} is {int(positions.min())}, expected 0 or more")
        tokens = int(positions.max()) + 1
    if tokens > angles.shape[0]:
        raise ValueError(
            f"{name} has {angles.shape[0]} positions, but {tokens} are needed; make a longer table"
        )


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate [outer, inner, heads, d] or [tokens, heads, d] into a contiguous tensor."""
    out: Tensor = _Rotate.apply(x.resolve_neg() if x.stride(-1) == 1 else dense(x), *rotation)
    return out


def split_and_rotate(
    packed: Tensor, packing: Packing, query: Rotation, key: Rotation
) -> tuple[Tensor, Tensor, Tensor]:
    """Take [..., width] to contiguous q, k and v of [..., heads, d], with q and k rotated."""
    if query is not key:
        q, k, v = packing.split(packed)
        return rotate(q, query), rotate(k, key), v.clone(memory_format=torch.contiguous_format)
    parts: tuple[Tensor, Tensor, Tensor] = _SplitAndRotate.apply(dense(packed), packing, query)
    return parts


def _grouped(x: Tensor) -> Tensor:
    """View [..., heads, d] as the op's [outer, inner, 1, heads, d]."""
    shape = x.shape
    return x.view(shape[0], shape[1] if len(shape) == 4 else 1, 1, shape[-2], shape[-1])


def _turned(x: Tensor, rotation: Rotation, transposed: bool) -> Tensor:
    out = x.new_empty(x.shape)
    ops_for(x).rope(_grouped(x), _grouped(out), *rotation, transposed)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        angles: Tensor,
        positions: Tensor | None,
        batch_first: bool,
        interleaved: bool,
    ) -> Tensor:
        ctx.save_for_backward(angles, positions)
        ctx.batch_first, ctx.interleaved = batch_first, interleaved
        return _turned(x, Rotation(angles, positions, batch_first, interleaved), False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        angles, positions = ctx.saved_tensors
        rotation = Rotation(angles, positions, ctx.batch_first, ctx.interleaved)
        return _turned(dense(grad), rotation, True), None, None, None, None


class _SplitAndRotate(torch.autograd.Function):
    """V is copied too: a view of it would keep the whole projection alive until backward."""

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, packing: Packing, rotation: Rotation
    ) -> tuple[Tensor, ...]:
        shape, (groups, heads, head_size) = packed.shape, packing
        tokens = tuple(shape)[:-1]
        parts = [packed.new_empty((*tokens, groups * count, head_size)) for count in heads]
        grid = packed if len(shape) == 3 else packed.unsqueeze(1)
        ops_for(packed).split_rope(grid, *parts, *rotation, groups)
        ctx.save_for_backward(*rotation[:2])  # so that autograd notices a change to them
        ctx.shape, ctx.options = shape, (*rotation[2:], groups)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        packed = grads[0].new_empty(ctx.shape)
        grid = packed if len(ctx.shape) == 3 else packed.unsqueeze(1)
        ops_for(packed).join_rope(grid, *map(dense, grads), *ctx.saved_tensors, *ctx.options)
        return packed, None, None
