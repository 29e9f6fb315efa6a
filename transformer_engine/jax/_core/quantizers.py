"""How the three tensors of a product are quantized, and how their amaxes get out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ...common._policy import Policy
from .._backend import manual
from .._backend.device import target
from .._backend.ops import largest_over
from .._backend.quantized import Forms, Request, static

INPUT, WEIGHT, GRADIENT = range(3)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizers:
    """Without a policy, nothing is quantized.

    Under delayed scaling `scales` is float32 [3], for the input, the weight and the gradient. Its
    cotangent is the three amaxes. `checkpoint_name` names what is kept for the backward pass.
    """

    policy: Policy | None = static(default=None)
    scales: Array | None = None
    checkpoint_name: str | None = static(default=None)

    @property
    def backward(self) -> str:
        """One of "fp8", "dequantized" and "high_precision"."""
        return "high_precision" if self.policy is None else self.policy.backward_override or "fp8"

    def check(self) -> None:
        if self.policy is not None and (reason := target().arch.why_no_fp8):
            raise RuntimeError(reason)
        delayed = self.policy is not None and self.policy.history is not None
        found = None if self.scales is None else f"{self.scales.dtype}{list(self.scales.shape)}"
        if found != (expected := "float32[3]" if delayed else None):
            raise ValueError(f"The scales are {found}, expected {expected} under this recipe.")

    def fast(self, gemm: int) -> bool:
        """For the forward (0), input-gradient (1) or weight-gradient (2) product."""
        return self.policy is not None and self.policy.fast_accumulation[gemm]

    def want(self, role: int, depth: int, training: bool) -> tuple[Request, Array | None]:
        """The forms of a tensor that the products need, and its delayed scale."""
        policy, backward = self.policy, self.backward if training else None
        if policy is None or (role == GRADIENT and backward != "fp8"):
            return Request(depth=depth), None
        cast = (policy.input, policy.weight, policy.gradient)[role]
        cast = cast._replace(format=cast.format.in_flavour(target().arch.fp8))
        # The forward product sums over the input's columns, and over the weight's rows.
        rowwise, columnwise = (backward == "fp8" or role == own for own in (INPUT, WEIGHT))
        scale = None if self.scales is None else self.scales[role : role + 1]
        plain, amax = backward == "high_precision", training and scale is not None
        return Request(cast, plain, rowwise, columnwise, amax, depth=depth), scale

    def watches(self, dtype: Any) -> bool:
        """A cast saturates, which would hide an overflow from a loss scale. Column sums show it."""
        return dtype == jnp.float16 and self.backward == "fp8"

    def marked(self, dy: Forms, dtype: Any, *gradients: Array) -> Sequence[Array]:
        """They become NaN if a watched `dy` held an infinity."""
        if not self.watches(dtype):
            return gradients
        return [x + (dy.column_sum * 0).sum().astype(x.dtype) for x in gradients]

    def named(self, kept: Any) -> Any:
        name = self.checkpoint_name
        return kept if name is None else jax.tree.map(lambda x: checkpoint_name(x, name), kept)

    def cotangent(self, amaxes: Sequence[Array]) -> Quantizers:
        """JAX would add up the amaxes of all who share the scales. This takes their maximum."""
        if self.scales is None:
            return self
        found = jnp.concatenate(amaxes)
        found = largest_over(found, sorted(manual.varying(found) - manual.varying(self.scales)))
        return replace(self, scales=_largest_if_shared(found, self.scales))


@jax.custom_batching.custom_vmap
def _largest_if_shared(amaxes: Array, scales: Array) -> Array:
    return amaxes


@_largest_if_shared.def_vmap
def _(size: int, mapped: Sequence[bool], amaxes: Array, scales: Array) -> tuple[Array, bool]:
    if mapped[1]:
        return _largest_if_shared(jnp.broadcast_to(amaxes, scales.shape), scales), True
    return _largest_if_shared(amaxes.max(0), scales), False
