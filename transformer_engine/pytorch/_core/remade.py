"""Factors that a linear layer's backward pass makes again, so that the forward one keeps less.

They get the bits that the forward pass would have given them: a delayed scale is kept for that.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Scaling
from .activation import Activate
from .operand import AS_IS, Operand, Request
from .run import Run
from .stage import Saved, Step, as_dtype


def scale_for_later(run: Run, request: Request) -> Any:
    """A delayed scale may have changed by the backward pass. Our own kernel copies it, which the
    host starts several times sooner than PyTorch's or the driver's."""
    if request.cast.scaling != Scaling.TENSOR:
        return None
    scale = run.scales[request.slot]
    copy, sink = run.sink(scale, (1,), AS_IS)
    run.ops.quantize(scale, *sink)
    return copy.plain


def for_later(request: Request, rowwise: bool = False) -> Request:
    """One form of `request`, for a `Run.with_scale`."""
    return request._replace(plain=False, rowwise=rowwise, columnwise=not rowwise, slot=0)


def weight_forms(run: Run, weight: Any, want: Request, dtype: torch.dtype) -> Operand:
    """A weight that is FP8 already is used as it is, if it has the forms that are wanted."""
    held = getattr(weight, "_operand", None)
    if held is not None and want.cast.scaling and held.data is not None:
        scalings = {max(cast.scaling, Scaling.CURRENT) for cast in (held.cast, want.cast)}
        same = len(scalings) == 1 and held.cast.format == want.cast.format
        aligned = not any(size % want.alignment for size in held.shape)
        if same and aligned and (scalings == {Scaling.CURRENT} or not want.columnwise):
            used = Operand(held.shape, None, want.cast, held.data, held.scale_inv)
            return run.with_transpose(used) if want.columnwise else used
    return run.convert(as_dtype(weight, dtype), want)


class LateWeight(NamedTuple):
    """The column-wise form of a weight."""

    request: Request  # of the forward pass
    cached: bool  # its row-wise form outlives the call, and may be older than the scale

    def keep(self, run: Run, weight: Tensor, forms: Operand) -> Saved:
        if self.cached and self.request.cast.scaling <= Scaling.CURRENT:
            return forms.data, forms.scale_inv
        return weight, scale_for_later(run, self.request)

    def make(self, run: Run, kept: Any, scale: Any) -> Saved:
        if kept.dtype == torch.uint8:
            made = run.with_transpose(Operand(kept.shape, None, self.request.cast, kept, scale))
        else:
            made = weight_forms(run.with_scale(scale), kept, for_later(self.request), kept.dtype)
        return made.data_t, made.scale_inv_t


def is_free_to_repeat(step: Step | None) -> bool:
    """Whether it is an activation whose backward kernel gives its result too, from the same read.
    See csrc/kernels/activation_backward.cu."""
    if step is None or type(step.stage) is not Activate:  # a subclass keeps other tensors
        return False
    return step.stage.gated and step.width % 256 == 0 and step.setting.dtype == torch.bfloat16


class LateActivation(NamedTuple):
    """The input of a layer that follows an activation, which keeps its own input anyway."""

    request: Request

    def keep(self, run: Run, request: Request) -> Saved:
        return None, scale_for_later(run, request)

    def make(
        self, run: Run, activation: Any, dy: Operand, saved: list[Any], scale: Any
    ) -> tuple[Operand, Saved]:
        """What the activation's step is to get for `dy`, and its result. One op may do both passes:
        it then takes the activation's input out of `saved`, and gives that input's gradient."""
        x = saved[-1]
        y, sink = run.with_scale(scale).sink(x, dy.shape, self.request)
        if not self.request.columnwise:
            run.ops.activation_forward(x, *activation.own, *sink)
            return dy, (y.plain, None) if self.request is AS_IS else (y.data, y.scale_inv)
        dx, dx_sink = run.sink(x, x.shape, activation.dx)
        run.ops.activation_remake(dy.plain, x, *activation.own, *sink[2:7], *sink[9:], *dx_sink)
        saved[-1] = None
        return dx, (y.data_t, y.scale_inv_t)
