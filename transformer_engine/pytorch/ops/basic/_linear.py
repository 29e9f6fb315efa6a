"""`BasicLinear`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....common._policy import Policy
from ..._backend.device import Device
from ..._checks import check_size, divide
from ..._scaling import region
from ..._scaling.custom import QuantizerRole
from ...module._base import GemmModule
from ...module._parameters import Spec, staying_quantized
from ...tensor import _model_init
from .._flow import Flow
from .._joining import piece_of
from .._stages import Product
from ..op import OperationContext
from . import _functional
from ._base import Gradients, WithParameters, alone
from ._collectives import shape_after

AS_TORCH_DOES = functools.partial(torch.nn.init.kaiming_uniform_, a=math.sqrt(5))


class WithWeights(WithParameters, GemmModule):
    """What the linear operations share."""

    _MODULE_TYPE = "linear"
    name: str | None = None  # may be set, for the factory of a CustomRecipe
    _quantized: tuple[str, ...] = ()  # which of its parameters are

    def __init__(
        self, in_features: int, out_features: int, rng_tracker: Any, into_main_grad: bool
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        self.in_features, self.out_features = int(in_features), int(out_features)
        self._into_main_grad, self._rng_tracker = bool(into_main_grad), rng_tracker
        self._weight_format = _model_init.local.format

    def _create(self, specs: dict[str, Spec], dtype: torch.dtype | None, device: Device) -> None:
        self._scaler.shapes = tuple(spec.shape for spec in specs.values())
        super()._create(specs, dtype, device)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        # Noted here, since Dynamo fails on a module whose quantized parameter it has read.
        others = tuple(other for other in self._quantized if other != name)
        self._quantized = (*others, name) if hasattr(param, "_operand") else others

    def _fork_rng(self) -> Any:
        return super()._fork_rng() if self._rng_tracker is None else self._rng_tracker().fork()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        with staying_quantized(self, self._specs, self._weight_format):
            super()._apply(*arguments, **options)
        return self

    def _is_traceable(self) -> bool:
        policy = region.frame_for_graph().policy
        traceable = policy is None or self._is_traceable_under(policy)
        traceable = traceable and not self._into_main_grad and self._backlog is None
        return traceable and not self._quantized

    def _is_traceable_under(self, policy: Policy) -> bool:
        return policy.factory is None

    def _roles(self) -> tuple[str, tuple[str, ...]]:
        return self._MODULE_TYPE, (self.name or "",) * self._GEMMS

    def num_quantizers(self, mode: str) -> int:
        return self._GEMMS * (2 if mode == "forward" else 1)

    def get_quantizer_roles(self, mode: str) -> list[QuantizerRole]:
        kind, names = self._roles()
        tensors = ("input", "weight") if mode == "forward" else ("grad_output",)
        return [QuantizerRole(kind, tensor, name) for name in names for tensor in tensors]


class BasicLinear(WithWeights):
    """`y = x @ weight.T`, in the dtype of `torch.autocast` or of `weight`, and in FP8 under
    `autocast`. `weight` is [out_features, in_features].

    `tensor_parallel_mode` splits the outputs ("column") or inputs ("row") over
    `tensor_parallel_group`, where None means all ranks. With `sequence_parallel`, dimension 0 is
    split wherever features are not. `accumulate_into_main_grad` adds the weight's gradient to
    `weight.main_grad`, or writes it there if `weight.overwrite_main_grad` is true.
    `userbuffers_options` is a speed hint, and has no effect.
    """

    weight: Any
    _has_checked = False
    _functional_forward = staticmethod(_functional.forward)
    _functional_backward = staticmethod(_functional.backward)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            in_features, out_features, rng_state_tracker_function, accumulate_into_main_grad
        )
        self._collective = stage = _functional.collective_of(
            tensor_parallel_mode, tensor_parallel_group, sequence_parallel
        )
        self.tensor_parallel_mode = mode = tensor_parallel_mode if stage else None
        self.tensor_parallel_group = tensor_parallel_group if stage else None
        self.tensor_parallel_size = ranks = stage.group.size if stage else 1
        self.sequence_parallel = bool(stage and sequence_parallel)
        self._sums_over_ranks = mode == "row"
        by_rows, by_columns = (ranks, 1) if mode == "row" else (1, ranks)
        size = "the group's size"
        self.local_in_features = divide("in_features", self.in_features, size, by_rows)
        self.local_out_features = divide("out_features", self.out_features, size, by_columns)

        shape = (self.local_out_features, self.local_in_features)
        split = int(mode == "row") if stage else None
        self._create({"weight": Spec(shape, AS_TORCH_DOES, split, random=True)}, dtype, device)

    def _build_chains(self) -> None:
        stages: list[Any] = [Product("", self.local_out_features)]
        if self._collective is not None:
            stages.insert(int(self._sums_over_ranks), self._collective)
        self._chain = piece_of(*stages)

    def _extend(self, flow: Flow, *extra_inputs: Tensor) -> None:
        self._multiply(flow, self._tensor("weight"))

    def _multiply(self, flow: Flow, weight: Tensor) -> None:
        shape, stage = flow.inspect(self, self.local_in_features), self._collective
        if stage is not None:
            shape = shape_after(self, stage.there, flow, shape, stage.group)
        flow.add_gemm(self, weight, (*shape[:-1], self.local_out_features))

    def _output(self, ctx: OperationContext, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(ctx.requires_grad):  # else it counts as an evaluation
            return alone(self._multiply, x.detach(), self.weight.detach())

    def _save(self, ctx: OperationContext, x: Tensor) -> None:
        ctx.save_for_backward(x, self.weight)

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> Gradients:
        """Unquantized, from the saved input and weight."""
        (weight,), total = self._own(ctx), None
        if self._into_main_grad and weight.requires_grad:
            total = getattr(weight, "main_grad", None)
            if total is None:
                raise RuntimeError("accumulate_into_main_grad needs weight.main_grad.")
        adds = total is not None and not getattr(weight, "overwrite_main_grad", False)
        dx, dw = _functional.backward(
            grad_output,
            *ctx.saved_tensors,
            input_requires_grad=ctx.saved_tensors[1] is not None,
            weight_requires_grad=weight.requires_grad,
            dtype=getattr(ctx, "dtype", None),
            grad_weight=total,
            accumulate_into_grad_weight=adds,
            tensor_parallel_mode=self.tensor_parallel_mode,
            tensor_parallel_group=self.tensor_parallel_group,
            sequence_parallel=self.sequence_parallel,
        )
        if total is not None and hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
            return dx, (torch.zeros_like(weight),)  # Megatron's hook waits for some gradient
        return dx, (dw if total is None else None,)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
