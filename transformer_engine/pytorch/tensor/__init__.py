"""Quantizers, and the tensors that they make."""

import torch

from ..constants import DType
from ._quantizer import Quantizer
from ._saving import prepare_for_saving, restore_from_func_ctx, restore_from_saved
from ._storage import QuantizedTensorStorage, _restore_storage
from ._tensor import QuantizedTensor, _restore
from .float8_blockwise_tensor import (
    Float8BlockQuantizer,
    Float8BlockwiseQTensor,
    Float8BlockwiseQTensorStorage,
)
from .float8_tensor import (
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
    Float8TensorStorage,
)
from .identity_tensor import IdentityQuantizer, IdentityTensor, IdentityTensorStorage
from .mxfp8_tensor import MXFP8Quantizer, MXFP8Tensor, MXFP8TensorStorage
from .nvfp4_tensor import NVFP4Quantizer, NVFP4Tensor, NVFP4TensorStorage

__all__ = [
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Float8TensorStorage",
    "IdentityQuantizer",
    "IdentityTensor",
    "IdentityTensorStorage",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "prepare_for_saving",
    "restore_from_func_ctx",
    "restore_from_saved",
]

# For `torch.load(weights_only=True)`. None of these runs anything that a pickle gives it.
_CLASSES = [globals()[name] for name in __all__ if name[0].isupper()]
torch.serialization.add_safe_globals([_restore, _restore_storage, DType, *_CLASSES])
