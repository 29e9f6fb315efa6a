"""Storages among the tensors that an autograd function saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._storage import QuantizedTensorStorage


def prepare_for_saving(
    *tensors: Tensor | QuantizedTensorStorage | None,
) -> tuple[list[Tensor | None], list[QuantizedTensorStorage | None]]:
    """The tensors for `ctx.save_for_backward`, and for each argument None or a storage's shell."""
    saved: list[Tensor | None] = []
    shells: list[QuantizedTensorStorage | None] = []
    for i, tensor in enumerate(tensors):
        if tensor is None or isinstance(tensor, Tensor):
            parts, shell = [tensor], None
        elif hasattr(tensor, "prepare_for_saving"):
            parts, shell = tensor.prepare_for_saving()
        else:
            found = type(tensor).__name__
            raise TypeError(f"tensors[{i}] is a {found}, expected a tensor, a storage or None.")
        saved += parts
        shells.append(shell)
    return saved, shells


def restore_from_saved(
    tensors: Sequence[Tensor | QuantizedTensorStorage | None],
    saved_tensors: Sequence[Tensor | None],
    return_saved_tensors: bool = False,
) -> Any:
    """The arguments of `prepare_for_saving`, from its second result and its first. With
    `return_saved_tensors`, also the saved tensors that are left over."""
    restored: list[Any] = []
    rest = list(saved_tensors)
    for i, shell in enumerate(tensors):
        if not rest:
            raise ValueError(
                f"saved_tensors runs out at tensors[{i}]. Save all that were prepared."
            )
        if shell is None or isinstance(shell, Tensor):
            restored.append(rest.pop(0))
        else:
            rest = list(shell.restore_from_saved(rest))
            restored.append(shell)
    return (restored, rest) if return_saved_tensors else restored


def restore_from_func_ctx(ctx: Any, return_saved_tensors: bool = False) -> Any:
    """`restore_from_saved` for `ctx.tensor_objects` and `ctx.saved_tensors`. It clears the former,
    which would keep the data alive after the backward pass, so it can be called once."""
    if getattr(ctx, "tensor_objects", None) is None:
        raise AttributeError(
            "ctx has no tensor_objects. Set them to the second result of prepare_for_saving. For "
            "more than one backward pass, use restore_from_saved."
        )
    result = restore_from_saved(ctx.tensor_objects, ctx.saved_tensors, return_saved_tensors)
    ctx.tensor_objects = None
    return result
