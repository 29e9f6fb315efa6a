"""Transformer Engine for JAX. The layers are in `flax`. Nothing here imports PyTorch."""

from . import attention, cpp_extensions, dense, flax, quantize, sharding, softmax
from .quantize import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from .sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "attention",
    "autocast",
    "cpp_extensions",
    "dense",
    "flax",
    "fp8_autocast",
    "quantize",
    "sharding",
    "softmax",
    "update_collections",
]
