"""`convert`: from a model of `torch.nn` or Hugging Face layers to one that runs in FP8."""

from .conversion import Conversion, convert

__all__ = ["Conversion", "convert"]
