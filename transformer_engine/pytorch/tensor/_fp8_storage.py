"""The public face of an `Operand`: FP8 data with its scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp8, Scaling
from .._backend import ops_for
from .._backend.device import arch_of
from .._core.operand import Operand, dequantize
from ..constants import DType
from . import _operands
from ._operands import FORMS, forms_of
from ._shard import WeightShard
from ._storage import (
    BuiltInStorage,
    Change,
    QuantizedTensorStorage,
    State,
    replacement,
    wanted_forms,
)


def _as_dtype(format: Fp8) -> DType:
    return DType.kFloat8E4M3 if format.in_flavour("ocp") == Fp8.E4M3 else DType.kFloat8E5M2


class Fp8Storage(BuiltInStorage):
    """Aliases share the `Operand` itself, so that no write can leave a form of theirs stale."""

    _CONTENT = "_operand"
    _operand: Operand
    _whole: Any = None

    @staticmethod
    def _device_of(content: Operand) -> torch.device:
        return (content.data_t if content.data is None else content.data).device

    @property
    def _fp8_dtype(self) -> DType:
        return _as_dtype(self._operand.cast.format)

    @property
    def _rowwise_data(self) -> Tensor | None:
        operand = (self if self._whole is None else self._whole)._operand
        if operand.data is None or self._whole is None:
            return None if operand.data is None else operand.data.view(operand.shape)
        return _operands.bytes_of(operand, self)  # type: ignore[arg-type]

    @_rowwise_data.setter
    def _rowwise_data(self, data: Tensor) -> None:
        old = self._operand.data if self._whole is None else None
        self._operand.data = replacement(old, data)

    @property
    def _columnwise_data(self) -> Tensor | None:
        data, shape = self._operand.data_t, self._operand.shape
        return None if data is None else data.view((*shape[-1:], *shape[:-1]))

    @property
    def _rowwise_scale_inv(self) -> Tensor | None:
        return self._operand.scale_inv

    @property
    def _columnwise_scale_inv(self) -> Tensor | None:
        return self._operand.scale_inv_t

    def get_usages(self) -> dict[str, bool]:
        """Whether it holds the "rowwise" and the "columnwise" form."""
        operand = self._operand
        return {"rowwise": operand.data is not None, "columnwise": operand.data_t is not None}

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Drop a form (False), or make it from the other (True), which needs a per-tensor scale."""
        operand = source = (self if self._whole is None else self._whole)._operand
        per_tensor = operand.cast.scaling <= Scaling.CURRENT
        wanted = wanted_forms(self, rowwise_usage, columnwise_usage, per_tensor)
        held = list(self.get_usages().values())
        if wanted == held:
            return
        if self._whole is not None and not _operands.is_same_matrix(operand, self):  # type: ignore[arg-type]
            raise RuntimeError("A view of a part has no forms of its own. Clone it first.")
        if not all(held):
            source = _operands.with_both_forms(operand)
        for i, form in enumerate(forms_of(source)):
            setattr(operand, FORMS[i], form if wanted[i // 2] else None)

    def prepare_for_saving(self) -> tuple[list[Tensor | None], QuantizedTensorStorage]:
        """Its tensors, for `save_for_backward`, and an empty shell to restore them into."""
        operand = self._operand
        shell = Operand(operand.shape, None, operand.cast)
        return forms_of(operand), self._storage_class()._wrap(shell, self._dtype, self._quantizer)

    def restore_from_saved(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Take its tensors back from the front of `tensors`, and return the rest."""
        count = len(FORMS)
        self._operand = Operand(self._operand.shape, None, self._operand.cast, *tensors[:count])
        return list(tensors[count:])

    def _decode(self, columnwise: bool, dtype: torch.dtype | None) -> Tensor:
        operand = self._operand
        forms = forms_of(operand)
        if columnwise and operand.data_t is not None:
            forms[0] = None
        matrix = Operand(operand.shape or (1,), None, operand.cast, *forms)
        ops = ops_for(operand.data_t if operand.data is None else operand.data)
        values = dequantize(ops, matrix, dtype or self._dtype)
        return values if operand.shape else values.view(())

    def _changed_state(self, change: Change) -> State:
        operand = _operands.changed(self._operand, change)
        return {"_operand": operand, "_dtype": self._dtype, "_quantizer": self._quantizer}

    def _arrive(self) -> None:
        operand, arch = self._operand, arch_of(self.device)
        if arch.name != "cpu":  # which holds either flavour, so that offloading is exact
            self._operand = _operands.in_format(operand, operand.cast.format.in_flavour(arch.fp8))

    def _packed_state(self) -> State:
        state = self._state()
        operand = state.pop("_operand")
        cast = (operand.cast.scaling.name, operand.cast.format.name)
        return {**state, "shape": operand.shape, "cast": cast, "forms": forms_of(operand)}

    @classmethod
    def _unpacked_state(cls, packed: State, shape: Sequence[int] | None) -> State:
        state = dict(packed)
        scaling, name = state.pop("cast")
        own_shape, forms, format = state.pop("shape"), state.pop("forms"), Fp8[name]
        shape = own_shape if shape is None else shape
        operand = _operands.checked_operand(shape, Scaling[scaling], _as_dtype(format), *forms)
        operand.cast = operand.cast._replace(format=format)
        return {**state, "_operand": operand}

    def _shares(self, view: Tensor) -> bool:
        return _operands.has_part(self._operand, view)

    def _takes_bytes(self, source: Any) -> bool:
        mine, theirs = self._operand, getattr(source, "_operand", None)
        if theirs is None or not _operands.same_kind(mine.cast, theirs.cast):
            return False
        if mine.cast.scaling <= Scaling.CURRENT and source.get_usages() != self.get_usages():
            theirs = _operands.with_both_forms(theirs)
        theirs = _operands.in_format(theirs, mine.cast.format)
        self._copy_forms(source, forms_of(mine), forms_of(theirs))
        return True

    def _as_shard(self, zeros: Tensor) -> Tensor:
        return WeightShard(zeros, self._get_quantizer())

    def _notes(self) -> list[str]:
        scaling, format = self._operand.cast[:2]
        block = "x".join(map(str, scaling.block)) if scaling > Scaling.CURRENT else "tensor"
        return [f"format={format.name}", f"scale_per={block}", self._forms_note()]
