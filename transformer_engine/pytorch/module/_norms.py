"""`LayerNorm` and `RMSNorm`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backend import ops_for
from .._backend.device import autocast_dtype
from .._checks import check_size, prepared_input
from .._core.function import Call, apply_eagerly
from .._core.norm import Norm
from .._core.plan import Mode, chain_of
from . import _parameters
from ._base import ChainModule


def _one_of(name: str, value: Any, older_name: str, older: Any) -> Any:
    if value is not None and older is not None:
        raise TypeError(f"Both {name} and {older_name} are given, which are the same. Give one.")
    return older if value is None else value


class _NormModule(ChainModule):
    _CHAIN_ATTRIBUTES = frozenset(("eps", "zero_centered_gamma"))
    _CENTERED: ClassVar[bool]
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        device, dtype = kwargs.pop("device", None), kwargs.pop("dtype", None)
        kwargs.pop("sm_margin", None)
        if kwargs:
            raise TypeError(f"{type(self).__name__} has no argument {next(iter(kwargs))!r}.")
        shape = _one_of("normalized_shape", normalized_shape, "hidden_size", hidden_size)
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        for size in sizes or (None,):
            check_size("normalized_shape", size)
        self.normalized_shape = tuple(int(size) for size in sizes)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        dtype = _one_of("dtype", dtype, "params_dtype", params_dtype)
        _parameters.create(self, self._specs(), dtype, device)
        self._build_chains()
        self.reset_parameters(defer_init=self.weight.is_meta)

    def _specs(self) -> dict[str, _parameters.Spec]:
        options = (self._CENTERED, self.zero_centered_gamma, self.sequence_parallel)
        return _parameters.norm_specs("", self.normalized_shape, *options)

    def _build_chains(self) -> None:
        eps = _parameters.checked_eps(self.eps)
        norm = Norm("", self._CENTERED, eps, bool(self.zero_centered_gamma))
        self._chain = chain_of(math.prod(self.normalized_shape), norm)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the parameters again. Those on the meta device become real."""
        _parameters.initialize(self, self._specs(), defer_init)

    def forward(self, input: Tensor, *extra_inputs: Any, **kwargs: Any) -> Tensor:
        """[..., *normalized_shape] to the same, in the dtype of `torch.autocast` or of `weight`."""
        if extra_inputs or kwargs:
            raise TypeError(f"{type(self).__name__} takes one input and no options.")
        x, rank = prepared_input("input", input), len(self.normalized_shape)
        tensors = [x, self.weight, self.bias if self._CENTERED else None]
        if rank > 1:
            if x.shape[-rank:] != self.normalized_shape:
                expected = list(self.normalized_shape)
                raise ValueError(
                    f"input has shape {list(x.shape)}, expected it to end in {expected}."
                )
            tensors = [t if t is None else t.flatten(-rank) for t in tensors]

        dtypes = (autocast_dtype(self.weight), True)
        if torch.compiler.is_compiling():
            from ._compiled import apply_chain

            y = apply_chain(self._chain.key, None, False, dtypes, tensors)
        else:
            plan = self._chain.plan(Mode(None, False, False, *dtypes), tensors)
            y = apply_eagerly(Call(plan, ops_for(x)), *tensors)
        return y if rank == 1 else y.view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_NormModule):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions.

    `zero_centered_gamma` multiplies by `1 + weight`. `sequence_parallel` only marks the parameters,
    for the framework that reduces their gradients. `hidden_size` and `params_dtype` are older
    names of `normalized_shape` and `dtype`. Further keywords: `device`, `dtype`, and the speed hint
    `sm_margin`, which has no effect.
    """

    _CENTERED = True


class RMSNorm(_NormModule):
    """`x / sqrt(mean(x * x) + eps) * weight`. The options are those of `LayerNorm`."""

    _CENTERED = False
