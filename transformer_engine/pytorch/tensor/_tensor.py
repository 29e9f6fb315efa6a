"""A tensor subclass over quantized data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._checks import check_choice, check_tensor
from .._core.operand import Operand
from ._shard import WeightShard
from ._storage import FORMS, QuantizedTensorStorage

if TYPE_CHECKING:
    from ._quantizer import Quantizer

_aten = torch.ops.aten
_DATA: Any = Tensor.data


def _mapped(operand: Operand, function: Callable[[Tensor], Tensor]) -> Operand:
    forms = (getattr(operand, name) for name in FORMS)
    mapped = (None if form is None else function(form) for form in forms)
    return Operand(operand.shape, None, operand.cast, *mapped)


def _is_whole_view(func: Any, x: Any, *layout: Any) -> bool:
    return func is _aten.as_strided.default and layout == (list(x.shape), list(x.stride()), 0)


class StraightThrough(torch.autograd.Function):
    """Gradients pass a cast unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        return cast(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class QuantizedTensor(Tensor):
    """A tensor whose values are kept in FP8. `dtype` is the precision that it computes in.

    PyTorch's functions see the dequantized values, and writes in place are quantized again.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _operand: Operand
    _quantizer: Quantizer | None
    _wrap: Any
    _default_quantizer: Callable[[], Quantizer]

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        fake_dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        device: torch.device | None = None,
        stride: Sequence[int] | None = None,
        storage_offset: int = 0,
    ) -> Any:
        if cls is QuantizedTensor:
            raise TypeError("QuantizedTensor is a base class. Call a quantizer to get one.")
        check_choice("fake_dtype", fake_dtype, (None, dtype))
        options: Any = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        if stride is not None or storage_offset:
            options.update(strides=stride, storage_offset=storage_offset)
        return Tensor._make_wrapper_subclass(cls, shape, **options)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor of `dtype`, or of its own. Gradients pass through."""
        storage: Any = QuantizedTensorStorage
        return StraightThrough.apply(self, lambda t: storage.dequantize(t, dtype=dtype))

    def quantize_(self, tensor: Tensor) -> QuantizedTensor:
        """Replace the values with those of `tensor`, of the same shape."""
        return (self._quantizer or self._default_quantizer()).update_quantized(tensor, self)

    @property
    def data(self) -> Tensor:
        """Assigned values are quantized on their own device. That is how a module moves."""
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Any) -> None:
        from ._edges import quantizer_for  # which needs this class

        if not isinstance(values, type(self)):
            check_tensor("data", values)
            old, quantizer = self._operand, self._quantizer
            if quantizer is None or values.device != self.device:
                cast = old.cast._replace(format=old.cast.format.in_flavour("ocp"))
                quantizer = quantizer_for(cast, values.device)
            forms = old.data is not None, old.data_t is not None
            operand = quantizer._operand_of(values.detach(), *forms)
            values = self._wrap(operand, values.dtype, quantizer)
        _DATA.__set__(self, values)
        self._operand, self._dtype = values._operand, values.dtype
        self._quantizer = values._quantizer

    def __setitem__(self, index: Any, value: Any) -> None:
        values = self.detach().dequantize()
        values[index] = value
        self.copy_(values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (
            type(self),
            self._operand,
            self.dtype,
            self._quantizer,
            self.requires_grad,
        )

    def __deepcopy__(self, memo: Any) -> QuantizedTensor:
        function, arguments = self.__reduce_ex__(None)
        return function(*copy.deepcopy(arguments, memo))

    def __repr__(self) -> str:  # type: ignore[override]
        format = self._operand.cast.format.name
        return f"{type(self).__name__}({format}, {self.detach().dequantize()})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (_aten.detach.default, _aten.alias.default) or _is_whole_view(func, *args):
            return first._wrap(first._operand, first.dtype, first._quantizer)
        if func is _aten.clone.default:
            return first._wrap(_mapped(first._operand, torch.clone), first.dtype, first._quantizer)
        if func is _aten.new_zeros.default and getattr(first, "_is_param", False):
            # This is how FSDP2 makes room for a rank's part of a parameter.
            zeros = func(
                torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs
            )
            return WeightShard(zeros, first._quantizer or first._default_quantizer())

        plain: dict[int, tuple[QuantizedTensor, Tensor]] = {}

        def values_of(tensor: Any) -> Tensor:
            if id(tensor) not in plain:
                plain[id(tensor)] = (tensor, QuantizedTensorStorage.dequantize(tensor))
            return plain[id(tensor)][1]

        plain_args, plain_kwargs = tree_map_only(QuantizedTensor, values_of, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        given = {
            **dict(zip((a.name for a in func._schema.arguments), args, strict=False)),
            **kwargs,
        }
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = given.get(argument.name)
                tree_map_only(QuantizedTensor, lambda t: t.quantize_(values_of(t)), written)
        return result


def _rebuild(kind: Any, operand: Operand, dtype: torch.dtype, quantizer: Any, grad: bool) -> Tensor:
    return kind._wrap(operand, dtype, quantizer).requires_grad_(grad)
