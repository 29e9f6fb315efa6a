"""The `selftest` command: it passes on a sound build, and catches faults that are planted in it."""

import getpass
import platform
import re
import signal
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from commands import invocation, run, with_cards, without
from conftest import HOST_BUILD, cpu_as

from transformer_engine._diagnostics import privacy
from transformer_engine.common._arch import KNOWN
from transformer_engine.common._formats import Fp8, Scaling
from transformer_engine.common._gemm_faults import Product, faults
from transformer_engine.common._op_table import OPS
from transformer_engine.pytorch._backend import native, reference
from transformer_engine.pytorch._selftest import gemm, op_comparison, worker
from transformer_engine.pytorch.attention import _backends

on_the_host = pytest.mark.skipif(not HOST_BUILD, reason="it needs the kernels on the CPU")
CPU = torch.device("cpu")


def selftest(folder, *patterns, options=(), **environment):
    """The process, the report, and the outcome of each check."""
    only = [f"--only={pattern}" for pattern in patterns]
    result = run(folder, "selftest", "--output=report.txt", *only, *options, **environment)
    report = (folder / "report.txt").read_text()
    found = re.findall(r"^(passed|declined|FAILED|CRASHED|HUNG) +([^\s:]+)", report, re.MULTILINE)
    return result, report, {name: outcome for outcome, name in found}


def entry(report, name):
    return re.search(rf"^[A-Z]+ +{name}\n(?: .*\n|\n)+", report, re.MULTILINE)[0]


def check(name):
    """Run one check in this process."""
    return list(worker.run(name, "cpu", 0))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"] if HOST_BUILD else [""])
def test_a_sound_build_passes(tmp_path, arch):
    patterns = ["norm_forward/bf16", "tensor-*", "*-bf16-64", "training/delayed"]
    prelude = without("pytest", "hypothesis", *(["numpy", "triton"] if HOST_BUILD else []))
    result, report, outcomes = selftest(tmp_path, *patterns, prelude=prelude, NVTE_CPU_ARCH=arch)
    assert result.returncode == 0, report
    for name in ("kernels/norm_forward/bf16", "attention/sdpa/dropout-bf16-64"):
        assert outcomes[name] == "passed"
    assert "declined attention/sdpa/alibi-bf16-64: a bias would" in report
    assert f"[1/{len(outcomes)}] core" in result.stdout
    if HOST_BUILD:
        assert outcomes["training/delayed"] == outcomes["gemm/blaslt/tensor-wgrad"] == "passed"
        assert f"Checks of cpu as {arch}" in report and "No GPU was checked" in result.stdout


FAULTS = """
    import ctypes, os
    if "transformer_engine._diagnostics.child" in sys.orig_argv:
        import torch
        from transformer_engine import _native as core
        from transformer_engine.pytorch.attention import _sdpa
        from transformer_engine.pytorch._backend import reference

        def wrong_value(data, scale_inv, out, *options):
            reference.dequantize(data, scale_inv, out, *options)
            out.view(-1)[-1:] *= 1.01

        def stray_write(x, out, *options):
            reference.rope(x, out, *options)
            out.as_strided((1,), (1,), out.storage_offset() - 1).zero_()

        def wrong_gradient(q, k, *rest, right=_sdpa.scaled_dot_product_attention, **options):
            return right(q, k * 1.05 - k.detach() * 0.05, *rest, **options)

        def crash(*operands):
            print("memory access fault in", os.path.abspath("secret/library.so"))
            ctypes.string_at(0)

        def hang(*operands):
            ctypes.PyDLL(None).sleep(600)

        core.dequantize, core.rope = wrong_value, stray_write
        core.norm_forward, core.dropout_add = crash, hang
        _sdpa.scaled_dot_product_attention = wrong_gradient
"""
PLANTED = {
    "kernels/dequantize/fp32": ("FAILED", r"out: .*Greatest relative difference: 0\.0"),
    "kernels/norm_forward/fp16": ("CRASHED", r"signal 11.*x=float16\[.*memory access fault"),
    "kernels/dropout_add/bf16": ("HUNG", r"no answer in 5 s.*x=bfloat16\[.* in hang"),
    "kernels/rope/bf16": ("FAILED", r"out: a write outside the tensor.*x=bfloat16\["),
    "attention/sdpa/gqa-bf16-64": ("FAILED", r"dk is off by 5\..*k=bfloat16\[2, 203, 2, 64\]"),
}


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    patterns, options = [*PLANTED, "unfused/gqa-bf16-64"], ["--timeout=5", "--seed=3"]
    options.append("--jobs=2")
    variables = {"NVTE_CPU_ARCH": "gfx942", "HSA_XNACK": "1", "HF_HOME": "secret"}
    variables |= {"HIP_API_TOKEN": "secret", "ROCM_PATH": "/home/secret/rocm"}
    folder = tmp_path_factory.mktemp("secret")
    return selftest(folder, *patterns, options=options, prelude=FAULTS, **variables)


@on_the_host
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named(spoiled, name):
    (result, report, outcomes), (outcome, message) = spoiled, PLANTED[name]
    assert outcomes[name] == outcome and f"{outcome:8} {name}" in result.stdout
    assert re.search(message, entry(report, name), re.DOTALL)
    command = "NVTE_CPU_ARCH=gfx942 python -m transformer_engine selftest --device cpu --seed 3"
    assert f"{command} --only {name}\n" in entry(report, name)


@on_the_host
def test_the_run_goes_on_after_faults(spoiled):
    result, _, outcomes = spoiled
    assert result.returncode == 1 and "FAILED. 5 of 7 checks" in result.stdout
    assert outcomes["attention/unfused/gqa-bf16-64"] == "passed"


@on_the_host
def test_the_report_has_the_setting_and_nothing_private(spoiled):
    _, report, _ = spoiled
    assert torch.__version__ in report and re.search(r"HSA_XNACK +1", report)
    assert "secret" not in report and "HF_HOME" not in report


@on_the_host
def test_a_check_repeats_alone(spoiled, monkeypatch):
    """It has the same operands as in a longer run, so the command in the report is of use."""
    name, report = "kernels/rope/bf16", spoiled[1]
    with cpu_as("gfx942", "native"):
        _, step = next(worker.run(name, "cpu", 3))
    assert f"{step} seed=3" in entry(report, name)


@on_the_host
@pytest.mark.parametrize("jobs", [1, 2])
def test_an_interrupted_run_keeps_its_report(tmp_path, jobs):
    command = invocation(tmp_path, "selftest", f"--jobs={jobs}")
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if "] kernels" in line)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    (report,) = [path.read_text() for path in tmp_path.glob("transformer-engine-selftest-*.txt")]
    assert process.returncode == 1
    assert "passed   core" in report and "FAILED. Interrupted" in report


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        (without("torch"), "PyTorch cannot be imported"),
        (without("transformer_engine._native"), "The native core cannot be loaded"),
    ],
    ids=["torch", "core"],
)
def test_it_fails_when_it_cannot_check(tmp_path, prelude, reason):
    result, report, outcomes = selftest(tmp_path, prelude=prelude + without("triton"))
    assert result.returncode == 1 and not outcomes
    assert f"Nothing was checked. {reason}" in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch sees a card")
def test_the_cpu_does_not_pass_for_a_card_that_pytorch_misses(tmp_path):
    prelude = "from transformer_engine.common import _cards\n_cards.amd_cards = lambda: ['gfx942']"
    result, report, outcomes = selftest(tmp_path, prelude=without("triton") + prelude)
    assert result.returncode == 1 and not outcomes
    assert "Nothing was checked" in report and "driver" in report


def test_declining_is_not_passing(tmp_path):
    result, _, outcomes = selftest(tmp_path, "sdpa/alibi-bf16-64")
    assert outcomes == {"core": "passed", "attention/sdpa/alibi-bf16-64": "declined"}
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("argument", "prelude", "message"),
    [
        ("--only=kernels/rop", "", "'kernels/rop' matches no check"),
        ("--output=missing/report.txt", without("torch"), "cannot be written"),
        ("--device=cuda:1", with_cards("gfx942"), "cuda:0 or cpu"),
        ("--timeout=nan", "", "expected 1 to"),
        ("--seed=-1", "", "expected 0 to"),
    ],
    ids=["pattern", "output", "device", "timeout", "seed"],
)
def test_a_wrong_argument_stops_it_at_once(tmp_path, argument, prelude, message):
    (tmp_path / "old.txt").write_text("old")
    prelude += without("triton")
    result = run(tmp_path, "selftest", "--output=old.txt", argument, prelude=prelude)
    assert result.returncode == 2 and message in result.stderr and not result.stdout
    assert (tmp_path / "old.txt").read_text() == "old"


def test_scrubbing():
    user, host = getpass.getuser(), platform.node()
    text = f'File "{Path.home()}/a/b.py", {user}@{host} /opt/rocm/lib/x.so http://a.b/c 1 / 2 a/b/c'
    expected = 'File ".../b.py", <private>@<private> /opt/rocm/lib/x.so <url> 1 / 2 a/b/c'
    assert privacy.scrub(text) == expected


@pytest.mark.parametrize("name", OPS)
def test_each_op_meets_every_scaling_and_format(name, monkeypatch):
    op, seen = OPS[name], defaultdict(set)

    def record(ops, op, batch, device, offsets):
        seen["misaligned"].add(any(offsets))
        for spec, value in zip(op.operands, batch[0], strict=True):
            seen[spec.name].add(value if isinstance(value, int) else None)

    monkeypatch.setattr(op_comparison, "check", record)
    assert check(
        next(each for each in worker.checks(CPU) if f"{each}/".startswith(f"kernels/{name}/"))
    )
    assert seen["misaligned"] == {False, True}
    if op.sink:
        assert (seen["scaling"], seen["format"]) == (set(Scaling), set(Fp8))


def product_of(options):
    m, n, k = options.get("size", gemm._SIZE)
    out = options.get("dtype", torch.bfloat16)
    inputs = options["scalings"][0].family if "scalings" in options else options.get("inputs", out)
    bias = out if "bias" in options.get("extras", "") else "none"
    names = (str(dtype).removeprefix("torch.") for dtype in (inputs, out, bias))
    return Product(m * options.get("repeats", 1), n, k, *names)


def test_every_known_fault_of_the_library_has_a_gemm():
    products = [product_of(options) for options in gemm._PROBLEMS.values()]
    known = [fault for arch in KNOWN.values() for fault in faults(arch)]
    assert known and not [fault.problem for fault in known if not any(map(fault.hits, products))]


def test_every_attention_back_end_has_checks():
    names = {name.split("/")[1] for name in worker.checks(CPU) if name.startswith("attention")}
    assert names == {backend.name for backend in _backends.BACKENDS}


def one_mask_for_all_heads(weights, p):
    return weights * torch.dropout(torch.ones_like(weights[:, :1]), p, True)


def another_mask_in_backward(weights, p):
    other = torch.dropout(weights, p, True)
    return torch.dropout(weights, p, True).detach() + other - other.detach()


@pytest.mark.parametrize(
    ("dropout", "message"),
    [
        (lambda weights, p: torch.dropout(weights, p - 0.02, True), "share of dropped"),
        (one_mask_for_all_heads, "next head"),
        (another_mask_in_backward, "dq is off"),
    ],
    ids=["rate", "heads", "backward"],
)
def test_wrong_dropout_is_caught(monkeypatch, dropout, message):
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    with pytest.raises(AssertionError, match=message):
        check("attention/unfused/dropout-bf16-64")


@on_the_host
def test_a_dropped_bias_is_caught(monkeypatch):
    monkeypatch.setattr(native.core, "gemm", lambda *x: reference.gemm(*x[:4], None, *x[5:]))
    with pytest.raises(AssertionError, match="values are wrong"):
        check("gemm/blaslt/tensor-forward")


@on_the_host
def test_a_wrong_gradient_in_training_is_caught(monkeypatch):
    def backward(dy, *operands):
        reference.activation_remake(dy * 0.75, *operands)

    monkeypatch.setattr(native.core, "activation_remake", backward)
    with cpu_as("gfx942", "native"), pytest.raises(AssertionError, match=r"gradient .* step 1"):
        check("training/current")
