"""`LayerNormMLP`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from .._backend.device import Device
from .._checks import check_size, divide
from .._core.activation import activation_stage
from .._core.dense import Dense
from .._core.overlap import Overlap
from .._core.plan import chain_of
from .._core.plumbing import Bias
from ._parallel import FusedNorm, ParallelModule, with_bias
from ._parameters import Initializer, bias_spec, weight_spec

_WEIGHTS = ("layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc2_weight")
_BIASES = ("fc1_bias", "fc2_bias")


class LayerNormMLP(ParallelModule, FusedNorm):
    """A norm, a linear layer, an activation and a second linear layer, as one autograd node.

    `activation` is gelu, qgelu, relu, srelu or silu; a gated form (geglu, qgeglu, reglu, sreglu,
    swiglu, glu); or clamped_swiglu, whose `activation_params` are "limit", "alpha" and
    "glu_linear_offset". A gate doubles the rows of `fc1_weight`: the first half is activated.
    `set_parallel_mode` splits the hidden features over `tp_group`. `checkpoint` recomputes the
    forward pass instead of keeping its results, and `recompute_activation` only the activation.
    `seq_length` and `micro_batch_size` are speed hints, and have no effect. The other options are
    those of `LayerNormLinear`.
    """

    _GEMMS = 2
    _CHAIN_ATTRIBUTES = ParallelModule._CHAIN_ATTRIBUTES | {
        "activation",
        "activation_params",
        "recompute_activation",
    }
    keep_fp8_weight_transpose_cache, recompute_activation = True, False
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = "cuda",
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
        keep_fp8_weight_transpose_cache: bool = True,
        recompute_activation: bool = False,
    ) -> None:
        parallelism = (tp_group, tp_size, sequence_parallel, get_rng_state_tracker)
        super().__init__(name, *parallelism, fuse_wgrad_accumulation, delay_wgrad_compute)
        self._overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_wgrad)
        check_size("hidden_size", hidden_size)
        check_size("ffn_hidden_size", ffn_hidden_size)
        self.hidden_size, self.use_bias, self.return_bias = (
            int(hidden_size),
            bool(bias),
            return_bias,
        )
        self.activation, self.activation_params = activation, activation_params
        self.set_parallel_mode, self.checkpoint = set_parallel_mode, checkpoint
        self.keep_fp8_weight_transpose_cache = keep_fp8_weight_transpose_cache
        self.recompute_activation = recompute_activation
        ranks = self.tp_size if set_parallel_mode else 1
        self.size_per_partition = divide("ffn_hidden_size", int(ffn_hidden_size), "tp_size", ranks)
        gated = activation_stage(activation, activation_params).gated
        self._fc1_features = wide = self.size_per_partition * (1 + gated)

        returns = (return_layernorm_output, return_layernorm_output_gathered)
        specs = self._set_norm(hidden_size, normalization, eps, zero_centered_gamma, *returns)
        specs["fc1_weight"] = weight_spec(wide, hidden_size, init_method, 0)
        if bias:
            specs["fc1_bias"] = bias_spec(wide, "column", self.sequence_parallel)
        fc2_shape = (hidden_size, self.size_per_partition)
        specs["fc2_weight"] = weight_spec(*fc2_shape, output_layer_init_method, 1)
        if bias:
            mode = "row" if set_parallel_mode else None
            specs["fc2_bias"] = bias_spec(hidden_size, mode, self.sequence_parallel)
        self._create(specs, [] if bias else ["fc1_bias", "fc2_bias"], params_dtype, device)

    def _build_chains(self) -> None:
        activation = activation_stage(self.activation, self.activation_params)
        recasts = not self.keep_fp8_weight_transpose_cache
        repeats = activation if self.recompute_activation else None
        fc1 = Dense("fc1_", self._fc1_features, recasts_weight=recasts)
        fc2 = Dense("fc2_", self.hidden_size, 1, recasts_weight=recasts, repeats=repeats)
        norm = self._norm_stages(self._communication("column", self.set_parallel_mode))
        reduction = self._communication("row", self.set_parallel_mode)
        self._late_bias = bool(reduction) and self.use_bias and not self.return_bias
        tail = [*reduction, Bias("fc2_")] if self._late_bias else reduction
        stages = self._overlap.applied((*norm, fc1, activation, fc2, *tail))
        self._chain = chain_of(self.hidden_size, *stages)
        block = (self._norm(opens_skip=True), fc1, activation, replace(fc2, adds_skip=True))
        self._block_chain = chain_of(self.hidden_size, *block)
        self._biased_block_chain = chain_of(self.hidden_size, Bias(""), *block)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_biased_block_chain" not in state:  # a whole pickle may lack it
            self._build_chains()

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """[..., hidden_size] to the same; then `fc2_bias` and the norm's result, if returned."""
        x = self._checked_input(inp, self.set_parallel_mode, scatters=False)
        bias = self.fc2_bias if self.use_bias and not self.return_bias else None
        fc1 = (self.fc1_weight, self.fc1_bias if self.use_bias else None)
        fc2 = (self.fc2_weight, None, bias) if self._late_bias else (self.fc2_weight, bias)
        tensors = (x, self.layer_norm_weight, self.layer_norm_bias, *fc1, *fc2)
        if self.checkpoint and torch.is_grad_enabled():
            result = recomputed(
                lambda *tensors: self._run(self._chain, tensors, is_first_microbatch),
                *tensors,  # one by one, so that a change in place is noticed
                use_reentrant=False,
                preserve_rng_state=False,
            )
        else:
            result = self._run(self._chain, tensors, is_first_microbatch)
        return with_bias(result, self.fc2_bias) if self.return_bias else result

    def _roles(self) -> tuple[str, tuple[str, ...]]:
        prefix = f"{self.name}." if self.name else ""
        return "linear", (f"{prefix}fc1", f"{prefix}fc2")

    def _can_fuse_residual(self) -> bool:
        """Whether `_residual_block` may stand in for a call that nobody watches."""
        parallel = self.set_parallel_mode and self.tp_size > 1
        return not (parallel or self.return_layernorm_output or self.checkpoint)

    def _residual_block(
        self, branch: Tensor, residual: Tensor, first: bool | None, bias: Tensor | None = None
    ) -> Tensor:
        """`h + mlp(h)` for `h = branch + bias + residual`. The chain does the adding."""
        own = self._block_tensors()
        rest = (*own[:2], residual, *own[2:])
        if bias is None:
            return self._run(self._block_chain, (branch, *rest), first)
        return self._run(self._biased_block_chain, (branch, bias, *rest), first)

    def _block_tensors(self) -> list[Any]:
        gamma, beta, fc1, fc2 = self._named(_WEIGHTS)
        fc1_bias, fc2_bias = self._named(_BIASES) if self.use_bias else (None, None)
        return [gamma, beta, fc1, fc1_bias, fc2, fc2_bias]

    def extra_repr(self) -> str:
        sizes = f"{self.hidden_size}, {self.size_per_partition}"
        return f"{sizes}, {self.normalization}, {self.activation}, bias={self.use_bias}"
