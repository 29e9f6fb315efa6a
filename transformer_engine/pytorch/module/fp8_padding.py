"""`Fp8Padding` and `Fp8Unpadding`. `GroupedLinear` needs neither, but frameworks call them."""

from __future__ import annotations

import torch
from torch import Tensor

from ...common._formats import Scaling, round_up
from ...common._policy import Policy
from .. import _splits
from .._backend.moe.layout import aligned_starts, moved, upload
from .._checks import check_size
from .._permutation import Gather, Scatter, checked_values
from .._scaling import region


def _alignment_under(policy: Policy | None) -> int:
    if policy is not None and policy.factory is not None:
        return policy.factory.alignment
    return 32 if policy and policy.input.scaling >= Scaling.MX_1D else 16


class _Padding(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        check_size("num_gemms", num_gemms)
        if align_size is not None:
            check_size("align_size", align_size)
        self.num_gemms, self.align_size = num_gemms, align_size

    def _layout(
        self, inp: Tensor, m_splits: _splits.Splits, is_padded: bool
    ) -> tuple[Tensor, Tensor | None, list[int]]:
        """The input, each row's padded place (None if no group needs padding), and padded sizes."""
        x = checked_values("inp", inp, (None, None))
        if self.align_size is None:  # kept, so that a recomputation outside autocast agrees
            self.align_size = _alignment_under(region.local.thread.frame.policy)
        sizes = _splits.as_list("m_splits", m_splits, self.num_gemms)
        padded = [round_up(size, self.align_size) for size in sizes]
        name = f"m_splits, padded to multiples of {self.align_size}," if is_padded else "m_splits"
        _splits.check_total(name, padded if is_padded else sizes, x.shape[0])
        if padded == sizes:
            return x, None, padded
        counts = upload(sizes, x)
        _, places = moved(counts, aligned_starts(counts, self.align_size), sum(sizes))
        return x, places.int()[:, None], padded


class Fp8Padding(_Padding):
    """Pads each of `num_gemms` groups of rows with zeros, to a multiple of `align_size`.

    By default that is 16; or, if the first call is under such a recipe, 32 for MXFP8 and a
    `CustomRecipe`'s `quantization_alignment`.
    """

    def forward(self, inp: Tensor, m_splits: _splits.Splits) -> tuple[Tensor, list[int]]:
        """`inp` is [sum(m_splits), width]. Returns the padded rows, and the padded `m_splits`."""
        x, places, padded = self._layout(inp, m_splits, False)
        return x if places is None else Scatter.apply(x, places, sum(padded), None)[0], padded


class Fp8Unpadding(_Padding):
    """Undoes an `Fp8Padding` with the same arguments."""

    def forward(self, inp: Tensor, m_splits: _splits.Splits) -> Tensor:
        """`m_splits` are the sizes before padding. Returns [sum(m_splits), width]."""
        x, places, _ = self._layout(inp, m_splits, True)
        return x if places is None else Gather.apply(x, places, None, None)[0]
