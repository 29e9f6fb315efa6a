"""`GroupedLinear`, the keys of its options, and what it supports."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....common._policy import Policy
from ....common.recipe import Recipe
from ..._backend.device import Device, arch_of, current_device
from ..._checks import FLOATS, check_recipe, check_size
from ..._core.postponed import Backlog
from ..._splits import on_device
from ...module._parameters import Spec
from ...module.grouped_linear import _checked_buffer
from .._expert_stages import GroupedProduct, ScaledBiases
from .._flow import Flow, unquantized_gradients
from .._joining import piece_of
from ..op import ByOperation, OperationContext
from ._linear import AS_TORCH_DOES, WithWeights
from ._scaled import row_scales, summed_to

__all__ = [
    "GRAD_INPUT_BUFFER_KEY",
    "OUTPUT_BUFFER_KEY",
    "GroupedLinear",
    "is_op_fuser_grouped_tensor_path_supported",
]

OUTPUT_BUFFER_KEY = "output"
GRAD_INPUT_BUFFER_KEY = "grad_input"


def is_op_fuser_grouped_tensor_path_supported(recipe: Recipe | None, dtype: torch.dtype) -> bool:
    """Whether `GroupedLinear` runs on the current device under `recipe`, where None is no FP8, and
    in `dtype`, without the host reading its split sizes."""
    check_recipe(recipe)
    if recipe is None or dtype not in FLOATS:
        return dtype in FLOATS
    return recipe._policy.is_uniform and not arch_of(current_device()).why_no_fp8


class GroupedLinear(WithWeights):
    """`num_groups` linear layers, each for its own run of rows, as the experts of a mixture.

    Layer i has `weight{i}` [out_features, in_features], `bias{i}`, and FP8 scales of its own. The
    extra input is each layer's number of rows, as `m_splits` is for the `GroupedLinear` module.
    With `scale_bias` and `bias`, a second one has a factor for each row's bias.

    `delay_wgrad_compute` leaves the weights' gradients to `backward_dw()`. Other options are those
    of `BasicLinear`. A call may give contiguous buffers, as `output` and `grad_input`.
    """

    num_extra_inputs = 1
    _MODULE_TYPE = "grouped_linear"
    _OPTIONS = (OUTPUT_BUFFER_KEY, GRAD_INPUT_BUFFER_KEY)

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        check_size("num_groups", num_groups)
        if single_grouped_weight or single_grouped_bias:
            raise NotImplementedError(
                "single_grouped_weight or single_grouped_bias is True, which is not supported. "
                "Each group has parameters of its own."
            )
        self.num_groups = self._GEMMS = int(num_groups)
        super().__init__(
            in_features, out_features, rng_state_tracker_function, accumulate_into_main_grad
        )
        self.single_grouped_weight = self.single_grouped_bias = False
        self.use_bias, self._scales_bias = bool(bias), bool(bias and scale_bias)
        self.num_extra_inputs = 1 + self._scales_bias
        if delay_wgrad_compute:
            self._backlog = Backlog()

        groups, shape = range(self.num_groups), (self.out_features, self.in_features)
        specs = {f"weight{i}": Spec(shape, AS_TORCH_DOES, random=True) for i in groups}
        specs |= {f"bias{i}": Spec(shape[:1], torch.nn.init.zeros_) for i in groups if bias}
        self._create(specs, dtype, device)
        for i in () if bias else groups:
            self.register_parameter(f"bias{i}", None)

    @property
    def has_bias(self) -> bool:
        return self.use_bias

    def _build_chains(self) -> None:
        biased = self.use_bias and not self._scales_bias
        product = GroupedProduct("", self.out_features, groups=self.num_groups, biased=biased)
        late = [ScaledBiases(self.num_groups)] if self._scales_bias else []
        self._chain = piece_of(product, *late)

    def _is_traceable_under(self, policy: Policy) -> bool:
        return policy.is_uniform  # else the host reads the sizes

    def _initialize(self, specs: dict[str, Spec], defer: bool = False) -> None:
        super()._initialize(specs, defer)
        for name, spec in specs.items():
            if spec.random and self._backlog is not None:  # Megatron then waits for backward_dw
                getattr(self, name).skip_backward_post_hook = True

    def _chain_tensors(
        self, flow: Flow, own: list[Any], extra_inputs: Sequence[Any], options: dict[str, Any]
    ) -> tuple[list[Any], torch.dtype]:
        """Checked, and in the order of its stages. Then the dtype that they compute in."""
        shape, x = flow.inspect(self, self.in_features), flow.source
        name, dtype = "The extra input of GroupedLinear", flow.autocast_or(own[0].dtype)
        sizes = on_device(name, extra_inputs[0], self.num_groups, math.prod(shape[:-1]), x)
        buffers: list[Any] = [None, None]
        if options:
            like = x.new_empty((), dtype=dtype).expand(shape)
            widths = zip(self._OPTIONS, (self.out_features, self.in_features))
            buffers = [_checked_buffer(key, options.get(key), like, width) for key, width in widths]
        if not self._scales_bias:
            return [*own, sizes, *buffers], dtype
        weights, biases = own[: self.num_groups], own[self.num_groups :]
        scales = row_scales(self, extra_inputs[1], flow)
        return [*weights, sizes, *buffers, *biases, sizes, scales], dtype

    def _multiply(self, flow: Flow, tensors: list[Any], dtype: torch.dtype) -> None:
        flow.run_experts(self, tensors, (*flow.shape[:-1], self.out_features), dtype)

    def _extend(self, flow: Flow, *extra_inputs: Tensor, **options: Any) -> None:
        self._multiply(flow, *self._chain_tensors(flow, self._own(), extra_inputs, options))

    def fuser_forward(
        self, basic_op_ctxs: list[OperationContext], input_: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation]:
        (ctx,), (options,) = basic_op_ctxs, given["basic_op_kwargs"]
        self._refuse(options)
        flow, (extras,) = Flow(input_.detach()), given["basic_op_extra_inputs"]
        tensors, ctx.dtype = self._chain_tensors(flow, self._own(), extras, options)
        ctx.save_for_backward(flow.source, *tensors)
        ctx.scales_shape = extras[1].shape if self._scales_bias else None
        with torch.set_grad_enabled(ctx.requires_grad):  # else it counts as an evaluation
            self._multiply(flow, [t if t is None else t.detach() for t in tensors], ctx.dtype)
        return flow.value(), [()]

    def fuser_backward(
        self, basic_op_ctxs: list[OperationContext], grad_output: Tensor, **given: Any
    ) -> tuple[Tensor, ByOperation, ByOperation]:
        """Unquantized, from the saved input and weights."""
        (ctx,), groups = basic_op_ctxs, self.num_groups
        own = self._own(ctx)
        tensors, out = list(ctx.saved_tensors), 2 + (groups if self._scales_bias else len(own))
        tensors[out] = None  # the second forward pass must leave the caller's buffer alone
        if self._scales_bias:
            tensors[-1] = tensors[-1].detach().requires_grad_()
        dx, *grads = unquantized_gradients(self, tensors, own, grad_output.to(ctx.dtype))
        if not self._scales_bias:
            return dx, [grads[: len(own)]], [(None,)]
        dscales = summed_to(grads[-1], ctx.scales_shape)
        return dx, [grads[:groups] + grads[-2 - groups : -2]], [(None, dscales)]

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"num_groups={self.num_groups}, {sizes}, bias={self.use_bias}"
