"""The tiles and the widening that only AMD cards get, under Triton's interpreter."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton_interpreter import interpreted

from transformer_engine.common._arch import ARCHS
from transformer_engine.common._environment import environment
from transformer_engine.common._formats import Fp8, Scaling
from transformer_engine.pytorch._backend import triton_gemm, triton_gemm_kernel
from transformer_engine.pytorch._backend.reference.scaling import FP8_DTYPES
from transformer_engine.pytorch._selftest.gemm_problem import Problem

BLOCKS = list(itertools.product((Scaling.BLOCK_1D, Scaling.BLOCK_2D), repeat=2))
kernels = interpreted(triton_gemm_kernel.__name__)

with environment(TRITON_INTERPRET="1"):

    @triton.jit
    def widen_kernel(data, out, FORMAT: tl.constexpr):
        wide = kernels._widen(tl.load(data + tl.arange(0, 256)), FORMAT, True)
        tl.store(out + tl.arange(0, 256), kernels._narrow(wide, tl.bfloat16, True))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN
@pytest.mark.parametrize("fp8", Fp8, ids=lambda fp8: fp8.name)
def test_every_byte_widens_exactly(fp8):
    data, out = torch.arange(256).to(torch.uint8), torch.empty(256, dtype=torch.bfloat16)
    widen_kernel[(1,)](data, out, int(fp8))
    want = data.view(FP8_DTYPES[fp8]).float()
    torch.testing.assert_close(out.float(), want, rtol=0, atol=0, equal_nan=True)


def solve(problem, target):
    """Check the result, and name the kernel that gave it."""
    op = triton_gemm.Call(**problem.operands)
    launch = triton_gemm.configure(op, ARCHS[target])
    if launch.constants.get("WIDE") is not None:
        launch.constants["WIDE"] = tl.float32  # the interpreter has no bfloat16 arithmetic
    launch._replace(kernel=getattr(kernels, launch.kernel.__name__)).run()
    problem.assert_solved(op.out, on_gpu=False)
    return launch.kernel.__name__


@pytest.mark.parametrize("size", [(144, 32, 160), (131, 19, 150)], ids=["aligned", "ragged"])
@pytest.mark.parametrize(
    ("target", "scalings"),
    [
        ("gfx1201", (Scaling.NONE, Scaling.NONE)),
        ("gfx1201", (Scaling.MX_1D, Scaling.MX_2D)),
        ("gfx1201", (Scaling.BLOCK_2D, Scaling.BLOCK_1D)),
        ("gfx90a", (Scaling.BLOCK_1D, Scaling.BLOCK_2D)),
        ("gfx950", (Scaling.TENSOR, Scaling.TENSOR)),
    ],
)
def test_products(target, scalings, size):
    problem = Problem(size, torch.float32, scalings=scalings, extras="bias addend")
    assert solve(problem, target) == "gemm_kernel"


@pytest.mark.parametrize("scalings", BLOCKS, ids=lambda pair: f"{pair[0].name}-{pair[1].name}")
def test_whole_blocks_go_by_halves(scalings, monkeypatch):
    monkeypatch.setattr(triton_gemm, "_LEAST_LARGE_TILES", 1)
    problem = Problem((256, 384, 640), torch.float32, scalings=scalings, extras="bias addend")
    assert solve(problem, "gfx950") == "block_kernel"
