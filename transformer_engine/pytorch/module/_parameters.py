"""Making parameters, with the attributes that parallel training frameworks read."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backend.device import Device, current_device, resolve_device
from .._checks import FLOATS, check_choice
from ..tensor._model_init import WeightFormat

Initializer = Callable[[Tensor], Any]


def _normal(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


class Spec(NamedTuple):
    """How a parameter starts, and how ranks share it."""

    shape: tuple[int, ...]
    initializer: Initializer
    partition_dim: int | None = None  # None for one that every rank has whole
    sequence_parallel: bool | None = None  # whole, but each rank sees only its own tokens
    random: bool = False


def weight_spec(rows: int, columns: int, initializer: Initializer | None, split: int) -> Spec:
    if initializer is not None and not callable(initializer):
        raise TypeError(f"init_method is {initializer!r}, expected a function of the weight.")
    return Spec((rows, columns), initializer or _normal, split, random=True)


def bias_spec(size: int, parallel_mode: str | None, sequence_parallel: bool) -> Spec:
    split = 0 if parallel_mode == "column" else None
    shared = sequence_parallel if parallel_mode == "row" else None
    return Spec((size,), torch.nn.init.zeros_, split, shared)


def norm_specs(
    prefix: str, shape: tuple[int, ...], centered: bool, zero_centered: bool, parallel: bool | None
) -> dict[str, Spec]:
    gamma = torch.nn.init.zeros_ if zero_centered else torch.nn.init.ones_
    specs = {f"{prefix}weight": Spec(shape, gamma, None, parallel)}
    if centered:
        specs[f"{prefix}bias"] = Spec(shape, torch.nn.init.zeros_, None, parallel)
    return specs


def checked_eps(eps: Any) -> float:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps!r}, expected a number of at least 0.")
    return float(eps)


def create(
    module: torch.nn.Module, specs: dict[str, Spec], dtype: torch.dtype | None, device: Device
) -> None:
    dtype = torch.get_default_dtype() if dtype is None else dtype
    check_choice("params_dtype", dtype, FLOATS)
    device = resolve_device(device)
    for name, spec in specs.items():
        values = torch.empty(spec.shape, dtype=dtype, device=device)
        module.register_parameter(name, torch.nn.Parameter(values))


def initialize(
    module: torch.nn.Module,
    specs: dict[str, Spec],
    defer: bool,
    fork_rng: Callable[[], Any] = contextlib.nullcontext,
    weight_format: WeightFormat | None = None,
) -> None:
    """Unless `defer`, parameters on the meta device move to the default device and get values."""
    for name, spec in specs.items():
        parameter = getattr(module, name)
        if parameter.is_meta and not defer:
            values = torch.empty_like(parameter, device=current_device())
            parameter = torch.nn.Parameter(values, parameter.requires_grad)
            setattr(module, name, parameter)
        if not defer:
            with torch.no_grad(), fork_rng() if spec.random else contextlib.nullcontext():
                # An initializer may take several steps, and must not be rounded after each.
                values = parameter.dequantize() if hasattr(parameter, "_operand") else parameter
                spec.initializer(values)
                if values is not parameter:
                    parameter.copy_(values)
                    if weight_format:
                        weight_format.keep_initial_values(parameter, values)
        if weight_format and spec.random and type(parameter) is torch.nn.Parameter:
            parameter = weight_format.parameter(parameter, parameter.requires_grad)
            setattr(module, name, parameter)
        if spec.partition_dim is not None:
            parameter.tensor_model_parallel, parameter.partition_stride = True, 1
            parameter.partition_dim = spec.partition_dim
        if spec.sequence_parallel is not None:
            parameter.sequence_parallel = spec.sequence_parallel


@contextlib.contextmanager
def staying_quantized(
    module: torch.nn.Module, specs: dict[str, Spec], weight_format: WeightFormat | None
) -> Iterator[None]:
    """Around a move, in which PyTorch may replace a quantized weight by a plain one. A weight that
    was plain already is the user's, and may be tied to another."""
    held = [name for name in specs if hasattr(module._parameters.get(name), "_operand")]
    yield
    if weight_format:
        lost = {n: specs[n] for n in held if type(module._parameters[n]) is torch.nn.Parameter}
        again = weight_format._replace(keeps_initial_values=False)
        initialize(module, lost, defer=True, weight_format=again)
