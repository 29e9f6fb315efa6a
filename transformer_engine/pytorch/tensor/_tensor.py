"""A tensor subclass over quantized data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._backend.device import resolve_device
from .._checks import FLOATS, check_choice, check_tensor
from .._core.operand import Operand
from . import _operands, _views
from ._dispatch import dispatch
from ._storage import BuiltInStorage, Change, Quantized, State, tensors_in

if TYPE_CHECKING:
    from ._quantizer import Quantizer

_DATA: Any = Tensor.data


class _StraightThrough(torch.autograd.Function):
    """Gradients pass a cast unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        return cast(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(x: Tensor, cast: Callable[[Any], Tensor]) -> Any:
    """The compiler takes a quantized tensor for a plain object, and would drop its gradient."""
    apply = _StraightThrough.apply
    return (torch.compiler.disable(apply) if torch.compiler.is_compiling() else apply)(x, cast)


class _OperandOfView:
    """A whole FP8 tensor has `_operand` as an attribute, which hides this. A view's is worked out
    when it is read, so it is never stale. It is None for any other quantized tensor."""

    def __get__(self, tensor: Any, kind: Any = None) -> Operand | None:
        whole = None if tensor is None else tensor._whole
        if whole is None or not whole._shares(tensor):
            return None
        return _operands.part_of(whole._operand, tensor)


class QuantizedTensor(Tensor, Quantized):
    """A tensor whose values are kept quantized. `dtype` is the precision that it computes in.

    PyTorch's functions see the dequantized values. Writes in place are quantized again, also those
    through a view. A subclass defines `dequantize`, and `quantize_` if it is to be written to.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _operand: Any = _OperandOfView()
    _whole: Any = None  # of a view
    _quantizer: Quantizer | None = None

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
        options: Any = {"dtype": dtype, "device": resolve_device(device)}
        if stride is not None or storage_offset:
            options.update(strides=stride, storage_offset=storage_offset)
        self: Any = Tensor._make_wrapper_subclass(cls, tuple(shape), **options)
        self._dtype = dtype
        return self.requires_grad_(requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {})

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: Any = None) -> Tensor | None:
        """A compiled backward pass was traced with plain gradients."""
        return self._dequantized(False, self.dtype) if kind is Tensor else None

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor of `dtype`, or of its own. Gradients pass through."""
        check_choice("dtype", dtype, (None, *FLOATS))
        return straight_through(self, lambda t: t._decode(False, dtype or t.dtype))

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> QuantizedTensor:
        """Replace the values with those of `tensor`, of the same shape, unless `noop_flag` is 1."""
        if self._whole is None or isinstance(self._whole, BuiltInStorage):
            return super().quantize_(tensor, noop_flag=noop_flag)
        check_source(tensor, self)
        options = {} if noop_flag is None else {"noop_flag": noop_flag}
        self._whole.quantize_(_views.written(self, tensor).to(self.dtype), **options)
        torch.autograd.graph.increment_version(self)
        return self

    @classmethod
    def make_like(
        cls,
        tensor: QuantizedTensor,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """A tensor over the same data, with no history, and perhaps another shape or dtype."""
        check_choice("dtype", dtype, (None, *FLOATS))
        if shape is not None:
            tensor = tensor._view(_views.stand_in(tensor).view(tuple(shape)))
        return tensor._alias(dtype).requires_grad_(requires_grad)

    @property
    def data(self) -> Tensor:
        """Assigned values are quantized on their own device, unless they are of this class."""
        return _DATA.__get__(self)

    @data.setter
    def data(self, values: Any) -> None:
        if not isinstance(values, type(self)):
            check_tensor("data", values)
            quantizer = self._get_quantizer()._on(values.device)
            values = quantizer._quantize_like(values.detach(), self)
            if not isinstance(values, type(self)):
                raise RuntimeError("The data of this view cannot be replaced. Use copy_ instead.")
        old, new = self._own_state(), values._own_state()
        _DATA.__set__(self, values)
        for name in old.keys() & {"_whole", "_operand"}:
            delattr(self, name)
        vars(self).update(new)

    def data_ptr(self) -> int:
        """0, since no memory holds its values."""
        return 0

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(f"A {type(self).__name__} has no memory to share. Dequantize it first.")

    def tolist(self) -> Any:
        """The values, as nested lists."""
        return self._dequantized(False, self.dtype).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The values, as an array that is read-only because it is a copy."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> QuantizedTensor:
        """Move the data and the scales to shared memory."""
        for tensor in self._memory():
            tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        """Whether the data and the scales are in shared memory."""
        return all(tensor.is_shared() for tensor in self._memory())

    def __format__(self, spec: str) -> str:
        return (
            format(self.detach().item(), spec)
            if spec and self.ndim == 0
            else format(str(self), spec)
        )

    def __repr__(self) -> str:  # type: ignore[override]
        name, text = type(self).__name__, repr(self._dequantized(False, self.dtype))
        values = text[len("tensor(") : -1].replace("\n" + " " * 6, "\n" + " " * len(name))
        shared = self._whole is None or self._operand is not None
        notes = self._notes() if shared else [f"of={type(self._whole).__name__}"]
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        return f"{name}({', '.join([values, *notes])})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._whole is not None:  # which is saved alone, without what it looks into
            alone = self.detach().clone().requires_grad_(self.requires_grad)
            vars(alone).update(self._attributes())
            return alone.__reduce_ex__(protocol)
        layout = (tuple(self.shape), self.dtype, self.requires_grad)
        return _restore, (type(self), *layout, self._packed_state(), self._attributes())

    def __deepcopy__(self, memo: Any) -> Tensor:
        if self._whole is not None:
            twin = self.detach().clone().requires_grad_(self.requires_grad)
        else:
            layout = (self.shape, self.dtype, self.requires_grad)
            twin = _restore(type(self), *layout, copy.deepcopy(self._packed_state(), memo), {})
        memo[id(self)] = twin
        if getattr(self, "_is_param", False):  # PyTorch copies no more of a parameter either
            twin._is_param = True
        else:
            vars(twin).update(copy.deepcopy(self._attributes(), memo))
            twin.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return twin

    def _dequantized(self, columnwise: bool, dtype: torch.dtype) -> Tensor:
        if self._whole is None:
            return super()._dequantized(columnwise, dtype)
        return self._decode(columnwise, dtype)

    def _decode(self, columnwise: bool, dtype: torch.dtype | None) -> Tensor:
        whole = self._whole
        if whole is None or (
            isinstance(self, type(whole)) and not columnwise and whole._shares(self)
        ):
            return super()._decode(columnwise, dtype)
        return _views.read(self, columnwise, dtype or self.dtype)

    def _default_quantizer(self) -> Quantizer:
        if self._whole is None:
            return super()._default_quantizer()
        return self._whole._default_quantizer()

    def _own_state(self) -> State:
        if self._whole is None:
            return self._state()
        return {"_whole": self._whole, "_dtype": self.dtype, "_quantizer": self._quantizer}

    def _attributes(self) -> State:
        """What others have set on it, less functions, which cannot be pickled."""
        own = self._own_state()
        return {k: v for k, v in vars(self).items() if k not in own and not callable(v)}

    def _memory(self) -> list[Tensor]:
        return (self if self._whole is None else self._whole)._tensors()

    def _over(self, kind: Any, layout: Tensor, state: State, dtype: torch.dtype) -> Any:
        with torch.inference_mode(self.is_inference()):  # as the view of a plain tensor would be
            place: Any = {"dtype": dtype, "device": self.device}
            tensor = Tensor._make_wrapper_subclass(kind, *_views.layout_of(layout), **place)
        if layout.storage_offset():  # a kernel would take null plus the offset for an address
            torch._C._set_throw_on_mutable_data_ptr(tensor)
        vars(tensor).update(state, _dtype=dtype)
        return tensor

    def _alias(self, dtype: torch.dtype | None = None) -> Any:
        return self._over(type(self), self, self._own_state(), dtype or self.dtype)

    def _view(self, layout: Tensor) -> Any:
        whole: Any = self if self._whole is None else self._whole
        if _views.extent(layout) > _views.extent(whole):
            raise RuntimeError(f"The view reaches past the {whole.numel()} values of its tensor.")
        if issubclass(type(whole), BuiltInStorage):
            if _views.layout_of(layout) == _views.layout_of(whole):
                return whole._alias(self.dtype)
            # An alias has no history to keep alive, and stays when `data` is assigned to.
            whole = self._alias() if whole is self else whole
        kind = type(whole) if whole._shares(layout) else QuantizedView
        state = {"_whole": whole, "_quantizer": whole._quantizer}
        return self._over(kind, layout, state, self.dtype)

    def _copied(self, change: Change) -> Any:
        state = self._changed_state(change)
        device = change(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        tensor = _assembled(type(self), self.shape, self.dtype, device, state)
        if tensor._quantizer is not None:
            tensor._quantizer = tensor._quantizer._on(tensor.device)
        return tensor


class QuantizedView(QuantizedTensor):
    """A view that cuts across what shares a scale, and so has no data of its own. It reads and
    writes the tensor that it looks into, and a copy of it is a plain tensor."""


def check_source(src: Any, dst: Any) -> None:
    check_tensor("src", src)
    if (src.shape, src.device) != (dst.shape, dst.device):
        raise ValueError(
            f"src is {list(src.shape)} on {src.device}, "
            f"but dst is {list(dst.shape)} on {dst.device}."
        )


def _assembled(kind: Any, shape: Any, dtype: torch.dtype, device: Any, state: State) -> Any:
    tensor = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)
    vars(tensor).update(state)
    return tensor


def _restore(
    kind: Any, shape: Any, dtype: torch.dtype, requires_grad: bool, packed: State, attributes: State
) -> Tensor:
    """Pickles name this function."""
    if not issubclass(kind, QuantizedTensor):
        raise TypeError(f"A pickled tensor is a {kind.__name__}, expected a quantized tensor.")
    state = {**attributes, **kind._unpacked_state(packed, shape)}
    device = next((tensor.device for tensor in tensors_in(packed)), None)  # after map_location
    return _assembled(kind, shape, dtype, device, state).requires_grad_(requires_grad)


def _rebuild(kind: Any, operand: Operand, dtype: torch.dtype, quantizer: Any, grad: bool) -> Tensor:
    """Older pickles name this one."""
    content = Operand(operand.shape, None, operand.cast, *_operands.forms_of(operand))
    return kind._wrap(content, dtype, quantizer).requires_grad_(grad)
