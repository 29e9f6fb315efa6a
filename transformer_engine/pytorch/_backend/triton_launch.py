"""A launch of a Triton kernel as a value, so that it can also be compiled with no card."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


def why_not_on(device: torch.device) -> str:
    """Why the kernels cannot run on a device; empty if they can."""
    # Triton's own functions, such as this one, are made for one mode when it is imported.
    if device.type == "cuda" or (
        device.type == "cpu" and not isinstance(tl.sum, triton.JITFunction)
    ):
        return ""
    return (
        f"the tensors are on {device}, but Triton needs a GPU, "
        "or the CPU with TRITON_INTERPRET=1 set before it is imported"
    )


def is_ragged(sizes: Iterable[int], tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether Triton may have to move values one by one: it knows only of multiples of 16.

    Each value then has a mask of its own, which AMD's cards keep in their few scalar registers.
    """
    addresses = (tensor.data_ptr() for tensor in tensors if tensor is not None)
    return any(number % 16 for number in (*sizes, *addresses))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: Sequence[Any]
    constants: dict[str, Any]  # with the compiler's options

    @property
    def keywords(self) -> dict[str, Any]:
        """From Triton 3.10 on, a product and a sum are fused only on request."""
        return {"enable_fp_fusion": True, **self.constants}

    def run(self, device: torch.device | None = None) -> Any:
        """On the current stream of `device`, by default that of the first argument. The result is
        the kernel as Triton compiled it, if it did."""
        if not self.programs:
            return None
        arguments = self.arguments
        device = arguments[0].device if device is None else device
        if device.type == "cpu":  # with NumPy 2.4, Triton 3.6 interprets loops only to a constant
            arguments = [tl.constexpr(a) if isinstance(a, int) else a for a in arguments]
        elif device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.kernel[(self.programs,)](*arguments, **self.keywords)
        return self.kernel[(self.programs,)](*arguments, **self.keywords)
