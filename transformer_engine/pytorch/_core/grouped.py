"""The stage of a mixture's experts: a linear layer for each group of rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Scaling, round_up, scale_shape
from .._backend.moe import layout
from .._backend.moe.ops import moe_ops
from .dense import Dense
from .matmul import _UNSCALED, _allows_tf32
from .operand import AS_IS, Operand, Request, dequantize
from .run import Run, Views
from .stage import Saved, Shapes, Step, as_dtype


@dataclass(frozen=True)
class GroupedDense(Dense):
    """Its tensors are the weights, the biases if `biased`, and then those of `unchecked`.

    `step.own` is the plan of a Dense stage, which every group follows with scales of its own.
    Unquantized, the weights' `plain` is a list. Their FP8 forms are stacks.
    """

    biased: bool = False
    unchecked = ("m_splits", "out", "dgrad_out")
    _KEEPS_SCALES = False

    def parameters(self, width: int) -> Shapes:
        groups = range(self.groups)
        shapes: Shapes = {f"weight{i}": (self.features, width) for i in groups}
        shapes |= {f"bias{i}": (self.features,) for i in groups if self.biased}
        return shapes | dict.fromkeys(self.unchecked, ())

    def plan(self, step: Step) -> None:
        step.own = replace(step, needs_grads=(any(step.needs_grads[: self.groups]), False))
        super().plan(step.own)

    def prepared_weights(self, run: Run, step: Step, parameters: Sequence[Any]) -> Operand:
        own, shape = step.own.own, (self.features, step.width)
        weights = list(parameters[: self.groups])
        dtype, *others = {weight.dtype for weight in weights}
        wanted = step.setting.dtype if not own.fp8 else torch.float32 if others else dtype
        if others or dtype != wanted or not run.ready:
            weights = [as_dtype(weight, wanted) for weight in weights]
        if own.weight is AS_IS:
            return Operand(shape, weights)
        request = own.weight
        forms: list[Any] = []
        scaling, padded = request.cast.scaling, [round_up(n, request.alignment) for n in shape]
        scale_type = torch.uint8 if scaling >= Scaling.MX_1D else torch.float32
        for wanted, size in ((request.rowwise, padded), (request.columnwise, padded[::-1])):
            scaled = wanted and (not forms or scaling > Scaling.CURRENT)
            scales = (self.groups, *scale_shape(scaling, *size))
            forms.append(run.empty((self.groups, *size), torch.uint8) if wanted else None)
            forms.append(run.empty(scales, scale_type) if scaled else None)
        moe_ops(weights[0]).quantize_stack(weights, *forms, *self._slots(run, request))
        if scaling <= Scaling.CURRENT:
            forms[3] = forms[1]
        return Operand(shape, None if own.fp8 else weights, request.cast, *forms)

    def _slots(self, run: Run, request: Request) -> tuple[Any, ...]:
        """The operands that end a grouped cast."""
        scaling, amax, scale = request.cast.scaling, _whole(run.amaxes), None
        if scaling == Scaling.TENSOR:
            scale = _whole(run.scales)
        elif scaling == Scaling.CURRENT:
            amax = run.empty((self.groups,), torch.float32).zero_()
        return amax, scale, request.slot, *request.cast

    def _cast(self, run: Run, x: Tensor, sizes: Tensor, request: Request) -> Operand:
        """FP8 forms are spread. See `layout`."""
        if request is AS_IS:
            return Operand(x.shape, x)
        spread, n = moe_ops(x).spread, x.shape[-1]
        room = layout.room_for(math.prod(x.shape[:-1]), self.groups)
        if request.cast.scaling > Scaling.CURRENT:  # blocks need no word of the groups
            copy = run.empty((room, n), x.dtype)
            spread(x, sizes, copy, None, None, None, None, None, 0, *AS_IS.cast)
            return run.convert(copy, request._replace(column_sum=None))
        columns = round_up(n, request.alignment)
        data = run.empty((room, columns), torch.uint8) if request.rowwise else None
        data_t = run.empty((columns, room), torch.uint8) if request.columnwise else None
        scale_inv = run.empty((self.groups, 1), torch.float32) if request.cast.scaling else None
        spread(x, sizes, None, data, data_t, scale_inv, *self._slots(run, request))
        return Operand(x.shape, x, request.cast, data, scale_inv, data_t, scale_inv)

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        one, own, w, dtype = step.own, step.own.own, run.weights[0], step.setting.dtype
        *biases, sizes, y, dx = parameters[self.groups :]
        bias = torch.stack([as_dtype(each, dtype) for each in biases]) if biases else None
        y = run.empty((*x.shape[:-1], self.features), dtype) if y is None else y.detach()
        cast = self._cast(run, x.plain, sizes, one.x)
        if own.fp8:
            factors = _scaled(_rows(cast), _rows(w), sizes, own.fast[0])
        else:
            factors = _unscaled(x.plain, w.plain, sizes)
        moe_ops(y).product(y, bias, False, *factors)

        form = _rows if own.backward == "dequantized" else _columns
        for_dw: Sequence[Any] = (None, None)
        for_dx: Sequence[Any] = ()
        if one.needs_grads[0]:
            for_dw = (x.plain, None) if own.saves_plain_input else form(cast)[:2]
        if step.needs_dx and own.backward == "high_precision":
            for_dx = parameters[: self.groups] if own.fp8 else w.plain
        elif step.needs_dx:
            for_dx = form(w)[:2]
        return run.convert(y, step.y), (sizes, dx, *for_dw, *for_dx)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        one, own = step.own, step.own.own
        count = 4 + step.needs_dx * (self.groups if own.backward == "high_precision" else 2)
        sizes, dx, x, x_scale, *w = saved[-count:]
        del saved[-count:]
        plain = dy.plain
        dy = self._cast(run, plain, sizes, one.dy)
        # The cast saturates, which would hide an overflow from a GradScaler.
        mark = plain.sum(dtype=torch.float32) * 0 if own.passes_overflow_on else None
        grads: list[Any] = [None] * self.groups
        if step.needs_dx:
            shape = (*plain.shape[:-1], step.width)
            dx = run.empty(shape, plain.dtype) if dx is None else dx.detach()
            factors = self._input_factors(run, one, dy, w, sizes)
            moe_ops(dx).product(dx, None, own.backward != "fp8", *factors)
            dx = run.convert(_marked(dx, mark), step.dx)
        if one.needs_grads[0]:
            factors = self._weight_factors(run, one, dy, x, x_scale, sizes)
            job = (step, math.prod(plain.shape[:-1]), factors, mark)
            if run.postponed is None:
                grads = self._weight_gradients(run, *job)
            else:
                later = functools.partial(self._weight_gradients, run.for_later(), *job)
                run.postponed.append((step.parameters.start, later))
        if self.biased:
            grads += self._bias_gradients(run, step, plain, sizes)
        return dx, (*grads, None, None, None)

    def _input_factors(
        self, run: Run, one: Step, dy: Operand, w: list[Any], sizes: Tensor
    ) -> layout.Factors:
        own, dtype = one.own, one.setting.dtype
        if own.backward == "fp8":
            return _scaled(_rows(dy), (*w, own.weight.cast), sizes, own.fast[1])
        if own.backward == "dequantized":
            shape = (self.features, one.width)
            kept = [Operand(shape, None, own.weight.cast, *forms) for forms in zip(*w)]
            w = [dequantize(run.ops, weight, dtype) for weight in kept]
        elif own.fp8:  # the parameters were kept as they are
            w = [as_dtype(weight, dtype) for weight in w]
        return _unscaled(dy.plain, [weight.contiguous() for weight in w], sizes)

    def _weight_factors(
        self, run: Run, one: Step, dy: Operand, x: Tensor, scale: Any, sizes: Tensor
    ) -> layout.Factors:
        own = one.own
        if own.backward == "fp8":
            if own.saves_plain_input:
                late = self._cast(run, x, sizes, one.x._replace(rowwise=False, columnwise=True))
                x, scale = late.data_t, late.scale_inv_t
            return _scaled(_columns(dy), (x, scale, one.x.cast), sizes, own.fast[2])
        if own.backward == "dequantized":
            kept = Operand((x.shape[0], one.width), None, one.x.cast, x, scale)
            x = _tight_values(run, kept, sizes, math.prod(dy.shape[:-1])).to(dy.plain.dtype)
        return _unscaled(dy.plain, [x], sizes)

    def _weight_gradients(
        self, run: Run, step: Step, rows: int, factors: layout.Factors, mark: Tensor | None
    ) -> list[Any]:
        needed, shape = step.needs_grads[: self.groups], (self.groups, self.features, step.width)
        outer_product = moe_ops(factors.a).outer_product
        if run.main_grads is None:
            stack = run.empty(shape, _widest(step.grad_dtypes[: self.groups]))
            outer_product([stack], False, rows, *factors)
            if mark is not None:
                stack[:, 0, 0] += mark
            # Unlike `unbind`, this spares autograd a record of each view.
            return _where(needed, stack.flatten(0, 1).unsafe_split(self.features))

        weights, accumulate = run.main_grads
        totals = [weight.main_grad if wanted else None for weight, wanted in zip(weights, needed)]
        _check_main_grads([total for total in totals if total is not None], factors.a.device)
        outer_product(totals, accumulate, rows, *factors)
        _marked(weights[needed.index(True)].main_grad, mark)
        hooked = [n and hasattr(w, "grad_added_to_main_grad") for w, n in zip(weights, needed)]
        if not any(hooked):
            return [None] * self.groups
        for weight in _where(hooked, weights):
            if weight is not None:
                weight.grad_added_to_main_grad = True
        # Megatron's data-parallel hook waits for some gradient.
        return _where(hooked, run.empty(shape, weights[0].dtype).zero_().unbind())

    def _bias_gradients(self, run: Run, step: Step, dy: Tensor, sizes: Tensor) -> list[Any]:
        """A bias is a weight whose input is 1. Sixteen such inputs keep the loads aligned."""
        own, rows = slice(self.groups, 2 * self.groups), math.prod(dy.shape[:-1])
        if not any(step.needs_grads[own]):
            return [None] * self.groups
        sums = run.empty((self.groups, 16, self.features), _widest(step.grad_dtypes[own]))
        factors = _unscaled(dy.new_ones((rows, 16)), [dy], sizes)._replace(fast=False)
        moe_ops(dy).outer_product([sums], False, rows, *factors)
        return _where(step.needs_grads[own], sums[:, 0].contiguous().unbind())


def _whole(slots: Sequence[Any]) -> Any:
    """The vector that delayed scaling's slots are views of. In a graph it comes as it is."""
    if type(slots) is Views:
        return slots.whole
    return (
        slots[0] if len(slots) == 1 or slots[0] is None else slots[0].as_strided([len(slots)], [1])
    )


def _rows(x: Operand) -> tuple[Any, ...]:
    return x.data, x.scale_inv, x.cast


def _columns(x: Operand) -> tuple[Any, ...]:
    return x.data_t, x.scale_inv_t, x.cast


def _scaled(a: Sequence[Any], b: Sequence[Any], sizes: Tensor, fast: bool) -> layout.Factors:
    kinds = (a[2].scaling, b[2].scaling, a[2].format, b[2].format)
    return layout.Factors(a[0], [b[0]], a[1], b[1], sizes, *kinds, fast)


def _unscaled(a: Tensor, b: list[Tensor], sizes: Tensor) -> layout.Factors:
    fast = a.dtype == torch.float32 and _allows_tf32()
    return layout.Factors(a, b, None, None, sizes, *_UNSCALED, fast)


def _tight_values(run: Run, x: Operand, sizes: Tensor, rows: int) -> Tensor:
    group, place = layout.moved(sizes, layout.aligned_starts(sizes, layout.ALIGNMENT), rows)
    scale: Any = 1.0
    if x.cast.scaling <= Scaling.CURRENT:
        scale, x.scale_inv = x.scale_inv[group], x.scale_inv.new_ones(1)
    return dequantize(run.ops, x, torch.float32)[place.clamp(0, x.shape[0] - 1)] * scale


def _marked(gradient: Tensor, mark: Tensor | None) -> Tensor:
    if mark is not None:
        gradient.view(-1)[:1] += mark
    return gradient


def _widest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return torch.float32 if torch.float32 in dtypes else dtypes[0]


def _where(wanted: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value if want else None for want, value in zip(wanted, values)]


def _check_main_grads(totals: list[Tensor], device: torch.device) -> None:
    dtype = totals[0].dtype
    if not all(t.dtype == dtype and t.device == device and t.is_contiguous() for t in totals):
        raise ValueError(
            f"Each weight's main_grad must be contiguous, on {device}, and of the same dtype."
        )
