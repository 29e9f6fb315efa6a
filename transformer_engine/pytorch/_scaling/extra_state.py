"""A module's `_extra_state`: delayed scaling's state, as a pickle in a uint8 tensor.

The layout is that of NVIDIA's engine, because Megatron opens it. Reading runs no code that the
pickle names, and refuses a name that is not on a list.
"""

from __future__ import annotations

import io
import pickle
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...common._formats import Fp8
from ...common._policy import History
from .._core.dense import BACKWARD_SLOTS, FORWARD_SLOTS
from .archive import Archive
from .expert_slots import in_order
from .inert_pickle import Reader
from .pickled_tensor import TENSOR_NAMES, checked, pickled_tensor, read_tensor
from .state import Scales, ScalingState

FORMAT_VERSION = 1  # NVIDIA's states carry no version, and read as this one
_MOST_BYTES = 64 << 20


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
    algorithm, gemms = state.history.amax_algorithm, len(state.forward.scale) // FORWARD_SLOTS
    without_functions = replace(
        state.recipe,
        amax_compute_algo="max" if callable(algorithm) else algorithm,
        scaling_factor_compute_algo=None,
    )
    variables: dict[str, Any] = {
        "fp8_checkpoint": True,
        "num_gemms": gemms,
        "gemms_when_saved": gemms,  # Megatron rewrites the other. See expert_slots.py
        "format_version": FORMAT_VERSION,
        "fp8_flavour": "fnuz" if state.forward._format >= Fp8.E4M3_FNUZ else "ocp",
    }
    content: dict[str, Any] = {"recipe": without_functions, "extra_fp8_variables": variables}
    for side, scales in (("fwd", state.forward), ("bwd", state.backward)):
        content[f"scale_{side}"] = pickled_tensor(scales.scale)
        content[f"amax_history_{side}"] = pickled_tensor(scales.amax_history)
        variables[f"fp8_max_{side}"] = scales._max
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=4)
    pickler.fast = True  # no memo, which would make the bytes depend on which strings are shared
    pickler.dump(content)
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8).clone()


def empty() -> Tensor:
    return torch.zeros(0, dtype=torch.uint8, device="cpu")


_RECIPE_PARTS = (
    *("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling"),
    *("NVFP4BlockScaling", "CustomRecipe", "Format", "_FormatHelper", "MMParams", "QParams"),
)
_ALLOWED = frozenset(
    (
        *(f"transformer_engine.common.recipe.{name}" for name in _RECIPE_PARTS),
        "megatron.core.extensions.transformer_engine.TEDelayedScaling",
        "builtins.getattr",  # how some Pythons pickle an enum member
        *TENSOR_NAMES,
    )
)
_TENSOR_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")


def _check_names(reader: Reader) -> None:
    for name in reader.names:
        if name not in _ALLOWED:
            raise ValueError(f"it names {name}, which is not allowed")


def _unpickle(raw: bytes) -> Any:
    """The version is looked at before the names, of which a newer format may have more."""
    reader = Reader()
    try:
        content = reader.load(raw)
    except Exception:
        _check_names(reader)
        raise
    variables = content.get("extra_fp8_variables") if isinstance(content, dict) else None
    if isinstance(variables, dict):
        version = checked("format_version", variables.get("format_version", FORMAT_VERSION), int)
        if version != FORMAT_VERSION:
            advice = "; upgrade transformer_engine to read it" * (version > FORMAT_VERSION)
            raise ValueError(f"it has format version {version}{advice}")
    _check_names(reader)
    return content


def _read_scales(tensors: dict[str, Tensor], variables: Any, side: str, slots: int) -> Scales:
    scale, history = tensors[f"scale_{side}"], tensors[f"amax_history_{side}"]
    if scale.shape != (slots,):
        raise ValueError(f"its scale_{side} has shape {list(scale.shape)}, expected [{slots}]")
    if history.shape[1:] != (slots,) or len(history) == 0:
        found = list(history.shape)
        raise ValueError(f"its amax_history_{side} has shape {found}, expected [length, {slots}]")
    if not (scale.isfinite() & (scale > 0)).all() or (history < 0).any():
        raise ValueError(f"its scale_{side} or amax_history_{side} holds an impossible value")
    # AMD's engine does not name the flavour, but its largest forward value shows it.
    implied = "fnuz" if variables.get("fp8_max_fwd") == Fp8.E4M3_FNUZ.max else "ocp"
    flavour = checked("fp8_flavour", variables.get("fp8_flavour", implied), str)
    if flavour not in ("ocp", "fnuz"):
        raise ValueError(f"its fp8_flavour is {flavour[:20]!r}, expected 'ocp' or 'fnuz'")
    default, key = (Fp8.E4M3 if side == "fwd" else Fp8.E5M2).in_flavour(flavour), f"fp8_max_{side}"
    largest = checked(key, variables.get(key, default.max), int, float)
    if largest not in [format.max for format in Fp8]:
        raise ValueError(f"its {key} is {largest}, which is that of no FP8 format")
    format = Fp8.E5M2 if largest == Fp8.E5M2.max else Fp8.E4M3
    return Scales(scale, history.abs_(), format.in_flavour(flavour))


def _from_operation(content: Any, gemms: int) -> tuple[Any, dict[str, Tensor]]:
    """NVIDIA's linear operations save each direction apart, without the last slot of each GEMM,
    and leave the formats to the recipe."""
    merged = {**content["forward"], **content["backward"]}
    tensors = {}
    for key, tensor in _tensors(merged).items():
        by_gemm, fresh = tensor.unflatten(-1, (gemms, -1)), key.startswith("scale_")
        tensors[key] = torch.nn.functional.pad(by_gemm, (0, 1), value=fresh).flatten(-2)
    # An enum member is pickled by its name, or by its value, which has the two maxima.
    format = merged["recipe"].fields["fp8_format"].arguments[-1]
    e4m3 = format == "E4M3" if isinstance(format, str) else format.arguments[1] == Fp8.E4M3.max
    return {**merged, "extra_fp8_variables": {"fp8_max_bwd": Fp8.E4M3.max} if e4m3 else {}}, tensors


def _tensors(content: Any, archive: Archive | None = None) -> dict[str, Tensor]:
    """None for a stateless recipe."""
    if not any(key.startswith(("scale_", "amax_")) for key in content):
        return {}
    return {key: read_tensor(key, content[key], archive) for key in _TENSOR_KEYS}


def _read_history(saved_recipe: Any, length: int) -> History:
    recipe = checked("recipe", getattr(saved_recipe, "fields", None) or {}, dict)
    algorithm = "most_recent" if recipe.get("amax_compute_algo") == "most_recent" else "max"
    margin = checked("margin", recipe.get("margin", 0), int, float)
    return History(length, margin, algorithm, None, bool(recipe.get("reduce_amax", True)))


def _parse(saved: Tensor | io.BytesIO, gemms: int, grouped: bool) -> ScalingState | None:
    if isinstance(saved, Tensor):
        archive, content = None, _unpickle(_bytes_of(saved))
    else:  # from version 1 of NVIDIA's engine
        archive = Archive(saved.getvalue())
        content = _unpickle(archive.read("data.pkl"))
    if content is None:  # older releases of NVIDIA's engine save this for no state
        return None
    if "forward" in checked("content", content, dict):
        content, tensors = _from_operation(content, gemms)
    else:
        tensors = _tensors(content, archive)
    variables = checked("extra_fp8_variables", content["extra_fp8_variables"], dict)
    if not tensors:
        return None
    forward = _read_scales(tensors, variables, "fwd", FORWARD_SLOTS * gemms)
    backward = _read_scales(tensors, variables, "bwd", BACKWARD_SLOTS * gemms)
    history = _read_history(content.get("recipe"), len(forward.amax_history))
    state = ScalingState(forward, backward, history)
    state.recipe.__post_init__()  # refuses an impossible margin
    each = variables.get("gemms_when_saved", None if grouped else gemms)
    if each is not None and not 0 < checked("gemms_when_saved", each, int) < 1 << 31:
        raise ValueError("its gemms_when_saved is no number of GEMMs")
    return state if each == gemms else in_order(state, gemms, each)


def _bytes_of(saved: Tensor) -> bytes:
    buffer = bytearray(saved.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(saved.detach().flatten())
    return bytes(buffer)


def read(saved: object, gemms: int, name: str, grouped: bool = False) -> ScalingState | None:
    """The state, on the CPU; None if there is none. If `grouped`, the GEMMs are experts."""
    if saved is None:
        return None
    if isinstance(saved, io.BytesIO):
        size = saved.getbuffer().nbytes
    elif isinstance(saved, Tensor) and (saved.dtype == torch.uint8 or not saved.numel()):
        size = saved.numel()
    else:
        found = saved.dtype if isinstance(saved, Tensor) else type(saved).__name__
        raise TypeError(f"{name} is a {found}, expected a uint8 tensor or a BytesIO.")
    if size == 0 and isinstance(saved, Tensor):
        return None
    if size > _MOST_BYTES:
        raise ValueError(f"{name} has {size} bytes, expected at most {_MOST_BYTES}.")
    try:
        with torch.inference_mode(False):
            return _parse(saved, gemms, grouped)
    except Exception as error:  # a damaged pickle can raise almost anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{name} is not a scaling state that can be read: {cause[:500]}."
        ) from error
