"""Launches that come again go straight to the kernels that Triton compiled for them.

Working out a launch, and Triton's search for its kernel, take the host several times as long as
starting it. Both follow from the operands' layouts and the other arguments, so only the addresses
have to be filled in.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._arch import ARCHS, Arch
from ...common._formats import Fp8, Scaling
from .device import arch_of
from .triton_launch import Launch

Plan = Callable[..., Iterable[Launch]]  # from the architecture and the operands
Fill = Callable[[list[int]], Any]  # from the operands' addresses to an argument
Replay = list[tuple[Callable[..., None], Fill]]

_VALUES = {type(None), bool, int, float, str, Fp8, Scaling}
_SMALL_STORAGE = (1 << 31) - 1 if torch.version.hip else None  # AMD's kernels differ above this


class _Kind:
    """Calls that are alike. Many kinds come only once, so it is the second call that is kept."""

    calls = 0
    replay: Replay | None = None


@functools.lru_cache(maxsize=256)
def _known(description: tuple[Any, ...]) -> _Kind:
    return _Kind()


def run(
    plan: Plan,
    operands: Sequence[Any],
    device: torch.device,
    start: Callable[..., Any] | None = None,
    arch: Arch | None = None,
) -> None:
    """`start` stands in for `Launch.run`. Unless `arch` is given, the CPU follows no card."""
    description: list[Any] = [plan]
    places: dict[int, int] = {}  # of the addresses, among those that differ
    kind = None
    if _is_current_gpu(device):
        _describe(operands, description, places)
        kind = _known(tuple(description))
        if kind.replay is not None:
            addresses = list(places)
            for launcher, fill in kind.replay:
                launcher(*fill(addresses))
            return
    arch = arch or (ARCHS["cpu"] if device.type == "cpu" else arch_of(device))
    start = start or Launch.run
    started = [(each, start(each, device)) for each in plan(arch, *operands) if each.programs]
    if kind is not None:
        kind.calls += 1
        if kind.calls == 2:
            kind.replay = _replay_of(started, places)


def _is_current_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and device.index == torch._C._cuda_getDevice()


def _describe(operands: Sequence[Any], found: list[Any], places: dict[int, int]) -> None:
    for x in operands:
        if type(x) in _VALUES or not isinstance(x, (Tensor, tuple, list)):
            found.append(x)
        elif isinstance(x, Tensor):
            place = places.setdefault(address := x.data_ptr(), len(places))
            found += x.dtype, x.shape, x.stride(), x.get_device(), address & 15, place
            if _SMALL_STORAGE:
                found.append(x.untyped_storage().size() <= _SMALL_STORAGE)
        else:
            found.append(len(x))
            _describe(x, found, places)


def _replay_of(started: list[tuple[Launch, Any]], places: dict[int, int]) -> Replay | None:
    replay = []
    for launch, compiled in started:
        if compiled is None:  # Triton is interpreting
            return None
        constants = [None] * (len(launch.kernel.arg_names) - len(launch.arguments))
        try:
            fill = _fill_for([*launch.arguments, *constants], places)
        except KeyError:  # the plan made a tensor of its own
            return None
        replay.append((compiled[launch.programs, 1, 1], fill))
    return replay


def _fill_for(value: Any, places: dict[int, int]) -> Fill:
    if isinstance(value, Tensor):
        return operator.itemgetter(places[value.data_ptr()])
    nested = (Tensor, tuple, list)
    fills = [(at, _fill_for(x, places)) for at, x in enumerate(value) if isinstance(x, nested)]
    fixed = [None if isinstance(x, nested) else x for x in value]

    def fill(addresses: list[int]) -> tuple[Any, ...]:
        items = fixed.copy()
        for at, own in fills:
            items[at] = own(addresses)
        return tuple(items)

    return fill
