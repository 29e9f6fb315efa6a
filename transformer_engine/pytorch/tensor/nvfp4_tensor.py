"""NVFP4: 4-bit values, an E4M3 scale for each 16 of them, and a float32 scale over those."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp4Cast
from .._checks import check_choice
from .._collectives import all_reduce, group_of
from ..constants import DType
from . import _fp4_data
from ._fp4_data import Fp4Data, reads_alike
from ._quantizer import BuiltInQuantizer, Quantizer, plain_input
from ._storage import (
    BuiltInStorage,
    Change,
    QuantizedTensorStorage,
    State,
    replacement,
    wanted_forms,
)
from ._tensor import QuantizedTensor


def _form(index: int) -> Any:
    return property(lambda self: self._fp4.forms[index])


def _largest_scale(uses_4over6: bool, e4m3_max: int) -> int:
    check_choice("nvfp4_e4m3_max", e4m3_max, (448, 256))
    return e4m3_max if uses_4over6 else 448


class NVFP4TensorStorage(BuiltInStorage):
    """Two E2M1 values to a uint8, the first in the low bits, with E4M3 block scales as uint8.

    For [m, n] values, the row-wise data is [..., n / 2], its scales are [m, n / 16] and its float32
    amax is [1], or [m] if `row_scaled_nvfp4`. The column-wise form is that of the transpose, after
    the Hadamard transform if `quantizer` has one. Data is padded to whole blocks, and scales to
    multiples of 128 and 4. They are never swizzled.
    """

    _CONTENT = "_fp4"
    _fp4: Fp4Data
    _fp4_dtype = DType.kFloat4E2M1
    _rowwise_scale_inv, _amax_rowwise = _form(1), _form(2)
    _columnwise_data, _columnwise_scale_inv, _amax_columnwise = _form(3), _form(4), _form(5)

    def __new__(
        cls,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        amax_rowwise: Tensor | None,
        amax_columnwise: Tensor | None,
        fp4_dtype: DType,
        quantizer: Quantizer | None,
        with_gemm_swizzled_scales: bool,
        *args: Any,
        fake_dtype: torch.dtype | None = None,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        **kwargs: Any,
    ) -> Any:
        check_choice("fp4_dtype", fp4_dtype, (DType.kFloat4E2M1,))
        check_choice("with_gemm_swizzled_scales", with_gemm_swizzled_scales, (False,))
        cast = quantizer._cast() if isinstance(quantizer, NVFP4Quantizer) else Fp4Cast()
        cast = cast._replace(
            by_row=bool(row_scaled_nvfp4),
            four_or_six=(cast.four_or_six or "MAE") if nvfp4_use_4over6 else None,
            largest_scale=_largest_scale(nvfp4_use_4over6, nvfp4_e4m3_max),
        )
        rows = (rowwise_data, rowwise_scale_inv, amax_rowwise)
        forms = (*rows, columnwise_data, columnwise_scale_inv, amax_columnwise)
        options = {**kwargs, "fake_dtype": fake_dtype}
        return cls._construct(args, options, quantizer, lambda s: _fp4_data.checked(s, cast, forms))

    @property
    def _rowwise_data(self) -> Tensor | None:
        data = self._fp4.forms[0]
        return None if data is None else data.view(*self._fp4.shape[:-1], data.shape[1])

    @_rowwise_data.setter
    def _rowwise_data(self, data: Tensor) -> None:
        self._fp4.forms[0] = replacement(self._fp4.forms[0], data)

    def get_usages(self) -> dict[str, bool]:
        """Whether it holds the "rowwise" and the "columnwise" form."""
        forms = self._fp4.forms
        return {"rowwise": forms[0] is not None, "columnwise": forms[3] is not None}

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Drop a form (False). One cannot be made from the other."""
        wanted = wanted_forms(self, rowwise_usage, columnwise_usage, transposes=False)
        self._fp4.forms = [f if wanted[i // 3] else None for i, f in enumerate(self._fp4.forms)]

    def prepare_for_saving(self) -> tuple[list[Tensor | None], QuantizedTensorStorage]:
        """Its tensors, for `save_for_backward`, and an empty shell to restore them into."""
        shell = replace(self._fp4, forms=[None] * 6)
        return [*self._fp4.forms], self._storage_class()._wrap(shell, self._dtype, self._quantizer)

    def restore_from_saved(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Take its tensors back from the front of `tensors`, and return the rest."""
        self._fp4 = replace(self._fp4, forms=list(tensors[:6]))
        return list(tensors[6:])

    def _decode(self, columnwise: bool, dtype: torch.dtype | None) -> Tensor:
        return self._fp4.values(columnwise).to(dtype or self._dtype)

    def _default_quantizer(self) -> Quantizer:
        return NVFP4Quantizer._of(self._fp4.cast)

    def _changed_state(self, change: Change) -> State:
        forms = [None if form is None else change(form) for form in self._fp4.forms]
        return {**self._state(), "_fp4": replace(self._fp4, forms=forms)}

    def _packed_state(self) -> State:
        state = self._state()
        data = state.pop("_fp4")
        return {**state, "shape": data.shape, "cast": data.cast._asdict(), "forms": data.forms}

    @classmethod
    def _unpacked_state(cls, packed: State, shape: Sequence[int] | None) -> State:
        state = dict(packed)
        own_shape, cast, forms = (state.pop(name) for name in ("shape", "cast", "forms"))
        data = _fp4_data.checked(own_shape if shape is None else shape, Fp4Cast(**cast), forms)
        return {**state, "_fp4": data}

    def _takes_bytes(self, source: Any) -> bool:
        mine, theirs = self._fp4, getattr(source, "_fp4", None)
        if theirs is None or not reads_alike(mine.cast, theirs.cast):
            return False
        self._copy_forms(source, mine.forms, theirs.forms)
        return True

    def _notes(self) -> list[str]:
        block = "16x16" if self._fp4.cast.square else "1x16"
        return ["format=E2M1", f"scale_per={block}", self._forms_note()]


class NVFP4Tensor(QuantizedTensor, NVFP4TensorStorage):
    """A `QuantizedTensor` over an `NVFP4TensorStorage`."""

    def __new__(
        cls,
        *args: Any,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        amax_rowwise: Tensor | None,
        amax_columnwise: Tensor | None,
        fp4_dtype: DType,
        quantizer: Quantizer | None,
        with_gemm_swizzled_scales: bool,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        **kwargs: Any,
    ) -> Any:
        forms = (rowwise_data, rowwise_scale_inv, columnwise_data, columnwise_scale_inv)
        rest: Any = (amax_rowwise, amax_columnwise, fp4_dtype, quantizer, with_gemm_swizzled_scales)
        kwargs.update(row_scaled_nvfp4=row_scaled_nvfp4, nvfp4_use_4over6=nvfp4_use_4over6)
        kwargs.update(nvfp4_e4m3_max=nvfp4_e4m3_max)
        return NVFP4TensorStorage.__new__(cls, *forms, *rest, *args, **kwargs)


class NVFP4Quantizer(BuiltInQuantizer):
    """Scales each 16 values, or each 16 x 16 `with_2d_quantization`. It uses PyTorch's ops.

    `with_rht` puts the column-wise form through a Hadamard transform, with fixed signs flipped if
    `with_random_sign_mask`, and measured after it if `with_post_rht_amax`. `with_amax_reduction`
    takes the amax over `amax_reduction_group`, and `row_scaled_nvfp4` one for each row.
    `stochastic_rounding` draws from PyTorch's generator. With `nvfp4_use_4over6`, a block's amax
    becomes 4 or 6, whichever has the smaller `nvfp4_4over6_err_mode`, and the tensor's amax gets
    the block scale `nvfp4_e4m3_max`.
    """

    _TENSOR = NVFP4Tensor

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_2d_quantization = fp4_dtype, with_2d_quantization
        self.with_amax_reduction = with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_random_sign_mask = with_random_sign_mask
        self.stochastic_rounding, self.row_scaled_nvfp4 = stochastic_rounding, row_scaled_nvfp4
        self.nvfp4_use_4over6, self.nvfp4_e4m3_max = nvfp4_use_4over6, nvfp4_e4m3_max
        self.nvfp4_4over6_err_mode = str(nvfp4_4over6_err_mode).upper()
        self._cast()

    @classmethod
    def _of(cls, cast: Fp4Cast, columnwise: bool = True) -> NVFP4Quantizer:
        return cls(
            columnwise=columnwise,
            with_rht=cast.hadamard,
            with_post_rht_amax=cast.amax_after_transform,
            with_2d_quantization=cast.square,
            stochastic_rounding=cast.stochastic,
            row_scaled_nvfp4=cast.by_row,
            nvfp4_use_4over6=cast.four_or_six is not None,
            nvfp4_e4m3_max=cast.largest_scale,
            nvfp4_4over6_err_mode=cast.four_or_six or "MAE",
            with_random_sign_mask=cast.random_signs,
        )

    def _cast(self) -> Fp4Cast:
        check_choice("fp4_dtype", self.dtype, (DType.kFloat4E2M1,))
        check_choice("nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        for name in ("with_2d_quantization", "with_amax_reduction"):
            if self.row_scaled_nvfp4 and getattr(self, name):
                raise ValueError(f"row_scaled_nvfp4 and {name} are both set, expected at most one.")
        return Fp4Cast(
            square=bool(self.with_2d_quantization),
            stochastic=bool(self.stochastic_rounding),
            hadamard=bool(self.with_rht),
            random_signs=bool(self.with_random_sign_mask),
            by_row=bool(self.row_scaled_nvfp4),
            four_or_six=self.nvfp4_4over6_err_mode if self.nvfp4_use_4over6 else None,
            largest_scale=_largest_scale(self.nvfp4_use_4over6, self.nvfp4_e4m3_max),
            amax_after_transform=bool(self.with_post_rht_amax or not self.with_rht),
        )

    def _as_cast(self) -> Fp4Cast | None:
        return None if self.with_amax_reduction else self._cast()

    def _shared_amax(self, amax: Tensor) -> Tensor:
        group = group_of(self.amax_reduction_group) if self.with_amax_reduction else None
        return amax if group is None else all_reduce(amax, group, "max")

    def _content(self, x: Tensor, rowwise: bool, columnwise: bool) -> Fp4Data:
        x = plain_input(x, rowwise, columnwise).detach()
        return _fp4_data.quantized(x, self._cast(), (rowwise, columnwise), self._shared_amax)

    def _updates(self, src: Tensor, dst: Any) -> Iterable[tuple[Any, Any]]:
        if not reads_alike(dst._fp4.cast, self._cast()):
            raise ValueError("dst has another transform or kind of scale than this quantizer.")
        return zip(dst._fp4.forms, self._content(src, **dst.get_usages()).forms, strict=True)
