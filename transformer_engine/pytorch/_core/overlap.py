"""Sequence parallelism whose collectives run beside the GEMMs.

A gather becomes one broadcast from each rank, and a reduce-scatter one reduction to each rank. The
GEMM is cut at the same rows, so it works on one rank's tokens while another's travel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ...common._formats import Scaling
from .._backend.memory import PLAIN_TYPES
from .._collectives import Group, process_group_of, reduce_scatter
from .dense import Dense
from .gather import cast_alike, gathered
from .matmul import Factor, fp8_product, plain_product
from .operand import AS_IS, Operand, Request
from .plumbing import Communicate
from .run import Run
from .stage import Saved, Step

enabled = False  # from initialize_ub until destroy_ub


def _may_overlap(x: Tensor) -> bool:
    """A compiled graph keeps whole collectives, which the compiler schedules."""
    return enabled and type(x) in PLAIN_TYPES and not x.is_meta and x.numel() > 0


class _Arrivals(NamedTuple):
    """A gather under way."""

    works: list[Any]  # by rank
    rank: int
    transposed: Operand | None  # needs its column-wise form when all is there

    def finish(self, run: Run) -> None:
        for work in self.works:
            work.wait()
        if self.transposed is not None:
            run.with_transpose(self.transposed)


def _start_gather(run: Run, x: Tensor, request: Request, group: Group) -> Operand | None:
    """The whole sequence, which is still to arrive; None if it cannot come in parts."""
    shape, own = (len(x) * group.size, *x.shape[1:]), x
    if request is AS_IS:
        whole = Operand(shape, buffer := run.empty(shape, x.dtype))
    else:
        tokens = x.numel() // x.shape[-1]
        aligned = not (tokens % request.alignment or x.shape[-1] % request.alignment)
        one_scale = request.cast.scaling in (Scaling.TENSOR, Scaling.CURRENT)
        if request.plain or request.column_sum or not (aligned and one_scale):
            return None
        part = cast_alike(run, x, request, group)
        own, buffer = part.data, run.empty((tokens * group.size, x.shape[-1]), part.data.dtype)
        whole = Operand(shape, None, request.cast, buffer, part.scale_inv)
    ranks, parts = process_group_of(group), buffer.chunk(group.size)
    parts[ranks.rank()].copy_(own)
    works = [
        dist.broadcast(part, group=ranks, async_op=True, group_src=source)
        for source, part in enumerate(parts)
    ]
    run.link = _Arrivals(works, ranks.rank(), whole if request.columnwise else None)
    return whole


@dataclass(frozen=True)
class OverlappedCommunicate(Communicate):
    """Starts the gather for its `OverlappedDense`, and leaves the reduce-scatter to it."""

    overlaps_gather: bool = False

    def _run(self, run: Run, collective: str, x: Operand, request: Request) -> Operand:
        run.link = None
        if collective == "reduce_scatter":
            return run.convert(x.plain, request)
        overlaps = self.overlaps_gather and _may_overlap(x.plain)
        started = _start_gather(run, x.plain, request, self.group) if overlaps else None
        return started or gathered(run, x.plain, request, self.group)


def _rows_of(factor: Factor, parts: int, rows: int) -> list[Factor] | None:
    """None unless each part is laid out as if it had been cast alone."""
    data, scales, cast = factor
    size = rows // parts
    if len(data) != rows or size % (16 if cast.scaling <= Scaling.CURRENT else 128):
        return None
    if cast.scaling <= Scaling.CURRENT:
        return [(part, scales, cast) for part in data.chunk(parts)]
    by_part = scales.chunk(parts, int(cast.scaling == Scaling.BLOCK_1D))
    return [(part, own.contiguous(), cast) for part, own in zip(data.chunk(parts), by_part)]


@dataclass(frozen=True)
class OverlappedDense(Dense):
    """Its `run.link` is the gather that it waits for, or how it scatters its product."""

    group: Group = field(kw_only=True)
    by_rows: bool = False  # it scatters its output; else, the gradient of its input
    scatter: str = "after"  # "in_parts", or "beside_wgrad"

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        if self.by_rows:
            run.link = self.scatter
        return super().forward(run, step, x, parameters)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        if not self.by_rows:
            # The mark of an overflow is written to the gradient, which must be there by then.
            marks = step.own.passes_overflow_on and self.scatter == "beside_wgrad"
            run.link = "after" if marks else self.scatter
        elif run.link is not None and not step.needs_dx:
            run.link.finish(run)
        result = super().backward(run, step, dy, saved)
        if isinstance(run.link, dist.Work):
            run.link.wait()
        run.link = None
        return result

    def _fp8_product(self, run: Run, out: Tensor, a: Any, *rest: Any) -> Tensor:
        parts = _rows_of(a, self.group.size, out.numel() // out.shape[-1]) if enabled else None
        return self._product(run, out, a, parts, lambda out, a: fp8_product(run, out, a, *rest))

    def _plain_product(self, run: Run, out: Tensor, a: Any, *rest: Any) -> Tensor:
        parts = a.chunk(self.group.size) if enabled else None
        return self._product(run, out, a, parts, lambda out, a: plain_product(run, out, a, *rest))

    def _product(
        self, run: Run, out: Tensor, a: Any, parts: Any, multiply: Callable[[Tensor, Any], Tensor]
    ) -> Tensor:
        link, overlaps = run.link, _may_overlap(out)
        if link is None:
            return multiply(out, a)
        if isinstance(link, _Arrivals):
            outs = out.chunk(self.group.size)
            multiply(outs[link.rank], parts[link.rank])
            for source, work in enumerate(link.works):
                if source != link.rank:
                    work.wait()
                    multiply(outs[source], parts[source])
            link.finish(run)
            return out
        if overlaps and link == "in_parts" and parts:
            ranks, outs = process_group_of(self.group), out.chunk(self.group.size)
            works: list[Any] = [
                dist.reduce(multiply(*pair), group=ranks, async_op=True, group_dst=owner)
                for owner, pair in enumerate(zip(outs, parts))
            ]
            for work in works:
                work.wait()
            return outs[ranks.rank()].clone()  # a view would keep the whole sequence alive
        if overlaps and link == "beside_wgrad":
            own = run.empty((len(out) // self.group.size, *out.shape[1:]), out.dtype)
            ranks = process_group_of(self.group)
            run.link = dist.reduce_scatter_tensor(own, multiply(out, a), group=ranks, async_op=True)
            return own
        return reduce_scatter(multiply(out, a), self.group)


class Overlap(NamedTuple):
    """A module's `ub_*` options."""

    ag: bool = False
    rs: bool = False
    rs_dgrad: bool = False
    bulk_wgrad: bool = False

    def applied(self, stages: Sequence[Any]) -> list[Any]:
        """The stages, with each GEMM and its neighbouring collective working together."""
        result = list(stages)
        for index, stage in enumerate(stages if any(self) else ()):
            if not isinstance(stage, Communicate) or "all_gather" not in (stage.there, stage.back):
                continue
            by_rows = stage.back == "all_gather"
            partner = index - 1 if by_rows else index + 1
            if type(stages[partner]) is Dense:
                in_parts = self.rs if by_rows else self.rs_dgrad
                bulk = "beside_wgrad" if self.bulk_wgrad and not by_rows else "after"
                link = {"group": stage.group, "by_rows": by_rows}
                link["scatter"] = "in_parts" if in_parts else bulk
                result[partner] = OverlappedDense(**vars(stages[partner]), **link)  # type: ignore[arg-type]
                result[index] = OverlappedCommunicate(**vars(stage), overlaps_gather=bool(self.ag))
        return result
