"""What the linear modules share: tensor parallelism, initialization and the fused norm."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backend.device import Device
from .._checks import check_choice, check_size, divide, prepared_input
from .._collectives import Group, check_same_shape, group_of
from .._core.norm import Norm
from .._core.overlap import Overlap
from .._core.plumbing import Tap, after_rows, before_columns
from .._core.postponed import Backlog
from .._core.stage import Stage
from ..tensor import _model_init
from . import _parameters
from ._base import GemmModule
from ._parameters import Spec


def with_bias(result: Any, bias: Any) -> tuple[Tensor, ...]:
    """A chain's outputs, with the bias second. An absent one is empty, wherever the module is."""
    out, *extras = result if isinstance(result, tuple) else (result,)
    return out, bias.to(out.dtype) if bias.numel() else out.new_empty(0), *extras


class ParallelModule(GemmModule):
    """A module whose weights may be split over the ranks of a tensor-parallel group."""

    _CHAIN_ATTRIBUTES = frozenset(
        {"tp_group", "sequence_parallel", "parallel_mode", "return_bias", "save_original_input"}
        | {
            "eps",
            "zero_centered_gamma",
            "return_layernorm_output",
            "keep_fp8_weight_transpose_cache",
        }
    )
    rng_tracker_name: str | None = None
    _has_checked_shards = False
    _overlap = Overlap()
    _specs: dict[str, Spec]

    def __init__(
        self,
        name: str | None,
        tp_group: Any,
        tp_size: int,
        sequence_parallel: bool,
        get_rng_state_tracker: Callable[[], Any] | None,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
    ) -> None:
        super().__init__()
        if delay_wgrad_compute:
            self._backlog = Backlog()
        self._weight_format = _model_init.local.format
        check_size("tp_size", tp_size)
        self.name, self.tp_group = name, tp_group
        self.tp_size = int(tp_size) if tp_group is None else tp_group.size()
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the process group to a module that was built with only its size."""
        if tp_group is not None and tp_group.size() != self.tp_size:
            raise ValueError(f"tp_group has {tp_group.size()} ranks, expected {self.tp_size}.")
        self.tp_group = tp_group

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the parameters again. Those on the meta device become real."""
        _parameters.initialize(self, self._specs, defer_init, self._fork_rng, self._weight_format)
        for name, spec in self._specs.items():
            if spec.random and self._backlog is not None:  # Megatron then waits for backward_dw
                getattr(self, name).skip_backward_post_hook = True
        self._cached_weights = (None, None)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        with _parameters.staying_quantized(self, self._specs, self._weight_format):
            super()._apply(*arguments, **options)
        return self

    def _fork_rng(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        names = (self.rng_tracker_name,) if self.rng_tracker_name else ()
        return self.get_rng_state_tracker().fork(*names)

    def _create(
        self, specs: dict[str, Spec], absent: list[str], dtype: torch.dtype | None, device: Device
    ) -> None:
        """Finish construction. An absent bias is an empty tensor, outside the state dict."""
        self._specs, self._scaler.shapes = specs, tuple(spec.shape for spec in specs.values())
        _parameters.create(self, specs, dtype, device)
        first = next(self.parameters())
        for name in absent:  # never on the meta device, from which nothing would move it
            place = "cpu" if first.is_meta else first.device
            empty = torch.empty(0, dtype=first.dtype, device=place)
            self.register_buffer(name, empty, persistent=False)
        self._build_chains()
        self.reset_parameters(defer_init=first.is_meta)

    def _group(self) -> Group | None:
        return None if self.tp_group is None else group_of(self.tp_group)

    def _communication(self, mode: str, active: bool) -> list[Stage]:
        group = self._group()
        if group is None or not active:
            return []
        return [(before_columns if mode == "column" else after_rows)(group, self.sequence_parallel)]

    def _checked_input(self, inp: Any, parallel: bool, scatters: bool) -> Tensor:
        x = prepared_input("inp", inp)
        if parallel and self.tp_size > 1:
            if self.tp_group is None:
                raise RuntimeError("tp_size is over 1: call set_tensor_parallel_group first.")
            if self.sequence_parallel and x.ndim < 2:
                raise ValueError("inp has one dimension, but sequence parallelism splits tokens.")
            if self.sequence_parallel and scatters:
                divide("The first dimension of inp", x.shape[0], "tp_size", self.tp_size)
            elif self.sequence_parallel and not torch.compiler.is_compiling():
                self._check_shards(x)
        return x

    def _check_shards(self, x: Tensor) -> None:
        """On a GPU only the first call is checked, because the host has to wait for the answer."""
        group = self._group()
        if group is not None and (x.is_cpu or (x.is_cuda and not self._has_checked_shards)):
            check_same_shape("inp", x, group)
            self._has_checked_shards = True


class FusedNorm:
    """The attributes and stages of a module that begins with a norm."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    sequence_parallel: bool

    def _set_norm(
        self,
        width: int,
        normalization: str,
        eps: float,
        zero_centered_gamma: bool,
        returned: bool,
        gathered: bool,
    ) -> dict[str, Spec]:
        check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
        self.normalization, self.eps = normalization, eps
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = returned
        self.return_layernorm_output_gathered = gathered
        centered = normalization == "LayerNorm"
        if not centered:
            self.layer_norm_bias = None
        options = (centered, zero_centered_gamma, self.sequence_parallel)
        return _parameters.norm_specs("layer_norm_", (width,), *options)

    def _norm(self, opens_skip: bool = False) -> Norm:
        centered, eps = self.normalization == "LayerNorm", _parameters.checked_eps(self.eps)
        return Norm("layer_norm_", centered, eps, bool(self.zero_centered_gamma), opens_skip)

    def _norm_stages(self, communication: list[Stage]) -> list[Stage]:
        tap: list[Stage] = [Tap()] if self.return_layernorm_output else []
        if self.return_layernorm_output_gathered and self.sequence_parallel:
            return [self._norm(), *communication, *tap]
        return [self._norm(), *tap, *communication]
