"""The matrix product that training frameworks call directly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backend import ops_for
from ._backend.device import arch_of
from ._backend.memory import allocator
from ._checks import FLOATS, check_choice, check_tensor
from ._core.matmul import plain_product
from ._core.run import NO_SLOTS, Run
from ._core.stage import as_dtype
from .tensor import QuantizedTensorStorage, Quantizer

__all__ = ["general_gemm"]


def _values(name: str, operand: Any) -> Tensor:
    x = operand.dequantize() if isinstance(operand, QuantizedTensorStorage) else operand
    check_tensor(name, x)
    if x.ndim < 2:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected at least two dimensions.")
    return x


def _product(a: Tensor, b: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    left, right = b.flatten(0, -2), a.flatten(0, -2)
    transposed = (layout[1] == "T", layout[0] == "N")
    if left.shape[not transposed[0]] != right.shape[not transposed[1]] or a.device != b.device:
        raise ValueError(
            f"A is {list(a.shape)} on {a.device} and B is {list(b.shape)} on {b.device}, which "
            f"cannot be multiplied in the layout {layout}."
        )
    shared = torch.promote_types(a.dtype, b.dtype)
    left, right = as_dtype(left, shared), as_dtype(right, shared)
    shape = (*(b.shape[-1:] if transposed[0] else b.shape[:-1]), right.shape[transposed[1]])
    out = left.new_empty(shape, dtype=dtype if dtype == shared else torch.float32)
    run = Run(ops_for(left), allocator(left), arch_of(a.device).workspace_mib << 20, NO_SLOTS)
    return plain_product(run, out, left, right, transposed) if out.numel() else out


@torch.no_grad()
def general_gemm(
    A: Any,
    B: Any,
    out_dtype: torch.dtype | None = None,
    quantization_params: Quantizer | None = None,
    gelu: bool | None = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Tensor, Tensor | None, None, None]:
    """`alpha * product + bias`, plus `beta * out` with `accumulate`. It has no gradient.

    The product is `B @ A.T` in the layout "TN", `B @ A` in "NN" and `B.T @ A` in "NT". Quantized
    operands are dequantized, and sums are always float32. `quantization_params` quantizes the
    result. With `grad`, a `bias` is not added, and the second result is the sum of B's rows.
    """
    unsupported = {"gelu": gelu or None, "gelu_in": gelu_in, "ub": ub, "ub_type": ub_type}
    unsupported |= {"extra_output": extra_output, "bulk_overlap": bulk_overlap or None}
    for name, value in unsupported.items():
        if value is not None:
            raise NotImplementedError(f"{name} is set, which general_gemm does not support.")
    check_choice("layout", layout, ("TN", "NN", "NT"))
    check_choice("out_dtype", out_dtype, (None, *FLOATS) if out is None else (None, out.dtype))
    if (accumulate and out is None) or (beta and not accumulate):
        raise ValueError("beta needs accumulate=True, and accumulate needs out.")
    a, b = _values("A", A), _values("B", B)
    dtype = out_dtype or (b if out is None else out).dtype
    adds_bias = bias is not None and not grad
    rounds_once = adds_bias or accumulate or alpha != 1
    result = _product(a, b, layout, torch.float32 if rounds_once else dtype)
    for name, given, shape in (("out", out, result.shape), ("bias", bias, result.shape[-1:])):
        if given is not None and given.shape != shape and (name == "out" or adds_bias):
            raise ValueError(f"{name} has shape {list(given.shape)}, expected {list(shape)}.")
    if alpha != 1:
        result *= alpha
    if bias is not None and adds_bias:
        result += bias
    if accumulate and beta != 0:
        result.add_(out, alpha=1 if beta is None else beta)  # type: ignore[arg-type]
    result = result.to(dtype) if out is None else out.copy_(result)
    bias_grad = b.flatten(0, -2).sum(0, dtype=bias.dtype) if grad and bias is not None else None
    return quantization_params(result) if quantization_params else result, bias_grad, None, None
