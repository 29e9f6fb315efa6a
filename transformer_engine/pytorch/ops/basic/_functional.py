"""A linear layer's passes as functions, for users' own operations. They have no gradients.

The products are those of `general_gemm`: quantized operands give their exact values to an
unquantized GEMM. `device` is only checked.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._backend.device import Device
from ..._checks import FLOATS, check_choice, check_tensor
from ..._collectives import group_of
from ..._core.plumbing import Communicate, after_rows, before_columns
from ...cpp_extensions import general_gemm
from ...tensor import Quantizer
from ._collectives import communicated


def collective_of(mode: str | None, process_group: Any, sequences: bool) -> Communicate | None:
    """It precedes the GEMM in the mode "column", and follows it in "row"."""
    check_choice("tensor_parallel_mode", mode, (None, "column", "row"))
    group = None if mode is None else group_of(process_group)
    if group is None:
        return None
    return (before_columns if mode == "column" else after_rows)(group, bool(sequences))


class _Setting:
    """What both passes make of their options."""

    def __init__(
        self, dtype: torch.dtype, device: Device, quantizes: bool, mode: str | None, *parallel: Any
    ) -> None:
        check_choice("dtype", dtype, FLOATS)
        self._dtype, self._device, self._quantizes = dtype, device, quantizes
        stage = collective_of(mode, *parallel)
        # The collective at each end of the GEMM.
        self.at_input = stage if mode == "column" else None
        self.at_output = stage if mode == "row" else None

    def operand(self, name: str, x: Any, quantizer: Quantizer | None) -> Tensor:
        check_tensor(name, x)
        if self._device is not None and torch.device(self._device).type != x.device.type:
            raise ValueError(f"{name} is on {x.device}, but device is {self._device}.")
        if hasattr(x, "_operand"):
            return x if self._quantizes else x.dequantize(dtype=self._dtype)
        if self._quantizes and quantizer is None:
            raise ValueError(f"with_quantized_compute is True, but {name} has no quantizer.")
        return quantizer(x) if self._quantizes and quantizer else x.to(self._dtype)

    def product(
        self, a: Tensor, b: Tensor, sums: Any, out: Any, quantizer: Any, **options: Any
    ) -> Tensor:
        """`b` has the tokens. `sums` is the collective that follows, if any, and its group."""
        if sums is not None and out is not None:
            raise ValueError("A result that the ranks sum cannot be written to a given tensor.")
        if out is not None and b.ndim == 1:
            self.product(a, b[None], None, out[None], None, **options)
            return out
        y = general_gemm(a, b[None] if b.ndim == 1 else b, self._dtype, out=out, **options)[0]
        y = y[0] if b.ndim == 1 else y
        y = y if sums is None else communicated(sums[0], y, sums[1])
        return quantizer(y) if self._quantizes and quantizer and out is None else y


def _passed(x: Tensor, stage: Communicate | None, forward: bool) -> Tensor:
    if stage is None:
        return x
    return communicated(stage.there if forward else stage.back, x, stage.group)


def _or_one(factor: float | None) -> float:
    return 1.0 if factor is None else factor


@torch.no_grad()
def forward(
    input: Tensor,
    weight: Tensor,
    *,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    beta: float | None = None,
    accumulate_into_out: bool = False,
    tensor_parallel_mode: str | None = None,
    tensor_parallel_group: Any = None,
    sequence_parallel: bool = False,
    with_quantized_compute: bool = False,
    backward_override: str | None = None,
    input_quantizer: Quantizer | None = None,
    weight_quantizer: Quantizer | None = None,
    output_quantizer: Quantizer | None = None,
    input_requires_grad: bool = True,
    weight_requires_grad: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`alpha * input @ weight.T + bias`, plus `beta * out` with `accumulate_into_out`. Then the
    input and the weight for the backward pass, each None if that needs none. They are unquantized
    with `backward_override="high_precision"`."""
    check_choice("backward_override", backward_override, (None, "high_precision", "dequantized"))
    parallel = (tensor_parallel_mode, tensor_parallel_group, sequence_parallel)
    dtype = dtype or (weight if out is None else out).dtype
    setting = _Setting(dtype, device, with_quantized_compute, *parallel)
    x = setting.operand("input", input, input_quantizer)
    w = setting.operand("weight", weight, weight_quantizer)
    sums = setting.at_output and (setting.at_output.there, setting.at_output.group)
    options = {"alpha": alpha, "beta": beta, "accumulate": accumulate_into_out, "bias": bias}
    whole = _passed(x, setting.at_input, forward=True)
    y = setting.product(w, whole, sums, out, output_quantizer, **options)
    if backward_override == "high_precision":
        x, w = input, weight
    return y, x if weight_requires_grad else None, w if input_requires_grad else None


@torch.no_grad()
def backward(
    grad_output: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    *,
    grad_input_alpha: float | None = None,
    input_requires_grad: bool = True,
    grad_weight_alpha: float | None = None,
    weight_requires_grad: bool = True,
    device: Device = None,
    dtype: torch.dtype | None = None,
    grad_weight: Tensor | None = None,
    grad_weight_beta: float | None = None,
    accumulate_into_grad_weight: bool = False,
    grad_input: Tensor | None = None,
    grad_input_beta: float | None = None,
    accumulate_into_grad_input: bool = False,
    tensor_parallel_mode: str | None = None,
    tensor_parallel_group: Any = None,
    sequence_parallel: bool = False,
    with_quantized_compute: bool = False,
    input_quantizer: Quantizer | None = None,
    weight_quantizer: Quantizer | None = None,
    grad_output_quantizer: Quantizer | None = None,
    grad_input_quantizer: Quantizer | None = None,
) -> tuple[Any, Any]:
    """The gradients of the input and of the weight, each None unless it is required. Each has the
    `alpha`, `beta` and accumulation of the forward pass."""
    parallel = (tensor_parallel_mode, tensor_parallel_group, sequence_parallel)
    dtype = dtype or (grad_output if weight is None else weight).dtype
    setting = _Setting(dtype, device, with_quantized_compute, *parallel)
    dy = setting.operand("grad_output", grad_output, grad_output_quantizer)
    dy, dx, dw = _passed(dy, setting.at_output, forward=False), None, None
    if input_requires_grad:
        dx = setting.product(
            setting.operand("weight", weight, weight_quantizer),
            dy,
            setting.at_input and (setting.at_input.back, setting.at_input.group),
            grad_input,
            grad_input_quantizer,
            alpha=_or_one(grad_input_alpha),
            beta=grad_input_beta,
            accumulate=accumulate_into_grad_input,
            layout="NN",
        )
    if weight_requires_grad:
        x = setting.operand("input", input, input_quantizer)
        dw, *_ = general_gemm(
            torch.atleast_2d(_passed(x, setting.at_input, forward=True)),
            torch.atleast_2d(dy),
            out_dtype=dtype if grad_weight is None else None,
            alpha=_or_one(grad_weight_alpha),
            beta=grad_weight_beta,
            accumulate=accumulate_into_grad_weight,
            layout="NT",
            out=grad_weight,
        )
    return dx, dw
