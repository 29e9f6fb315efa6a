"""Measures the tensors of one GEMM in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ...common._formats import Scaling, round_up
from .._backend.moe.layout import ALIGNMENT, room_for
from .._backend.reference.quantize import as_matrix
from .._core.operand import Operand
from .._core.stage import as_dtype
from .._scaling.region import in_backward
from .measure import Form, compared, forms_of, is_quantized, unquantized
from .records import GRADIENT, WEIGHT, Key


class Probe:
    def __init__(self, layer: str, record: Callable[[Key, Tensor], None]) -> None:
        self._layer, self._record, self._is_repeat = layer, record, in_backward()
        self._held: list[tuple[Key, Tensor]] = []
        self.shards: dict[str, tuple[Tensor, int]] = {}  # this rank's rows of a gather, its rank

    def for_group(self, group: int) -> Probe:
        return Probe(self._name(group), self._record)

    def _name(self, group: int | None) -> str:
        return self._layer if group is None else f"{self._layer}[{group}]"

    def see(self, ops: Any, tensor: str, operand: Operand, group: int | None = None) -> None:
        x, forms, shard = operand.plain, forms_of(ops, operand), self.shards.pop(tensor, None)
        if x is None and shard is not None:
            x, rank = as_matrix(shard[0]), shard[1]
            rows = slice(rank * len(x), (rank + 1) * len(x))
            forms = (form.part(rows) for form in forms)
        if 0 not in operand.shape:
            self._measure(group, tensor, x, forms if is_quantized(operand) else None)

    def see_stack(self, ops: Any, stack: Operand, weights: Sequence[Any]) -> None:
        """The weights of a grouped GEMM."""
        forms = (stack.data, stack.scale_inv, stack.data_t, stack.scale_inv_t)
        for group, weight in enumerate(stack.plain or weights):
            own = (None if form is None else form[group] for form in forms)
            one = Operand(stack.shape, as_dtype(weight, weight.dtype), stack.cast, *own)
            self.see(ops, WEIGHT, one, group)

    def see_groups(self, ops: Any, tensor: str, cast: Operand, x: Tensor, sizes: Tensor) -> None:
        """Its input or gradient, whose FP8 forms are spread."""
        x, scales, forms = as_matrix(x), None, None
        if is_quantized(cast):
            if cast.cast.scaling <= Scaling.CURRENT:  # each group has one scale
                scales, one = cast.scale_inv, cast.scale_inv.new_ones(1)
                shape = (room_for(len(x), len(sizes)), x.shape[1])
                cast = Operand(shape, None, cast.cast, cast.data, one, cast.data_t, one)
            forms = list(forms_of(ops, cast))
        counts, start, place = sizes.tolist(), 0, 0
        for group, count in enumerate(counts if min(counts) >= 0 and sum(counts) <= len(x) else ()):
            rows, scale = slice(place, place + count), 1.0 if scales is None else scales[group]
            if count:
                parts = forms and [form.part(rows, scale) for form in forms]
                self._measure(group, tensor, x[start : start + count], parts)
            start, place = start + count, place + round_up(count, ALIGNMENT)

    def _measure(
        self, group: int | None, tensor: str, x: Any, forms: Iterable[Form] | None
    ) -> None:
        """`x` is None for a weight that is kept in FP8."""
        layer = self._name(group)
        if forms is None:
            self._add(Key(layer, tensor, False, str(x.dtype).split(".")[1]), unquantized(x))
        for form in forms or ():
            key = Key(layer, tensor, form.columnwise, form.format)
            self._add(key, compared(form.values if x is None else x, form))

    def _add(self, key: Key, numbers: Tensor) -> None:
        if not self._is_repeat or key.tensor == GRADIENT:
            self._record(key, numbers)
        elif key.columnwise:
            self._held.append((key, numbers))

    def begin_backward(self) -> None:
        """A repeated call has a backward pass only if the first had none, as under reentrant
        checkpointing. The first then made no casts for that pass, so those of this one count."""
        while self._held:
            self._record(*self._held.pop(0))
