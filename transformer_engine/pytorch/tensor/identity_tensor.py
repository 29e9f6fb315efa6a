"""No quantization, in the form of a quantizer: for an operand that a custom recipe leaves alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import PLAIN, Cast
from .._checks import FLOATS, check_choice, check_tensor
from ._quantizer import BuiltInQuantizer, Quantizer, plain_input
from ._storage import BuiltInStorage, QuantizedTensorStorage, State
from ._tensor import QuantizedTensor


def _checked(hp_data: Any, shape: Sequence[int] | None) -> Tensor:
    check_tensor("hp_data", hp_data)
    if shape is not None and tuple(shape) != hp_data.shape:
        raise ValueError(f"hp_data has shape {list(hp_data.shape)}, expected {list(shape)}.")
    return hp_data.detach()


class IdentityTensorStorage(BuiltInStorage):
    """`hp_data`, a float32, float16 or bfloat16 tensor of any shape, which serves as both forms."""

    _CONTENT = "_hp_data"
    _hp_data: Any

    def __new__(
        cls,
        *args: Any,
        hp_data: Tensor,
        fake_dtype: torch.dtype | None = None,
        quantizer: Quantizer | None = None,
        **kwargs: Any,
    ) -> Any:
        check_tensor("hp_data", hp_data)
        if len(args) < 2 and "dtype" not in kwargs:
            fake_dtype = fake_dtype or hp_data.dtype
        options = {**kwargs, "fake_dtype": fake_dtype}
        return cls._construct(args, options, quantizer, lambda shape: _checked(hp_data, shape))

    def get_usages(self) -> dict[str, bool]:
        """Both forms are held."""
        return {"rowwise": True, "columnwise": True}

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """One tensor is both forms, so there is nothing to make or to drop."""
        if (rowwise_usage, columnwise_usage) == (False, False):
            raise ValueError("rowwise_usage and columnwise_usage would leave no data.")

    def prepare_for_saving(self) -> tuple[list[Tensor | None], QuantizedTensorStorage]:
        """Its tensor, for `save_for_backward`, and an empty shell to restore it into."""
        return [self._hp_data], self._storage_class()._wrap(None, self._dtype, self._quantizer)

    def restore_from_saved(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Take its tensor back from the front of `tensors`, and return the rest."""
        self._hp_data, *rest = tensors
        return rest

    def _decode(self, columnwise: bool, dtype: torch.dtype | None) -> Tensor:
        return self._hp_data.detach().to(dtype or self._dtype)

    def _default_quantizer(self) -> Quantizer:
        return IdentityQuantizer()

    @classmethod
    def _unpacked_state(cls, packed: State, shape: Sequence[int] | None) -> State:
        return {**packed, "_hp_data": _checked(packed["_hp_data"], shape)}


class IdentityTensor(QuantizedTensor, IdentityTensorStorage):
    """A `QuantizedTensor` over an `IdentityTensorStorage`."""

    __new__ = IdentityTensorStorage.__new__  # type: ignore[assignment]


class IdentityQuantizer(BuiltInQuantizer):
    """Keeps a tensor as it is, in the same memory, or casts it to `dtype`."""

    _TENSOR = IdentityTensor

    def __init__(
        self, *, dtype: torch.dtype | None = None, rowwise: bool = True, columnwise: bool = True
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        check_choice("dtype", dtype, (None, *FLOATS))
        self.dtype = dtype

    def quantize_impl(self, tensor: Tensor) -> Any:
        """The tensor or storage. `quantize` adds the checks and the gradient."""
        return super().quantize_impl(self._content(tensor, True, True))

    def _as_cast(self) -> Cast | None:
        return PLAIN if self.dtype is None else None

    def _content(self, x: Tensor, rowwise: bool, columnwise: bool) -> Tensor:
        return plain_input(x, rowwise, columnwise).detach().to(self.dtype or x.dtype)

    def _updates(self, src: Tensor, dst: Any) -> Iterable[tuple[Any, Any]]:
        return [(dst._hp_data, self._content(src, True, True))]
