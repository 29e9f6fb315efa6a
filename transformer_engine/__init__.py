"""Transformer Engine for ROCm: FP8 training of Transformers.

Importing this package imports no framework. Its `pytorch` and `jax` packages load on first use.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from . import _guard

__version__ = "2.20.2+rocm.1"

_guard.check()


def __getattr__(name: str) -> ModuleType:
    if name in ("common", "jax", "pytorch"):
        try:
            return importlib.import_module(f"{__name__}.{name}")
        except ImportError as error:  # so that hasattr() answers where the framework is missing
            raise AttributeError(f"{__name__}.{name} cannot be imported: {error}") from error
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
