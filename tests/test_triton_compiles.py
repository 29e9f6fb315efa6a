"""Each Triton kernel, compiled for each AMD target as its launcher would configure it there.

Every target gets every kernel and every family of GEMM. The variants take turns among the targets,
to keep the time down; TRITON_CASES=all gives every variant to each.
"""

import ast
import functools
import os
import re
from pathlib import Path

import pytest
import torch
from triton_ahead import (
    attention_launches,
    compile_for,
    gemm_launch,
    grouped_launch,
    location_launches,
    loss_launches,
    norm_launches,
    router_launches,
    row_launches,
    spread_launches,
    usage,
)

import transformer_engine
from transformer_engine.common._arch import ARCHS
from transformer_engine.common._checks import check_choice
from transformer_engine.common._formats import Fp8, Scaling
from transformer_engine.pytorch._backend.flash.launch import why_not_for
from transformer_engine.pytorch._backend.triton_gemm import MENDED

check_choice("TRITON_CASES", CASES := os.getenv("TRITON_CASES", "some"), ("some", "all"))
TARGETS = [name for name, arch in ARCHS.items() if arch.platform == "hip"]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TENSOR, MX = (Scaling.TENSOR, Scaling.CURRENT), (Scaling.MX_1D, Scaling.MX_2D)
LINES, SQUARES = Scaling.BLOCK_1D, Scaling.BLOCK_2D
GRADIENT = (Fp8.E5M2, Fp8.E4M3)

# By family and variant. All have a bias and an addend, which need the most registers.
GEMMS = {
    "16-bit": {
        "forward": {},
        "dgrad-float16": {"inputs": F16, "out": F16, "layout": (False, True)},
        "wgrad": {"out": F32, "layout": (True, True)},
    },
    "float32": {
        "wgrad": {"inputs": F32, "out": F32, "layout": (True, True)},
        "forward-fast": {"inputs": F32, "out": F32, "fast": True},
    },
    "tensor": {
        "forward-fast": {"scalings": TENSOR, "fast": True},
        "wgrad": {"scalings": TENSOR, "formats": GRADIENT, "out": F32},
    },
    "block": {
        "wgrad": {"scalings": (LINES, LINES), "formats": GRADIENT, "out": F32},
        "forward": {"scalings": (LINES, SQUARES)},
        "squares-float16": {"scalings": (SQUARES, SQUARES), "out": F16},
    },
    "mx": {
        "forward": {"scalings": MX},
        "wgrad": {"scalings": MX, "formats": GRADIENT, "out": F32},
    },
    "foreign": {  # the FP8 flavour that the card lacks
        "tensor": {"scalings": TENSOR, "formats": GRADIENT, "foreign": True},
        "mx": {"scalings": MX, "foreign": True},
    },
}
USUAL = ("large", "aligned")
UNUSUAL = [("small", "aligned"), ("large", "odd"), ("large", "huge"), ("uneven", "aligned")]

NORMS = {
    "layer": {},
    "layer-float32": {"dtype": F32},
    "rms-float16": {"dtype": F16, "centered": False, "residual": False, "teams": 8},
}
# The most that is held in registers and a wide row, and then the other tiles.
WIDEST = [(8192, "aligned"), (17389, "odd")]
OTHER_WIDTHS = [(96, "aligned"), (4095, "odd"), (16384, "huge"), (1, "odd"), (1024, "aligned")]

ATTENTION = {
    "wide": {"sizes": (256, 256), "extras": ("bias", "mask")},
    "fp8": {"extras": ("fp8",)},
    "packed": {"layout": "packed", "sizes": (192, 128), "extras": ("softcap", "sinks")},
    "odd": {"sizes": (33, 33), "memory": "odd", "dtype": F16, "extras": ("alibi",)},
    "float32": {"dtype": F32, "sizes": (256, 256)},
    "all": {"layout": "order", "sizes": (72, 72), "extras": ("bias", "mask", "dropout")},
    "chunk": {"layout": "packed", "extras": ("chunk",)},
    "paged": {"layout": "paged", "queries": 1, "memory": "huge"},
}


def turn(options, number):
    options = list(options)
    return options if CASES == "all" else [options[number % len(options)]]


def gemm_cases():
    own = [family for family in GEMMS if family != "foreign"]
    for i, target in enumerate(TARGETS):
        for j, shape in enumerate([USUAL, *UNUSUAL]):
            for family in turn(GEMMS, i + 2 * j) if j or CASES == "all" else own:
                yield from ((target, family, v, *shape) for v in turn(GEMMS[family], i + j))


def norm_cases():
    for i, target in enumerate(TARGETS):
        for j, shape in enumerate(turn(WIDEST, i) + turn(OTHER_WIDTHS, i)):
            yield from ((target, variant, *shape) for variant in turn(NORMS, i + j))


def faults_of(compiled, arch):
    fields = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
    faults = {field: usage(compiled, field) for field in fields}
    faults["bytes over the LDS"] = max(compiled.metadata.shared - (arch.lds_kib << 10), 0)
    faults["wrong wave size"] = usage(compiled, "wavefront_size") != arch.wave_size
    return {name: value for name, value in faults.items() if value}


def has_wide_loads(compiled):
    return bool(re.search(r"(global|buffer)_load\w*_(dwordx4|b128)", compiled.asm["amdgcn"]))


def matrix_instruction(arch, family, options):
    """What each matrix instruction must have in its name; None if there need be none."""
    if arch.wave_size == 32:
        if family == "float32":
            return None
        if not MENDED and arch.mxfp8 and family != "mx":
            return None
    if not MENDED and family != "mx" and options.get("formats") == GRADIENT:
        return "f16"
    if family == "float32":
        return r"x\d+_?x?f32" if options.get("fast") else r"x\d+_?f32"  # xf32 is TF32
    if family == "mx" and arch.mxfp8:
        return "_scale_"
    if family in ("tensor", "block") and arch.fp8 != "none":
        return "fp8|bf8|f8f6f4"
    return "f16"


@pytest.mark.parametrize(("target", "family", "variant", "size", "memory"), list(gemm_cases()))
def test_gemm(target, family, variant, size, memory):
    arch = ARCHS[target]
    compiled = compile_for(arch, gemm_launch(arch, size, memory, **GEMMS[family][variant]))
    assert not faults_of(compiled, arch)
    assert has_wide_loads(compiled) or memory == "odd"
    used = set(re.findall(r"\bv_(?:mfma|wmma)_\w+", compiled.asm["amdgcn"]))
    if wanted := matrix_instruction(arch, family, GEMMS[family][variant]):
        assert used and all(re.search(wanted, name) for name in used), used


@pytest.mark.parametrize("family", ["tensor", "block"])
def test_mfma_takes_mixed_formats_in_the_order_of_its_operands(family):
    """A is E5M2 ("bf8"), and a transposed layout passes B first."""
    arch = ARCHS["gfx942"]
    compiled = compile_for(arch, gemm_launch(arch, *USUAL, **GEMMS[family]["wgrad"]))
    swapped = "isTransposed = true" in compiled.asm["ttgir"]
    used = set(re.findall(r"\bv_mfma_f32_[\dx]+_(\w+)", compiled.asm["amdgcn"]))
    assert used in ({"bf16"}, {"fp8_bf8" if swapped else "bf8_fp8"})


@pytest.mark.parametrize(("target", "variant", "n", "memory"), list(norm_cases()))
def test_norms(target, variant, n, memory):
    arch = ARCHS[target]
    for launch in norm_launches(arch, n, memory, **NORMS[variant]):
        compiled = compile_for(arch, launch)
        assert not faults_of(compiled, arch), compiled.name
        if memory == "odd":
            assert not re.search(r"tt\.(divisibility|contiguity)", compiled.asm["ttir"])
        else:
            assert has_wide_loads(compiled), compiled.name


def attention_cases():
    targets = [target for target in TARGETS if not why_not_for(ARCHS[target])]
    for i, name in enumerate(ATTENTION):
        able = [target for target in targets if name != "fp8" or ARCHS[target].fp8 != "none"]
        yield from ((target, name) for target in turn(able, i if name != "fp8" else 0))
    yield from ((target, "usual") for target in targets)


@pytest.mark.parametrize(("target", "variant"), list(attention_cases()))
def test_attention(target, variant):
    """Scalars may spill, which is to lanes of a vector register. Vectors may in unusual cases."""
    arch, options = ARCHS[target], ATTENTION.get(variant, {})
    for launch in attention_launches(arch, **options):
        compiled = compile_for(arch, launch)
        faults = faults_of(compiled, arch).keys() - {"sgpr_spill_count"}
        cramped = options or (not MENDED and arch.wave_size == 32 and arch.fp8 == "none")
        assert faults <= ({"vgpr_spill_count", "private_segment_fixed_size"} if cramped else set())
        assert has_wide_loads(compiled) or variant == "odd"
        used = set(re.findall(r"\bv_(?:mfma|wmma)_\w+", compiled.asm["amdgcn"]))
        family = {"fp8": "tensor", "float32": "float32"}.get(variant, "16-bit")
        if wanted := matrix_instruction(arch, family, {}):
            assert used and all(re.search(wanted, name) for name in used), used


@pytest.mark.parametrize("target", TARGETS if CASES == "all" else TARGETS[1::4])
def test_the_kernels_that_find_tokens(target):
    for launch in location_launches(ARCHS[target]):
        assert not faults_of(compile_for(ARCHS[target], launch), ARCHS[target])


GROUPED = {
    "16-bit": {},
    "tensor": {"scalings": TENSOR},
    "block": {"scalings": (LINES, LINES), "formats": GRADIENT},
    "mx": {"scalings": MX},
    "float32": {"inputs": F32},
}
PRODUCTS = [("forward", "aligned"), ("wgrad", "aligned"), ("dgrad", "huge"), ("wgrad", "odd")]


def grouped_cases():
    for i, target in enumerate(TARGETS):
        for j in range(1 if CASES == "all" else 2):
            for family in turn(GROUPED, 2 * i + j):
                yield from ((target, family, *shape) for shape in turn(PRODUCTS, i + j))


@pytest.mark.parametrize(("target", "family", "kind", "memory"), list(grouped_cases()))
def test_grouped_gemm(target, family, kind, memory):
    arch = ARCHS[target]
    compiled = compile_for(arch, grouped_launch(arch, kind, memory, **GROUPED[family]))
    assert not faults_of(compiled, arch)
    assert has_wide_loads(compiled) or memory == "odd"
    used = set(re.findall(r"\bv_(?:mfma|wmma)_\w+", compiled.asm["amdgcn"]))
    if wanted := matrix_instruction(arch, family, GROUPED[family]):
        assert used and all(re.search(wanted, name) for name in used), used


AROUND_EXPERTS = {
    "spread": spread_launches,
    "rows": row_launches,
    "router": router_launches,
    "odd-spread": functools.partial(spread_launches, memory="odd", dtype=F32, format=Fp8.E5M2),
    "odd-rows": functools.partial(row_launches, memory="odd", dtype=F32, experts=6),
    "softmax": functools.partial(
        router_launches, experts=60, score="softmax", over="all", groups=1
    ),
    "sqrtsoftplus": functools.partial(router_launches, experts=1024, score="sqrtsoftplus"),
}


@pytest.mark.parametrize(
    ("target", "variant"), [(t, v) for i, t in enumerate(TARGETS) for v in turn(AROUND_EXPERTS, i)]
)
def test_the_kernels_around_experts(target, variant):
    for launch in AROUND_EXPERTS[variant](ARCHS[target]):
        compiled = compile_for(ARCHS[target], launch)
        assert not faults_of(compiled, ARCHS[target]), compiled.name


LOSSES = {
    "usual": {},
    "odd": {"columns": 300, "dtype": BF16, "counted": F32, "memory": "odd"},
    "float64": {"columns": 1, "dtype": torch.float64, "counted": torch.int32},
}


@pytest.mark.parametrize(
    ("target", "variant"), [(t, v) for i, v in enumerate(LOSSES) for t in turn(TARGETS, 2 * i + 1)]
)
def test_the_auxiliary_loss(target, variant):
    for launch in loss_launches(ARCHS[target], **LOSSES[variant]):
        compiled = compile_for(ARCHS[target], launch)
        assert not faults_of(compiled, ARCHS[target]), compiled.name
        assert "atomic" not in compiled.asm["amdgcn"]


@pytest.mark.parametrize(("family", "instruction"), [("tensor", "e4m3.e4m3"), ("mx", "bf16.bf16")])
def test_gemm_on_an_h100(family, instruction, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # as from Triton 3.10 on
    arch = ARCHS["sm_90"]
    compiled = compile_for(arch, gemm_launch(arch, *USUAL, **next(iter(GEMMS[family].values()))))
    assert f"f32.{instruction}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= arch.lds_kib << 10
    assert compiled.metadata.enable_fp_fusion


def test_fp8_attention_with_a_narrow_head_on_an_h100():
    arch = ARCHS["sm_90"]
    (launch,) = attention_launches(arch, sizes=(8, 8), extras=("fp8",))
    assert "e4m3.e4m3" in compile_for(arch, launch).asm["ptx"]


def test_the_cases_reach_every_variant_and_tile():
    cases = list(gemm_cases())
    assert {case[1:3] for case in cases} == {(f, v) for f in GEMMS for v in GEMMS[f]}
    tiles = {
        gemm_launch(ARCHS[target], *shape, **GEMMS[family][variant]).constants.get("TILE")
        for target, family, variant, *shape in cases
    }
    assert tiles == {16, 64, 128, None}  # the last is the kernel for whole blocks
    assert {variant for _, variant in attention_cases()} == {"usual", *ATTENTION}


def test_a_tile_that_is_too_large_is_caught():
    arch = ARCHS["gfx1201"]
    launch = gemm_launch(arch, *USUAL, inputs=F32, out=F32, extras=False)
    launch.constants["STEP"] = 32
    assert "vgpr_spill_count" in faults_of(compile_for(arch, launch), arch)


def uncovered(sources, launched):
    """The Triton functions in these modules that no launched kernel is or calls."""
    uses = {}
    for module, source in sources.items():
        for node in ast.walk(ast.parse(source)) if "triton" in source else ():
            if any("jit" in ast.unparse(d) for d in getattr(node, "decorator_list", ())):
                uses[module, node.name] = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
    reached = [(kernel.fn.__module__, kernel.fn.__name__) for kernel in launched]
    for module, name in reached:
        package, used = module.rpartition(".")[0], uses.pop((module, name), ())
        reached += [key for key in uses if key[1] in used and key[0].rpartition(".")[0] == package]
    return sorted(name for _, name in uses)


def test_every_triton_function_is_covered():
    root = Path(transformer_engine.__file__).parent
    sources = {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): file.read_text()
        for file in root.rglob("*.py")
    }
    arch = ARCHS[TARGETS[0]]
    launches = [gemm_launch(arch, *USUAL), *norm_launches(arch, *WIDEST[0])]
    launches += [gemm_launch(ARCHS["gfx942"], *USUAL, **GEMMS["block"]["forward"])]
    launches += [*attention_launches(arch), *location_launches(arch)]
    launches += [grouped_launch(arch, "forward"), *spread_launches(arch)]
    launches += [*row_launches(arch), *router_launches(arch), *loss_launches(arch)]
    launched = [launch.kernel for launch in launches]
    assert not uncovered(sources, launched), "add the kernel's launches to this file"
    new = "import triton\n@triton.jit\ndef new_kernel(): pass"
    assert uncovered(sources | {"new": new}, launched) == ["new_kernel"]
