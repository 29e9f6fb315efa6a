"""The attention layers, at the path where NVIDIA's engine has them."""

from ._dot_product_attention import DotProductAttention
from ._layer import TransformerLayer, TransformerLayerType, extend_logical_axis_rules
from ._multi_head_attention import MultiHeadAttention
from ._positions import RelativePositionBiases

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]
