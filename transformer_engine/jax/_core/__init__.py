"""The one `custom_vjp` under the layers, and its stages."""

from .chain import chain, dense
from .dense_stage import Dense
from .grouped import grouped_dense
from .quantizers import Quantizers
from .stages import Activate, Norm, Tap

__all__ = ["Activate", "Dense", "Norm", "Quantizers", "Tap", "chain", "dense", "grouped_dense"]
