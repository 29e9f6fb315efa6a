"""The activations by name."""

from __future__ import annotations

import math
from typing import NamedTuple

from ._op_table import Activation


class Nonlinearity(NamedTuple):
    """The activation attributes of the op table."""

    kind: Activation
    gated: bool
    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0


ACTIVATIONS = {
    "gelu": Nonlinearity(Activation.GELU, False),
    "geglu": Nonlinearity(Activation.GELU, True),
    "qgelu": Nonlinearity(Activation.SWISH, False, alpha=1.702),
    "qgeglu": Nonlinearity(Activation.SWISH, True, alpha=1.702),
    "relu": Nonlinearity(Activation.RELU, False),
    "reglu": Nonlinearity(Activation.RELU, True),
    "srelu": Nonlinearity(Activation.SQUARED_RELU, False),
    "sreglu": Nonlinearity(Activation.SQUARED_RELU, True),
    "silu": Nonlinearity(Activation.SWISH, False),
    "swiglu": Nonlinearity(Activation.SWISH, True),
    "glu": Nonlinearity(Activation.SIGMOID, True),
    "clamped_swiglu": Nonlinearity(Activation.SWISH, True, alpha=1.702, limit=7.0, offset=1.0),
}
