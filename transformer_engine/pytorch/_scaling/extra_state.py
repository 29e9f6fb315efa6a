"""A module's `_extra_state`: delayed scaling's state, as a pickle in a uint8 tensor.

The layout is that of NVIDIA's engine, because Megatron opens it. Reading runs no code that the
pickle names: each allowed name maps to an inert stand-in of ours, and any other is refused.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import struct
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp8
from ...common._policy import History
from .._core.dense import BACKWARD_SLOTS, FORWARD_SLOTS
from .state import Scales, ScalingState

FORMAT_VERSION = 1  # NVIDIA's states carry no version, and read as this one
_MOST_BYTES = 64 << 20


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


def _pickled_tensor(tensor: Tensor) -> _Reduced:
    """As PyTorch pickles it, less the memory address, so that equal states have equal bytes."""
    tensor, stream = tensor.cpu(), io.BytesIO()
    header: Any = (torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {})
    for part in (*header, tensor, ["0"]):
        _StoragePickler(stream, protocol=2).dump(part)
    stream.write(struct.pack(f"<q{tensor.numel()}f", tensor.numel(), *tensor.flatten().tolist()))
    storage = _Reduced(torch.storage._load_from_bytes, stream.getvalue())
    layout: Any = (0, tuple(tensor.shape), tensor.stride(), False, OrderedDict())
    return _Reduced(torch._utils._rebuild_tensor_v2, storage, *layout)


class _Blob(Tensor):
    """A plain tensor to all but `torch.distributed.checkpoint`, which saves it as an object. As a
    tensor it would load only into one of the same size, and a new module's is empty."""

    def __create_write_items__(self, name: str, _itself: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def write(state: ScalingState | None) -> Tensor:
    return (
        empty() if state is None or state.device.type == "meta" else _pickled(state)
    ).as_subclass(_Blob)


def _pickled(state: ScalingState) -> Tensor:
    algorithm = state.history.amax_algorithm
    without_functions = replace(
        state.recipe,
        amax_compute_algo="max" if callable(algorithm) else algorithm,
        scaling_factor_compute_algo=None,
    )
    variables: dict[str, Any] = {
        "fp8_checkpoint": True,
        "num_gemms": len(state.forward.scale) // FORWARD_SLOTS,
        "format_version": FORMAT_VERSION,
        "fp8_flavour": "fnuz" if state.forward._format >= Fp8.E4M3_FNUZ else "ocp",
    }
    content: dict[str, Any] = {"recipe": without_functions, "extra_fp8_variables": variables}
    for side, scales in (("fwd", state.forward), ("bwd", state.backward)):
        content[f"scale_{side}"] = _pickled_tensor(scales.scale)
        content[f"amax_history_{side}"] = _pickled_tensor(scales.amax_history)
        variables[f"fp8_max_{side}"] = scales._max
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=4)
    pickler.fast = True  # no memo, which would make the bytes depend on which strings are shared
    pickler.dump(content)
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8).clone()


def empty() -> Tensor:
    return torch.zeros(0, dtype=torch.uint8, device="cpu")


class _Inert:
    """Stands in for a recipe and its parts."""

    fields: Any = None
    arguments: tuple[object, ...] = ()

    def __new__(cls, *arguments: object) -> _Inert:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, fields: object) -> None:
        self.fields = fields


def _read_storage(raw: bytes) -> Tensor:
    stream = io.BytesIO(raw)
    words = [str(word) for _ in range(5) for _, word, _ in pickletools.genops(stream)]
    (count,), values = struct.unpack("<q", stream.read(8)), stream.read()
    if "torch FloatStorage" not in words or len(values) != 4 * count:
        raise ValueError("a tensor is cut short or is not float32")
    return torch.frombuffer(bytearray(values), dtype=torch.float32)


def _read_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_rest: object) -> Tensor:
    view = storage.as_strided(shape, strides, offset)
    if view.numel() > storage.numel():
        raise ValueError("a tensor is larger than its storage")
    return view


_RECIPE_PARTS = (
    *("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling"),
    *("NVFP4BlockScaling", "Format", "_FormatHelper", "MMParams", "QParams"),
)
_STAND_INS: dict[tuple[str, str], Any] = {
    **{("transformer_engine.common.recipe", name): _Inert for name in _RECIPE_PARTS},
    ("megatron.core.extensions.transformer_engine", "TEDelayedScaling"): _Inert,
    ("builtins", "getattr"): _Inert,  # how some Pythons pickle an enum member
    ("collections", "OrderedDict"): _Inert,
    ("torch._utils", "_rebuild_tensor_v2"): _read_tensor,
    ("torch.storage", "_load_from_bytes"): _read_storage,
    ("megatron.core.safe_globals", "safe_load_from_bytes"): _read_storage,  # it replaces that one
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module, name))
        if stand_in is None:
            raise ValueError(f"it names {module}.{name}, which is not allowed")
        if stand_in is _Inert:  # a pickle can set attributes on what it gets, so it gets a copy
            return type(name, (_Inert,), {})
        return lambda *arguments: stand_in(*arguments)


def _unpickle(raw: bytes) -> Any:
    for opcode, argument, _ in pickletools.genops(raw):  # also finds lengths that overrun
        if opcode.name.endswith("PUT") and argument > len(raw):  # type: ignore[operator]
            raise ValueError("a memo index is out of range")
    return _Unpickler(io.BytesIO(raw)).load()


def _read_scales(content: Any, side: str, slots: int, flavour: str) -> Scales:
    scale, history = content[f"scale_{side}"], content[f"amax_history_{side}"]
    if scale.shape != (slots,) or history.shape[1:] != (slots,) or len(history) == 0:
        raise ValueError(f"its scale_{side} has shape {list(scale.shape)}, expected [{slots}]")
    if not (scale.isfinite() & (scale > 0)).all() or (history < 0).any():
        raise ValueError(f"its scale_{side} or amax_history_{side} holds an impossible value")
    default = Fp8.E4M3 if side == "fwd" else Fp8.E5M2
    largest = content["extra_fp8_variables"].get(f"fp8_max_{side}", default.max)
    format = Fp8.E5M2 if largest == Fp8.E5M2.max else Fp8.E4M3
    dense = torch.contiguous_format
    return Scales(
        scale.clone(memory_format=dense),
        history.clone(memory_format=dense).abs_(),
        format.in_flavour(flavour),
    )


def _in_module_layout(content: Any) -> Any:
    """NVIDIA's linear operation saves each direction apart, without its last slot, and leaves the
    formats to its recipe."""
    merged = {**content["forward"], **content["backward"]}
    for key in [key for key in merged if key.startswith(("scale_", "amax_"))]:
        merged[key] = torch.nn.functional.pad(merged[key], (0, 1), value=key.startswith("scale_"))
    # An enum member is pickled by its name, or by its value, which has the two maxima.
    format = merged["recipe"].fields["fp8_format"].arguments[-1]
    e4m3 = format == "E4M3" if isinstance(format, str) else format.arguments[1] == Fp8.E4M3.max
    return {**merged, "extra_fp8_variables": {"fp8_max_bwd": Fp8.E4M3.max} if e4m3 else {}}


def _parse(raw: bytes, gemms: int) -> ScalingState | None:
    content = _unpickle(raw)
    if content is None:  # older releases of NVIDIA's engine save this for no state
        return None
    if "forward" in content:
        content = _in_module_layout(content)
    variables = content["extra_fp8_variables"]
    version = variables.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}; upgrade transformer_engine to read it")
    if not any(key.startswith(("scale_", "amax_")) for key in content):  # a stateless recipe
        return None
    flavour = variables.get("fp8_flavour", "ocp")
    forward = _read_scales(content, "fwd", FORWARD_SLOTS * gemms, flavour)
    backward = _read_scales(content, "bwd", BACKWARD_SLOTS * gemms, flavour)
    recipe = getattr(content.get("recipe"), "fields", None) or {}
    algorithm = "most_recent" if recipe.get("amax_compute_algo") == "most_recent" else "max"
    margin, reduce = recipe.get("margin", 0), bool(recipe.get("reduce_amax", True))
    history = History(len(forward.amax_history), margin, algorithm, None, reduce)
    state = ScalingState(forward, backward, history)
    state.recipe.__post_init__()  # refuses a margin that is no number
    return state


def read(saved: object, gemms: int, name: str) -> ScalingState | None:
    """The state, on the CPU; None if there is none."""
    if saved is None:
        return None
    if not isinstance(saved, Tensor) or (saved.dtype != torch.uint8 and saved.numel()):
        found = saved.dtype if isinstance(saved, Tensor) else type(saved).__name__
        raise TypeError(f"{name} is a {found}, expected a uint8 tensor.")
    if saved.numel() == 0:
        return None
    if saved.numel() > _MOST_BYTES:
        raise ValueError(f"{name} has {saved.numel()} bytes, expected at most {_MOST_BYTES}.")
    try:
        with torch.inference_mode(False):
            return _parse(bytes(saved.detach().flatten().tolist()), gemms)
    except Exception as error:  # a damaged pickle can raise almost anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{name} is not a scaling state that can be read: {cause}.") from error
