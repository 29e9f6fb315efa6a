"""FP8 with one scale for the whole tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Cast, Scaling
from .._backend import ops_for
from .._backend.device import Device, resolve_device
from .._backend.reference.scaling import scale_from_amax
from .._collectives import all_reduce, group_of
from .._core.operand import Request, allocate
from ..constants import DType
from ._fp8_storage import Fp8Storage
from ._operands import checked_operand, format_on
from ._quantizer import Fp8Quantizer, Quantizer
from ._tensor import QuantizedTensor


class Float8TensorStorage(Fp8Storage):
    """uint8 `data` [..., n] or its transpose [n, ...], and a float32 `fp8_scale_inv` [1]."""

    def __new__(
        cls,
        *args: Any,
        data: Tensor | None,
        fp8_scale_inv: Tensor,
        fp8_dtype: DType,
        fake_dtype: torch.dtype | None = None,
        data_transpose: Tensor | None = None,
        quantizer: Quantizer | None = None,
        transpose_invalid: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        forms = (data, fp8_scale_inv, None if transpose_invalid else data_transpose, fp8_scale_inv)
        return cls._construct(
            args,
            {**kwargs, "fake_dtype": fake_dtype},
            quantizer,
            lambda shape: checked_operand(shape, Scaling.TENSOR, fp8_dtype, *forms),
        )

    _data = Fp8Storage._rowwise_data
    _transpose = Fp8Storage._columnwise_data

    @property
    def _scale_inv(self) -> Tensor:
        operand = self._operand
        return operand.scale_inv_t if operand.scale_inv is None else operand.scale_inv

    def _default_quantizer(self) -> Quantizer:
        return Float8CurrentScalingQuantizer(self._fp8_dtype, self.device)


class Float8Tensor(QuantizedTensor, Float8TensorStorage):
    """A `QuantizedTensor` over a `Float8TensorStorage`."""

    __new__ = Float8TensorStorage.__new__  # type: ignore[assignment]

    @classmethod
    def make_like(
        cls,
        tensor: Any,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        data: Tensor | None = None,
        data_transpose: Tensor | None = None,
    ) -> QuantizedTensor:
        """A tensor over the same data, or over other uint8 data with the same scale and format."""
        if data is not None or data_transpose is not None:
            old, scale_inv = tensor._operand.cast, tensor._scale_inv
            forms = (data, scale_inv, data_transpose, scale_inv)
            operand = checked_operand(shape, old.scaling, tensor._fp8_dtype, *forms)
            operand.cast = old
            tensor = cls._wrap(operand, tensor.dtype, tensor._quantizer)
        return super().make_like(tensor, shape=shape, dtype=dtype, requires_grad=requires_grad)


def _check_number(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.numel()) != (torch.float32, 1):
        raise TypeError(f"{name} is {tensor!r}, expected a float32 tensor of one element.")
    if device is not None and tensor.device != device:
        raise ValueError(f"The tensor is on {device}, but {name} is on {tensor.device}.")


class Float8Quantizer(Fp8Quantizer):
    """Multiplies by `scale` and raises `amax` to the largest magnitude. Both are float32 [1]."""

    _TENSOR = Float8Tensor

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        _check_number("scale", scale)
        _check_number("amax", amax)
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype
        self._cast(scale.device)

    def _cast(self, device: torch.device) -> Cast:
        return Cast(Scaling.TENSOR, format_on(self.dtype, device))

    def _scaling_tensors(self, x: Tensor, cast: Cast) -> tuple[Cast, Tensor | None, Tensor | None]:
        _check_number("scale", self.scale, x.device)
        _check_number("amax", self.amax, x.device)
        return cast, self.scale.view(1), self.amax.view(1)


class Float8CurrentScalingQuantizer(Fp8Quantizer):
    """Scales each tensor by its own amax, or at least `amax_epsilon`.

    `with_amax_reduction` takes the maximum over `amax_reduction_group`. `use_existing_amax` reads
    `amax` instead of measuring. `scale` and `amax`, if given, receive the values that were used.
    """

    _TENSOR = Float8Tensor
    _amax_is_given = True  # in older pickles, which do not say

    def __init__(
        self,
        fp8_dtype: DType,
        device: Device,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        device = resolve_device(device)
        self.dtype, self.scale, self.use_existing_amax = fp8_dtype, scale, use_existing_amax
        self.amax = torch.zeros(1, dtype=torch.float32, device=device) if amax is None else amax
        self.with_amax_reduction, self._amax_is_given = with_amax_reduction, amax is not None
        self.amax_reduction_group = amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon
        self._cast(device)

    def _cast(self, device: torch.device) -> Cast:
        format = format_on(self.dtype, device)
        return Cast(Scaling.CURRENT, format, bool(self.force_pow_2_scales), self.amax_epsilon)

    def _as_cast(self) -> Cast | None:
        watched = self.scale is not None or self._amax_is_given
        reads_more = self.use_existing_amax or self.with_amax_reduction
        return None if watched or reads_more else self._ocp_cast()

    def _shared_by(self, group: Any, device: torch.device) -> Float8CurrentScalingQuantizer:
        """One like it, for the parts of a tensor that the ranks of `group` hold."""
        options: Any = {"with_amax_reduction": True, "amax_reduction_group": group}
        options.update(force_pow_2_scales=self.force_pow_2_scales, amax_epsilon=self.amax_epsilon)
        return Float8CurrentScalingQuantizer(self.dtype, device, **options)

    def _scaling_tensors(self, x: Tensor, cast: Cast) -> tuple[Cast, Tensor | None, Tensor | None]:
        _check_number("amax", self.amax, x.device)
        amax = self.amax.view(1)
        group = group_of(self.amax_reduction_group) if self.with_amax_reduction else None
        if not self.use_existing_amax and group is None and self.scale is None:
            return cast, None, amax
        if self.scale is not None:
            _check_number("scale", self.scale, x.device)
        if not self.use_existing_amax:
            _, sink = allocate(x, x.shape, Request(plain=False), None, amax.zero_())
            ops_for(x).quantize(x, *sink)
        if group is not None:
            amax.copy_(all_reduce(amax, group, "max"))
        scale = scale_from_amax(amax, cast.format.max, cast.power_of_two, cast.epsilon)
        if self.scale is not None:
            self.scale.view(1).copy_(scale)
        return Cast(Scaling.TENSOR, cast.format), scale, None
