"""Transformer Engine for JAX. The layers are in `flax`. Nothing here imports PyTorch."""

from . import sharding
from .sharding import MeshResource

__all__ = ["MeshResource", "sharding"]
