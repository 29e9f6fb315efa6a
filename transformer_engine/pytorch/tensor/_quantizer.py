"""The bases of quantizers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...common._formats import Cast
from .._backend import ops_for
from .._backend.device import Device, resolve_device
from .._checks import FLOATS, check_choice, check_tensor
from .._core.operand import Operand, Request, allocate
from ..constants import DType
from . import _views
from ._operands import forms_of, same_kind
from ._tensor import QuantizedTensor, check_source, straight_through


class Quantizer:
    """Makes quantized tensors. `rowwise` and `columnwise` say which forms they hold. With the
    attribute `internal` it makes storages, which have no autograd.

    A subclass defines `quantize_impl`, and `update_quantized` if its tensors are to be written to.
    """

    internal = False
    optimize_for_gemm = False  # a speed hint, with no effect

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = bool(rowwise), bool(columnwise)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Change which forms later tensors hold."""
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise

    def get_usages(self) -> dict[str, bool]:
        """Whether its tensors hold the "rowwise" and the "columnwise" form."""
        return {"rowwise": self.rowwise_usage, "columnwise": self.columnwise_usage}

    def copy(self) -> Any:
        """One with the same options, which shares its tensors."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        """Quantize a float32, float16 or bfloat16 tensor of any shape."""
        return self.quantize(tensor)

    def quantize(
        self,
        tensor: Tensor,
        *,
        out: QuantizedTensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> QuantizedTensor:
        """Quantize, into `out` if given. The result computes in `dtype`, or in the tensor's."""
        if out is not None:
            check_choice("dtype", dtype, (None, getattr(out, "_dtype", dtype)))
            return self.update_quantized(tensor, out)
        check_choice("dtype", dtype, (None, *FLOATS))
        check_tensor("tensor", tensor)

        def cast(x: Tensor) -> Any:
            result = self.quantize_impl(x)
            return result if dtype is None else _computing_in(result, dtype)

        return cast(tensor.detach()) if self.internal else straight_through(tensor, cast)

    def quantize_impl(self, tensor: Tensor) -> Any:
        """The quantized tensor or storage. `quantize` adds the checks and the gradient."""
        raise NotImplementedError(f"{type(self).__name__} does not define quantize_impl.")

    def update_quantized(self, src: Tensor, dst: Any, *, noop_flag: Tensor | None = None) -> Any:
        """Quantize `src` into the forms that `dst` holds, unless `noop_flag`, one number, is 1."""
        raise NotImplementedError(f"{type(self).__name__} does not define update_quantized.")

    def __repr__(self) -> str:
        shown = (bool, int, float, str, torch.dtype)
        options = (
            f"{k}={v!r}" for k, v in vars(self).items() if isinstance(v, shown) and k[0] != "_"
        )
        return f"{type(self).__name__}({', '.join(options)})"

    def _on(self, device: torch.device) -> Quantizer:
        """Itself, or a copy whose tensors have moved."""
        moved = {
            name: torch.full_like(value, name == "scale", device=device)
            if value.is_meta
            else value.to(device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and value.device != device
        }
        twin = self.copy() if moved else self
        vars(twin).update(moved)
        return twin

    def _quantize_like(self, values: Tensor, like: Any) -> Any:
        """A tensor with the forms that `like` holds."""
        return self(values)


def _computing_in(result: Any, dtype: torch.dtype) -> Any:
    if isinstance(result, QuantizedTensor):
        return result._alias(dtype)
    if isinstance(result, Tensor):
        return result.to(dtype)
    result._dtype = dtype
    return result


class BuiltInQuantizer(Quantizer):
    """The base of this package's quantizers.

    A class may have its own `_as_cast`: the cast, in OCP's formats, if that says all there is about
    the quantizer. A custom recipe then needs no object, and can use the fused kernels.
    """

    _TENSOR: ClassVar[Any]

    def quantize_impl(self, tensor: Tensor) -> Any:
        """The quantized tensor or storage. `quantize` adds the checks and the gradient."""
        kind = self._TENSOR._storage_class() if self.internal else self._TENSOR
        content = self._content(tensor, self.rowwise_usage, self.columnwise_usage)
        return kind._wrap(content, tensor.dtype, self)

    def update_quantized(self, src: Tensor, dst: Any, *, noop_flag: Tensor | None = None) -> Any:
        """Quantize `src` into the forms that `dst` holds, unless `noop_flag`, one number, is 1."""
        whole = dst if getattr(dst, "_whole", None) is None else dst._whole
        if not isinstance(whole, self._TENSOR._storage_class()):
            raise TypeError(f"dst is a {type(whole).__name__}, expected a {self._TENSOR.__name__}.")
        check_source(src, dst)
        src = src.detach() if whole is dst else _views.written(dst, src)
        skip = None if noop_flag is None else noop_flag.reshape(()) == 1
        if skip is not None:
            src = torch.where(skip, 0, src)  # which also leaves a running amax as it is
        for form, values in self._updates(src, whole):
            if form is not None:
                form.copy_(values if skip is None else torch.where(skip, form, values))
        if isinstance(dst, Tensor):
            torch.autograd.graph.increment_version(dst)  # so that a stale backward pass is noticed
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> QuantizedTensor:
        """A tensor of zeros to quantize into."""
        zeros = torch.zeros(tuple(shape), dtype=dtype, device=resolve_device(device))
        alone = copy.deepcopy(self._on(zeros.device))  # so that no amax changes, here or on a rank
        alone.with_amax_reduction = alone.internal = False  # type: ignore[attr-defined]
        tensor: Any = alone(zeros)
        tensor = tensor.pin_memory() if pin_memory else tensor
        content = getattr(tensor, tensor._CONTENT)
        kind = tensor._storage_class() if self.internal else self._TENSOR
        result = kind._wrap(content, tensor.dtype, self._on(zeros.device))
        return result.requires_grad_() if requires_grad else result

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be saved, so neither is the reduction over one."""
        if getattr(self, "amax_reduction_group", None) is None:
            return vars(self)
        return {**vars(self), "with_amax_reduction": False, "amax_reduction_group": None}

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        twin = self.copy()
        own = {name: value for name, value in vars(self).items() if name != "amax_reduction_group"}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin

    def _quantize_like(self, values: Tensor, like: Any) -> Any:
        whole = like if like._whole is None else like._whole
        return self._TENSOR._wrap(self._content(values, **whole.get_usages()), values.dtype, self)

    def _content(self, x: Tensor, rowwise: bool, columnwise: bool) -> Any:
        """What a storage holds."""
        raise NotImplementedError

    def _updates(self, src: Tensor, dst: Any) -> Iterable[tuple[Any, Any]]:
        """Each tensor of `dst`, with what it is to hold."""
        raise NotImplementedError


def plain_input(x: Tensor, rowwise: bool, columnwise: bool) -> Tensor:
    if not (rowwise or columnwise):
        raise ValueError("rowwise and columnwise are both False, which leaves no data.")
    if isinstance(x, QuantizedTensor):
        return x._dequantized(False, x.dtype)
    return x.clone() if x.is_neg() or x._is_zerotensor() else x  # whose memory is not their values


class Fp8Quantizer(BuiltInQuantizer):
    """One whose tensors hold an `Operand`."""

    dtype: DType

    def _cast(self, device: torch.device) -> Cast:
        raise NotImplementedError

    def _ocp_cast(self) -> Cast:
        cast = self._cast(torch.device("cpu"))
        return cast._replace(format=cast.format.in_flavour("ocp"))

    def _scaling_tensors(self, x: Tensor, cast: Cast) -> tuple[Cast, Tensor | None, Tensor | None]:
        """The cast to run, with its scale and amax."""
        return cast, None, None

    def _content(self, x: Tensor, rowwise: bool, columnwise: bool, cast: Any = None) -> Operand:
        x = plain_input(x, rowwise, columnwise)
        matrix = x.contiguous() if x.ndim else x.view(1)
        cast, scale, amax = self._scaling_tensors(matrix, cast or self._cast(x.device))
        request = Request(cast, False, rowwise, columnwise)
        operand, sink = allocate(matrix, matrix.shape, request, scale, amax)
        ops_for(matrix).quantize(matrix, *sink)
        operand.shape = tuple(x.shape)
        return operand

    def _updates(self, src: Tensor, dst: Any) -> Iterable[tuple[Any, Any]]:
        old, cast = dst._operand, self._cast(src.device)
        if not same_kind(old.cast, cast):
            raise ValueError("dst has another FP8 format or block shape than this quantizer.")
        cast = cast._replace(format=old.cast.format)  # a tensor from another card keeps its flavour
        new = self._content(src, old.data is not None, old.data_t is not None, cast)
        return zip(forms_of(old), forms_of(new), strict=True)
