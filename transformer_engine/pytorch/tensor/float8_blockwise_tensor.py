"""FP8 with a float32 scale for each 1 x 128 or 128 x 128 block."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...common._formats import Cast, Scaling
from .._checks import check_choice
from ..constants import DType
from ._fp8_storage import Fp8Storage
from ._operands import checked_operand, format_on
from ._quantizer import Fp8Quantizer, Quantizer
from ._tensor import QuantizedTensor


class Float8BlockwiseQTensorStorage(Fp8Storage):
    """uint8 data, [..., n] by rows and [n, ...] by columns, with float32 inverse scales.

    For an [m, n] form they are [ceil(n / 128), m], or [ceil(m / 128), ceil(n / 128)] if
    `is_2D_scaled`, with the last size rounded up to a multiple of 4.
    """

    def __new__(
        cls,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: Quantizer | None,
        is_2D_scaled: bool,
        *args: Any,
        fake_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Any:
        scaling = Scaling.BLOCK_2D if is_2D_scaled else Scaling.BLOCK_1D
        forms = (rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv)
        return cls._construct(
            args,
            {**kwargs, "fake_dtype": fake_dtype},
            quantizer,
            lambda shape: checked_operand(shape, scaling, fp8_dtype, *forms),
        )

    @property
    def _is_2D_scaled(self) -> bool:
        return self._operand.cast.scaling == Scaling.BLOCK_2D

    def _default_quantizer(self) -> Quantizer:
        dim = 1 + self._is_2D_scaled
        return Float8BlockQuantizer(
            self._fp8_dtype, rowwise=True, columnwise=True, block_scaling_dim=dim
        )


class Float8BlockwiseQTensor(QuantizedTensor, Float8BlockwiseQTensorStorage):
    """A `QuantizedTensor` over a `Float8BlockwiseQTensorStorage`."""

    def __new__(
        cls,
        *args: Any,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: Quantizer | None,
        is_2D_scaled: bool,
        **kwargs: Any,
    ) -> Any:
        forms = (rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv)
        options = (fp8_dtype, quantizer, is_2D_scaled)
        return Float8BlockwiseQTensorStorage.__new__(cls, *forms, *options, *args, **kwargs)


class Float8BlockQuantizer(Fp8Quantizer):
    """Scales 1 x 128 (`block_scaling_dim=1`) or 128 x 128 blocks, each by its own amax."""

    _TENSOR = Float8BlockwiseQTensor

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.block_scaling_dim = fp8_dtype, block_scaling_dim
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon
        self._cast(torch.device("cpu"))

    def _cast(self, device: torch.device) -> Cast:
        check_choice("block_scaling_dim", self.block_scaling_dim, (1, 2))
        scaling = Scaling.BLOCK_2D if self.block_scaling_dim == 2 else Scaling.BLOCK_1D
        format = format_on(self.dtype, device)
        return Cast(scaling, format, bool(self.force_pow_2_scales), self.amax_epsilon)

    def _as_cast(self) -> Cast:
        return self._ocp_cast()
