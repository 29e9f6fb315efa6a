"""Warm-up, then capture."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._scaling import region
from . import gpu
from .pool import pool_of
from .recording import Recording, Session
from .schedule import BACKWARD, FORWARD, Schedule
from .untouched import Untouched

Hook = Callable[[], object] | None


def capture(
    recordings: Sequence[Recording],
    schedule: Schedule,
    rounds: int,
    handle: Any,
    hooks: tuple[Hook, Hook],
) -> None:
    """`hooks` run before and after all the `rounds` of warm-up."""
    device, (before, after) = recordings[0].device, hooks
    pool = pool_of(torch.cuda.graph_pool_handle() if handle is None else handle)
    with gpu.side_stream(device), Untouched() as untouched:
        untouched.protect_globals(device)
        if before is not None:
            before()
        _first_round(recordings, schedule, Session(untouched, {}, None, True, []))
        # Watching for a function's modules keeps operations from fusing, so that round is extra.
        has_function = any(recording.target.module is None for recording in recordings)
        for _ in range(max(rounds, 1) - 1 + has_function):
            _run(recordings, schedule, Session(untouched, {}, None, False, []))
        if after is not None:
            after()
        untouched.end_warm_up()
        with untouched.refusing_new_buffers():
            _run(recordings, schedule, Session(untouched, {}, pool, False, []))


def _run(recordings: Sequence[Recording], schedule: Schedule, session: Session) -> None:
    for action, index in schedule.actions:
        getattr(recordings[index], action)(session)


def _first_round(recordings: Sequence[Recording], schedule: Schedule, session: Session) -> None:
    """It also finds the modules that functions call, and recomputed dropout."""
    device, random = recordings[0].device, set()
    for action, index in schedule.actions:
        recording, streams = recordings[index], _random_state(device)
        watcher: Any = contextlib.nullcontext()
        if action == FORWARD and recording.target.module is None:
            watcher = _meeting_modules(recording, session.untouched)
        elif action == BACKWARD and index in random:
            watcher = _NoRandomRecomputation(device)
        with watcher:
            getattr(recording, action)(session)
        if action == FORWARD and _random_state(device) != streams:
            random.add(index)


def _meeting_modules(recording: Recording, untouched: Untouched) -> Any:
    owner = getattr(recording.target.given, "__self__", None)
    if isinstance(owner, torch.nn.Module):
        recording.meet(owner, untouched)
    return torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: recording.meet(module, untouched)
    )


def _random_state(device: torch.device) -> list[bytes]:
    return [bytes(generator.get_state().tolist()) for generator in gpu.generators(device)]


class _NoRandomRecomputation(TorchDispatchMode):
    """A checkpoint rewinds the generator from Python, which a replay does not run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recomputing = torch.is_grad_enabled() or region.in_function_forward()
        watched = recomputing and torch.Tag.nondeterministic_seeded in op.tags
        streams = watched and _random_state(self._device)
        result = op(*args, **(kwargs or {}))
        if watched and _random_state(self._device) != streams:
            raise RuntimeError(
                "A checkpoint inside the callable recomputes random numbers, as for dropout, and a "
                "graph would draw other ones. Leave the dropout out of the checkpoint."
            )
        return result
