"""A float32 tensor inside a pickle, as PyTorch lays it out. Reading runs nothing."""

from __future__ import annotations

import io
import math
import pickle
import struct
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .archive import Archive
from .inert_pickle import Call, Name, Outside, opcodes

_TENSOR = "torch._utils._rebuild_tensor_v2"
# Megatron puts the second in the place of the first.
_STORAGES = ("torch.storage._load_from_bytes", "megatron.core.safe_globals.safe_load_from_bytes")
_FLOATS = "torch.FloatStorage"
TENSOR_NAMES = (_TENSOR, *_STORAGES, _FLOATS, "collections.OrderedDict")


class _Reduced:
    """Pickles as a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _StoragePickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return ("storage", torch.FloatStorage, "0", "cpu", value.numel(), None)
        return None


def pickled_tensor(tensor: Tensor) -> _Reduced:
    """As PyTorch pickles it, less the memory address, so that equal states have equal bytes."""
    tensor, stream = tensor.cpu(), io.BytesIO()
    header: Any = (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {})
    for part in (*header, tensor, ["0"]):
        _StoragePickler(stream, protocol=2).dump(part)
    stream.write(struct.pack(f"<q{tensor.numel()}f", tensor.numel(), *tensor.flatten().tolist()))
    storage = _Reduced(torch.storage._load_from_bytes, stream.getvalue())
    layout: Any = (0, tuple(tensor.shape), tensor.stride(), False, OrderedDict())
    return _Reduced(torch._utils._rebuild_tensor_v2, storage, *layout)


def checked(key: str, value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"its {key} is of type {type(value).__name__}, expected {expected}")
    return value


def _arguments(key: str, call: Any, *names: str) -> tuple[Any, ...]:
    if not isinstance(call, Call) or call.name not in names:
        raise ValueError(f"its {key} is no tensor")
    return call.arguments


def _read_storage(key: str, storage: Any, archive: Archive | None) -> Tensor:
    if archive is not None and isinstance(storage, Outside):
        _, kind, file, _, count = checked(key, storage.id, tuple)
        is_float, raw = kind == Name(_FLOATS), archive.read(f"data/{checked(key, file, str)}")
    else:
        stream = io.BytesIO(checked(key, _arguments(key, storage, *_STORAGES)[0], bytes))
        words = [word for _ in range(5) for _, word in opcodes(stream) if isinstance(word, str)]
        (count,) = struct.unpack("<q", stream.read(8))
        is_float, raw = "torch FloatStorage" in words, stream.read()
    if not is_float or len(raw) != 4 * checked(key, count, int) or count == 0:
        raise ValueError(f"its {key} is cut short or is not float32")
    return torch.frombuffer(bytearray(raw), dtype=torch.float32)


def read_tensor(key: str, call: Any, archive: Archive | None) -> Tensor:
    storage, offset, shape, strides = _arguments(key, call, _TENSOR)[:4]
    values = _read_storage(key, storage, archive)
    numbers = (offset, *checked(key, shape, tuple), *checked(key, strides, tuple))
    if len(numbers) > 5 or not all(type(n) is int and 0 <= n <= len(values) for n in numbers):
        raise ValueError(f"its {key} has a layout that its storage cannot hold")
    if math.prod(shape) > len(values):
        raise ValueError(f"its {key} is larger than its storage")
    return values.as_strided(shape, strides, offset).clone(memory_format=torch.contiguous_format)
