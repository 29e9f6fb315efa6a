"""The launches of each op on a card. reference.py says what the ops do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ....common._arch import Arch
from ....common._formats import Fp8, Scaling, ceil_div
from .. import triton_replay
from ..gemm_call import Call
from ..triton_gemm import _against_spills, _inputs, _stages, _tile_size
from ..triton_launch import Launch
from .balance import load_kernel, loss_backward_kernel, loss_kernel
from .grouped import product_kernel, spread_kernel
from .layout import SCORES, Factors, Routing, is_stack, room_for, upload
from .router import route_backward_kernel, route_kernel
from .rows import clear_kernel, gather_kernel, scatter_kernel

_MOST_SHARES = 512  # of the loss's sum: enough programs for a card, and few enough for one to add
_MATRICES = {"product": 4, "outer_product": 0}  # which operand has one for each group


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _group_lanes(sizes: Tensor) -> int:
    """One more than the groups. Few different values, since each is compiled."""
    return max(_power_of_two(sizes.shape[0] + 1), 128)


class _Located(NamedTuple):
    """The groups' matrices."""

    first: Tensor  # or their stack
    addresses: Tensor | None
    aligned: bool  # all are multiples of 16


def _located(matrices: Sequence[Any]) -> _Located:
    if isinstance(matrices, _Located):
        return matrices
    if is_stack(matrices):
        return _Located(matrices[0], None, True)
    first = next(matrix for matrix in matrices if matrix is not None)
    addresses = [0 if matrix is None else matrix.data_ptr() for matrix in matrices]
    return _Located(first, upload(addresses, first), math.gcd(*addresses) % 16 == 0)


def _tiling(
    arch: Arch, f: Factors, b: Tensor, out: Tensor, sizes: Sequence[int], aligned: bool
) -> tuple[list[Any], dict[str, Any]]:
    """The kernel's first four arguments and its constants, by the rules of the single GEMM."""
    op = Call(f.a, b, *f[2:4], None, None, out, None, False, False, *f[5:9], False, f.fast)
    inputs, widen = _inputs(op, arch)
    tile = _tile_size(sizes[0], sizes[1], arch)
    constants: dict[str, Any] = {
        "ALIGNED": aligned,
        "GROUPS": _group_lanes(f.sizes),
        # Both kinds of scale for a tensor are read alike, and share a kernel.
        "A_SCALING": int(Scaling.TENSOR if f.a_scaling == Scaling.CURRENT else f.a_scaling),
        "B_SCALING": int(Scaling.TENSOR if f.b_scaling == Scaling.CURRENT else f.b_scaling),
        "A_FORMAT": int(f.a_format),
        "B_FORMAT": int(f.b_format),
        "WIDE": (tl.float32 if arch.platform == "host" else tl.bfloat16) if widen else None,
        "BY_BITS": arch.platform == "hip",
        "FAST": f.fast,
        "TILE": tile,
        "STEP": 64 if widen else 128 // f.a.element_size(),
        "num_warps": max(4, 2 * tile // arch.wave_size),
        # The sums are short, so two programs on a unit gain more than a fourth stage would.
        "num_stages": _stages(arch, 3),
    }
    if arch.platform == "hip":
        constants |= _against_spills(op, (*sizes[1:], int(not aligned)), widen, arch)
        if arch.wave_size == 32 and f.a.dtype == torch.float32:
            constants["num_warps"] = 8  # with four, the group's bounds are a few registers too many
    return inputs, constants


def product(arch: Arch, out: Tensor, bias: Any, b_transposed: bool, *factors: Any) -> list[Launch]:
    f = Factors(*factors)
    b, addresses, aligned = _located(f.b)
    groups, n, k = f.sizes.shape[0], out.shape[-1], f.a.shape[-1]
    rows = out.numel() // n
    room = room_for(rows, groups)
    inputs, constants = _tiling(arch, f, b, out, (room, n, k), aligned)
    b_scales_size = inputs[3].numel() // groups if f.b_scaling > Scaling.CURRENT else 0
    arguments = [
        *inputs, bias, out, addresses, f.sizes, groups, rows, room, n, k, room,
        n if b_transposed else b.shape[-2], k, 1, *((1, n) if b_transposed else (k, 1)),
        b_scales_size,
    ]  # fmt: skip
    programs = room // constants["TILE"] * ceil_div(n, constants["TILE"]) if rows else 0
    constants |= {"OUTER": False, "ACCUMULATE": False}
    return [Launch(product_kernel, programs, arguments, constants)]


def outer_product(
    arch: Arch, outs: Sequence[Any], accumulate: bool, rows: int, *factors: Any
) -> list[Launch]:
    f = Factors(*factors)
    out, addresses, aligned = _located(outs)
    groups, (m, n), b = f.sizes.shape[0], out.shape[-2:], f.b[0]
    if f.a_scaling == Scaling.NONE:
        layout = (0, m, n, 1, m, 1, n)
    else:
        room = b.shape[1]
        layout = (room, f.a.shape[0], b.shape[0], room, 1, room, 1)
    inputs, constants = _tiling(arch, f, b, out, (groups * m, n, m), aligned)
    arguments = [*inputs, None, out, addresses, f.sizes, groups, rows, m, n, *layout, 0]
    programs = groups * ceil_div(m, constants["TILE"]) * ceil_div(n, constants["TILE"])
    constants |= {"OUTER": True, "ACCUMULATE": accumulate}
    return [Launch(product_kernel, programs, arguments, constants)]


def spread(
    arch: Arch, x: Tensor, sizes: Tensor, out: Any, data: Any, data_t: Any, scale_inv: Any,
    amax: Any, scale: Any, slot: int, scaling: int, format: int, power_of_two: bool, epsilon: float,
) -> list[Launch]:  # fmt: skip
    groups, n, tile = sizes.shape[0], x.shape[-1], 64
    rows = x.numel() // n
    room = room_for(rows, groups)
    padded_n = data.shape[1] if data is not None else n if data_t is None else data_t.shape[0]
    slots = next((each.numel() // groups for each in (amax, scale) if each is not None), 0)
    raised = None if amax is None else amax.view(torch.int32)

    def launch(scaling: int, format: int, power_of_two: bool, *tensors: Any) -> Launch:
        numbers = (slot, slots, groups, rows, room, n, padded_n, float(epsilon))
        constants = {
            "SCALING": int(scaling), "FORMAT": int(format), "LARGEST": Fp8(format).max,
            "POWER_OF_TWO": power_of_two, "GROUPS": _group_lanes(sizes), "TILE": tile,
            "num_warps": 8 if arch.platform == "hip" else 4,
        }  # fmt: skip
        programs = room // tile * ceil_div(padded_n, tile)
        return Launch(spread_kernel, programs, [x, sizes, *tensors, *numbers], constants)

    if scaling != Scaling.CURRENT:
        return [launch(scaling, format, False, out, data, data_t, scale_inv, raised, scale)]
    return [
        launch(Scaling.NONE, Fp8.E4M3, False, None, None, None, None, raised, None),
        launch(scaling, format, power_of_two, out, data, data_t, scale_inv, None, amax),
    ]


def _row_constants(x: Tensor, places: Tensor) -> dict[str, Any]:
    return {
        "WIDE": tl.float64 if x.dtype == torch.float64 else tl.float32,
        "COLUMNS": max(_power_of_two(places.shape[1]), 32),
        "BLOCK": 2048 if x.shape[1] > 256 else 256,
        "num_warps": 4 if x.shape[1] > 256 else 1,
    }


def gather(
    arch: Arch, out: Tensor, out_extra: Any, x: Tensor, places: Tensor, weights: Any, extra: Any
) -> list[Launch]:
    (tokens, columns), (rows, n), constants = places.shape, x.shape, _row_constants(x, places)
    arguments = [out, out_extra, x, places, weights, extra, rows, columns, n]
    return [Launch(gather_kernel, tokens * ceil_div(n, constants["BLOCK"]), arguments, constants)]


def scatter(
    arch: Arch, out: Tensor, out_extra: Any, dots: Any, x: Tensor, places: Tensor, *others: Any
) -> list[Launch]:
    (tokens, columns), (rows, n), height = places.shape, out.shape, 16
    filled = out.new_zeros(rows, dtype=torch.uint8)
    arguments = [out, out_extra, dots, filled, x, places, *others, rows, columns, n]
    tile = {"ROWS": height, "BLOCK": 128}
    return [
        Launch(scatter_kernel, tokens, arguments, _row_constants(x, places)),
        Launch(clear_kernel, ceil_div(rows, height), [out, out_extra, filled, rows, n], tile),
    ]


def _router_launch(kernel: Any, tensors: list[Any], numbers: list[Any], r: Routing) -> Launch:
    experts = tensors[0].shape[-1]
    tokens, lanes = tensors[0].numel() // experts, max(_power_of_two(experts), 16)
    height = max(256 // lanes, 1)
    constants = {
        "SCORE": SCORES.index(r.score), "OVER": r.over, "KEEP_ALL": r.keep_all,
        "TOKENS": height, "EXPERTS": lanes,
        # Within one wave, a reduction needs no barrier.
        "num_warps": min(max(lanes // 256, 1), 8),
    }  # fmt: skip
    programs = ceil_div(tokens, height)
    return Launch(kernel, programs, [*tensors, tokens, experts, *numbers, r.scale], constants)


def route(
    arch: Arch, probs: Tensor, chosen: Tensor, logits: Tensor, bias: Any, *routing: Any
) -> list[Launch]:
    r, tensors = Routing(*routing), [probs, chosen.view(torch.uint8), logits, bias]
    launch = _router_launch(route_kernel, tensors, [r.topk, r.groups, r.group_topk], r)
    launch.constants["GROUPED"] = r.groups > 1
    return [launch]


def route_backward(
    arch: Arch, dlogits: Tensor, dprobs: Tensor, chosen: Tensor, logits: Tensor, *routing: Any
) -> list[Launch]:
    tensors = [dlogits, dprobs, chosen.view(torch.uint8), logits]
    return [_router_launch(route_backward_kernel, tensors, [], Routing(*routing))]


def _loss_tiles(probs: Tensor) -> tuple[int, dict[str, int]]:
    tokens, columns = probs.shape
    width = min(max(_power_of_two(columns), 16), 256)
    height = 2048 // width
    return ceil_div(tokens, height) * ceil_div(columns, width), {"TOKENS": height, "COLUMNS": width}


def balance(
    arch: Arch, loss: Tensor, scale: Tensor, probs: Tensor, counts: Tensor, total: Any,
    known_total: float, factor: float,
) -> list[Launch]:  # fmt: skip
    tiles, tile = _loss_tiles(probs)
    steps = max(ceil_div(tiles, _MOST_SHARES), 1)
    programs, shares = ceil_div(tiles, steps), scale.new_empty(_MOST_SHARES)
    last = [loss, scale, shares, total, programs, factor / max(known_total, 1) ** 2]
    return [
        Launch(load_kernel, programs, [shares, probs, counts, *probs.shape, steps], tile),
        Launch(loss_kernel, 1, last, {"SHARES": _MOST_SHARES, "num_warps": 1}),
    ]


def balance_backward(
    arch: Arch, dprobs: Tensor, dloss: Tensor, scale: Tensor, counts: Tensor
) -> list[Launch]:
    tiles, tile = _loss_tiles(dprobs)
    arguments = [dprobs, dloss, scale, counts, *dprobs.shape]
    return [Launch(loss_backward_kernel, tiles, arguments, tile)]


def run(name: str, operands: Sequence[Any], device: torch.device) -> None:
    if (at := _MATRICES.get(name)) is not None:  # a replay has no way to upload their addresses
        operands = (*operands[:at], _located(operands[at]), *operands[at + 1 :])
    triton_replay.run(globals()[name], operands, device)
