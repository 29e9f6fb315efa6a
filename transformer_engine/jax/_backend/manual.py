"""Which axes of a `shard_map` an array varies over. JAX renamed all of this between releases."""

from __future__ import annotations

from typing import Any

import jax


def varying(tree: Any) -> frozenset[str]:
    """The axes that any leaf varies over."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(
        *(t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types)
    )


def vary(tree: Any, axes: frozenset[str]) -> Any:
    """Mark each leaf as varying over `axes`. Its gradient is then summed over those it lacked."""
    lax: Any = jax.lax

    def mark(x: jax.Array) -> jax.Array:
        if not (missing := tuple(sorted(axes - varying(x)))):
            return x
        return (
            lax.pcast(x, missing, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, missing)
        )

    return jax.tree.map(mark, tree)
