"""What `make_graphed_callables` returns: it replays a call if it can, and else runs it eagerly."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._scaling import region, replay
from .recording import Recording, torch_autocast_of
from .replay import Replay
from .target import FIRST, Target

_LANE = ("cuda_graph_stream", "cuda_graph_event")


def _trains(recording: Recording, call: Any) -> bool:
    parameters = (p for module in recording.modules for p in module._parameters.values())
    return any(getattr(t, "requires_grad", False) for t in (*pytree.tree_leaves(call), *parameters))


class Graphed:
    """Without a `recording`, as on the CPU, every call is eager."""

    def __init__(self, target: Target, takes_first: bool, recording: Recording | None) -> None:
        self._target, self._takes_first, self._recording = target, takes_first, recording
        self._training = target.module is None or target.module.training
        self.ungraphed = target.eager

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recording": None}  # the graph is tied to the original's memory

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lane = (kwargs.pop(_LANE[0], None), kwargs.pop(_LANE[1], None))
        first = kwargs.get(FIRST) if self._takes_first else kwargs.pop(FIRST, None)
        target, recording = self._target, self._recording
        if target.module is not None and target.module.training != self._training:
            return self.ungraphed(*args, **kwargs)
        with self._autocast():
            if (
                recording is None
                or torch.compiler.is_compiling()
                or not self._replays(recording, (args, kwargs))
            ):
                return self.ungraphed(*args, **kwargs)
            tensors = recording.arguments.tensors_of(args, kwargs)
            self._check_keywords(recording, kwargs, first)
            frame = region.local.thread.frame
            if frame.region is None and recording.scaling:  # the callable has autocasts of its own
                frame.region = region.Region()
            return Replay(recording, first, lane)(tensors)

    def _autocast(self) -> Any:
        """The graph's setting holds. An equal autocast of the caller's may name another group."""
        frame, target = region.local.thread.frame, self._target
        if frame.policy is not None and target.is_set_as(frame):
            return contextlib.nullcontext()
        if frame.outer is not None and target.setting[0] and not region.in_backward():
            warnings.warn(
                "The autocast in force differs from the one that make_graphed_callables was "
                "given, and the callable keeps that one.",
                stacklevel=3,
            )
        return target.autocast()

    def _replays(self, recording: Recording, call: Any) -> bool:
        ordered, grad = self._target.ordered, torch.is_grad_enabled()
        if [module.training for module in recording.modules] != recording.modes and not ordered:
            return False
        if region.in_backward():
            return self._declined("it is being recomputed")
        if recording.differentiable and not (grad or ordered or region.in_function_forward()):
            return False  # an evaluation
        reason = next(self._obstacles(recording, call), None)
        return reason is None or self._declined(reason)

    def _obstacles(self, recording: Recording, call: Any) -> Iterator[str]:
        ordered = self._target.ordered
        if region.in_function_forward() if ordered else replay.may_be_repeated():
            yield "it is inside a checkpoint, or under other hooks for saved tensors"
        if torch_autocast_of(recording.device) != recording.torch_autocast:
            yield "torch.autocast is not set as it was for the capture"
        if torch.is_grad_enabled() and not recording.differentiable and _trains(recording, call):
            yield "it was captured for inference, and this call is not under no_grad"
        if ordered and [module.training for module in recording.modules] != recording.modes:
            yield "part of it has changed between training and evaluation"
        if not ordered and not recording.pool.is_free_for(recording.forward_graph):
            yield "an earlier call, whose memory it would overwrite, has had no backward pass yet"

    def _declined(self, reason: str) -> bool:
        if self._target.ordered:  # a framework's graph may cover only part of `forward`
            raise RuntimeError(f"A graph that was captured for an _order cannot run: {reason}.")
        warnings.warn(f"A graphed callable runs eagerly, since {reason}.", stacklevel=4)
        return False

    def _check_keywords(self, recording: Recording, kwargs: dict[str, Any], first: Any) -> None:
        if recording.options.caches_weights and not isinstance(first, bool):
            raise ValueError(
                f"{FIRST} is {first!r}, but cache_quantized_params needs True or False."
            )
        known = (*recording.arguments.names, FIRST)
        if extra := [name for name in kwargs if name not in known and kwargs[name] is not None]:
            message = f"The call has {extra}, which the graph's sample_kwargs lacked."
            if not self._target.ordered:
                raise TypeError(f"{message} Add them there.")
            # Megatron passes a mask even where it has left attention out of the graph.
            warnings.warn(f"{message} They have no effect.", stacklevel=3)

    def backward_dw(self) -> None:
        """Call `backward_dw` of the modules inside that have `delay_wgrad_compute`."""
        # A framework's graph may cover only part of its module.
        if self._recording is not None and (self._recording.late or self._target.ordered):
            modules = [late.module for late in self._recording.late]
        else:
            inside: Any = () if self._target.module is None else self._target.module.modules()
            modules = [m for m in inside if getattr(m, "_backlog", None) and m._backlog.passes]
        for module in modules:
            module._backlog.finish_oldest()

    def reset(self) -> None:
        """Let go of the graphs and their memory. Later calls are eager."""
        self._recording = None
