"""The linear layers and norms, at the path where NVIDIA's engine has them."""

from ._base import (
    TransformerEngineBase,
    make_dot_general_cls,
    make_grouped_dense_cls,
    wrap_function_in_te_state_module,
)
from ._dense import DenseGeneral, LayerNorm, LayerNormDenseGeneral
from ._mlp import LayerNormMLP
from ._softmax import Softmax

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "Softmax",
    "TransformerEngineBase",
    "make_dot_general_cls",
    "make_grouped_dense_cls",
    "wrap_function_in_te_state_module",
]
