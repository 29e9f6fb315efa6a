"""Under FP8 a kernel's gradient has the input's dtype, as in NVIDIA's engine, whatever its own.

JAX lets such a gradient out of `grad`, but expects the kernel's dtype everywhere else.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax.typing import Dtype

from ._parameters import is_differentiated


def taking_any_gradient(kernel: jax.Array) -> jax.Array:
    """`kernel`, for a product that gives it a gradient of another dtype."""
    tangent = getattr(kernel, "tangent", None)
    if is_differentiated(kernel) and getattr(tangent, "parent", kernel) is None:
        _promote_in_sums_of_gradients()  # it is itself an argument of `grad`
        return kernel
    return _restoring_its_dtype(kernel, kernel.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _restoring_its_dtype(kernel: jax.Array, dtype: Dtype) -> jax.Array:
    """For a scan, or whatever computed the kernel."""
    return kernel


_restoring_its_dtype.defvjp(
    lambda kernel, _: (kernel, None), lambda dtype, _, gradient: (gradient.astype(dtype),)
)


@functools.cache
def _promote_in_sums_of_gradients() -> None:
    """A penalty or a tied copy gives the kernel a second gradient, in its own dtype.

    No rule of ours can see that other use, so JAX's sum has to take the two dtypes. This changes
    only calls that would fail an assertion.
    """
    from jax._src.ad_util import add_jaxvals_p  # private, so the package must import without it

    bind = add_jaxvals_p.bind

    def promoting(*terms: Any, **parameters: Any) -> Any:
        dtypes = {term.dtype for term in terms if hasattr(term, "dtype")}
        if len(dtypes) == 2 and all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
            terms = tuple(jnp.asarray(term, jnp.promote_types(*dtypes)) for term in terms)
        return bind(*terms, **parameters)

    add_jaxvals_p.bind = promoting  # type: ignore[method-assign]
