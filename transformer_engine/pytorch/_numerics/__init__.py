"""`NumericsReport`: what quantization did to each tensor of each layer."""

from .records import TensorNumerics
from .report import NumericsReport

__all__ = ["NumericsReport", "TensorNumerics"]
