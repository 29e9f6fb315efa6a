"""The attention back ends."""

from .composed import backward, forward

__all__ = ["backward", "forward"]
