"""Running operations under `torch.compile`, as `module/_compiled.py` runs modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common import _policy
from .._backend import library
from .._core.function import Call, ChainFunction
from .._core.plan import Mode
from .._scaling import in_graph, region
from .._scaling.joint import joined_tracker
from . import _pipeline
from ._joining import joined


@torch.compiler.allow_in_graph
def apply_pieces(
    pieces: tuple[str, ...],
    policy_key: str | None,
    enabled: bool,
    dtype: torch.dtype,
    tensors: Sequence[Any],
    delayed: Sequence[Sequence[Any]],  # for each GEMM
) -> Any:
    policy = None if policy_key is None else _policy.BY_KEY[policy_key]
    chain = joined(int(tensors[0].shape[-1]), tuple(pieces))
    plan = chain.new_plan(Mode(policy, enabled, False, dtype, True), tensors)
    trackers = [
        in_graph.TracedTracker(
            handle, [gemm], [policy_key, enabled, *call, torch.is_grad_enabled()], order
        )
        for gemm, (handle, order, *call) in zip(plan.gemms, delayed)
    ]
    return ChainFunction.apply(Call(plan, library.ops, joined_tracker(trackers)), *tensors)


def run_chain(
    pieces: tuple[str, ...], dtype: torch.dtype, tensors: Sequence[Any], linears: Sequence[Any]
) -> Tensor:
    frame = region.frame_for_graph() if linears else region.OFF
    if frame.policy is None:
        return apply_pieces(pieces, None, False, dtype, tensors, [])
    delayed = []
    if frame.policy.history is not None:
        order = in_graph.ORDER if frame.in_graph else None
        shared = (order, frame.calibrating, *(frame.group or ("", 1)))
        delayed = [(op._scaler.handle, *shared, op.training) for op in linears]
    return apply_pieces(pieces, frame.policy.key, frame.enabled, dtype, tensors, delayed)


run_outside_graph = torch.compiler.disable(_pipeline.run_items)
