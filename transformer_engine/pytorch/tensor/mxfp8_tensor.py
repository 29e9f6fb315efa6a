"""MXFP8: FP8 with a power-of-two scale for each 32 values."""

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


class MXFP8TensorStorage(Fp8Storage):
    """uint8 data, [..., n] in both forms, with E8M0 inverse scales as uint8.

    For [m, n] data they are [m, ceil(n / 32)] by rows and [ceil(m / 32), n] by columns, with m or n
    rounded up to a multiple of 128 and the number of blocks to a multiple of 4. Never swizzled.
    """

    def __new__(
        cls,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: Quantizer | None,
        with_gemm_swizzled_scales: bool,
        *args: Any,
        fake_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Any:
        check_choice("with_gemm_swizzled_scales", with_gemm_swizzled_scales, (False,))
        columns = (columnwise_data, columnwise_scale_inv)
        transposed = [None if form is None else form.movedim(-1, 0) for form in columns]
        square = getattr(quantizer, "with_2d_quantization", False)
        scaling = Scaling.MX_2D if square else Scaling.MX_1D
        forms = (rowwise_data, rowwise_scale_inv, *transposed)
        return cls._construct(
            args,
            {**kwargs, "fake_dtype": fake_dtype},
            quantizer,
            lambda shape: checked_operand(shape, scaling, fp8_dtype, *forms),
        )

    @property
    def _columnwise_data(self) -> Tensor | None:
        data = super()._columnwise_data
        return None if data is None else data.movedim(0, -1)

    @property
    def _columnwise_scale_inv(self) -> Tensor | None:
        scale_inv = self._operand.scale_inv_t
        return None if scale_inv is None else scale_inv.T

    def _default_quantizer(self) -> Quantizer:
        square = self._operand.cast.scaling == Scaling.MX_2D
        return MXFP8Quantizer(self._fp8_dtype, with_2d_quantization=square)


class MXFP8Tensor(QuantizedTensor, MXFP8TensorStorage):
    """A `QuantizedTensor` over an `MXFP8TensorStorage`."""

    def __new__(
        cls,
        *args: Any,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: Quantizer | None,
        with_gemm_swizzled_scales: bool,
        **kwargs: Any,
    ) -> Any:
        forms = (rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv)
        options = (fp8_dtype, quantizer, with_gemm_swizzled_scales)
        return MXFP8TensorStorage.__new__(cls, *forms, *options, *args, **kwargs)


class MXFP8Quantizer(Fp8Quantizer):
    """Scales each 32 values, or each 32 x 32 `with_2d_quantization`, rounding the scale up."""

    _TENSOR = MXFP8Tensor

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_2d_quantization = fp8_dtype, with_2d_quantization
        self._cast(torch.device("cpu"))

    def _cast(self, device: torch.device) -> Cast:
        scaling = Scaling.MX_2D if self.with_2d_quantization else Scaling.MX_1D
        return Cast(scaling, format_on(self.dtype, device))

    def _as_cast(self) -> Cast:
        return self._ocp_cast()
