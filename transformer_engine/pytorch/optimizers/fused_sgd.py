"""Stochastic gradient descent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, required

from ..tensor import QuantizedTensor
from ._base import FusedOptimizer, Group, evaluate, shard_for, sharded_as
from ._lists import Row, check_like, check_range, launch, local

_BUFFER = "momentum_buffer"


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`, in one launch for many float32, float16 and bfloat16 parameters.

    A momentum buffer has its parameter's shape and dtype. `wd_after_momentum` keeps the weight
    decay out of it. `materialize_master_grads` concerns Apex's AMP alone, and has no effect.
    """

    _ATTRIBUTES = ("wd_after_momentum", "materialize_master_grads")

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError(
                f"momentum is {momentum} and dampening {dampening}, "
                "but nesterov needs a momentum and no dampening."
            )
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, defaults, set_grad_none)
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Returns what `closure` does."""
        loss = evaluate(closure)
        new_buffers: dict[Tensor, Tensor] = {}
        batches = [self._batches(group, new_buffers) for group in self.param_groups]
        after = self.wd_after_momentum
        for group, of_group in zip(self.param_groups, batches):
            options = {name: group[name] for name in self.defaults}
            for (_, first), rows in of_group.items():
                launch("sgd", rows, **options, inv_scale=1, decay_after_momentum=after, first=first)
        for param, buffer in new_buffers.items():
            self.state[param][_BUFFER] = buffer
        return loss

    def _batches(self, group: Group, new_buffers: dict[Tensor, Tensor]) -> dict[Any, list[Row]]:
        """By device, and by whether this is the parameter's first step."""
        batches: dict[Any, list[Row]] = defaultdict(list)
        for param, grad in self._gradients(group):
            shard, buffer = local(param), None
            if isinstance(shard, QuantizedTensor):
                raise RuntimeError(
                    f"A parameter is a {type(shard).__name__}, in which small updates would be "
                    "lost. Use FusedAdam with master_weights=True."
                )
            if group["momentum"]:
                if (buffer := self.state.get(param, {}).get(_BUFFER)) is None:
                    buffer = new_buffers[param] = sharded_as(param, shard.new_empty(shard.shape))
                check_like(_BUFFER, local(buffer), shard)
            batches[shard.device, param in new_buffers].append((grad, shard, local(buffer)))
        return batches

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        for name in ("lr", "momentum", "weight_decay"):
            if group[name] is not required:
                check_range(name, group[name])

    def _loaded_attributes(self, states: dict[Tensor, Any]) -> dict[str, Any]:
        own = {}
        for param, state in states.items():
            if state.get(_BUFFER) is not None:
                buffer = shard_for(_BUFFER, state[_BUFFER], param).to(param.dtype, copy=True)
                own[param] = {_BUFFER: sharded_as(param, buffer)}
        return {"state": own}
