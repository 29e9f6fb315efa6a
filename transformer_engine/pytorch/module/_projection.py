"""The single matrix product of `Linear` and `LayerNormLinear`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend.device import Device, concatenated
from .._checks import check_choice, check_size, divide
from .._core.dense import Dense
from .._core.plumbing import Bias
from .._core.stage import Stage
from ..tensor._edges import Edges
from ._parallel import ParallelModule, with_bias
from ._parameters import Initializer, Spec, bias_spec, weight_spec

Split = Sequence[str] | Mapping[str, int] | None


def _parts(split: Split, features: int) -> dict[str, int]:
    """The prefix and the number of output features of each part."""
    if split is None:
        return {"": features}
    if isinstance(split, str) or not split or not all(isinstance(name, str) for name in split):
        raise TypeError(f"parameters_split is {split!r}, expected names, or a dict of their sizes.")
    if not isinstance(split, Mapping):
        size = divide("out_features", features, "the length of parameters_split", len(split))
        split = dict.fromkeys(split, size)
    parts = {f"{name.rstrip('_')}_": size for name, size in split.items()}
    for size in parts.values():
        check_size("A size in parameters_split", size)
    if sum(parts.values()) != features:
        raise ValueError(f"parameters_split sums to {sum(parts.values())}, expected {features}.")
    return parts


class Projection(ParallelModule):
    save_original_input, keep_fp8_weight_transpose_cache = False, True

    def _set_projection(
        self,
        sizes: tuple[int, int],
        init_method: Initializer | None,
        bias: bool,
        return_bias: bool,
        parallel_mode: str | None,
        parameters_split: Split,
    ) -> dict[str, Spec]:
        in_features, out_features = sizes
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        self.use_bias, self.return_bias, self.parallel_mode = bool(bias), return_bias, parallel_mode
        parts = _parts(parameters_split, int(out_features))
        if len(parts) > 1 and self.fuse_wgrad_accumulation:
            raise ValueError(
                "fuse_wgrad_accumulation needs one weight, but parameters_split is set."
            )
        if parallel_mode == "row":
            in_features = divide("in_features", in_features, "tp_size", self.tp_size)
        if parallel_mode == "column":
            parts = {
                p: divide("out_features", n, "tp_size", self.tp_size) for p, n in parts.items()
            }
        self.in_features, self.out_features = int(in_features), int(sum(parts.values()))
        self.weight_names = [f"{prefix}weight" for prefix in parts]
        self.bias_names = [f"{prefix}bias" for prefix in parts]

        split, specs = int(parallel_mode == "row"), {}
        for name, size in zip(self.weight_names, parts.values(), strict=True):
            specs[name] = weight_spec(size, in_features, init_method, split)
        for name, size in zip(self.bias_names, parts.values(), strict=True) if bias else ():
            specs[name] = bias_spec(size, parallel_mode, self.sequence_parallel)
        return specs

    def _finish(self, specs: dict[str, Spec], dtype: torch.dtype | None, device: Device) -> None:
        self._create(specs, [] if self.use_bias else self.bias_names, dtype, device)

    def _gather(self) -> list[Stage]:
        return self._communication("column", self.parallel_mode == "column")

    def _product_stages(self) -> list[Stage]:
        reduction = self._communication("row", self.parallel_mode == "row")
        self._late_bias = bool(reduction) and self.use_bias and not self.return_bias
        # Parts of a weight are joined in a copy, which is larger than its FP8 transpose.
        recasts = not self.keep_fp8_weight_transpose_cache and len(self.weight_names) == 1
        keeps_input = bool(self.save_original_input)
        dense = Dense(
            "", self.out_features, save_original_input=keeps_input, recasts_weight=recasts
        )
        return [dense, *reduction, *([Bias("")] if self._late_bias else [])]

    def _joined(self, names: list[str]) -> Tensor:
        if len(names) == 1:
            own = self._parameters.get(names[0])  # quicker than the attribute, where it is there
            return getattr(self, names[0]) if own is None else own
        return concatenated([getattr(self, name) for name in names])

    def _weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        """The bias is None unless this module adds it."""
        adds_bias = self.use_bias and not self.return_bias
        return self._joined(self.weight_names), self._joined(self.bias_names) if adds_bias else None

    def _project(
        self, inp: Any, norm: tuple[Any, ...], first: bool | None, fp8_output: bool, fp8_grad: bool
    ) -> Any:
        x = self._checked_input(inp, self.parallel_mode is not None, self.parallel_mode == "row")
        weight, bias = self._weight_and_bias()
        biases = (None, bias) if self._late_bias else (bias,)
        edges = Edges(fp8_output, fp8_grad) if fp8_output or fp8_grad else None
        result = self._run(self._chain, (x, *norm, weight, *biases), first, edges)
        return with_bias(result, self._joined(self.bias_names)) if self.return_bias else result

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}"
