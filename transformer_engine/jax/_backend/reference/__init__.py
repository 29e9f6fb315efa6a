"""The ops on matrices, in `jax.numpy`: the default on the CPU, and the oracle for the kernels.

It computes in float32 and quantizes bit for bit as the kernels do, but XLA may take a subnormal
float32 for zero.
"""

from .gemm import gemm
from .producers import (
    activation_backward,
    activation_forward,
    norm_backward,
    norm_forward,
    quantize,
)

__all__ = [
    "activation_backward",
    "activation_forward",
    "gemm",
    "norm_backward",
    "norm_forward",
    "quantize",
]
