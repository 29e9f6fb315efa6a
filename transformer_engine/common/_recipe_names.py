"""The recipes by their short names, each with the family of its GEMMs' scales."""

from __future__ import annotations

from . import recipe

RECIPES: dict[str, tuple[type[recipe.Recipe], str]] = {
    "delayed": (recipe.DelayedScaling, "tensor"),
    "current": (recipe.Float8CurrentScaling, "tensor"),
    "block": (recipe.Float8BlockScaling, "block"),
    "mxfp8": (recipe.MXFP8BlockScaling, "mx"),
}
