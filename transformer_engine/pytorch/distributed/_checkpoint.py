"""Activation recomputation, over `torch.utils.checkpoint`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from .._checks import divide
from .._collectives import Group, all_gather, group_of
from .._scaling import region
from ..quantization import autocast


class _Phase(threading.local):
    marked = repeating = False


_phase = _Phase()


class activation_recompute_forward(contextlib.ContextDecorator):
    """Marks a pass that will be repeated, or with `recompute_phase`, the repetition.

    It only sets what the two functions below report: modules notice a recomputation by themselves.
    """

    def __init__(self, activation_recompute: bool = False, recompute_phase: bool = False) -> None:
        self.activation_recompute, self.recompute_phase = activation_recompute, recompute_phase
        self._outer: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._outer.append((_phase.marked, _phase.repeating))
        _phase.marked, _phase.repeating = self.activation_recompute, self.recompute_phase

    def __exit__(self, *error: object) -> None:
        _phase.marked, _phase.repeating = self._outer.pop()


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a checkpoint, with FP8 on."""
    return _phase.marked and region.local.thread.frame.enabled


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this is a checkpoint's second pass."""
    return _phase.repeating


@contextlib.contextmanager
def _rewound(tracker: Any, states: Any) -> Iterator[None]:
    present = tracker.get_states()
    tracker.set_states(dict(states))  # a tracker may keep the dict, and write to it
    try:
        yield
    finally:
        tracker.set_states(present)


class _Segment:
    """A function whose later calls find the autocast and the random streams of its first."""

    def __init__(self, function: Any, options: Any, tracker: Any, contexts: Any) -> None:
        self._function, self._options, self._tracker = function, options, tracker
        self._contexts, self._has_run = contexts, False
        self._states = tracker and tracker.get_states()
        frame = region.local.thread.frame
        self._autocast = (frame.enabled, frame.calibrating, frame.recipe, frame.process_group)

    def __call__(self, *args: Any) -> Any:
        again, self._has_run = self._has_run, True
        with contextlib.ExitStack() as stack:
            stack.enter_context(activation_recompute_forward(True, again))
            if again:
                stack.enter_context(autocast(*self._autocast))
            if again and self._tracker:
                stack.enter_context(_rewound(self._tracker, self._states))
            if self._contexts:
                stack.enter_context(self._contexts[again])
            return self._function(*args, **self._options)


def _split_when_saved(x: Any, tp_group: Any, group: Group) -> Any:
    """Hooks under which each rank saves only its share of `x`."""
    if not isinstance(x, Tensor):
        raise TypeError("distribute_saved_activations needs a tensor as the first argument.")
    share = divide("The size of the first argument", x.numel(), "that of tp_group", group.size)
    start, shape, identity = share * torch.distributed.get_rank(tp_group), x.shape, id(x)

    def pack(saved: Tensor) -> tuple[Tensor, bool]:
        if id(saved) != identity:
            return saved.detach(), False
        return saved.detach().flatten()[start : start + share].clone(), True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return all_gather(packed[0], group).view(shape) if packed[1] else packed[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@torch._disable_dynamo
def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which the backward pass runs again instead of keeping results.

    These keywords are not passed on:
        use_reentrant: As in `torch.utils.checkpoint`, but True by default.
        get_rng_state_tracker: Returns a tracker whose streams are replayed, as the default one is.
        distribute_saved_activations: The first argument is the same on all ranks of `tp_group`
            (None: all ranks), and each keeps only its share.
        context_fn: Returns two context managers, for the first pass and for the second.
        determinism_check, debug: As in `torch.utils.checkpoint`.
    """
    own: dict[str, Any] = {
        name: kwargs.pop(name) for name in ("determinism_check", "debug") if name in kwargs
    }
    own["use_reentrant"] = kwargs.pop("use_reentrant", True)
    tp_group, distributes = (
        kwargs.pop(n, None) for n in ("tp_group", "distribute_saved_activations")
    )
    makers = (kwargs.pop(name, None) for name in ("get_rng_state_tracker", "context_fn"))
    tracker, contexts = (make and make() for make in makers)
    segment = _Segment(function, kwargs, tracker, contexts)
    group = group_of(tp_group) if distributes else None
    with (
        _split_when_saved(args and args[0], tp_group, group) if group else contextlib.nullcontext()
    ):
        return torch.utils.checkpoint.checkpoint(segment, *args, **own)
