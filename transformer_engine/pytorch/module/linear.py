"""`Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._backend.device import Device
from .._core.overlap import Overlap
from .._core.plan import chain_of
from ._parameters import Initializer
from ._projection import Projection, Split


class Linear(Projection):
    """`y = x @ weight.T + bias`, in FP8 under `autocast`. `weight` is [out_features, in_features].

    `return_bias` returns the bias instead of adding it. `parameters_split` names parts of the
    output that get their own `<name>_weight` and `<name>_bias`. `parallel_mode` splits the outputs
    ("column") or inputs ("row") over `tp_group`; with `sequence_parallel`, dimension 0 is split
    wherever features are not. `fuse_wgrad_accumulation` adds the weight's gradient to
    `weight.main_grad`. `save_original_input` keeps the input, not an FP8 copy, for the backward
    pass. Without `keep_fp8_weight_transpose_cache`, that pass casts the weight again.
    `delay_wgrad_compute` leaves the weight's gradient to `backward_dw`. See `initialize_ub` for the
    `ub_*` options. `symmetric_ar_type` is a speed hint, and has no effect.
    """

    def __init__(
        self,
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
        parameters_split: Split = None,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
        keep_fp8_weight_transpose_cache: bool = True,
    ) -> None:
        parallelism = (tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        super().__init__(name, *parallelism, fuse_wgrad_accumulation, delay_wgrad_compute)
        self._overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_wgrad)
        self.rng_tracker_name, self.ub_name = rng_tracker_name, ub_name
        self.save_original_input = save_original_input
        self.keep_fp8_weight_transpose_cache = keep_fp8_weight_transpose_cache
        options = (init_method, bias, return_bias, parallel_mode, parameters_split)
        specs = self._set_projection((in_features, out_features), *options)
        self._finish(specs, params_dtype, device)

    def _build_chains(self) -> None:
        stages = (*self._gather(), *self._product_stages())
        self._chain = chain_of(self.in_features, *self._overlap.applied(stages))

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """[..., in_features] to [..., out_features], then the bias if `return_bias`.

        `is_first_microbatch=True` quantizes the weight and keeps it for calls that pass False; it
        also overwrites `main_grad`. Under `autocast`, `fp8_output` and `fp8_grad` make the output
        and the input's gradient quantized tensors.
        """
        return self._project(inp, (), is_first_microbatch, fp8_output, fp8_grad)
