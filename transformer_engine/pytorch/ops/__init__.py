"""Operations that fuse with their neighbours in a `Sequential`."""

from . import basic, fused
from .basic import *  # noqa: F403
from .fuser import (
    register_backward_fusion,
    register_forward_backward_fusion,
    register_forward_fusion,
)
from .linear import Linear
from .op import BasicOperation, FusedOperation, FusibleOperation
from .sequential import Sequential

__all__ = [
    "BasicOperation",
    "FusedOperation",
    "FusibleOperation",
    "Linear",
    "Sequential",
    "fused",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]
__all__ += basic.__all__
