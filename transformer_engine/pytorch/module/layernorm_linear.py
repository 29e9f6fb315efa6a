"""`LayerNormLinear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._backend.device import Device
from .._checks import check_choice
from .._core.overlap import Overlap
from .._core.plan import chain_of
from ._parallel import FusedNorm
from ._parameters import Initializer
from ._projection import Projection, Split


class LayerNormLinear(Projection, FusedNorm):
    """A norm, then `Linear`, whose options it shares. Under `autocast` the norm writes FP8.

    `normalization` is "LayerNorm" or "RMSNorm". `zero_centered_gamma` multiplies by
    `1 + layer_norm_weight`. `return_layernorm_output` also returns the norm's result: this rank's
    tokens, or all of them with `return_layernorm_output_gathered`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
        keep_fp8_weight_transpose_cache: bool = True,
    ) -> None:
        parallelism = (tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        super().__init__(name, *parallelism, fuse_wgrad_accumulation, delay_wgrad_compute)
        self._overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_wgrad)
        if self.tp_size > 1:  # a rank would normalize only its own features
            check_choice("parallel_mode", parallel_mode, (None, "column"))
        self.ub_name = ub_name
        self.keep_fp8_weight_transpose_cache = keep_fp8_weight_transpose_cache
        options = (init_method, bias, return_bias, parallel_mode, parameters_split)
        specs = self._set_projection((in_features, out_features), *options)
        returns = (return_layernorm_output, return_layernorm_output_gathered)
        norm = self._set_norm(self.in_features, normalization, eps, zero_centered_gamma, *returns)
        self._finish({**norm, **specs}, params_dtype, device)

    def _build_chains(self) -> None:
        stages = (*self._norm_stages(self._gather()), *self._product_stages())
        self._chain = chain_of(self.in_features, *self._overlap.applied(stages))

    def forward(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """As `Linear.forward`. The norm's result, if it is returned, comes last."""
        norm = (self.layer_norm_weight, self.layer_norm_bias)
        return self._project(inp, norm, is_first_microbatch, fp8_output, fp8_grad)
