"""`GroupedLinear`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backend.device import Device, autocast_dtype
from .._checks import check_choice, check_size, check_tensor, divide, prepared_input
from .._core.grouped import GroupedDense
from .._core.plan import chain_of
from .._splits import Splits, on_device
from ._parallel import ParallelModule
from ._parameters import Initializer, bias_spec, weight_spec


class GroupedLinear(ParallelModule):
    """`num_gemms` linear layers, each for its own run of rows, as the experts of a mixture.

    Layer i has `weight{i}` [out_features, in_features], `bias{i}`, and FP8 scales of its own.
    `parallel_mode` only divides the weights' sizes by `tp_size`: the caller communicates. Other
    options are `Linear`'s. `ub_*` and `use_grouped_tensor` are speed hints, and have no effect.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        check_size("num_gemms", num_gemms)
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        if single_grouped_weight or single_grouped_bias:
            raise NotImplementedError(
                "single_grouped_weight or single_grouped_bias is True, which is not supported. "
                "Each expert has parameters of its own."
            )
        self.num_gemms = self._GEMMS = int(num_gemms)
        parallelism = (tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        super().__init__(name, *parallelism, fuse_wgrad_accumulation, delay_wgrad_compute)
        if parallel_mode == "row":
            in_features = divide("in_features", in_features, "tp_size", self.tp_size)
            if self.tp_size > 1 and bias and not return_bias:
                raise ValueError(
                    "bias is True with parallel_mode='row', so the sum over ranks would count it "
                    f"{self.tp_size} times. Set return_bias=True, or bias=False."
                )
        if parallel_mode == "column":
            out_features = divide("out_features", out_features, "tp_size", self.tp_size)
        self.in_features, self.out_features = int(in_features), int(out_features)
        self.use_bias, self.return_bias, self.parallel_mode = bool(bias), return_bias, parallel_mode
        self.rng_tracker_name, self.ub_name = rng_tracker_name, ub_name
        self.save_original_input = save_original_input
        self.single_grouped_weight = self.single_grouped_bias = False
        self.weight_names = [f"weight{i}" for i in range(num_gemms)]
        self.bias_names = [f"bias{i}" for i in range(num_gemms)]

        split, specs = int(parallel_mode == "row"), {}
        for weight_name, bias_name in zip(self.weight_names, self.bias_names):
            specs[weight_name] = weight_spec(out_features, in_features, init_method, split)
            if bias:
                specs[bias_name] = bias_spec(out_features, parallel_mode, self.sequence_parallel)
        self._create(specs, [] if bias else self.bias_names, params_dtype, device)

    def _build_chains(self) -> None:
        stage = GroupedDense(
            "",
            self.out_features,
            save_original_input=bool(self.save_original_input),
            groups=self.num_gemms,
            biased=self.use_bias and not self.return_bias,
        )
        self._chain = chain_of(self.in_features, stage)

    def _roles(self) -> tuple[str, tuple[str, ...]]:
        return "grouped_linear", (self.name or "",) * self.num_gemms

    def forward(
        self,
        inp: Tensor,
        m_splits: Splits,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """[..., in_features] to [..., out_features], then the list of biases if `return_bias`.

        `m_splits` gives each layer's number of rows, as a list or an integer tensor. It must add up
        to the rows of `inp`. A tensor on a GPU is not waited for, so it cannot raise: rows that it
        leaves over give 0, and counts that are negative or too many make the output NaN.

        `out` and `dgrad_out` are contiguous buffers for the output and the input's gradient.
        """
        if (out is not None or dgrad_out is not None) and torch.compiler.is_compiling():
            eager = torch.compiler.disable(GroupedLinear.forward)  # a graph would copy the buffers
            return eager(self, inp, m_splits, is_first_microbatch, out, dgrad_out)
        x = prepared_input("inp", inp)
        check_tensor("inp", x)
        sizes = on_device("m_splits", m_splits, self.num_gemms, math.prod(x.shape[:-1]), x)
        out = _checked_buffer("out", out, x, self.out_features)
        dgrad_out = _checked_buffer("dgrad_out", dgrad_out, x, self.in_features)
        biases = self._named(self.bias_names) if self.use_bias and not self.return_bias else ()
        tensors = (x, *self._named(self.weight_names), *biases, sizes, out, dgrad_out)
        y = self._run(self._chain, tensors, is_first_microbatch)
        if self.return_bias:
            return y, [bias.to(y.dtype) for bias in self._named(self.bias_names)]
        return y

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"num_gemms={self.num_gemms}, {sizes}, bias={self.use_bias}"


def _checked_buffer(name: str, buffer: Tensor | None, x: Tensor, width: int) -> Tensor | None:
    if buffer is None:
        return None
    check_tensor(name, buffer)
    shape, dtype = (*x.shape[:-1], width), autocast_dtype(x)
    if (buffer.shape, buffer.dtype, buffer.device) != (shape, dtype, x.device):
        raise ValueError(
            f"{name} is {buffer.dtype} {list(buffer.shape)} on {buffer.device}, "
            f"expected {dtype} {list(shape)} on {x.device}."
        )
    if buffer.requires_grad or not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous, and must not require a gradient.")
    return buffer.data  # layers may share it, so autograd must not watch its version
