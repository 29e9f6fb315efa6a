"""The bases of quantized data, with or without autograd."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._checks import FLOATS, check_choice

if TYPE_CHECKING:
    from ._quantizer import Quantizer

State = dict[str, Any]
Change = Callable[[Tensor], Tensor]


class Quantized:
    """What tensors and storages share. It comes last among the bases of both, in whichever order
    a user's class names them, and has no property that would stop that class from assigning."""

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values, as `dtype` or as the dtype that they were quantized from."""
        check_choice("dtype", dtype, (None, *FLOATS))
        return self._decode(False, dtype)

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> Any:
        """Replace the values with those of `tensor`, of the same shape, unless `noop_flag` is 1."""
        self._get_quantizer().update_quantized(tensor, self, noop_flag=noop_flag)
        return self

    def _dequantized(self, columnwise: bool, dtype: torch.dtype) -> Tensor:
        """The values of that form, or of the only one, in the original shape. No gradient."""
        with torch.no_grad():
            return self.dequantize(dtype=dtype).detach().to(dtype)

    def _decode(self, columnwise: bool, dtype: torch.dtype | None) -> Tensor:
        raise self._lacks("dequantize")

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}.")

    def _get_quantizer(self) -> Quantizer:
        return getattr(self, "_quantizer", None) or self._default_quantizer()

    def _default_quantizer(self) -> Quantizer:
        raise self._lacks("quantize_, and has no _quantizer to write with")

    def _state(self) -> State:
        """The attributes that an alias shares."""
        return {name: value for name, value in vars(self).items() if name != "_is_param"}

    def _changed_state(self, change: Change) -> State:
        """Those of a copy, whose tensors went through `change`."""
        return tree_map_only(Tensor, change, self._state())

    def _packed_state(self) -> State:
        """Those of a pickle, in types that `torch.load` takes with `weights_only`."""
        return self._state()

    @classmethod
    def _unpacked_state(cls, packed: State, shape: Sequence[int] | None) -> State:
        return packed

    def _tensors(self) -> list[Tensor]:
        return tensors_in(self._packed_state())

    def _shares(self, view: Tensor) -> bool:
        """Whether a view with that layout is valid data of this class."""
        return False

    def _takes_bytes(self, source: Any) -> bool:
        """Copy `source` with no second rounding, if it is of a kind that allows that."""
        return False

    def _arrive(self) -> None:
        """Called on a new copy that was made for a device."""

    def _as_shard(self, zeros: Tensor) -> Tensor:
        """What FSDP2 keeps a rank's part of this parameter in."""
        return zeros

    def _notes(self) -> list[str]:
        """For `repr`."""
        return []


def tensors_in(state: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]


class QuantizedTensorStorage(Quantized):
    """Quantized data with its scales, and no autograd: by rows for a GEMM over the last dimension,
    by columns for one over the others, or both. A subclass defines `dequantize`, and what it needs
    of the other methods."""

    _quantizer: Quantizer | None
    _dtype: torch.dtype

    def get_usages(self) -> dict[str, bool]:
        """Whether it holds the "rowwise" and the "columnwise" form."""
        raise self._lacks("get_usages")

    def update_usage(
        self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None
    ) -> None:
        """Drop a form (False), or make it from the other (True), which needs a per-tensor scale."""
        raise self._lacks("update_usage")

    def prepare_for_saving(self) -> tuple[list[Tensor | None], QuantizedTensorStorage]:
        """Its tensors, for `save_for_backward`, and an empty shell to restore them into."""
        raise self._lacks("prepare_for_saving")

    def restore_from_saved(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Take its tensors back from the front of `tensors`, and return the rest."""
        raise self._lacks("restore_from_saved")


class BuiltInStorage(QuantizedTensorStorage):
    """The base of this package's storages. One attribute, named by `_CONTENT`, holds the data."""

    _CONTENT: ClassVar[str]

    @classmethod
    def _wrap(cls, content: Any, dtype: torch.dtype, quantizer: Quantizer | None) -> Any:
        """A storage or a tensor over `content`. Older pickles of storages call this."""
        self: Any
        if issubclass(cls, Tensor):
            device = cls._device_of(content)
            self = Tensor._make_wrapper_subclass(cls, content.shape, dtype=dtype, device=device)
        else:
            self = object.__new__(cls)
        setattr(self, cls._CONTENT, content)
        self._dtype, self._quantizer = dtype, quantizer
        return self

    @classmethod
    def _construct(
        cls,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        quantizer: Quantizer | None,
        make_content: Callable[[Any], Any],
    ) -> Any:
        """The public constructors, whose loose arguments are a tensor's `shape` and `dtype`."""
        options = {**dict(zip(("shape", "dtype"), arguments, strict=False)), **options}
        fake_dtype = options.pop("fake_dtype", None)
        dtype = options.pop("dtype", None) or fake_dtype or torch.float32
        check_choice("dtype", dtype, FLOATS if fake_dtype is None else (fake_dtype,))
        self = cls._wrap(make_content(options.pop("shape", None)), dtype, quantizer)
        if isinstance(self, Tensor):
            self.requires_grad_(options.pop("requires_grad", False))
            device = torch.empty(0, device=options.pop("device", None) or self.device).device
            check_choice("device", device, (self.device,))
        if options or len(arguments) > 2:
            raise TypeError(f"{cls.__name__} has no argument {[*options, *arguments[2:]][0]!r}.")
        return self

    @classmethod
    def _storage_class(cls) -> Any:
        storages = (c for c in cls.__mro__ if issubclass(c, BuiltInStorage))
        return next(c for c in storages if not issubclass(c, Tensor))

    @staticmethod
    def _device_of(content: Any) -> torch.device:
        return content.device

    @property
    def shape(self) -> torch.Size:
        """That of the values."""
        return torch.Size(getattr(self, self._CONTENT).shape)

    @property
    def device(self) -> torch.device:
        """Where the data is."""
        return self._device_of(getattr(self, self._CONTENT))

    def size(self, dim: Any = None) -> Any:
        """As a tensor's."""
        return self.shape if dim is None else self.shape[dim]

    def _dequantized(self, columnwise: bool, dtype: torch.dtype) -> Tensor:
        return self._decode(columnwise, dtype)

    def _state(self) -> State:
        return {name: getattr(self, name) for name in (self._CONTENT, "_dtype", "_quantizer")}

    def _copy_forms(self, source: Any, mine: Sequence[Any], theirs: Sequence[Any]) -> None:
        pairs = [(form, new) for form, new in zip(mine, theirs, strict=True) if form is not None]
        if any(new is None for _, new in pairs):  # only the missing form stays as this leaves it
            self.quantize_(source._dequantized(False, torch.float32).to(self.device))
        for form, new in pairs:
            if new is not None:
                form.copy_(new)

    def _forms_note(self) -> str:
        return "forms=" + "+".join(form for form, held in self.get_usages().items() if held)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore_storage, (type(self), self._packed_state())

    def __deepcopy__(self, memo: Any) -> Any:
        return _restore_storage(type(self), copy.deepcopy(self._packed_state(), memo))

    def __repr__(self) -> str:
        notes = [f"shape={list(self.shape)}", f"dtype={self._dtype}", *self._notes()]
        return f"{type(self).__name__}({', '.join(notes)})"


def _restore_storage(kind: Any, packed: State) -> Any:
    """Pickles name this function."""
    if not issubclass(kind, BuiltInStorage) or issubclass(kind, Tensor):
        raise TypeError(f"A pickled storage is a {kind.__name__}, expected a quantized storage.")
    self = object.__new__(kind)
    vars(self).update(kind._unpacked_state(packed, None))
    return self


def wanted_forms(
    storage: QuantizedTensorStorage, rowwise: bool | None, columnwise: bool | None, transposes: bool
) -> list[bool]:
    """Which of the two a storage is to hold after `update_usage`."""
    held = list(storage.get_usages().values())
    wanted = [now if new is None else bool(new) for now, new in zip(held, (rowwise, columnwise))]
    if not any(wanted):
        raise ValueError("rowwise_usage and columnwise_usage would leave no data.")
    if not transposes and any(new > now for new, now in zip(wanted, held, strict=True)):
        raise RuntimeError("Block-scaled data cannot be transposed. Quantize it again.")
    return wanted


def replacement(old: Tensor | None, new: Any) -> Tensor:
    """Other memory for row-wise data, in its shape."""
    if old is None:
        raise RuntimeError("Only row-wise data that a whole tensor holds can be replaced.")
    if isinstance(new, Tensor) and (not new.is_contiguous() or new.device != old.device):
        raise ValueError(f"The new row-wise data must be contiguous, and on {old.device}.")
    return checked_form("The new row-wise data", new, torch.uint8, old.shape)


def checked_form(name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """A user's tensor, as dense data of that shape."""
    wanted = (dtype, torch.Size(shape).numel())
    if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.numel()) != wanted:
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else tensor
        raise ValueError(f"{name} is {found}, expected {dtype} {list(shape)}.")
    return tensor.contiguous().view(shape)
