"""The stage that holds a linear layer's three GEMMs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast
from . import remade
from .activation import Activate
from .matmul import fp8_product, plain_product
from .operand import AS_IS, Operand, Request, dequantize
from .run import Run
from .stage import Saved, Shapes, Stage, Step, as_dtype

# Delayed scaling's slots for one GEMM: input, weight and output; then the gradients of the output
# and of the input. Checkpoints have this layout.
FORWARD_SLOTS, BACKWARD_SLOTS = 3, 2


class _Own(NamedTuple):
    weight: Request
    fp8: bool
    backward: str  # "fp8", "dequantized" or "high_precision"
    saves_plain_input: bool
    fast: tuple[bool, ...] = ()
    passes_overflow_on: bool = False
    late_input: remade.LateActivation | None = None
    late_weight: remade.LateWeight | None = None


def groups_of(step: Step) -> int:
    assert isinstance(step.stage, Dense)
    return step.stage.groups


class MainGrads(NamedTuple):
    """The weights, by GEMM, whose `main_grad` takes their gradient."""

    weights: Sequence[Any]
    accumulate: bool

    @staticmethod
    def of(gemms: Sequence[Step], tensors: Sequence[Any], accumulate: bool) -> MainGrads:
        weights = [w for step in gemms for w in tensors[step.parameters][: groups_of(step)]]
        return MainGrads(weights, accumulate)

    def check(self, gemms: Sequence[Step]) -> None:
        """At the start of the backward pass, since frameworks may allocate them late."""
        needs = [need for step in gemms for need in step.needs_grads[: groups_of(step)]]
        for weight, needed in zip(self.weights, needs):
            found = getattr(getattr(weight, "main_grad", None), "shape", None)
            if needed and found != weight.shape:
                raise RuntimeError(
                    "fuse_wgrad_accumulation needs each weight to have a main_grad tensor of its "
                    f"own shape, here {list(weight.shape)}."
                )


@dataclass(frozen=True)
class Dense(Stage):
    """`y = x @ weight.T + bias`, plus the residual that an earlier Norm formed if `adds_skip`."""

    prefix: str
    features: int
    index: int = 0  # among the chain's GEMMs
    adds_skip: bool = False
    save_original_input: bool = False
    groups: int = 1  # of rows, each with a weight and scales of its own. See grouped.py
    recasts_weight: bool = False  # in the backward pass, instead of keeping its transpose
    repeats: Activate | None = None  # the stage before it, instead of keeping that one's output

    taped = True
    _KEEPS_SCALES: ClassVar[bool] = True  # for late casts. See remade.py
    # The two products whose rows are tokens. See overlap.py
    _fp8_product, _plain_product = staticmethod(fp8_product), staticmethod(plain_product)
    # What else knows how quantized forms are kept. See rounded.py
    _weight_product, _convert = staticmethod(fp8_product), staticmethod(Run.convert)
    _dequantize = staticmethod(dequantize)

    def parameters(self, width: int) -> Shapes:
        weight, bias = (self.features, width), (self.features,)
        return {f"{self.prefix}weight": weight, f"{self.prefix}bias": bias}

    def output_width(self, width: int) -> int:
        return self.features

    def plan(self, step: Step) -> None:
        self._plan_casts(step)
        own = step.own
        if self.recasts_weight and self._KEEPS_SCALES and own.weight.columnwise:
            late_weight = remade.LateWeight(own.weight, step.setting.caches_weights)
            own = own._replace(
                weight=own.weight._replace(columnwise=False), late_weight=late_weight
            )
        repeats = self.repeats or (step.x.columnwise and remade.is_free_to_repeat(step.before))
        if repeats and self._KEEPS_SCALES and step.needs_dx and step.needs_grads[0]:
            form = remade.for_later(step.x, rowwise=own.backward == "dequantized")
            late_input = remade.LateActivation(AS_IS if own.saves_plain_input else form)
            own = own._replace(late_input=late_input)
            if own.fp8:
                step.x = step.x._replace(plain=False, columnwise=False)
        step.own = own

    def _plan_casts(self, step: Step) -> None:
        setting, policy = step.setting, step.setting.policy
        needs_dw, needs_db = step.needs_grads
        bias_sum = step.grad_dtypes[1] if needs_db else None
        step.dy = AS_IS if bias_sum is None else Request(column_sum=bias_sum)
        step.own = _Own(AS_IS, False, "high_precision", True)
        if policy is None:
            return
        delayed = policy.history is not None
        slots = (FORWARD_SLOTS * self.index, FORWARD_SLOTS * self.index + 1)
        x_slot, w_slot, dy_slot = (*slots, BACKWARD_SLOTS * self.index) if delayed else (0, 0, 0)
        if not setting.enabled:
            if delayed:
                step.x, step.own = (
                    Request(slot=x_slot),
                    step.own._replace(weight=Request(slot=w_slot)),
                )
            return

        def request(cast: Cast, slot: int, plain: bool, rows: bool, columns: bool) -> Request:
            cast = cast._replace(format=cast.format.in_flavour(setting.arch.fp8))
            return Request(cast, plain, rows, columns, None, slot, setting.arch.gemm_alignment)

        backward = policy.backward_override or "fp8"
        all_fp8 = backward == "fp8"
        keeps_plain = backward == "high_precision" or (
            all_fp8 and self.save_original_input and (self._KEEPS_SCALES or not delayed)
        )
        x_columns = all_fp8 and needs_dw and not keeps_plain
        w_columns = all_fp8 and (step.needs_dx or setting.caches_weights)
        step.x = request(policy.input, x_slot, keeps_plain and needs_dw, True, x_columns)
        weight = request(policy.weight, w_slot, False, True, w_columns)
        step.own = _Own(weight, True, backward, keeps_plain, policy.fast_accumulation)
        if all_fp8 and (step.needs_dx or needs_dw):
            dy = request(policy.gradient, dy_slot, self.adds_skip, step.needs_dx, needs_dw)
            # The cast saturates, which would hide an overflow from a GradScaler. The sums show it.
            watched = setting.dtype == torch.float16
            step.own = step.own._replace(passes_overflow_on=watched)
            step.dy = dy._replace(column_sum=bias_sum or (torch.float32 if watched else None))

    def prepared_weights(self, run: Run, step: Step, parameters: Sequence[Any]) -> Operand:
        weight, own = parameters[0], step.own
        dtype = weight.dtype if own.fp8 else step.setting.dtype
        return remade.weight_forms(run, weight, own.weight, dtype)

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        own, w, dtype = step.own, run.weights[self.index], step.setting.dtype
        bias, addend = as_dtype(parameters[1], dtype), run.skip if self.adds_skip else None
        y = run.empty((*x.shape[:-1], self.features), dtype)
        if own.fp8:
            a, b = (x.data, x.scale_inv, x.cast), (w.data, w.scale_inv, w.cast)
            y = self._fp8_product(run, y, a, b, own.fast[0], bias, addend)
        else:
            y = self._plain_product(run, y, x.plain, w.plain, (False, False), bias, addend)

        for_dw: Saved = (None, None)
        for_dx: Saved = (None, None)
        if own.late_input:
            for_dw = own.late_input.keep(run, step.x)
        elif step.needs_grads[0] and not own.saves_plain_input:
            for_dw = _kept(x, own)
        elif step.needs_grads[0]:
            casts_late = own.backward == "fp8" and self._KEEPS_SCALES
            for_dw = (x.plain, remade.scale_for_later(run, step.x) if casts_late else None)
        if own.late_weight:
            for_dx = own.late_weight.keep(run, parameters[0], w)
        elif step.needs_dx:
            plain_weight = parameters[0] if own.fp8 else w.plain
            for_dx = (plain_weight, None) if own.backward == "high_precision" else _kept(w, own)
        return run.convert(y, step.y), for_dw + for_dx

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        if self.adds_skip:
            run.skip = dy.plain
        dx = dw = None
        kept = saved[-4:]
        del saved[-4:]
        if step.needs_dx:
            dx = run.convert(self._input_gradient(run, step, dy, *kept[2:]), step.dx)
        if step.own.late_input:
            dx, kept[:2] = step.own.late_input.make(run, step.before, dx, saved, kept[1])
        if step.needs_grads[0] and run.postponed is not None:
            job = functools.partial(self._postponed, run.for_later(), step, dy, kept)
            run.postponed.append((step.parameters.start, job))
        elif step.needs_grads[0] and run.main_grads is not None:
            dw = self._accumulate_main_grad(run, step, dy, kept)
        elif step.needs_grads[0]:
            out = run.empty((self.features, step.width), step.grad_dtypes[0])
            dw = self._weight_gradient(run, step, dy, kept, out, False)
        return dx, (dw, dy.column_sum if step.needs_grads[1] else None)

    def _postponed(self, run: Run, step: Step, dy: Operand, saved: Sequence[Any]) -> Saved:
        if run.main_grads is not None:
            return (self._accumulate_main_grad(run, step, dy, saved),)
        out = run.empty((self.features, step.width), step.grad_dtypes[0])
        return (self._weight_gradient(run, step, dy, saved, out, False),)

    def _input_gradient(self, run: Run, step: Step, dy: Operand, w: Tensor, scale: Any) -> Tensor:
        own, dtype = step.own, step.setting.dtype
        dx = run.empty((*dy.shape[:-1], step.width), dtype)
        if own.backward == "fp8":
            if own.late_weight:
                w, scale = own.late_weight.make(run, w, scale)
            a, b = (dy.data, dy.scale_inv, dy.cast), (w, scale, own.weight.cast)
            return _marked(self._fp8_product(run, dx, a, b, own.fast[1]), dy, own)
        if own.backward == "dequantized":
            kept = Operand((self.features, step.width), None, own.weight.cast, w, scale)
            w = self._dequantize(run.ops, kept, dtype)
        return self._plain_product(run, dx, dy.plain, as_dtype(w, dtype), (False, True))

    def _weight_gradient(
        self, run: Run, step: Step, dy: Operand, saved: Sequence[Any], out: Tensor, accumulate: bool
    ) -> Tensor:
        own, (x, scale) = step.own, saved[:2]
        if own.backward == "fp8":
            if own.saves_plain_input:
                late = self._convert(run.with_scale(scale), x, remade.for_later(step.x))
                x, scale = late.data_t, late.scale_inv_t
            a, b = (dy.data_t, dy.scale_inv_t, dy.cast), (x, scale, step.x.cast)
            self._weight_product(run, out, a, b, own.fast[2], accumulate=accumulate)
            return _marked(out, dy, own)
        if own.backward == "dequantized":
            kept = Operand((*dy.shape[:-1], step.width), None, step.x.cast, x, scale)
            x = self._dequantize(run.ops, kept, step.setting.dtype)
        return plain_product(run, out, dy.plain, x, (True, True), accumulate=accumulate)

    def _accumulate_main_grad(
        self, run: Run, step: Step, dy: Operand, saved: Sequence[Any]
    ) -> Tensor | None:
        weights, accumulate = run.main_grads
        weight = weights[self.index]
        self._weight_gradient(run, step, dy, saved, weight.main_grad, accumulate)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        return torch.zeros_like(weight)  # Megatron's data-parallel hook waits for some gradient


def numbered(stages: Iterable[Stage]) -> list[Stage]:
    """For one chain, from those of several modules."""
    count = itertools.count()
    return [replace(s, index=next(count)) if isinstance(s, Dense) else s for s in stages]


def _marked(gradient: Tensor, dy: Operand, own: _Own) -> Tensor:
    """Its first value becomes NaN if `dy` held an infinity."""
    if own.passes_overflow_on:
        gradient.view(-1)[:1] += (dy.column_sum * 0).sum()
    return gradient


def _kept(operand: Operand, own: _Own) -> Saved:
    if own.backward == "dequantized":
        return operand.data, operand.scale_inv
    return operand.data_t, operand.scale_inv_t
