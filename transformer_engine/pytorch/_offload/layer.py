"""What one call of a layer saved for its backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend.memory import PLAIN_TYPES
from ..tensor import _views
from ..tensor._storage import BuiltInStorage
from . import block
from .block import Block

MARK = "_TE_do_not_offload"  # Megatron's own offloading reads it too


class _Saved(NamedTuple):
    alias: Tensor  # shares the tensor's version counter, which autograd leaves to a hook to check
    version: int
    blocks: list[Block]
    rebuild: Callable[[], Tensor]


def _may_move(x: Tensor) -> bool:
    weight = isinstance(x if x._base is None else x._base, torch.nn.Parameter)
    return not (weight or getattr(x, MARK, False)) and block.has_streams(x.device)


def is_plain(x: Any) -> bool:
    """Whether a storage and a layout are all there is to it."""
    if type(x) not in PLAIN_TYPES or x.layout != torch.strided:
        return False
    return not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())


class Layer:
    """Autograd owns the blocks, so each is freed as soon as the backward pass has used it."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[Any, Block] = weakref.WeakValueDictionary()

    def start_offload(self, side_of: Callable[[torch.device], Any]) -> None:
        for each in list(self._blocks.values()):
            each.start_offload(side_of(each.views[0].device))

    def release(self) -> None:
        for each in list(self._blocks.values()):
            each.release()

    def start_reload(self) -> None:
        for each in reversed(list(self._blocks.values())):
            each.start_reload()

    @torch._disable_dynamo
    def pack(self, x: Any) -> _Saved:
        whole = x if getattr(x, "_whole", None) is None else x._whole
        if isinstance(whole, BuiltInStorage) and _may_move(x):
            return self._pack_quantized(x, whole)
        blocks: list[Block] = []
        alias = self._adopt(x, blocks)
        return _Saved(alias, x._version, blocks, alias.detach)

    @torch._disable_dynamo
    def unpack(self, saved: _Saved) -> Tensor:
        if saved.alias._version != saved.version:
            raise RuntimeError(
                f"A {saved.alias.dtype} tensor that an offloaded layer saved for the backward pass "
                "has been modified by an inplace operation. Change a clone of it instead."
            )
        if saved.blocks:
            self.start_reload()  # if nobody asked ahead of time
        for each in saved.blocks:
            each.wait()
        return saved.rebuild()

    def _adopt(self, x: Tensor, blocks: list[Block]) -> Tensor:
        """An alias of `x`. If it is to move, its block is added to `blocks`."""
        if not (is_plain(x) and _may_move(x) and x.numel()):
            return x if x.is_leaf else x.detach()  # an output would keep its own node alive
        alias, storage = x.detach(), x.untyped_storage()
        if storage.nbytes() >= block.LEAST_BYTES:
            home = torch.cuda.current_stream(x.device)
            blocks.append(self._blocks.setdefault((storage._cdata, home), Block(home)))
            blocks[-1].views.append(alias)
        return alias

    def _pack_quantized(self, x: Any, whole: Any) -> _Saved:
        blocks: list[Block] = []
        forms, shell = whole.prepare_for_saving()
        forms = [None if form is None else self._adopt(form, blocks) for form in forms]
        kind, layout, alias = type(whole), _views.stand_in(x), x.detach()
        vars(alias).clear()  # which held the data

        def rebuild() -> Tensor:
            full = shell._wrap(getattr(shell, kind._CONTENT), alias.dtype, shell._quantizer)
            full.restore_from_saved([None if form is None else form.detach() for form in forms])
            content = getattr(full, kind._CONTENT)
            return kind._wrap(content, alias.dtype, shell._quantizer)._view(layout)

        return _Saved(alias, x._version, blocks, rebuild)
