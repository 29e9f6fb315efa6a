"""What a stage of a chain is, and the stages around the products."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...common._activations import Nonlinearity
from .._backend import ops
from .._backend.quantized import Forms, Request, static
from .explicit import Spec

Shape = tuple[int, ...]
Want = tuple[Request, Array | None]  # with the delayed scale
AS_IS: Want = (Request(), None)
_FLOATS = (jnp.float32, jnp.float16, jnp.bfloat16)


def check_array(name: str, x: Any, shape: Shape | None = None) -> None:
    if x is None:
        return
    if getattr(x, "dtype", None) not in _FLOATS:
        found = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"{name} is {found}, expected an array of float32, float16 or bfloat16.")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {list(shape)}.")


def is_axis(axis: Any, rank: int) -> bool:
    return isinstance(axis, Integral) and -rank <= int(axis) < rank


def as_dtype(x: Array | None, dtype: Any) -> Any:
    return None if x is None else x.astype(dtype)


class Stage:
    """A pytree of parameters. It says in which forms it wants its input and its output's
    gradient, and its neighbours produce just those, which is all there is to fusion."""

    def output_shape(self, shape: Shape) -> Shape:
        """Also checks the parameters."""
        return shape

    def output_spec(self, spec: Spec) -> Spec:
        """On a mesh with explicit axes."""
        return spec

    def wants_input(self, training: bool) -> Want:
        return AS_IS

    def wants_gradient(self, dtype: Any) -> Want:
        return AS_IS

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        """The output, and what `backward` needs."""
        raise NotImplementedError

    def backward(
        self, dy: Forms, saved: Any, want: Want, dtype: Any, extra: Array | None
    ) -> tuple[Forms, Stage]:
        """The cotangents of the input and of the stage. Norm and Dense add `extra` to the first."""
        raise NotImplementedError


def _produced(produce: Any, depth: int, want: Want) -> Forms:
    """`produce(request, scale)` can only take its last `depth` axes for the columns."""
    request, scale = want
    if request.depth == depth:
        return produce(request, scale)
    return ops.quantize(produce(Request(depth=depth), None).plain, *want)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm(Stage):
    """Normalizes the last axis: LayerNorm if there is `beta`, and RMSNorm otherwise."""

    gamma: Array
    beta: Array | None = None
    eps: float = static(default=1e-6)
    zero_centered_gamma: bool = static(default=False)

    def output_shape(self, shape: Shape) -> Shape:
        check_array("gamma", self.gamma, shape[-1:])
        check_array("beta", self.beta, shape[-1:])
        return shape

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        gamma, beta = self.gamma.astype(dtype), as_dtype(self.beta, dtype)
        options, fused = (float(self.eps), bool(self.zero_centered_gamma)), want[0].depth == 1
        y, mean, rstd = ops.norm_forward(x.plain, gamma, beta, options, *(want if fused else AS_IS))
        saved = {"x": x.plain, "gamma": gamma, "mean": mean, "rstd": rstd}
        return y if fused else ops.quantize(y.plain, *want), saved

    def backward(
        self, dy: Forms, saved: Any, want: Want, dtype: Any, extra: Array | None
    ) -> tuple[Forms, Stage]:
        dx, dgamma, dbeta = ops.norm_backward(
            dy.plain, saved, extra, bool(self.zero_centered_gamma)
        )
        dbeta = None if self.beta is None else as_dtype(dbeta, self.beta.dtype)
        grads = replace(self, gamma=dgamma.astype(self.gamma.dtype), beta=dbeta)
        return ops.quantize(dx, *want), grads


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Activate(Stage):
    """[..., 2 if gated else 1, n] to [..., n]."""

    function: Nonlinearity = static()

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-2:-1] != (parts := (1 + self.function.gated,)):
            raise ValueError(
                f"The activation's input has shape {list(shape)}, "
                f"expected {parts[0]} as its last size but one."
            )
        return (*shape[:-2], shape[-1])

    def output_spec(self, spec: Spec) -> Spec:
        return (*spec[:-2], spec[-1])

    def forward(self, x: Forms, want: Want, dtype: Any, training: bool) -> tuple[Forms, Any]:
        y = _produced(lambda *w: ops.activation_forward(x.plain, self.function, *w), 1, want)
        return y, x.plain

    def backward(
        self, dy: Forms, saved: Any, want: Want, dtype: Any, extra: Array | None
    ) -> tuple[Forms, Stage]:
        operands = (dy.plain, saved, self.function)
        return _produced(lambda *w: ops.activation_backward(*operands, *w), 2, want), self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tap(Stage):
    """The chain also returns the unquantized input of the Dense that follows."""
