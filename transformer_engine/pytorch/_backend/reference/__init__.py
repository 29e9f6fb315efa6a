"""The op table in plain PyTorch: the default for CPU tensors, and the oracle for the kernels.

It computes in float32 and quantizes bit for bit as the kernels do.
"""

from .activation import activation_backward, activation_forward, activation_remake
from .dropout import dropout_add
from .gemm import gemm
from .multi_tensor import adam, compute_scales, partial_norms, rescale, sgd
from .norm import norm_backward, norm_forward
from .quantize import dequantize, quantize, quantize_many, transpose
from .rope import join_rope, rope, split_rope
from .softmax import softmax_backward, softmax_forward
from .update_scales import update_scales

__all__ = [
    "activation_backward",
    "activation_forward",
    "activation_remake",
    "adam",
    "compute_scales",
    "dequantize",
    "dropout_add",
    "gemm",
    "join_rope",
    "norm_backward",
    "norm_forward",
    "partial_norms",
    "quantize",
    "quantize_many",
    "rescale",
    "rope",
    "sgd",
    "softmax_backward",
    "softmax_forward",
    "split_rope",
    "transpose",
    "update_scales",
]
