"""Linear layers whose factors no FP8 GEMM takes: NVFP4, mixed formats, and users' quantizers.

Each factor is rounded as its format says and widened without loss, and an ordinary GEMM multiplies
them. The results are exact, and come later than unquantized ones would.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common._formats import Cast, Fp4Cast, Scaling, round_up
from .._backend.library import register
from .._backend.reference import nvfp4
from .._backend.reference.quantize import as_matrix
from .dense import Dense
from .matmul import plain_product
from .operand import AS_IS, Operand, Request, dequantize
from .run import Run
from .stage import Saved, Step, as_dtype

Form = tuple[Any, Any]  # a matrix with the summed dimension last, and a column of scales or None


class _Rounding(NamedTuple):
    """Stands for the cast in a request."""

    how: Any  # a Cast, an Fp4Cast or a quantizer
    keeps_transform: bool = False  # the other factor has the same, so they cancel in the product


def _round_to_nvfp4(
    x: Tensor, noise: Tensor | None, values: Tensor, scale: Tensor, columnwise: bool, *options: Any
) -> None:
    cast = Fp4Cast(*options)
    source = nvfp4.transformed(x.T, cast) if columnwise else x
    amax = nvfp4.amax_of(source if cast.amax_after_transform or not columnwise else x.T, cast)
    rounded = nvfp4.quantize(source, amax, noise, cast).unscaled()
    values.copy_(rounded[:, : values.shape[1]])
    scale.copy_(nvfp4.global_scale(amax, cast))


# Opaque, since a compiler would merge the casts and products whose roundings make the format.
_nvfp4_op = register(
    "round_to_nvfp4",
    "Tensor x, Tensor? noise, Tensor(a!) values, Tensor(b!) scale, bool columnwise, bool square, "
    "bool stochastic, bool hadamard, bool random_signs, bool by_row, str? four_or_six, "
    "int largest_scale, bool amax_after_transform",
    _round_to_nvfp4,
)


def _nvfp4_form(x: Tensor, rounding: _Rounding, columnwise: bool) -> Form:
    cast, source = rounding.how, x.T if columnwise else x
    (rows, depth), transforms = source.shape, columnwise and cast.hadamard
    room = round_up(depth, nvfp4.BLOCK) if transforms else depth
    values = x.new_empty((rows, room), dtype=torch.bfloat16)
    scale = x.new_empty((rows if cast.by_row else 1, 1), dtype=torch.float32)
    _nvfp4_op(x, nvfp4.noise_for(source, cast), values, scale, columnwise, *cast)
    if transforms and not rounding.keeps_transform:
        values = nvfp4.hadamard(values, cast.random_signs, inverse=True)[:, :depth].contiguous()
    return values, scale


def _fp8_forms(run: Run, x: Tensor, request: Request, cast: Cast) -> list[Form]:
    made, forms = run.convert(x, request._replace(cast=cast)), []
    for data, scales in ((made.data, made.scale_inv), (made.data_t, made.scale_inv_t)):
        form = None if data is None else Operand(data.shape, None, cast, data, scales)
        forms.append((form and dequantize(run.ops, form, torch.float32), None))
    return forms


def _values_of(result: Any, columnwise: bool, x: Tensor, quantizer: Any) -> Tensor:
    if hasattr(result, "_dequantized"):
        result = result._dequantized(columnwise, torch.float32)
    elif type(result) is not Tensor and hasattr(result, "dequantize"):
        result = result.dequantize()
    if not isinstance(result, Tensor) or (result.shape, result.device) != (x.shape, x.device):
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(
            f"{type(quantizer).__name__} made {found} of a tensor of shape {list(x.shape)} on "
            f"{x.device}, expected one like it, or something whose dequantize() gives that."
        )
    return (result.T if columnwise else result).contiguous()


def _forms(run: Run, x: Tensor, request: Request) -> list[Form]:
    """By rows and by columns."""
    rounding: Any = request.cast
    how, wanted = rounding.how, {False: request.rowwise, True: request.columnwise}
    if isinstance(how, Fp4Cast):
        return [_nvfp4_form(x, rounding, side) if wanted[side] else (None, None) for side in wanted]
    if not isinstance(how, Cast):
        how.set_usage(rowwise=request.rowwise, columnwise=request.columnwise)
        result = how(x)
    elif how.scaling == Scaling.NONE:
        result = x.detach()
    else:
        return _fp8_forms(run, x, request, how)
    return [(_values_of(result, side, x, how) if wanted[side] else None, None) for side in wanted]


def _product(
    run: Run,
    out: Tensor,
    a: Sequence[Any],
    b: Sequence[Any],
    _fast: bool,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    dtype = torch.promote_types(a[0].dtype, b[0].dtype)
    product = run.empty((a[0].shape[0], b[0].shape[0]), torch.float32)
    plain_product(run, product, a[0].to(dtype), b[0].to(dtype), (False, False))
    product = product if a[1] is None else product * a[1]
    product = (product if b[1] is None else product * b[1].T).view(out.shape)
    for term in (bias, out if accumulate else addend):
        product = product if term is None else product + term
    return out.copy_(product)


def _transform_of(how: Any) -> bool | None:
    return how.random_signs if isinstance(how, Fp4Cast) and how.hadamard else None


class RoundedDense(Dense):
    """`step.own` is the step of a Dense stage, whose quantized forms are `Form`s.

    It also goes in front of a subclass of Dense, so it has no fields.
    """

    _fp8_product = _weight_product = staticmethod(_product)  # type: ignore[assignment]
    _KEEPS_SCALES = False

    def plan(self, step: Step) -> None:
        step.own = inner = replace(step)
        super().plan(inner)
        assert step.setting.policy is not None
        x, weight, dy = step.setting.policy.casts
        cancel = _transform_of(x) == _transform_of(dy)

        def rounded(request: Request, how: Any, keeps_transform: bool) -> Request:
            if isinstance(how, Cast):
                how = how._replace(format=how.format.in_flavour(step.setting.arch.fp8))
            cast: Any = _Rounding(how, keeps_transform)
            return request._replace(cast=cast, column_sum=None, alignment=1)

        sums = inner.dy.column_sum
        step.dy = AS_IS if sums is None else Request(column_sum=sums)
        inner.x, inner.dy = rounded(inner.x, x, cancel), rounded(inner.dy, dy, cancel)
        inner.own = inner.own._replace(weight=rounded(inner.own.weight, weight, False))

    def prepared_weights(self, run: Run, step: Step, parameters: Sequence[Any]) -> Operand:
        weight = parameters[0]
        return self._convert(run, as_dtype(weight, weight.dtype), step.own.own.weight)

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        inner = step.own
        y, saved = super().forward(run, inner, self._convert(run, x.plain, inner.x), parameters)
        return run.convert(y.plain, step.y), saved

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        rounded = self._convert(run, dy.plain, step.own.dy)
        rounded.column_sum = dy.column_sum
        dx, grads = super().backward(run, step.own, rounded, saved)
        return dx and run.convert(dx.plain, step.dx), grads

    @staticmethod
    def _convert(run: Run, x: Tensor, request: Request) -> Operand:
        if not (request.rowwise or request.columnwise):
            return Operand(x.shape, x)
        rows, columns = _forms(run, as_matrix(x), request)
        return Operand(x.shape, x, request.cast, *rows, *columns)

    @staticmethod
    def _dequantize(ops: Any, operand: Operand, dtype: torch.dtype) -> Tensor:
        values, scale = operand.data, operand.scale_inv
        return (values if scale is None else values * scale).to(dtype).view(operand.shape)
