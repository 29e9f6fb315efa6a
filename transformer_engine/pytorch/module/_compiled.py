"""Running a chain under `torch.compile`. Imported only while the compiler traces.

Dynamo sees one opaque call. AOTAutograd traces through it: the same plan and stages as in eager
mode, over `torch.library` ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...common import _policy
from .._backend import library
from .._backend.device import compute_dtype
from .._core import plan
from .._core.function import Call, ChainFunction
from .._scaling import in_graph, region
from ._base import GemmModule


@torch.compiler.allow_in_graph
def apply_chain(
    chain_key: str,
    policy_key: str | None,
    enabled: bool,
    dtypes: tuple[torch.dtype, bool],
    tensors: Sequence[Tensor | None],
    delayed: Sequence[Any] = (),
) -> Any:
    policy = None if policy_key is None else _policy.BY_KEY[policy_key]
    chosen = plan.BY_KEY[chain_key].new_plan(plan.Mode(policy, enabled, False, *dtypes), tensors)
    tracker = None
    if delayed:
        handle, order, *call = delayed
        call = [policy_key, enabled, *call, torch.is_grad_enabled()]
        tracker = in_graph.TracedTracker(handle, chosen.gemms, call, order)
    return ChainFunction.apply(Call(chosen, library.ops, tracker), *tensors)


def run(module: GemmModule, chain: plan.Chain, tensors: Sequence[Any]) -> Any:
    frame = region.frame_for_graph()
    policy, dtypes = frame.policy, compute_dtype(tensors[0])
    if policy is None:
        return apply_chain(chain.key, None, False, dtypes, tensors)
    delayed: tuple[Any, ...] = ()
    if policy.history is not None:
        order = in_graph.ORDER if frame.in_graph else None
        group = frame.group or ("", 1)
        delayed = (module._scaler.handle, order, frame.calibrating, *group, module.training)
    return apply_chain(chain.key, policy.key, frame.enabled, dtypes, tensors, delayed)


run_outside_graph = torch.compiler.disable(GemmModule._run_eagerly)
