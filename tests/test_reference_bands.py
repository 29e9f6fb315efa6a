"""The reference gives the same results in bands of rows as on whole matrices."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import pytest
import torch

from transformer_engine.common._formats import Cast, Fp8, Scaling
from transformer_engine.common._op_table import OPS, Activation, Tensor
from transformer_engine.pytorch._backend import reference
from transformer_engine.pytorch._backend.reference import bands
from transformer_engine.pytorch._core.operand import Request, allocate
from transformer_engine.pytorch._selftest import op_cases
from transformer_engine.pytorch._selftest.op_comparison import ALIGNED, assert_same, run

gemm = import_module(f"{reference.__name__}.gemm")  # the package's attribute is the function

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ROWS = (0, 1, 128, 129, 256, 300, 415)
LAYOUTS = ((True, True), (True, False), (False, True))


def in_bands(name: str, operands: list[Any], size: int, offsets: Sequence[int] = ALIGNED) -> Any:
    """The operands after the op has run, between guards. A size of 1 gives the least bands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "BAND_VALUES", size)
        patch.setattr(gemm, "BAND_LENGTH", size * bands.TILE)
        return run(reference, OPS[name], [operands], offsets=offsets)[0]


def assert_bands_change_nothing(name: str, operands: list[Any]) -> None:
    banded, whole = in_bands(name, operands, 1), in_bands(name, operands, 1 << 40)
    for spec, got, want in zip(OPS[name].operands, banded, whole, strict=True):
        if isinstance(spec, Tensor) and got is not None and spec.access != "scratch":
            assert_same(spec.name, got, want, exact=True)


def sink_for(x: torch.Tensor, request: Request) -> list[Any]:
    """Filled with what no op writes, so that a place that a band misses shows."""
    sink = allocate(x, x.shape, request, torch.ones(1), torch.ones(1))[1]
    return [each.fill_(3) if torch.is_tensor(each) else each for each in sink]


@pytest.mark.parametrize("rows", [0, 1, 128, 129, 1000, 1024])
@pytest.mark.parametrize("width", [0, 1, 300, 1 << 20])
def test_bands_take_each_row_once_and_start_on_a_tile(rows: int, width: int) -> None:
    found = bands.bands(torch.empty(()).expand(rows, width))
    assert [row for band in found for row in range(rows)[band]] == list(range(rows))
    assert all(band.start % bands.TILE == 0 for band in found)
    assert found[-1].stop is None


def test_only_the_cpu_takes_bands() -> None:
    assert len(bands.bands(torch.empty(1024, 1024))) > 1
    assert bands.bands(torch.empty(1024, 1024, device="meta")) == [bands.WHOLE]


@pytest.mark.parametrize("scaling", Scaling)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("odd", [1e4, math.inf, math.nan])
def test_a_cast_in_bands(scaling: Scaling, rows: int, odd: float) -> None:
    layouts = LAYOUTS if scaling else [(False, False)]
    cases = itertools.product(layouts, (0, 40, 129), (1, 16, 128))
    for layout, columns, alignment in cases:
        pick = random.Random(f"{layout} {rows} {columns} {alignment}").choice
        x = torch.randn(rows, columns) * 2.0 ** torch.randint(-9, 9, (rows, 1))
        x = x.to(pick(DTYPES))
        if x.numel():
            x[pick([0, rows // 2, -1]), -1] = odd
        cast = Cast(scaling, pick(list(Fp8)), pick([False, True]))
        request = Request(cast, True, *layout, column_sum=torch.float32, alignment=alignment)
        assert_bands_change_nothing("quantize", [x, *sink_for(x, request)])


@pytest.mark.parametrize("scaling", [Scaling.TENSOR, Scaling.CURRENT])
@pytest.mark.parametrize("row", [0, 200, 299])
@pytest.mark.parametrize("odd", [-500.0, math.nan])
def test_the_amax_and_the_sums_see_every_band(scaling: Scaling, row: int, odd: float) -> None:
    x = torch.randint(-9, 9, (300, 40)).float()
    x[row, 7] = odd
    request = Request(Cast(scaling), False, True, column_sum=torch.float32)
    amax, column_sum = in_bands("quantize", [x, *sink_for(x, request)], 1)[7:9]
    assert_same("amax", amax, torch.tensor([abs(odd)]), exact=True)
    assert_same("column_sum", column_sum, x.sum(0), exact=True)


@pytest.mark.parametrize(
    "name",
    ["dequantize", "norm_forward", "norm_backward", "activation_forward", "activation_backward",
     "activation_remake", "dropout_add", "rope", "split_rope", "join_rope"],
)  # fmt: skip
@pytest.mark.parametrize("with_nan", [False, True])
def test_an_op_in_bands(name: str, with_nan: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(op_cases, "ROWS", ROWS)
    pick = random.Random(name).choice
    for _ in range(60):
        operands = op_cases.operands_for(OPS[name], pick, pick(DTYPES))
        if with_nan and operands[0].is_floating_point():
            operands[0].view(-1)[-1:] = math.nan
        assert_bands_change_nothing(name, operands)


def factor(rows: int, k: int, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Small integers times powers of two, whose products sum exactly in any order."""
    values = torch.randint(-2, 3, (rows, k)).float()
    values[-1:, -1:] = math.nan
    if not scaling:
        return values, None
    like = op_cases.scales(scaling, rows, k)
    exponents = torch.randint(-2, 3, like.shape)
    scale_inv = (exponents + 127).byte() if scaling >= Scaling.MX_1D else 2.0**exponents
    return values.to(torch.float8_e4m3fn).view(torch.uint8), scale_inv


@pytest.mark.parametrize(
    ("scaling", "a_transposed", "b_transposed"),
    [(Scaling.NONE, *flags) for flags in itertools.product([False, True], repeat=2)]
    + [(scaling, False, False) for scaling in list(Scaling)[1:]],
)
@pytest.mark.parametrize(
    "sizes",
    [(300, 140, 200), (257, 400, 33), (140, 130, 415), (1, 7, 256), (0, 7, 300), (300, 0, 7),
     (300, 7, 0)],
)  # fmt: skip
def test_a_product_in_bands(
    scaling: Scaling, a_transposed: bool, b_transposed: bool, sizes: tuple[int, int, int]
) -> None:
    m, n, k = sizes
    (a, a_scales), (b, b_scales) = factor(m, k, scaling), factor(n, k, scaling)
    factors = [a.T if a_transposed else a, b.T if b_transposed else b, a_scales, b_scales]
    options = [a_transposed, b_transposed, scaling, scaling, Fp8.E4M3, Fp8.E4M3]
    for dtype, term in itertools.product(DTYPES, ("none", "addend", "accumulate")):
        bias, addend, out = (torch.randn(shape).to(dtype) for shape in ((n,), (m, n), (m, n)))
        terms = [None if term == "none" else bias, addend if term == "addend" else None]
        operands = [*factors, *terms, out, None, *options, term == "accumulate", False]
        assert_bands_change_nothing("gemm", operands)


@pytest.mark.parametrize(("m", "k"), [(301, 33), (33, 301)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_bands_does_not_depend_on_addresses(m: int, k: int, transposed: bool) -> None:
    a, b = (torch.randn((k, rows) if transposed else (rows, k)) for rows in (m, 7))
    options = [transposed, transposed, Scaling.NONE, Scaling.NONE, Fp8.E4M3, Fp8.E4M3, False, False]
    operands = [a, b, None, None, None, None, torch.zeros(m, 7), None, *options]
    aligned, shifted = (in_bands("gemm", operands, 1, [offset] * 32)[6] for offset in (0, 1))
    assert torch.equal(aligned, shifted)


def largest_allocation(function: Callable[[], None]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        function()
    events = profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def test_temporaries_do_not_grow_with_the_tokens() -> None:
    def largest(tokens: int) -> int:
        x, weight = torch.randn(tokens, 256).bfloat16(), torch.zeros(256, 256, dtype=torch.uint8)
        request, one = Request(Cast(Scaling.TENSOR), False, True, True), torch.ones(1)
        y, sink = allocate(x, x.shape, request, one, torch.zeros(1))
        rstd, weight_gradient = torch.empty(tokens), torch.empty(256, 256)
        options = (False, False, Scaling.TENSOR, Scaling.TENSOR, Fp8.E4M3, Fp8.E4M3, False, False)
        gemm_operands = ((y.data, weight, x), (y.data_t, y.data_t, weight_gradient))

        def step() -> None:
            reference.norm_forward(x, None, None, x[0], None, None, rstd, 1e-5, False, *sink)
            reference.activation_backward(x, x, Activation.GELU, False, 1.0, math.inf, 0.0, *sink)
            for a, b, out in gemm_operands:
                reference.gemm(a, b, one, one, None, None, out, None, *options)

        return largest_allocation(step)

    assert largest(2048) == largest(8192)
