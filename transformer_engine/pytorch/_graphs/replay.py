"""One call of a graphed callable: its forward replay, and later those of its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from .._scaling import region
from . import gpu
from .pool import Claim, Graph
from .recording import Late, Recording


def _mark(weights: Sequence[Any]) -> None:
    for weight in weights:
        weight.grad_added_to_main_grad = True


class Replay:
    """`lane` is the stream to replay on, and the event to wait for. Either may be None."""

    def __init__(self, recording: Recording, first: bool | None, lane: tuple[Any, Any]) -> None:
        self._recording, self._first, self._lane = recording, first, lane
        self._claim: Claim | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        recording, frame = self._recording, region.local.thread.frame
        recording.addresses.check()
        differentiated = recording.backward_graph is not None and torch.is_grad_enabled()
        if differentiated:
            self._claim = Claim(recording.span)
        self._region = frame.region
        with recording.scaling.forward(frame, differentiated) as self._states:
            outputs = _Replayed.apply(self, *tensors, *recording.parameters)
        leaves = list(recording.output_leaves)
        for place, output in zip(recording.output_places, outputs):
            leaves[place] = output
        return pytree.tree_unflatten(leaves, recording.output_spec)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[bool]]:
        """The outputs, and which of them have gradients."""
        recording = self._recording
        if self._first:
            for module in recording.given_first:
                module.__dict__["_cached_weights"] = (None, None)
        for cache in recording.caches:
            cache.bring_up_to_date(bool(self._first))
        for buffer, tensor in zip(recording.inputs, tensors):
            buffer.copy_(tensor)
        self._launch(recording.forward_graph, self._lane)
        if self._claim is not None:
            recording.pool.claims.add(self._claim)
        self._versions = [parameter._version for parameter in recording.parameters]
        for index in recording.written:
            tensors[index].copy_(recording.inputs[index])
        return [output.clone() for output in recording.outputs], recording.differentiated

    def backward(self, output_grads: Sequence[Tensor]) -> list[Tensor | None]:
        recording, claim = self._recording, self._checked_claim()
        assert recording.backward_graph is not None
        self._check_backward(claim)
        needed = (grad for grad, has in zip(output_grads, recording.differentiated) if has)
        for buffer, grad in zip(recording.output_grads, needed):
            buffer.copy_(grad)
        recording.scaling.backward(self._states, self._region)
        self._clear_main_grads([m for m in recording.given_first if m._backlog is None])
        self._launch(recording.backward_graph, self._lane)
        _mark(recording.marked)
        claim.waiting, claim.spent = len(recording.late), True
        for late in recording.late:
            claim.span = recording.late_span
            self._postpone(late)
        return self._handed_over(recording.grads)

    def _check_backward(self, claim: Claim) -> None:
        if claim.spent and not self._recording.options.retains_graph:
            raise RuntimeError(
                "A graph's backward pass is running a second time, but the first overwrote what "
                "it needs. Give make_graphed_callables retain_graph_in_backward=True."
            )
        if claim.spent and claim.waiting:
            raise RuntimeError(
                "A graph's backward pass is running a second time, and would overwrite what the "
                "first left for its weight gradients. Call backward_dw in between."
            )
        if [parameter._version for parameter in self._recording.parameters] != self._versions:
            raise RuntimeError(
                "A graphed callable's parameter has been modified by an inplace operation since "
                "the forward pass. Call backward before the optimizer's step."
            )

    def _handed_over(self, grads: Sequence[Any]) -> list[Tensor | None]:
        """Autograd copies or adds a tensor that someone else holds, so `.grad` is never ours."""
        recording = self._recording
        count = len(grads if recording.options.clones_grads else recording.inputs)
        present = [grad for grad in grads[:count] if grad is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())
        return [None if grad is None else next(copies) for grad in grads[:count]] + [*grads[count:]]

    def _clear_main_grads(self, modules: Sequence[Any]) -> None:
        """A graph always adds to them, where the first microbatch overwrites them."""
        if self._first:
            weights = [w for m in modules for w in self._recording.given_first.get(m, ())]
            if totals := [weight.main_grad for weight in weights if weight.requires_grad]:
                torch._foreach_zero_(totals)

    def _postpone(self, late: Late) -> None:
        """Leave a job for the module's own `backward_dw`."""

        def job() -> Sequence[Any]:
            claim = self._checked_claim()
            claim.waiting -= 1
            if not claim.waiting:
                claim.span = self._recording.span
            self._clear_main_grads([late.module])
            self._launch(late.graph, (None, None))
            _mark(late.marked)
            if self._recording.options.clones_grads:
                return [None if grad is None else grad.clone() for grad in late.grads]
            return late.grads

        late.module._backlog.passes.append((late.leaves, [(0, job)]))

    def _checked_claim(self) -> Claim:
        assert self._claim is not None
        if self._claim.overwritten:
            raise RuntimeError(
                "Another replay has overwritten what this graph kept for its backward pass. Run "
                "the graphs of a pool in the order of their capture, or give each its own pool."
            )
        return self._claim

    def _launch(self, graph: Graph, lane: tuple[Any, Any]) -> None:
        self._recording.pool.note_replay(graph, self._claim)
        gpu.replay(graph.graph, *lane)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        outputs, differentiated = replay.forward(tensors)
        ctx.mark_non_differentiable(*(o for o, has in zip(outputs, differentiated) if not has))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.replay.backward(grads)
