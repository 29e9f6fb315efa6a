"""Norms."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._backend.device import Device
from ..._checks import check_size
from ..._core.norm import Norm
from ...module import _parameters
from .._flow import Flow
from .._joining import piece_of
from ..op import OperationContext
from ._base import BuiltIn, Gradients, WithParameters, recomputed


class _Norm(WithParameters):
    _CHAIN_ATTRIBUTES = frozenset(("eps", "zero_centered_gamma"))
    _CENTERED: ClassVar[bool]
    _rereads_parameters = True
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: Iterable[int] | int,
        *,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        sm_margin: int | dict[str, int] = 0,
    ) -> None:
        super().__init__()
        sizes = normalized_shape if isinstance(normalized_shape, Iterable) else (normalized_shape,)
        self.normalized_shape = shape = tuple(sizes)
        for size in shape or (None,):
            check_size("normalized_shape", size)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self._create(self._new_specs(), dtype, device)

    def _new_specs(self) -> dict[str, _parameters.Spec]:
        options = (self._CENTERED, self.zero_centered_gamma, None)
        return _parameters.norm_specs("", self.normalized_shape, *options)

    def _build_chains(self) -> None:
        eps = _parameters.checked_eps(self.eps)
        self._chain = piece_of(Norm("", self._CENTERED, eps, bool(self.zero_centered_gamma)))
        self._specs = self._new_specs()

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        self._normalize(
            flow, self._tensor("weight"), self._tensor("bias") if self._CENTERED else None
        )

    def _normalize(self, flow: Flow, weight: Tensor, bias: Any = None) -> None:
        sizes = self.normalized_shape
        if len(sizes) == 1:
            shape = flow.inspect(self, sizes[0])
            flow.add(self._chain, (weight, bias), shape, flow.autocast_or(weight.dtype))
            return
        x, first = flow.plain(), -len(sizes)
        if x.shape[first:] != sizes:
            raise ValueError(
                f"The input of {type(self).__name__} has shape {list(x.shape)}, "
                f"expected it to end in {list(sizes)}."
            )
        flow.set(x.flatten(first))
        flat = (weight.flatten(), bias if bias is None else bias.flatten())
        flow.add(self._chain, flat, flow.inspect(self), flow.autocast_or(weight.dtype))
        flow.set(flow.value().view(x.shape))

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        rows = x.reshape(-1, math.prod(self.normalized_shape)).to(ctx.dtype)
        mean = rows.float().mean(1)
        spread = rows.float() - mean[:, None] if self._CENTERED else rows.float()
        rstd = (spread.square().mean(1) + self.eps).rsqrt()
        ctx.save_for_backward(*((rows, mean, rstd) if self._CENTERED else (rows, rstd)))

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        x = ctx.saved_tensors[0].reshape(grad_output.shape)
        return recomputed(self._normalize, grad_output, x, *self._own(ctx))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions, in the dtype
    of `torch.autocast` or of `weight`. `zero_centered_gamma` multiplies by `1 + weight`.
    `sm_margin` is a speed hint, and has no effect."""

    _CENTERED = True


class RMSNorm(_Norm):
    """`x / sqrt(mean(x * x) + eps) * weight`. The options are those of `LayerNorm`."""

    _CENTERED = False


class L2Normalization(BuiltIn):
    """`x / sqrt(sum(x * x) + eps)` over the last dimension, computed in float32. `seq_length` and
    `micro_batch_size` are speed hints, and have no effect."""

    def __init__(
        self,
        *,
        eps: float = 1e-6,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.eps = _parameters.checked_eps(eps)

    def _factor(self, x: Tensor) -> Tensor:
        return (x.float().square().sum(-1, keepdim=True) + self.eps).rsqrt()

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        flow.inspect(self)
        wide = flow.value().float()
        flow.set((wide * self._factor(wide)).to(flow.dtype))

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        ctx.save_for_backward(x, self._factor(x))

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        return recomputed(self._extend, grad_output, ctx.saved_tensors[0])
