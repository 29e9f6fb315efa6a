"""The launches that the Triton ops would make on a card that is not there, and their compilation.

`memory` is "aligned", "odd" for sizes and addresses that are not, or "huge" for over 2 GiB.
"""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from transformer_engine.common._formats import PLAIN, Fp8, Scaling, scale_shape
from transformer_engine.pytorch._backend import triton_gemm, triton_norm
from transformer_engine.pytorch._backend.flash import launch as flash
from transformer_engine.pytorch._backend.flash.ops import Problem
from transformer_engine.pytorch._backend.moe import launch as moe
from transformer_engine.pytorch._backend.moe.layout import Routing, room_for
from transformer_engine.pytorch._backend.reference.scaling import FP8_DTYPES

ROWS = 1 << 12


def compile_for(arch, launch):
    """Triton's own launcher specializes the arguments, with a driver that only names the card."""
    name = arch.name if arch.platform == "hip" else int(arch.name.removeprefix("sm_"))
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget(arch.platform, name, arch.wave_size),
        get_current_device=lambda: arch.name,
        get_current_stream=lambda device: 0,
    )
    with mock.patch.object(driver, "_active", card):
        return launch.kernel.run(*launch.arguments, grid=(1,), warmup=True, **launch.keywords)


def usage(compiled, field):
    """A figure from the metadata of an AMD kernel."""
    return int(re.search(rf"\.{field}: +(\d+)", compiled.asm["amdgcn"])[1])


@functools.cache
def _storage(huge):
    """From 2 GiB on, Triton cannot use AMD's buffer instructions, with their 32-bit offsets."""
    return torch.empty(1 << (31 if huge else 29), dtype=torch.uint8)


def empty(shape, dtype, memory):
    """A view of a storage that is never touched, and so takes no memory."""
    start, count = int(memory == "odd"), torch.Size(shape).numel()
    return _storage(memory == "huge").view(dtype)[start : start + count].view(shape)


def gemm_launch(
    arch, size, memory, inputs=torch.bfloat16, out=torch.bfloat16, scalings=(Scaling.NONE,) * 2,
    formats=(Fp8.E4M3,) * 2, layout=(False, False), extras=True, fast=False, foreign=False,
):  # fmt: skip
    """The formats are in the card's FP8 flavour, or in the other if `foreign`."""
    side = {"small": 256, "large": 2048, "uneven": 2064}[size]
    m, n, k = (length + (memory == "odd") for length in (side, side, 512))
    scaled = scalings[0] != Scaling.NONE
    a, b = (
        empty((k, rows) if flip else (rows, k), torch.uint8 if scaled else inputs, memory)
        for rows, flip in zip((m, n), layout)
    )
    scale_type = torch.uint8 if scalings[0] >= Scaling.MX_1D else torch.float32
    scales = [
        empty(scale_shape(scaling, rows, k), scale_type, memory) if scaled else None
        for scaling, rows in zip(scalings, (m, n))
    ]
    bias, addend = (empty(shape, out, memory) if extras else None for shape in ((n,), (m, n)))
    flavour = "fnuz" if (arch.fp8 == "fnuz") != foreign else "ocp"
    op = triton_gemm.Call(
        a, b, *scales, bias, addend, empty((m, n), out, memory), None, *layout, *scalings,
        *(fp8.in_flavour(flavour) for fp8 in formats), False, fast,
    )  # fmt: skip
    return triton_gemm.configure(op, arch)


def norm_launches(arch, n, memory, dtype=torch.bfloat16, centered=True, residual=True, teams=512):
    """The forward kernel, the backward kernel, and the sum of dgamma."""
    x, gamma = empty((ROWS, n), dtype, memory), empty((n,), dtype, memory)
    rstd = empty((ROWS,), torch.float32, memory)
    sums = empty((1 + centered, teams, n), torch.float32, memory)
    skip, (beta, mean) = x if residual else None, (gamma, rstd) if centered else (None, None)
    sink = (x, *[None] * 8, *PLAIN)
    forward = (x, skip, skip, gamma, beta, mean, rstd, 1e-5, False, *sink)
    backward = (x, x, skip, gamma, mean, rstd, gamma, beta, sums, False, *sink)
    return (
        triton_norm.plan_forward(forward, arch)[0]
        + triton_norm.plan_backward(backward, arch)[0][:2]
    )


def attention_launches(
    arch, dtype=torch.bfloat16, sizes=(128, 128), layout="batched", queries=1024, extras=(),
    memory="aligned",
):  # fmt: skip
    """Forward, then backward. `layout` may also be "packed", "order" or "paged"."""

    def integers(*shape):
        return empty(shape, torch.int32, memory)

    def extra(name, shape, dtype):
        return empty(shape, dtype, memory) if name in extras else None

    batch, keys, fp8 = 1 if layout == "packed" else 2, 1024, "fp8" in extras
    stored = FP8_DTYPES[Fp8.E4M3.in_flavour(arch.fp8)] if fp8 else dtype
    q = empty((batch, queries, 16, sizes[0]), stored, memory)
    k, v = (empty((batch, keys, 4, size), stored, memory) for size in sizes)
    out = empty((batch, queries, 64 if layout == "paged" else 16, sizes[1]), dtype, memory)
    if layout == "packed":
        q, k, v, out = (x[0] for x in (q, k, v, out))
    elif layout == "paged":
        k, v = (x.view(-1, 16, *x.shape[2:]) for x in (k, v))
    elif fp8 and layout == "batched":
        v = v.view(4, -1, batch, keys).permute(2, 3, 0, 1)
    spans = integers(2, 2) if layout in ("packed", "paged") else None
    order = integers(2, keys + 1) if layout == "order" else None
    bias = extra("bias", (1, 16, queries, keys), dtype)
    problem = Problem(
        q, k, v, spans, spans, order, order, integers(2, 64) if layout == "paged" else None,
        bias, extra("alibi", (1, 16, 1, 1), torch.float32),
        extra("mask", (2, 1, queries, keys), torch.bool), extra("dropout", (ROWS,), torch.int32),
        "thd" if layout == "packed" else "bshd", queries, -1, 0, True, 0.1,
        50.0 * ("softcap" in extras), False, 0.1 * ("dropout" in extras),
        extra("chunk", (2,), torch.int32),
    )  # fmt: skip
    rows = empty((batch, 16, queries), torch.float32, memory)
    peaks, sinks = None if bias is None else rows, extra("sinks", (16,), torch.float32)
    scales = [rows if fp8 else None] * 3
    launches = list(flash.forward(arch, out, rows, peaks, None, sinks, *scales, *problem))
    if not fp8 and layout != "paged":
        dbias = extra("bias", (1, 16, queries, keys), torch.float32)
        sums = extra("alibi", (batch, 16, queries, 3), torch.float32)
        results = (q, k, v, dbias, sums, None, rows)
        launches += flash.backward(arch, *results, out, out, rows, peaks, False, *problem)
    return launches


def location_launches(arch):
    """The kernels that find each sequence's tokens."""
    table, out = empty((2, 1025), torch.int32, "aligned"), empty((ROWS,), torch.bfloat16, "aligned")
    padding = empty((2, 1024), torch.bool, "aligned")
    spans = flash.spans(arch, table, out, table[0], table[1], 1024, 100)
    return [*spans, *flash.order(arch, table, padding)]


def grouped_launch(
    arch, kind, memory="aligned", inputs=torch.bfloat16, scalings=(Scaling.NONE,) * 2,
    formats=(Fp8.E4M3,) * 2,
):  # fmt: skip
    """`kind` is "forward", "dgrad" or "wgrad"."""
    groups, scaled, room = 8, scalings[0] != Scaling.NONE, room_for(ROWS, 8)
    n = 1024 + (memory == "odd")
    k = 1024 + 16 * (memory == "odd") if scaled else n
    shapes = [(room, k), (groups, k, k)] if kind != "wgrad" else [(k, room)] * 2
    shapes = shapes if scaled else [(ROWS, n), (ROWS if kind == "wgrad" else n, n)]
    a, b = (empty(shape, torch.uint8 if scaled else inputs, memory) for shape in shapes)
    scale_type = torch.uint8 if scalings[0] >= Scaling.MX_1D else torch.float32
    scales = [empty((groups, ROWS), scale_type, "aligned") if scaled else None] * 2
    listed = [b] * (1 if scaled or kind == "wgrad" else groups)
    formats = (fp8.in_flavour(arch.fp8) for fp8 in formats)
    sizes = empty((groups,), torch.int64, "aligned")
    factors = (a, listed, *scales, sizes, *scalings, *formats, False)
    if kind == "wgrad":
        totals = [empty((n, n), torch.float32, memory)] * groups
        return moe.outer_product(arch, totals, True, ROWS, *factors)[0]
    out, bias = empty((ROWS, n), inputs, memory), empty((groups, n), inputs, memory)
    return moe.product(arch, out, bias, kind == "dgrad" and not scaled, *factors)[0]


def spread_launches(arch, memory="aligned", dtype=torch.bfloat16, format=Fp8.E4M3):
    """Measuring, casting both ways, and copying."""
    n, room = 1024 + (memory == "odd"), room_for(ROWS, 8)
    x, sizes = empty((ROWS, n), dtype, memory), empty((8,), torch.int64, "aligned")
    forms = [empty(shape, torch.uint8, "aligned") for shape in ((room, 1040), (1040, room))]
    floats, out = empty((8,), torch.float32, "aligned"), empty((room, n), dtype, "aligned")
    cast = (Scaling.CURRENT, format.in_flavour(arch.fp8), True, 0.0)
    return [
        *moe.spread(arch, x, sizes, None, *forms, floats, floats, None, 0, *cast),
        *moe.spread(arch, x, sizes, out, *[None] * 5, 0, *PLAIN),
    ]


def row_launches(arch, memory="aligned", dtype=torch.bfloat16, experts=256):
    """Gathering, scattering and clearing, each with all its optional tensors."""
    x = empty((ROWS, 4096 + (memory == "odd")), dtype, memory)
    places, probs = (empty((ROWS, experts), kind, memory) for kind in (torch.int32, torch.float32))
    return [
        *moe.gather(arch, x, probs, x, places, probs, probs),
        *moe.scatter(arch, x, probs, probs, x, places, probs, probs, x),
    ]


def router_launches(arch, experts=256, score="sigmoid", over="chosen", groups=8):
    logits, chosen = (
        empty((ROWS, experts), kind, "aligned") for kind in (torch.float32, torch.bool)
    )
    routing = Routing(score, over, False, 2.5, 8, groups, max(groups // 2, 1))
    bias = None if score == "softmax" else logits[0]
    return [
        *moe.route(arch, logits, chosen, logits, bias, *routing),
        *moe.route_backward(arch, logits, logits, chosen, logits, *routing),
    ]


def loss_launches(arch, columns=256, dtype=torch.float32, counted=torch.int64, memory="aligned"):
    probs, counts = empty((ROWS, columns), dtype, memory), empty((columns,), counted, memory)
    loss, scale = probs[0, 0], empty((), torch.promote_types(dtype, torch.float32), "aligned")
    return [
        *moe.balance(arch, loss, scale, probs, counts, counts[0], 1, 0.5),
        *moe.balance(arch, loss, scale, probs, counts, None, ROWS, 0.5)[1:],
        *moe.balance_backward(arch, probs, loss, scale, counts),
    ]
