"""The GEMM back ends against float64.

With a GPU build these run BLASLt and Triton on the card. With the host build they run the host
loop, and Triton's interpreter.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from triton_interpreter import interpreted

from transformer_engine.common._arch import ARCHS
from transformer_engine.common._formats import Fp8, Scaling
from transformer_engine.pytorch._backend import gemm as dispatch
from transformer_engine.pytorch._backend import native, triton_gemm, triton_gemm_kernel
from transformer_engine.pytorch._backend.device import arch_of
from transformer_engine.pytorch._selftest import gemm_problem

ON_GPU = native.core.platform != "host"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
ARCH = arch_of(DEVICE) if ON_GPU else ARCHS["cpu"]
F32, F16, BF16 = FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
E4M3, E5M2 = Fp8.E4M3.in_flavour(ARCH.fp8), Fp8.E5M2.in_flavour(ARCH.fp8)

NONE = (Scaling.NONE, Scaling.NONE)
TENSOR = (Scaling.TENSOR, Scaling.CURRENT)
BLOCKS = list(itertools.product((Scaling.BLOCK_1D, Scaling.BLOCK_2D), repeat=2))
MX = (Scaling.MX_1D, Scaling.MX_2D)
FAMILIES = [TENSOR, BLOCKS[1], MX]
LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]
EXTRAS = ["", "bias", "addend", "accumulate", "bias addend", "bias accumulate"]


def cases(names, values):
    def label(value):
        if isinstance(value, tuple):
            return "x".join(map(label, value))
        return getattr(value, "name", str(value).removeprefix("torch."))

    return pytest.mark.parametrize(names, values, ids=label)


def shifted(tensor, offset):
    """A copy on the device that starts `offset` elements into its storage."""
    storage = torch.empty(tensor.numel() + offset, dtype=tensor.dtype, device=DEVICE)
    return storage[offset:].view(tensor.shape).copy_(tensor)


class Problem(gemm_problem.Problem):
    """On the device, each operand at its offset, in the card's formats and with a workspace."""

    def __init__(self, *args, formats=(E4M3, E4M3), offsets=None, **options):
        torch.manual_seed(0)
        super().__init__(*args, formats=formats, **options)
        offsets = offsets or {}
        placed = {
            name: shifted(value, offsets.get(name, 0))
            for name, value in self.operands.items()
            if torch.is_tensor(value)
        }
        placed["workspace"] = workspace()[offsets.get("workspace", 0) :]
        self.op = triton_gemm.Call(**self.operands | placed)

    def check(self, backend):
        backend(*self.op)
        self.assert_solved(self.op.out, ON_GPU)


@functools.cache
def workspace():
    return torch.empty(ARCH.workspace_mib << 20, dtype=torch.uint8, device=DEVICE)


def run_triton(*operands):
    if ON_GPU:
        return triton_gemm.gemm(*operands)
    kernel = interpreted(triton_gemm_kernel.__name__).gemm_kernel
    with mock.patch.object(triton_gemm, "gemm_kernel", kernel):
        return triton_gemm.gemm(*operands)


@pytest.fixture(params=["chosen", "triton"])
def backend(request):
    return dispatch.gemm if request.param == "chosen" else run_triton


def test_mx_with_nothing_to_sum(backend):
    Problem((16, 32, 0), scalings=MX, extras="bias").check(backend)


@cases("layout", LAYOUTS)
@cases("dtype", FLOATS)
def test_unscaled_layouts(backend, dtype, layout):
    Problem((70, 131, 93), dtype, layout=layout).check(backend)


@cases(
    "size", [(1, 1, 1), (1, 77, 5), (65, 1, 130), (600, 130, 1), (0, 8, 8), (8, 0, 8), (8, 8, 0)]
)
def test_degenerate_sizes(backend, size):
    Problem(size, extras="bias").check(backend)


@cases("extras", EXTRAS)
@cases("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32), (F16, F32)])
def test_unscaled_extras(backend, dtypes, extras):
    Problem((48, 80, 64), dtypes[1], inputs=dtypes[0], extras=extras).check(backend)


@cases("size", [(16, 16, 16), (144, 272, 176), (32, 48, 656)])
@cases("scalings", [TENSOR, *BLOCKS, MX])
def test_scalings(backend, scalings, size):
    Problem(size, F32, scalings=scalings).check(backend)


@cases("scalings", FAMILIES)
def test_scaled_operands_need_no_padding(backend, scalings):
    Problem((7, 130, 45), F32, scalings=scalings).check(backend)


@cases(
    "formats", [pair for f in (0, 2) for pair in itertools.product(list(Fp8)[f : f + 2], repeat=2)]
)
@cases("scalings", FAMILIES)
def test_formats(backend, scalings, formats):
    Problem((32, 48, 160), F32, scalings=scalings, formats=formats).check(backend)


@cases("extras", ["bias", "accumulate", "bias addend"])
@cases("dtype", FLOATS)
@cases("scalings", FAMILIES)
def test_scaled_extras(backend, scalings, dtype, extras):
    Problem((32, 48, 160), dtype, scalings=scalings, extras=extras).check(backend)


@cases("scalings", [NONE, *FAMILIES])
def test_fast(backend, scalings):
    Problem((32, 48, 160), F32, scalings=scalings, fast=True).check(backend)


@cases("scalings", [NONE, *FAMILIES, BLOCKS[0]])
def test_large_tiles_in_several_bands(backend, scalings):
    Problem((1168, 848, 144), scalings=scalings, extras="bias").check(backend)


@pytest.mark.skipif(not ON_GPU, reason="test_triton_gemm_on_amd.py interprets this kernel")
@cases("extras", ["", "accumulate", "bias addend"])
@cases("formats", [(E4M3, E4M3), (E5M2, E4M3)])
@cases("scalings", BLOCKS)
def test_whole_blocks(scalings, formats, extras):
    options = {"scalings": scalings, "formats": formats, "extras": extras}
    Problem((1152, 1024, 640), F32 if extras == "accumulate" else BF16, **options).check(run_triton)


@cases("name", ["a", "b", "a_scale_inv", "bias", "addend", "out", "workspace"])
@cases("scalings", [NONE, *FAMILIES])
def test_misaligned_after_aligned(scalings, name):
    for offset in (0, 1):  # the plan of the first call must not serve the second
        options = {"scalings": scalings, "extras": "bias addend", "offsets": {name: offset}}
        Problem((64, 64, 128), **options).check(dispatch.gemm)


@cases("scalings", [NONE, MX])
def test_triton_with_everything_misaligned(scalings):
    offsets = dict.fromkeys(triton_gemm.Call._fields, 1)
    Problem((64, 64, 128), scalings=scalings, extras="bias addend", offsets=offsets).check(
        run_triton
    )


def test_leading_dimensions_and_no_workspace(backend):
    problem = Problem((24, 16, 32))
    a, out = problem.op.a.view(2, 12, 32), problem.op.out.view(2, 3, 4, 16)
    problem.op = problem.op._replace(a=a, out=out, workspace=None)
    problem.check(backend)


@cases("fp8", [f for f in Fp8 if ON_GPU or f >= Fp8.E4M3_FNUZ])
def test_every_byte(backend, fp8):
    """On the host only FNUZ: the interpreter takes the NaNs of the OCP formats for numbers."""
    op = Problem((256, 16, 16), F32, scalings=TENSOR, formats=(fp8, fp8)).op
    op.a.zero_()[:, 0] = torch.arange(256, device=DEVICE)
    op.b.copy_(torch.ones(16, 16).to(FP8[fp8]).view(torch.uint8))
    op.a_scale_inv.fill_(1), op.b_scale_inv.fill_(1)
    backend(*op)
    expected = torch.arange(256).to(torch.uint8).view(FP8[fp8]).float()
    torch.testing.assert_close(op.out[:, 0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_mx_scale_reaches_its_row_only(backend):
    op = Problem((32, 32, 64), F32, scalings=MX).op
    op.a_scale_inv[3, 1] = 255
    backend(*op)
    assert op.out[3].isnan().all()
    assert op.out.isnan().sum() == 32


LIBRARY_CASES = [
    *({"dtype": dtype, "layout": layout} for dtype in FLOATS for layout in LAYOUTS),
    *({"dtype": dtype, "extras": "bias addend"} for dtype in FLOATS),
    {"dtype": F32, "inputs": BF16, "layout": (True, True), "extras": "accumulate"},
    *(
        {"scalings": scalings, **options}
        for scalings in (TENSOR, *BLOCKS[:3])
        if scalings[0].family in ARCH.blaslt_scalings
        for options in (
            {"extras": "bias"},
            {"extras": "addend", "fast": True},
            {"dtype": F32, "formats": (E5M2, E4M3), "extras": "accumulate"},
        )
    ),
]


@pytest.mark.parametrize("options", LIBRARY_CASES)
def test_the_library_itself_serves_training(options):
    """A fault in the adapter must not hide behind the fallback."""
    Problem((144, 272, 176), **options).check(native.core.gemm)


@cases("scalings", [NONE, TENSOR])
def test_autotuning_leaves_an_accumulator_intact(monkeypatch, tmp_path, fresh_choices, scalings):
    monkeypatch.setenv("NVTE_GEMM_AUTOTUNE", "1")
    monkeypatch.setenv("NVTE_CACHE_DIR", str(tmp_path))
    for _ in range(2):  # tuned, and then read from the file
        dispatch._candidates.cache_clear()
        Problem((144, 272, 176), F32, scalings=scalings, extras="accumulate").check(dispatch.gemm)
    by_library = scalings == NONE or "tensor" in ARCH.blaslt_scalings
    assert len(list(tmp_path.rglob("*.json"))) == by_library


@pytest.mark.parametrize(
    ("choice", "message"),
    [((-1, 0), "algorithm is -1"), ((8, 0), "algorithm is 8"), ((0, 2), "mx_mode is 2")],
)
def test_a_bad_choice(choice, message):
    with pytest.raises(ValueError, match=message):
        native.core.gemm_with(*Problem((32, 48, 64)).op, *choice)


def test_a_float32_bias_is_checked_too():
    op = Problem((32, 48, 64), extras="bias").op
    with pytest.raises(ValueError, match="bias has shape"):
        native.core.gemm_with(*op._replace(bias=op.bias[:5].float()), 0, 0)


def test_threads_share_a_plan():
    problems = [Problem((64, 64, 64), extras="bias") for _ in range(4)]
    for factor, problem in zip((1, 2, 4, 8), problems):
        problem.op.bias.mul_(factor)
        problem.terms[1] *= factor
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda p: [p.check(dispatch.gemm) for _ in range(20)], problems))


@pytest.mark.skipif(ON_GPU, reason="a GPU build has no host loop")
def test_the_cpu_keeps_the_host_loop_when_it_follows_a_card(monkeypatch):
    monkeypatch.setattr(dispatch, "arch_of", lambda device: ARCHS["gfx942"])
    backends, _ = dispatch._candidates.__wrapped__(torch.device("cpu"), Scaling.MX_1D)
    assert {backend.name for backend in backends} == {"host loop"}


def declining(reason, unless=lambda op: False):
    real = native.core.gemm

    def gemm(*operands):
        if not unless(triton_gemm.Call(*operands)):
            raise native.core.Unsupported(reason)
        real(*operands)

    return gemm


@pytest.fixture
def fresh_choices():
    dispatch._candidates.cache_clear()
    yield
    dispatch._candidates.cache_clear()


@pytest.mark.usefixtures("fresh_choices")
def test_a_declined_float32_bias_is_added_afterwards(monkeypatch):
    notes = []
    monkeypatch.setattr(native.core, "gemm", declining("no bias", lambda op: op.bias is None))
    monkeypatch.setattr(dispatch.report, "note", lambda *note: notes.append(note))
    for _ in range(2):
        Problem((32, 48, 64), F32, extras="bias accumulate").check(dispatch.gemm)
    assert notes == [("GEMM", native.core.blas_name)]


@pytest.mark.usefixtures("fresh_choices")
def test_the_error_gives_every_reason(monkeypatch):
    monkeypatch.setattr(native.core, "gemm", declining("no luck"))
    monkeypatch.setattr(dispatch, "_import_triton", lambda: "it needs a GPU")
    with pytest.raises(RuntimeError, match=r"a \[32, 64\] and b \[48, 64\]") as raised:
        dispatch.gemm(*Problem((32, 48, 64)).op)
    assert "no luck" in str(raised.value)
    assert "Triton: it needs a GPU" in str(raised.value)


BAD = {
    "k": (NONE, "b has shape", lambda op: {"b": op.b[:, :16].contiguous()}),
    "m": (NONE, "out has shape", lambda op: {"out": op.out[:16]}),
    "n": (NONE, "out has shape", lambda op: {"b": op.b[:16]}),
    "layout": (NONE, "has shape", lambda op: {"a_transposed": True}),
    "strides": (NONE, "a is not contiguous", lambda op: {"a": op.a.T.contiguous().T}),
    "b dtype": (NONE, "b is", lambda op: {"b": op.b.half()}),
    "out dtype": (NONE, "out is", lambda op: {"out": op.out.half()}),
    "bias size": (NONE, "has shape", lambda op: {"bias": op.out[0, :5]}),
    "bias dtype": (NONE, "expected", lambda op: {"bias": op.out[0].float()}),
    "addend size": (NONE, "has shape", lambda op: {"addend": op.out[:5]}),
    "both": (NONE, "excludes", lambda op: {"addend": op.out, "accumulate": True}),
    "stray scale": (NONE, "absent", lambda op: {"a_scale_inv": op.out.float()}),
    "bytes": (TENSOR, "a is", lambda op: dict.fromkeys(("a_scaling", "b_scaling"), Scaling.NONE)),
    "floats": (TENSOR, "a is", lambda op: {"a": op.a.float()}),
    "no scale": (TENSOR, "b_scale_inv is required", lambda op: {"b_scale_inv": None}),
    "empty scale": (TENSOR, "a_scale_inv has", lambda op: {"a_scale_inv": op.a_scale_inv[:0]}),
    "families": (TENSOR, "family", lambda op: {"b_scaling": Scaling.MX_1D}),
    "flavours": (TENSOR, "FNUZ", lambda op: {"b_format": Fp8(op.b_format ^ 2)}),
    "flipped": (TENSOR, "transposed", lambda op: {"b": op.b.view(64, 48), "b_transposed": True}),
    "block shape": (BLOCKS[1], "b_scale_inv has", lambda op: {"b_scaling": Scaling.BLOCK_1D}),
    "mx shape": (MX, "a_scale_inv has", lambda op: {"a_scale_inv": op.a_scale_inv[:32]}),
    "mx dtype": (MX, "a_scale_inv is", lambda op: {"a_scale_inv": op.a_scale_inv.float()}),
}


@pytest.mark.parametrize("fault", BAD)
@pytest.mark.parametrize("run", [native.core.gemm, run_triton], ids=["native", "triton"])
def test_bad_arguments(run, fault):
    scalings, message, change = BAD[fault]
    op = Problem((32, 48, 64), scalings=scalings).op
    with pytest.raises(ValueError, match=message):
        run(*op._replace(**change(op)))
    assert op.out.isnan().all()
