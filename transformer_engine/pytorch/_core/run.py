"""What the stages of a chain share during one pass, forward or backward."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backend.memory import Empty
from .operand import AS_IS, Operand, Request, allocate

NO_SLOTS = ((None,), (None,))

# A smaller GEMM takes the GPU less time than the host needs to allocate and clear a workspace.
_LEAST_PRODUCTS_FOR_WORKSPACE = 1 << 26


class Views(tuple[Tensor, ...]):
    """Each value of a vector."""

    whole: Tensor

    @classmethod
    def of(cls, vector: Tensor) -> Views:
        views = cls(vector.split(1))
        views.whole = vector
        return views


class Run:
    """One pass. `slots` are delayed scaling's scales and amaxes, or NO_SLOTS."""

    __slots__ = (
        "_workspace", "_workspace_bytes", "amaxes", "empty", "extras", "link", "main_grads", "ops",
        "passes", "postponed", "ready", "scales", "skip", "weights",
    )  # fmt: skip

    def __init__(self, ops: Any, empty: Empty, workspace_bytes: int, slots: Any) -> None:
        self.ops, self.empty, (self.scales, self.amaxes) = ops, empty, slots
        self._workspace_bytes = workspace_bytes
        self._workspace: Tensor | None = None
        self.weights: Sequence[Operand] = ()  # forward: each Dense stage's weight, ready for use
        self.extras: list[Tensor] = []  # the chain's further outputs, or their gradients
        self.skip: Tensor | None = None  # what travels around the chain, as a residual
        self.main_grads: Any = None  # backward: where weight gradients accumulate
        self.postponed: Any = None  # backward: the list of jobs, if weight gradients are to wait
        self.ready = False  # forward: kernels can read the parameters as they are
        self.passes: Any = None  # those of attention's back end, if the chain has that stage
        self.link: Any  # set by the stages of overlap.py, for each other

    def for_later(self) -> Run:
        """A copy for a postponed job, which keeps neither the job nor the workspace alive."""
        later = copy.copy(self)
        later.postponed = later._workspace = None
        return later

    def with_scale(self, scale: Tensor | None) -> Run:
        """A copy whose slot 0 has this scale, and records no amax."""
        again = copy.copy(self)
        again.scales, again.amaxes = (scale,), (None,)
        return again

    def sink(
        self, like: Tensor, shape: Sequence[int], request: Request, plain: Tensor | None = None
    ) -> tuple[Operand, tuple[Any, ...]]:
        slot = request.slot
        scale, amax = (None, None) if slot < 0 else (self.scales[slot], self.amaxes[slot])
        return allocate(like, shape, request, scale, amax, plain, self.empty)

    def convert(self, x: Tensor, request: Request) -> Operand:
        """Serve a request from a tensor whose producer could not."""
        if request is AS_IS:
            return Operand(x.shape, x)
        operand, sink = self.sink(x, x.shape, request, x)
        self.ops.quantize(x, *sink)
        return operand

    def convert_many(self, tensors: list[Tensor], requests: list[Request]) -> list[Operand]:
        """In one launch, if the tensors are treated alike."""
        pairs = list(zip(tensors, requests))
        if requests[0] is AS_IS or len({(x.dtype, request[:4]) for x, request in pairs}) > 1:
            return [self.convert(x, request) for x, request in pairs]
        made = [self.sink(x, x.shape, request, x) for x, request in pairs]
        columns = zip(*[sink for _, sink in made])
        self.ops.quantize_many(
            tensors, *[list(c) if isinstance(c[0], Tensor) else c[0] for c in columns]
        )
        return [operand for operand, _ in made]

    def with_transpose(self, operand: Operand) -> Operand:
        """Give an operand with one scale its column-wise form."""
        operand.data_t = self.empty(tuple(operand.data.shape[::-1]), torch.uint8)
        operand.scale_inv_t = operand.scale_inv.clone()
        self.ops.transpose(operand.data, operand.data_t)
        return operand

    def workspace(self, products: int) -> Tensor | None:
        """For a GEMM with this many multiplications. It comes from PyTorch's allocator each pass,
        which is safe across streams and graph captures."""
        if isinstance(products, int) and products < _LEAST_PRODUCTS_FOR_WORKSPACE:
            return None
        if self._workspace is None and self._workspace_bytes:
            self._workspace = self.empty((self._workspace_bytes,), torch.uint8)
        return self._workspace
