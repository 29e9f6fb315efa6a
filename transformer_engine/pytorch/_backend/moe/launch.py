"""The launches of each op on a card. reference.py says what the ops do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ....common._arch import ARCHS, Arch
from ....common._formats import Fp8, Scaling, ceil_div
from ..device import arch_of
from ..gemm_call import Call
from ..triton_gemm import _KIB_PER_STAGE, _against_spills, _inputs, _tile_size
from ..triton_launch import Launch
from .grouped import product_kernel, spread_kernel
from .layout import Factors, is_stack, room_for, upload


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _group_lanes(sizes: Tensor) -> int:
    """One more than the groups. Few different values, since each is compiled."""
    return max(_power_of_two(sizes.shape[0] + 1), 128)


def _located(matrices: Sequence[Any]) -> tuple[Tensor, Tensor | None, bool]:
    """A matrix or the stack, the others' addresses, and whether all are multiples of 16."""
    if is_stack(matrices):
        return matrices[0], None, True
    first = next(matrix for matrix in matrices if matrix is not None)
    addresses = [0 if matrix is None else matrix.data_ptr() for matrix in matrices]
    return first, upload(addresses, first.device), not any(a & 15 for a in addresses)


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
        "num_stages": min(3, max(2, arch.lds_kib // _KIB_PER_STAGE)),
    }
    if arch.platform == "hip":
        constants |= _against_spills(op, (*sizes[1:], int(not aligned)), widen, arch)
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


def run(name: str, operands: Sequence[Any], device: torch.device) -> None:
    arch = ARCHS["cpu"] if device.type == "cpu" else arch_of(device)
    for launch in globals()[name](arch, *operands):
        launch.run(device)
