"""The softmax of attention scores, as a Flax module."""

from __future__ import annotations

from flax import linen as nn
from jax import Array

from .._attention.options import AttnSoftmaxType, member_of
from .._attention.request import as_floats, over_scores, sinks_of
from ..softmax import SoftmaxFusionType, softmax


class Softmax(nn.Module):
    """softmax(scale_factor · (inputs + bias)) over the keys. It has no parameters."""

    scale_factor: float = 1.0
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED
    softmax_type: AttnSoftmaxType = AttnSoftmaxType.VANILLA_SOFTMAX

    def __call__(
        self,
        inputs: Array,
        mask: Array | None = None,
        bias: Array | None = None,
        softmax_offset: Array | None = None,
    ) -> Array:
        """Return the shape and dtype of `inputs`, [b, h, sq, skv].

        `mask`, in which non-zero hides, and `bias` have that shape, with 1 for any of its sizes.
        `softmax_offset` is [1, h, 1, 1], for the learnable softmax.
        """
        kind = member_of(AttnSoftmaxType, "softmax_type", self.softmax_type)
        inputs = over_scores("inputs", as_floats("inputs", inputs), inputs.shape)
        if bias is not None:
            inputs += over_scores("bias", bias, inputs.shape).astype(inputs.dtype)
        sinks = sinks_of(kind, softmax_offset, inputs.shape[1])
        return softmax(
            inputs, mask, self.scale_factor, self.softmax_fusion_type, softmax_offset=sinks
        )
