"""Linear layers and norms."""

from ._norms import LayerNorm, RMSNorm
from .base import UserBufferQuantizationMode, destroy_ub, initialize_ub
from .fp8_padding import Fp8Padding, Fp8Unpadding
from .grouped_linear import GroupedLinear
from .layernorm_linear import LayerNormLinear
from .layernorm_mlp import LayerNormMLP
from .linear import Linear

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "UserBufferQuantizationMode",
    "destroy_ub",
    "initialize_ub",
]
