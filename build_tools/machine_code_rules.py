"""What the machine code of each kernel must have, and must not. See docs/kernels.md."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .machine_code_reader import Kernel
from .tables import KNOWN

_ACCESS = r"(global|flat|buffer)_{}_(dwordx{}|b{})"
LOADS_16, STORES_16 = _ACCESS.format("load", 4, 128), _ACCESS.format("store", 4, 128)
LOADS_8, STORES_8 = _ACCESS.format("load", 2, 64), _ACCESS.format("store", 2, 64)
TO_E4M3, TO_E5M2 = "v_cvt_pk_fp8_f32", "v_cvt_pk_bf8_f32"
_ANY, _WHOLE, _HELD = range(3)  # `Rows` in csrc/kernels/norm.h


class Least(NamedTuple):
    """The fewest instructions of each kind that a kernel's aligned path can be made of.

    These are counts, so that one wide access somewhere cannot cover for the loss of the others.
    """

    loads_16: int = 0
    stores_16: int = 0
    loads_8: int = 0  # a row of a patch is 8 bytes in FP8
    stores_8: int = 0
    conversions: int = 0  # to each FP8 format, of two values each, where the card has them


def _sink(inputs: int, rows: int) -> Least:
    """`rows` accesses move a patch. A thread stores `out`, 4 lines of `data_t`, and `data`."""
    return Least(loads_16=inputs * rows, stores_16=rows + 4, stores_8=8, conversions=32)


def _for_type(name: str, rows: int) -> dict[str, Least]:
    """Held packs count for the norms and softmax: 4, or 2 in most of the backward norms."""
    kernels = {
        f"drain_kernel<Read<{name}>>": _sink(1, rows),
        f"quantize_many_kernel<{name}>": _sink(1, rows),
        f"drain_kernel<Normalize<{name}>>": _sink(1, rows),
        f"drain_kernel<Activate<{name}>>": _sink(2, rows),
        f"drain_kernel<Dropout<{name}>>": _sink(2, rows),
        f"drain_kernel<EitherHalf<{name}>>": _sink(3, rows),
        f"dequantize_kernel<{name}>": Least(loads_8=8, stores_16=rows),
        f"norm_forward_kernel<{name}, {_ANY}>": Least(loads_16=4 * 4, stores_16=2 * 4),
        f"norm_forward_kernel<{name}, {_HELD}>": Least(loads_16=4 * 4, stores_16=2 * 4),
        f"rope_kernel<{name}, 256>": Least(loads_16=3, stores_16=3),
        f"rope_kernel<{name}, 2048>": Least(loads_16=3, stores_16=3),
        f"packed_rope_kernel<{name}, 256>": Least(loads_16=3, stores_16=3),
        f"packed_rope_kernel<{name}, 2048>": Least(loads_16=3, stores_16=3),
        f"softmax_forward_kernel<{name}>": Least(loads_16=4 + 3, stores_16=4 + 1),
        f"softmax_backward_kernel<{name}>": Least(loads_16=2 * (4 + 2), stores_16=4 + 1),
    }
    for kind, held in (_ANY, 4), (_WHOLE, 4), (_HELD, 2):
        kernels[f"norm_backward_kernel<{name}, false, {kind}>"] = Least(5 * held, 2 * held)
        kernels[f"norm_backward_kernel<{name}, true, {kind}>"] = Least(5 * 2, 3 * 2)
    if name != "float":
        kernels[f"drain_kernel<BothHalves<{name}>>"] = _sink(3, rows)
        kernels[f"plain_gate_kernel<{name}>"] = Least(loads_16=3, stores_16=2)
    return kernels


EXPECTED = {
    **_for_type("Bfloat", 8),
    **_for_type("Half", 8),
    **_for_type("float", 16),
    "remake_kernel": _sink(3, 8),
    "transpose_kernel": Least(loads_8=8, stores_16=4),
    # A run of four values is 16 bytes in float32, and 8 in the other dtypes.
    "adam_kernel": Least(loads_16=4, stores_16=5, loads_8=5, stores_8=6),
    "sgd_kernel": Least(loads_16=3, stores_16=3, loads_8=3, stores_8=3),
    "rescale_kernel": Least(loads_16=1, stores_16=1, loads_8=1, stores_8=1),
    "partial_norms_kernel": Least(loads_16=1, loads_8=1),
    # These have no aligned path: a thread takes one float32 of each row of a small matrix.
    "compute_scales_kernel": Least(),
    "sum_columns_kernel": Least(),
    "update_scales_kernel": Least(),
    "upload_kernel": Least(),  # a block writes one integer
}


def _resource_faults(kernel: Kernel) -> Iterator[str]:
    arch = KNOWN[kernel.target]
    if kernel.wave_size != arch.wave_size:
        yield f"wave size {kernel.wave_size}, expected {arch.wave_size}"
    if kernel.lds_bytes > arch.lds_kib << 10:
        yield f"{kernel.lds_bytes} bytes of LDS, but the card has {arch.lds_kib << 10}"
    if kernel.scratch_bytes:
        yield f"{kernel.scratch_bytes} bytes of scratch, expected none"
    if kernel.dynamic_stack:
        yield "a stack of unknown size, expected none"
    for kind, spills in (("VGPR", kernel.vgpr_spills), ("SGPR", kernel.sgpr_spills)):
        if spills:
            yield f"{spills} {kind} spills, expected none"


def _instruction_faults(kernel: Kernel, least: Least) -> Iterator[str]:
    conversions = least.conversions if KNOWN[kernel.target].fp8 != "none" else 0
    for what, pattern, wanted in (
        ("16-byte loads", LOADS_16, least.loads_16),
        ("16-byte stores", STORES_16, least.stores_16),
        ("8-byte loads", LOADS_8, least.loads_8),
        ("8-byte stores", STORES_8, least.stores_8),
        ("hardware conversions to E4M3", TO_E4M3, conversions),
        ("hardware conversions to E5M2", TO_E5M2, conversions),
    ):
        if kernel.count(pattern) < wanted:
            yield f"{kernel.count(pattern)} {what}, expected at least {wanted}"


def faults_of(kernel: Kernel) -> Iterator[str]:
    yield from _resource_faults(kernel)
    if kernel.name in EXPECTED:
        yield from _instruction_faults(kernel, EXPECTED[kernel.name])
    else:
        yield "no expectation: add one to build_tools/machine_code_rules.py"


def faults(kernels: list[Kernel], targets: list[str]) -> Iterator[tuple[str, str, str]]:
    """The target, the kernel and the fault, for a library that should serve just these targets."""
    for target in dict.fromkeys([*targets, *(kernel.target for kernel in kernels)]):
        own = [kernel for kernel in kernels if kernel.target == target]
        if target not in targets:
            yield target, "all", "code for a target that the build does not name"
        elif not own:
            yield target, "all", "no code, or only compressed code"
        else:
            names = {kernel.name for kernel in own}
            yield from ((target, name, "missing") for name in EXPECTED if name not in names)
            yield from ((target, k.name, fault) for k in own for fault in faults_of(k))
