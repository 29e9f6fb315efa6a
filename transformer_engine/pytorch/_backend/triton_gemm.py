"""The `gemm` op in Triton, for what the vendor's library has no kernel for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...common._arch import Arch
from ...common._formats import Fp8, Scaling, ceil_div, scale_shape
from .._checks import FLOATS
from . import triton_replay
from .gemm_call import Call
from .reference.scaling import FP8_DTYPES
from .triton_gemm_kernel import block_kernel, gemm_kernel
from .triton_launch import Launch, is_ragged

_LEAST_LARGE_TILES = 64  # with fewer, most of a card would idle
_KIB_PER_STAGE = 48  # 32 for two tiles of 128 x 128 bytes, and room for scales and widened copies
# On AMD, Triton 3.6 gets a product of E4M3 and E5M2 wrong: MFMA has the two formats swapped
# (triton-lang/triton#9567), and WMMA does not compile. On cards with waves of 32 and MX
# instructions, it uses no other matrix instruction.
MENDED = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)


def _matrix(tensor: torch.Tensor, transposed: bool = False) -> tuple[int, int]:
    """Its rows and columns, with the leading dimensions as one."""
    rows, columns = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    return (columns, rows) if transposed else (rows, columns)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"gemm: {problem}")


def _expect(op: Call, name: str, dtypes: tuple[torch.dtype, ...], *matrix: int) -> None:
    tensor = getattr(op, name)
    if tensor is None:
        problem = "is required"
    elif tensor.dtype not in dtypes:
        problem = f"is {tensor.dtype}, expected {' or '.join(map(str, dtypes))}"
    elif tensor.device != op.a.device:
        problem = f"is on {tensor.device}, but a is on {op.a.device}"
    elif not tensor.is_contiguous():
        problem = "is not contiguous"
    elif matrix and (_matrix(tensor) if tensor.dim() else (1, 1)) != matrix:
        problem = f"has shape {list(tensor.shape)}, expected {list(matrix)}"
    else:
        return
    raise ValueError(f"gemm: {name} {problem}")


def _check_scaled(op: Call, m: int, n: int, k: int) -> None:
    _require(
        not (op.a_transposed or op.b_transposed),
        "a_transposed and b_transposed must be false for FP8: pass the transposed data",
    )
    _require(
        Fp8(op.a_format) // 2 == Fp8(op.b_format) // 2,
        "a_format and b_format must be both FNUZ or both OCP",
    )
    for name, scaling, rows in (("a_scale_inv", op.a_scaling, m), ("b_scale_inv", op.b_scaling, n)):
        dtype = torch.uint8 if scaling >= Scaling.MX_1D else torch.float32
        _expect(op, name, (dtype,), *(1, *scale_shape(scaling, rows, k))[-2:])


def _check(op: Call) -> tuple[int, int, int]:
    """Returns m, n and k. Mirrors csrc/gemm/gemm.cpp, which these operands may not have met."""
    _require(not (op.accumulate and op.addend is not None), "accumulate excludes addend")
    family = Scaling(op.a_scaling).family
    _require(family == Scaling(op.b_scaling).family, "a_scaling and b_scaling differ in family")
    _expect(op, "a", FLOATS if family == "none" else (torch.uint8,))
    (m, k), (n, _) = _matrix(op.a, op.a_transposed), _matrix(op.b, op.b_transposed)
    _expect(op, "b", (op.a.dtype,), *((k, n) if op.b_transposed else (n, k)))
    _expect(op, "out", (op.a.dtype, torch.float32) if family == "none" else FLOATS, m, n)
    if op.bias is not None:
        _expect(op, "bias", (op.out.dtype,), 1, n)
    if op.addend is not None:
        _expect(op, "addend", (op.out.dtype,), m, n)
    if family != "none":
        _check_scaled(op, m, n, k)
    elif op.a_scale_inv is not None or op.b_scale_inv is not None:
        raise ValueError("gemm: a_scale_inv and b_scale_inv must be absent without scaling")
    return m, n, k


def _words(scales: torch.Tensor) -> torch.Tensor:
    """MX scales, four to a word."""
    misaligned = (scales.data_ptr() | int(scales.storage_offset())) % 4
    return (scales.clone() if misaligned else scales).flatten().view(torch.int32)


def _triton_takes_fp8(op: Call, arch: Arch) -> bool:
    """Whether the kernel gets FP8 values, and not bytes to decode by itself."""
    if arch.fp8 != ("fnuz" if op.a_format >= Fp8.E4M3_FNUZ else "ocp"):
        return False
    if arch.platform != "hip":
        return True
    if op.a_scaling >= Scaling.MX_1D:
        return arch.mxfp8 or arch.wave_size == 64  # else Triton widens them in software, and spills
    return MENDED or (op.a_format == op.b_format and not (arch.mxfp8 and arch.wave_size == 32))


def _inputs(op: Call, arch: Arch) -> tuple[list[Any], bool]:
    """The kernel's first four arguments, and whether it has to widen `a` and `b`."""
    a, b, scales = op.a, op.b, [op.a_scale_inv, op.b_scale_inv]
    if op.a_scaling == Scaling.NONE:
        return [a, b, *scales], arch.platform == "host"
    in_hardware = _triton_takes_fp8(op, arch)
    if in_hardware:
        a, b = a.view(FP8_DTYPES[op.a_format]), b.view(FP8_DTYPES[op.b_format])
    if op.a_scaling < Scaling.MX_1D:
        return [a, b, *scales], not in_hardware
    words = [_words(tensor) for tensor in scales if tensor is not None]
    return [a, b, *words], not (in_hardware and arch.mxfp8)


def _tile_size(m: int, n: int, arch: Arch) -> int:
    # On such cards large tiles spill registers or overflow the LDS.
    cramped = arch.platform == "hip" and arch.wave_size == 32 and arch.lds_kib <= 64
    return 64 if cramped or ceil_div(m, 128) * ceil_div(n, 128) < _LEAST_LARGE_TILES else 128


def _stages(arch: Arch, most: int) -> int:
    return min(most, max(2, arch.lds_kib // _KIB_PER_STAGE))


def _against_spills(op: Call, sizes: Sequence[int], widen: bool, arch: Arch) -> dict[str, int]:
    """Smaller shares for each thread, where the usual ones would spill on an AMD card."""
    float32, scaled = op.a.dtype == torch.float32, op.a_scaling != Scaling.NONE
    changes = {}
    if widen and arch.wave_size == 32:
        changes["STEP"] = 32  # the widened copies are held beside the total
    if is_ragged(sizes, (op.a, op.b, op.bias, op.addend, op.out)):
        # FP8 instructions may need a whole step. The modules pad FP8, so they never get this tile.
        changes |= {"TILE": 16} if scaled else {"TILE": 64, "STEP": 16 if float32 else 32}
        changes |= {"num_warps": 8, "num_stages": 1}
    lacks_wmma = arch.mxfp8 and not MENDED and (widen or not scaled)
    if arch.wave_size == 32 and (float32 or lacks_wmma):
        changes["STEP"] = 16  # with no matrix instruction, a thread holds whole rows of a step
    return changes


def _has_whole_blocks(op: Call, m: int, n: int, k: int) -> bool:
    whole = not (m | n | k) % 128 and not is_ragged((), (op.a, op.b, op.bias, op.addend, op.out))
    return whole and Scaling(op.a_scaling).family == "block" and 128 * k < 1 << 31


def _by_halves(op: Call, arch: Arch, programs: int, arguments: list[Any]) -> Launch:
    """The operand that is cut is the one whose halves need the fewest registers."""
    rows, columns, band = (128, 64, 8) if op.b_scaling == Scaling.BLOCK_2D else (64, 128, 16)
    stages = _stages(arch, 3)
    constants = {
        "A_SCALING": int(op.a_scaling), "B_SCALING": int(op.b_scaling), "ROWS": rows,
        "COLUMNS": columns, "BAND": band, "STAGES": stages, "num_stages": stages, "num_warps": 4,
    }  # fmt: skip
    return Launch(block_kernel, programs, arguments, constants)


def configure(op: Call, arch: Arch) -> Launch:
    m, n, k = _check(op)
    inputs, widen = _inputs(op, arch)
    tile = _tile_size(m, n, arch)
    arguments = [*inputs, op.bias, op.out if op.accumulate else op.addend, op.out, m, n, k]
    if tile == 128 and not widen and _has_whole_blocks(op, m, n, k):
        return _by_halves(op, arch, m * n // tile**2, arguments)
    arguments += (
        *((1, m) if op.a_transposed else (k, 1)),
        *((1, n) if op.b_transposed else (k, 1)),
    )
    # On the host the interpreter runs the kernel, and it has no bfloat16 arithmetic.
    wide = tl.float32 if arch.platform == "host" else tl.bfloat16
    constants: dict[str, Any] = {
        "A_SCALING": int(op.a_scaling),
        "B_SCALING": int(op.b_scaling),
        "A_FORMAT": int(op.a_format),
        "B_FORMAT": int(op.b_format),
        "WIDE": wide if widen else None,
        "BY_BITS": arch.platform == "hip",
        "FAST": op.fast,
        "TILE": tile,
        "STEP": 64 if widen else 128 // op.a.element_size(),
        "num_warps": max(4, 2 * tile // arch.wave_size),
        "num_stages": _stages(arch, 4),
    }
    if op.a_scaling >= Scaling.MX_1D and widen and arch.platform == "cuda":
        constants["maxnreg"] = 128  # two programs fit, so one can multiply while the other widens
    if arch.platform == "hip":
        constants |= _against_spills(op, (m, n, k), widen, arch)
    programs = ceil_div(m, constants["TILE"]) * ceil_div(n, constants["TILE"])
    return Launch(gemm_kernel, programs, arguments, constants)


def _launches(arch: Arch, *operands: Any) -> list[Launch]:
    return [configure(Call(*operands), arch)]


def gemm(*operands: Any) -> None:
    """Run the op table's `gemm` on the current stream of the operands' device."""
    triton_replay.run(_launches, operands, operands[0].device)
