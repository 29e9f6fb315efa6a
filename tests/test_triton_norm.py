"""The Triton norms against the reference: on the GPU, or else under Triton's interpreter."""

import contextlib
import functools
import math
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton.language as tl
from conftest import GPUS, cpu_as
from hypothesis import given, settings
from hypothesis import strategies as st
from test_kernels import choices, spoiled
from triton_interpreter import interpreted

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.common._environment import environment
from transformer_engine.common._formats import PLAIN, Scaling
from transformer_engine.common._op_table import OPS, Tensor
from transformer_engine.pytorch import _backend
from transformer_engine.pytorch._backend import dispatch, native, reference, report, triton_norm
from transformer_engine.pytorch._selftest import op_cases
from transformer_engine.pytorch._selftest.op_comparison import ALIGNED, NO_SINK, Placed, check, run

DEVICE = "cuda" if GPUS else "cpu"
NAMES = ["norm_forward", "norm_backward"]
RMS, LAYER = "NVTE_USE_RMSNORM_TRITON", "NVTE_USE_LAYERNORM_TRITON"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHIFTED = (1, 3, 2, 7) * 8


@pytest.fixture
def runnable(monkeypatch):
    """Without a GPU, as if Triton had been imported under TRITON_INTERPRET=1."""
    if not GPUS:
        monkeypatch.setattr(triton_norm, "kernels", interpreted(triton_norm.kernels.__name__))
        monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))


@pytest.fixture
def native_sink(runnable):
    with cpu_as(backend="native"):
        yield


@contextlib.contextmanager
def switched_on(*variables, value="1"):
    with environment(**dict.fromkeys(variables, value)), cpu_as():
        yield


def operands_of(name, m, n, dtype=torch.bfloat16, centered=True, **values):
    options = dict(zip(("scaling", "format", "power_of_two", "epsilon"), PLAIN))
    options |= dict.fromkeys(("mean", "beta", "dbeta"), centered)
    options |= dict.fromkeys(("residual", "total", "out", "zero_centered"), True)
    options |= {"m": m, "n": n, "eps": 1e-5, "sums": 1 + centered, "teams": 3}
    options |= {"rstd": torch.rand(m) / 4 + 0.25, **values}
    with mock.patch.object(op_cases, name, lambda pick: options):
        return op_cases.operands_for(OPS[name], None, dtype)


def results_of(name, operands, ops=triton_norm, device=DEVICE):
    names = [operand.name for operand in OPS[name].operands]
    return SimpleNamespace(**dict(zip(names, run(ops, OPS[name], [operands], device)[0])))


@pytest.mark.usefixtures("native_sink")
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=30)
@given(data=st.data())
def test_op_equals_its_reference(name, data):
    op, (pick, dtype) = OPS[name], choices(data)
    check(triton_norm, op, op_cases.batch_for(op, pick, dtype), DEVICE, op_cases.offsets_for(pick))


@pytest.mark.usefixtures("runnable")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [
        (5, 17389, torch.bfloat16),
        (2, 8193, torch.float32),
        (4, 4097, torch.float16),
        (70, 1, torch.float32),
        (0, 17389, torch.bfloat16),
        (0, 40, torch.float16),
    ],
)
def test_edges_of_the_tiles(name, centered, m, n, dtype):
    check(triton_norm, OPS[name], [operands_of(name, m, n, dtype, centered)], DEVICE, SHIFTED)


@pytest.mark.usefixtures("runnable")
@pytest.mark.parametrize("name", NAMES)
def test_the_widest_row_that_is_held_whole(name):
    check(triton_norm, OPS[name], [operands_of(name, 4, 8192)], DEVICE, ALIGNED)


@pytest.mark.usefixtures("runnable")
def test_gradients_of_many_teams_repeat_bit_for_bit():
    dbeta = torch.empty(1025, dtype=torch.float16)  # each gradient has a dtype of its own
    operands = operands_of("norm_backward", 80, 1025, torch.float32, teams=70, dbeta=dbeta)
    first, second = (results_of("norm_backward", operands) for _ in range(2))
    want = results_of("norm_backward", operands, reference, "cpu")
    for name in ("dgamma", "dbeta"):
        assert torch.equal(getattr(first, name), getattr(second, name))
    torch.testing.assert_close(first.dgamma, want.dgamma, rtol=2e-5, atol=1e-4)
    torch.testing.assert_close(first.dbeta, want.dbeta)


@pytest.mark.usefixtures("runnable")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_sum_rounds_as_pytorch_does(dtype):
    """Ties, overflow, infinities and NaN. A row with one of the last three spoils no other."""
    limits = torch.finfo(dtype)
    x, residual = torch.randn(2, 8, 512).to(dtype)
    x[0], residual[0] = 1 + torch.arange(512) * limits.eps, limits.eps / 2
    x[1, 5], x[2, 5], x[3, 5], residual[3, 5] = math.nan, -math.inf, limits.max, limits.max
    operands = operands_of("norm_forward", 8, 512, dtype, x=x, residual=residual)
    got = results_of("norm_forward", operands)
    torch.testing.assert_close(got.total, x + residual, rtol=0, atol=0, equal_nan=True)
    assert got.out.isnan().any(1).tolist() == [False, True, True, True, False, False, False, False]


@pytest.mark.usefixtures("runnable")
def test_rows_beyond_32_bits():
    """Only the last program runs, so that the rest of these tensors takes no memory on a CPU."""
    m, n, dtype = (1 << 19) + 1, 4096, torch.bfloat16
    small = results_of("norm_forward", operands_of("norm_forward", 1, n, dtype, False))
    x, out = (torch.empty(m, n, dtype=dtype, device=DEVICE) for _ in range(2))
    x[-1], rstd = small.total[0], torch.empty(m, device=DEVICE)
    inputs = (x, None, None, small.gamma.to(DEVICE), None, None, rstd, small.eps, True)
    (launch,), _ = triton_norm.plan_forward(
        (*inputs, out, *NO_SINK[1:]), dispatch.arch_of(x.device)
    )
    with contextlib.ExitStack() as stack:
        if not GPUS:
            from triton.runtime.interpreter import interpreter_builder as builder

            last = functools.partial(builder.set_grid_idx, launch.programs - 1, 0, 0)
            dimensions = functools.partial(builder.set_grid_dim, launch.programs, 1, 1)
            stack.enter_context(mock.patch.object(builder, "set_grid_idx", lambda *_: last()))
            stack.enter_context(mock.patch.object(builder, "set_grid_dim", lambda *_: dimensions()))
        launch._replace(programs=launch.programs if GPUS else 1).run()
    torch.testing.assert_close(out[-1].cpu(), small.out[0])
    torch.testing.assert_close(rstd[-1].cpu(), small.rstd[0])


def error_of(function, operands):
    try:
        function(*operands)
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return None


def wrong_values(spec, value):
    if not isinstance(spec, Tensor):
        yield from ("1", None, -1, 99) if isinstance(value, int) else ("1", None)
    elif value is None:
        yield torch.ones(1, device=DEVICE)
    else:
        yield from (v for v in spoiled(spec, value) if not getattr(v, "is_meta", False))
        yield from (None, value.half(), value[:0], value[..., :1].clone(), value[None])


@pytest.mark.usefixtures("native_sink")
@pytest.mark.parametrize("name", NAMES)
def test_errors_are_those_of_the_native_core(name):
    op, functions = OPS[name], (getattr(triton_norm, name), getattr(native.core, name))
    sink = {"scaling": Scaling.TENSOR, "m_padded": 16, "n_padded": 16, "data": True}
    sink |= {"scale": True, "scale_inv": torch.ones(1)}
    right = Placed(op, operands_of(name, 3, 8, **sink), DEVICE, ALIGNED).operands
    calls = [right[:-1], Placed(op, operands_of(name, 3, 0), DEVICE, ALIGNED).operands]
    for i, spec in enumerate(op.operands):
        calls += [[*right[:i], wrong, *right[i + 1 :]] for wrong in wrong_values(spec, right[i])]
    errors = [[error_of(function, call) for call in calls] for function in functions]
    assert errors[0] == errors[1]
    assert len(set(errors[0])) > 60

    right[3] = torch.empty_like(right[3], device="meta")
    with pytest.raises(ValueError, match=f"{name}: gamma is on meta"):
        functions[0](*right)


def step(module, x, fp8):
    x = x.clone().requires_grad_()
    with te.autocast(enabled=fp8, recipe=recipe.Float8CurrentScaling()):
        y = module(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], torch.ones_like(y).cumsum(-1))


@pytest.mark.usefixtures("runnable")
@pytest.mark.parametrize("mode", ["plain", "fp8", "fp8 compiled"])
@pytest.mark.parametrize("norm", ["RMSNorm", "LayerNorm"])
def test_modules(norm, mode, monkeypatch):
    if "fp8" in mode and dispatch.arch_of(torch.device(DEVICE)).fp8 == "none":
        pytest.skip("this card has no FP8")
    options = {"zero_centered_gamma": True, "device": DEVICE}
    module = torch.nn.Sequential(
        getattr(te, norm)(48, **options), te.LayerNormLinear(48, 32, normalization=norm, **options)
    )
    x = torch.randn(2, 7, 48, device=DEVICE)
    with switched_on(RMS, LAYER, value="0"):
        want = step(module, x, "fp8" in mode)
    if "compiled" in mode:
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    served = mock.Mock(wraps=triton_norm._serve)
    monkeypatch.setattr(triton_norm, "_serve", served)
    monkeypatch.setattr(report, "_used", {})
    with switched_on(RMS if norm == "RMSNorm" else LAYER):
        got = step(module, x, "fp8" in mode)
    assert [call.args[0] for call in served.call_args_list] == [NAMES[0]] * 2 + [NAMES[1]] * 2
    assert f"Triton {norm}" in te.backends_used()["kernels"]
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5 * b.abs().max().item())


@pytest.mark.usefixtures("runnable")
@pytest.mark.parametrize(("variable", "other"), [(RMS, te.LayerNorm), (LAYER, te.RMSNorm)])
def test_a_variable_leaves_the_other_norm_alone(variable, other, monkeypatch):
    monkeypatch.setattr(report, "_used", {})
    with switched_on(variable):
        step(other(16, device=DEVICE), torch.randn(3, 16, device=DEVICE), False)
    assert "Triton" not in str(te.backends_used()["kernels"])


@pytest.mark.parametrize("value", ["0", ""])
def test_when_off_nothing_stands_before_the_kernels(kernels, value):
    with environment(**{RMS: value, LAYER: value}):
        ops = dispatch.ops_on.__wrapped__(torch.device(kernels))
    assert all(getattr(ops, name) is getattr(native.core, name) for name in NAMES)


@pytest.mark.parametrize("variable", [RMS, LAYER])
def test_a_bad_value_is_an_error(variable):
    message = f"{variable} is 'yes', expected '0' or '1'"
    with switched_on(variable, value="yes"), pytest.raises(ValueError, match=message):
        te.RMSNorm(8, device=DEVICE)(torch.ones(8, device=DEVICE))


def test_without_triton_the_error_says_so(monkeypatch):
    for name in ("triton_norm", "triton_norm_kernel"):
        monkeypatch.delattr(_backend, name)
        monkeypatch.delitem(sys.modules, f"{_backend.__name__}.{name}")
    monkeypatch.setitem(sys.modules, "triton", None)
    message = f"Triton is needed for {RMS}=1, but it cannot be imported .*triton"
    with switched_on(RMS), pytest.raises(RuntimeError, match=message):
        te.RMSNorm(8, device=DEVICE)(torch.ones(8, device=DEVICE))


def test_the_cpu_needs_the_interpreter():
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        triton_norm.norm_forward(*operands_of("norm_forward", 2, 8))
    with switched_on(RMS), pytest.warns(UserWarning, match=f"despite {RMS}=1.*TRITON_INTERPRET"):
        assert dispatch.ops_on(torch.device("cpu")) is reference


def test_the_variables_alone_select_the_interpreter():
    script = """
import torch, transformer_engine.pytorch as te
for ours, theirs in ((te.RMSNorm, torch.nn.RMSNorm), (te.LayerNorm, torch.nn.LayerNorm)):
    x, dy, results = torch.randn(3, 77, requires_grad=True), torch.randn(3, 77), []
    for module in (ours(77, eps=1e-5, device="cpu"), theirs(77, eps=1e-5)):
        y = module(x)
        results.append((y, *torch.autograd.grad(y, [x, *module.parameters()], dy)))
    torch.testing.assert_close(*results)
print(te.backends_used()["kernels"])
"""
    variables = os.environ | dict.fromkeys((RMS, LAYER, "TRITON_INTERPRET"), "1")
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert "'Triton RMSNorm', 'Triton LayerNorm'" in printed
