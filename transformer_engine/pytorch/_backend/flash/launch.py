"""The launches behind each of the flash ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from ....common._arch import Arch
from ....common._formats import ceil_div
from .. import triton_replay
from ..device import arch_of
from ..triton_gemm import MENDED
from ..triton_launch import Launch, why_not_on
from . import shapes
from .backward import Saved, keys_kernel, queries_kernel
from .forward import forward_kernel
from .ops import FEW_QUERIES, Problem
from .scores import Grid, Rule
from .tiles import Side, View, order_kernel, spans_kernel

_NO_LIMIT = 1 << 30
_NEAR = (1 << 31) // 512  # the longest stride whose offsets within a tile fit in 32 bits
_ = tl.constexpr


def _strides(x: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride())]


def _view(x: Tensor | None, layout: str, least_width: int = 1) -> Any:
    if x is None:
        return None
    *outer, head, value = _strides(x)
    sequence, token = (0, *outer) if layout == "thd" else outer[:: 1 if layout == "bshd" else -1]
    reach = tl.int32 if max(token, value) < _NEAR else tl.int64
    unit, size = 16 // x.element_size(), x.shape[-1]
    if (sequence | token | head) % unit:
        unit = 1
    strides = (sequence // unit, token // unit, head // unit, value)
    return View(x, *strides, _(unit), _(size), _(shapes.width_of(max(size, least_width))), _(reach))


def _key_layout(p: Problem) -> str:
    return p.layout if p.pages is None else "bshd"


def _operands(p: Problem) -> tuple[View, View, View]:
    depth, layout = 32 // p.q.element_size(), _key_layout(p)  # of a matrix instruction
    return _view(p.q, p.layout, depth), _view(p.k, layout, depth), _view(p.v, layout)


def _grid(x: Tensor | None) -> Grid | None:
    if x is None:
        return None
    return Grid(x.view(torch.uint8) if x.dtype == torch.bool else x, *_strides(x))


def _side(
    x: Tensor, layout: str, spans: Tensor | None, order: Tensor | None, pages: Tensor | None
) -> Side:
    tokens, table = x.shape[1 if layout == "bshd" else 0], order if pages is None else pages
    page_size = 0 if pages is None or pages.shape[1] == 1 else tokens
    stride = 0 if table is None else _strides(table)[0]
    return Side(tokens, _(layout == "thd"), spans, order, pages, stride, _(page_size))


def _rule(p: Problem, arch: Arch) -> Rule:
    left, right = (side if 0 <= side < _NO_LIMIT else _NO_LIMIT for side in (p.left, p.right))
    plain = p.scale > 0 and not p.softcap and p.bias is None and p.slopes is None
    plain = plain and p.q.element_size() < 4  # its fused multiply-add is off for huge scores
    return Rule(
        queries=_side(p.q, p.layout, p.query_spans, p.query_order, None),
        keys=_side(p.k, _key_layout(p), p.key_spans, p.key_order, p.pages),
        heads=p.q.shape[-2],
        group=p.q.shape[-2] // p.k.shape[-2],
        left=left,
        right=right,
        bottom_right=_(int(p.bottom_right)),
        shifts=p.shifts,
        scale=p.scale,
        plain=_(plain),
        softcap=p.softcap or None,
        fine_cap=_(p.softcap > (8 if p.q.element_size() == 4 else 256)),
        bias=_grid(p.bias),
        slopes=_grid(p.slopes),
        hidden=_grid(p.hidden),
        bias_first=_(p.bias_first),
        seeds=p.seeds,
        threshold=p.threshold,
        gain=p.gain,
        # Three TF32 products are as good as float32. AMD's cards multiply that directly.
        precision=_("tf32x3" if arch.platform == "cuda" and p.q.element_size() == 4 else "ieee"),
    )


def _launch(
    kernel: Any, arguments: list[Any], p: Problem, side: Side, heads: int, constants: dict[str, Any]
) -> Launch:
    """One program for each head and tile of `side`; see `tiles.find_work`."""
    sequences, held = p.sequences, constants["HELD"]
    rows = side.tokens * (constants.get("PACK", 1) if side.pages is None else side.pages.shape[1])
    packed = side.packed.value
    slots = rows // held + sequences if packed else ceil_div(rows, held)
    programs = slots * heads * (1 if packed else sequences)
    return Launch(kernel, programs, [*arguments, sequences, slots], constants)


def spans(
    arch: Arch, spans: Tensor, out: Tensor, offsets: Tensor, starts: Tensor | None, *limits: int
) -> Iterator[Launch]:
    bounds = [None if x is None else x.contiguous() for x in (offsets, starts)]
    arguments = [spans, *bounds, spans.shape[0], *limits, out, out.numel()]
    yield Launch(spans_kernel, 1, arguments, {"STEP": 256})


def order(arch: Arch, order: Tensor, padding: Tensor) -> Iterator[Launch]:
    arguments = [order, padding.view(torch.uint8), *_strides(padding), order.shape[1] - 1]
    yield Launch(order_kernel, order.shape[0], arguments, {"STEP": 1024})


def forward(arch: Arch, out: Tensor, *operands: Any) -> Iterator[Launch]:
    """`out` may have a multiple of the heads, for results from as many parts of the keys."""
    statistics, sinks, scales, p = operands[:3], operands[3], operands[4:7], Problem(*operands[7:])
    rule, sinks = _rule(p, arch), None if sinks is None else sinks.contiguous()
    pack, parts = rule.group if p.longest <= FEW_QUERIES else 1, out.shape[-2] // rule.heads
    constants = shapes.constants("forward", p, arch, p.longest * pack)
    constants |= {"PACK": pack, "PARTS": parts, "SPLIT": constants["SPLIT"] and parts == 1}
    views = (_view(out, p.layout), *_operands(p))
    arguments = [*statistics, *views, sinks, None if scales[0] is None else scales, rule]
    yield _launch(forward_kernel, arguments, p, rule.queries, out.shape[-2] // pack, constants)


def backward(arch: Arch, *operands: Any) -> Iterator[Launch]:
    """A `dbias` that broadcasts is added to. The sums are the same gradient, as [sequences,
    heads, queries, 1] and [sequences, heads, 1, keys]. With ALiBi a query has three: of its scores'
    gradients, of those times the keys' distances, and of its weights times the distances.
    """
    dq, dk, dv, dbias, query_sums, key_sums, deltas = operands[:7]
    dout, out, log_sums, peaks, deterministic = operands[7:12]
    p = Problem(*operands[12:])
    rule = _rule(p, arch)
    dq, dk, dv, dout, out = (_view(x, p.layout) for x in (dq, dk, dv, dout, out))
    saved = Saved(*_operands(p), dout, log_sums, peaks, deltas, _(peaks is not None))

    sharers = 1 if dbias is None else p.sequences * rule.heads // dbias.shape[:2].numel()
    constants = shapes.constants("queries", p, arch) | {"SHARED": sharers > 1}
    for turn in range(sharers) if deterministic and sharers > 1 else (-1,):
        arguments = [dq, out, saved, _grid(dbias), _grid(query_sums), rule, turn]
        yield _launch(queries_kernel, arguments, p, rule.queries, rule.heads, constants)

    jobs = {"keys": (dk, dv, key_sums)}
    if "values" in shapes.tiles(p, arch):
        jobs = {"keys": (dk, None, key_sums), "values": (None, dv, None)}
    parts = rule.heads if dk is None else dk.data.shape[-2]
    for name, (dk, dv, sums) in jobs.items():
        if dk is not None or dv is not None or sums is not None:
            arguments = [dk, dv, saved, _grid(sums), rule, rule.heads // parts]
            yield _launch(
                keys_kernel, arguments, p, rule.keys, parts, shapes.constants(name, p, arch)
            )


_PLANS: dict[str, Any] = {"spans": spans, "order": order, "forward": forward, "backward": backward}


def why_not_for(arch: Arch) -> str:
    if arch.platform == "hip" and arch.mxfp8 and arch.wave_size == 32 and not MENDED:
        return f"for {arch.name} it needs Triton 3.7 or later"
    return ""


def why_not_ready(device: torch.device) -> str:
    if device.type == "cuda":
        try:
            driver.active.get_current_target()
        except (
            Exception
        ) as error:  # it builds a module, and needs a C compiler and Python's headers
            return f"Triton cannot start ({type(error).__name__}: {error})"
    return why_not_on(device) or why_not_for(arch_of(device))


def run(name: str, operands: tuple[Any, ...]) -> None:
    device = operands[0].device
    triton_replay.run(_PLANS[name], operands, device, _run_or_shrink, arch_of(device))


def _run_or_shrink(launch: Launch, device: torch.device) -> Any:
    """How much shared memory a mix of options takes depends on the release of Triton."""
    try:
        return launch.run(device)
    except OutOfResources:
        if (smaller := shapes.shrunk(launch.constants)) is None:
            raise
        return _run_or_shrink(launch._replace(constants=smaller), device)
