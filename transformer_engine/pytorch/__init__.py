"""Transformer Engine for PyTorch."""

import importlib as _importlib
import typing as _typing

from ._backend.report import backends_used
from ._scaling.custom import DelayedScalingRequest, QuantizerRequest, QuantizerRole
from .attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from .constants import CPLoadBalancingStrategy, DType
from .cpu_offload import ManualOffloadSynchronizer, get_cpu_offload_context, mark_not_offload
from .cross_entropy import parallel_cross_entropy
from .distributed import CudaRNGStatesTracker, checkpoint
from .module import (
    Fp8Padding,
    Fp8Unpadding,
    GroupedLinear,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
)
from .module.base import UserBufferQuantizationMode, destroy_ub, initialize_ub
from .permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from .quantization import (
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_recipe,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    quantized_model_init,
)
from .tensor import (
    Float8BlockQuantizer,
    Float8BlockwiseQTensor,
    Float8BlockwiseQTensorStorage,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
    Float8TensorStorage,
    IdentityQuantizer,
    IdentityTensor,
    IdentityTensorStorage,
    MXFP8Quantizer,
    MXFP8Tensor,
    MXFP8TensorStorage,
    NVFP4Quantizer,
    NVFP4Tensor,
    NVFP4TensorStorage,
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
    prepare_for_saving,
    restore_from_func_ctx,
    restore_from_saved,
)
from .transformer import TransformerLayer
from .utils import (
    deinterleave_glu_tensor,
    get_cudnn_version,
    get_device_compute_capability,
    interleave_glu_tensor,
)

# Many programs use none of these, a third of the import's time. By name, their modules.
_ON_FIRST_USE = {
    "Conversion": "_convert",
    "convert": "_convert",
    "NumericsReport": "_numerics",
    "TensorNumerics": "_numerics",
    "make_graphed_callables": "graph",
    **{name: name for name in ("cpp_extensions", "graph", "ops", "optimizers")},
}


def _load(name: str) -> _typing.Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}")
    globals()[name] = value = module if name == _ON_FIRST_USE[name] else getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_FIRST_USE})


if _typing.TYPE_CHECKING:
    from . import cpp_extensions as cpp_extensions
    from . import ops, optimizers
    from ._convert import Conversion, convert
    from ._numerics import NumericsReport, TensorNumerics
    from .graph import make_graphed_callables
else:  # a type checker would take any name for good
    __getattr__ = _load

__all__ = [
    "CPLoadBalancingStrategy",
    "Conversion",
    "CudaRNGStatesTracker",
    "DType",
    "DelayedScalingRequest",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Float8TensorStorage",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "IdentityQuantizer",
    "IdentityTensor",
    "IdentityTensorStorage",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "ManualOffloadSynchronizer",
    "MultiheadAttention",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "NumericsReport",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "QuantizerRequest",
    "QuantizerRole",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TensorNumerics",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "autocast",
    "backends_used",
    "checkpoint",
    "convert",
    "deinterleave_glu_tensor",
    "destroy_ub",
    "fp8_autocast",
    "fp8_model_init",
    "get_cpu_offload_context",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "initialize_ub",
    "interleave_glu_tensor",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "mark_not_offload",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "ops",
    "optimizers",
    "parallel_cross_entropy",
    "prepare_for_saving",
    "quantized_model_init",
    "restore_from_func_ctx",
    "restore_from_saved",
]
