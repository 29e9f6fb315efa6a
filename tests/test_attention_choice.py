"""Which back end serves a call, the variables that steer that, and what is said about it."""

import itertools
import logging
from unittest import mock

import pytest
import torch
from attention_formulas import assert_same_function, exact
from test_attention import CAUSAL, B, attention, each_sequence, keep_only, operands
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from transformer_engine.common._attention_backends import ORDER, _log_once, why_off
from transformer_engine.pytorch._backend import report
from transformer_engine.pytorch.attention import _backends, _cudnn, _vendor

BF16 = torch.bfloat16
FLASH, FUSED, UNFUSED = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"
on_nvidia = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(torch.version.hip), reason="it needs cuDNN"
)


def served_by(module, *arguments, **call):
    with mock.patch.dict(report._used, clear=True):
        module(*arguments, **call)
        (name,) = te.backends_used()["attention"]
    return name


def test_both_tables_have_one_order():
    assert tuple(backend.name for backend in _backends.BACKENDS) == ORDER


@pytest.mark.parametrize(
    ("zeros", "off"),
    [
        ([FLASH], {"aiter-triton", "flash-attn"}),
        ([FUSED], {"aiter", "ck", "aotriton", "cudnn"}),
        ([FLASH, FUSED], set(ORDER) - {"unfused"}),
        ([UNFUSED], {"unfused"}),
        (["NVTE_FUSED_ATTN_CK"], {"aiter", "ck"}),
        (["NVTE_FUSED_ATTN_AOTRITON"], {"aotriton"}),
    ],
)
def test_what_each_variable_covers(zeros, off, monkeypatch):
    for variable in zeros:
        monkeypatch.setenv(variable, "0")
    assert {name for name in ORDER if why_off(name)} == off


def test_variables_are_read_at_each_call(device, monkeypatch):
    module, qkv = attention(device), operands(device, BF16)
    for flash, fused in itertools.product("10", repeat=2):
        monkeypatch.setenv(FLASH, flash), monkeypatch.setenv(FUSED, fused)
        assert (served_by(module, *qkv) == "unfused") == (flash == fused == "0")


def test_the_error_gives_every_reason(device, monkeypatch):
    for variable in FLASH, FUSED, UNFUSED:
        monkeypatch.setenv(variable, "0")
    with pytest.raises(RuntimeError, match="No attention back end") as error:
        attention(device)(*operands(device))
    assert all(f"\n  {name}: NVTE_" in str(error.value) for name in ORDER)
    assert not attention(device)(*operands(device, skv=0)).any()


@pytest.mark.parametrize("variable", [FLASH, UNFUSED, "NVTE_DEBUG", "NVTE_DEBUG_LEVEL"])
def test_a_bad_value_is_named(variable, monkeypatch):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ValueError, match=f"{variable} is 'yes'"):
        attention("cpu")(*operands("cpu"))


@pytest.fixture
def said(monkeypatch, capsys):
    """Reads what NVTE_DEBUG=1 has printed, as in a program that sets up no logging."""
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setattr(logging.getLogger("transformer_engine"), "parent", None)
    _log_once.cache_clear()
    return lambda: capsys.readouterr().err


def test_debug_explains_each_choice_once(said, monkeypatch):
    for length in 5, 6, 7:
        attention("cpu")(*operands("cpu", sq=length))
    text = said()
    assert text.count("uses the sdpa back end") == 1 and "cudnn: it needs an NVIDIA GPU" in text
    assert all(f"\n  {name}: " in text for name in ORDER)
    attention("cpu", softcap=1.0)(*operands("cpu"))
    assert "sdpa: it has no softcap\n  unfused: chosen" in said()


@pytest.mark.parametrize(
    ("debug", "level", "lines"), [("0", "2", 0), ("1", "0", 0), ("1", "1", 1), ("1", "3", None)]
)
def test_debug_level(debug, level, lines, said, monkeypatch):
    monkeypatch.setenv("NVTE_DEBUG", debug), monkeypatch.setenv("NVTE_DEBUG_LEVEL", level)
    attention("cpu")(*operands("cpu"))
    assert said().count("\n") == (1 + len(ORDER) if lines is None else lines)


def test_compiled_code_follows_the_variables_of_its_trace(said, device, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv(FLASH, "0"), monkeypatch.setenv(FUSED, "0")
    torch.compile(attention(device), backend="eager", fullgraph=True)(*operands(device))
    assert "uses the unfused back end" in said()


def test_vendors_libraries_share_one_description(monkeypatch):
    monkeypatch.setattr(_vendor, "_why_absent", lambda library, device: "")
    monkeypatch.setattr(_vendor.rules, "choose", choose := mock.Mock(return_value="no"))
    monkeypatch.setattr(_vendor, "_describe", describe := mock.Mock(wraps=_vendor._describe))
    out = attention("cpu")(*operands("cpu"), checkpoint_core_attention=True)
    assert (choose.call_count, describe.call_count) == (3, 1)
    out.sum().backward()
    assert (choose.call_count, describe.call_count) == (6, 2)


@pytest.fixture
def cudnn(monkeypatch):
    """Only cuDNN, as if the CPU had it and PyTorch put it first."""
    keep_only(monkeypatch, "cudnn")
    monkeypatch.setattr(_cudnn, "_is_nvidia", lambda device: True)
    monkeypatch.setattr(_cudnn, "_ask_pytorch", lambda *arguments: "")


PADDING = {"attention_mask": torch.zeros(B, 1, 1, 12, dtype=torch.bool)}


@pytest.mark.parametrize(
    ("options", "call", "reason"),
    [
        ({"window_size": (3, 0)}, {}, "dense mask"),
        ({"attn_mask_type": "causal_bottom_right"}, {}, "dense mask"),
        ({"attn_mask_type": "padding"}, PADDING, "dense mask"),
        ({"attention_dropout": 0.1}, {}, "round the dropout"),
        ({}, {"core_attention_bias_type": "alibi"}, "a bias"),
    ],
)
def test_cudnn_declines_what_it_cannot_take_as_it_is(options, call, reason, cudnn):
    with pytest.raises(RuntimeError, match=f"cudnn: .*{reason}"):
        attention("cpu", **options)(*operands("cpu", sq=5), **call)


def test_cudnn_declines_copies_and_heeds_the_user(cudnn, monkeypatch):
    module, (q, k, v) = attention("cpu"), operands("cpu")
    module(q, k, v)
    with pytest.raises(RuntimeError, match="a copy"):
        module(q, k, v.repeat(1, 1, 1, 2)[..., 1:17])
    with pytest.raises(RuntimeError, match="turned off in PyTorch"), sdpa_kernel(SDPBackend.MATH):
        module(q, k, v)
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    with pytest.raises(RuntimeError, match="not deterministic"):
        module(q, k, v)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize(
    ("mask_type", "sq", "window"),
    [("causal", 5, CAUSAL), ("no_mask", 5, (-1, -1)), ("causal_bottom_right", 1, (-1, -1))],
)
def test_the_call_of_cudnn(mask_type, sq, window, layout, cudnn, device):
    qkv, axis = operands(device, BF16, sq), layout.find("b")
    wide = exact(*qkv)
    module = attention(device, qkv_format=layout, attn_mask_type=mask_type, softmax_scale=0.1)
    got = module(*(x.transpose(0, axis) for x in qkv)).transpose(0, axis)
    assert_same_function(got, qkv, each_sequence(*wide, window=window, scale=0.1), wide)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_choice_of_cudnn_compiles(dynamic, cudnn, device):
    torch.compiler.reset()
    module = attention(device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    qkv = operands(device, BF16)
    assert_same_function(compiled(*qkv), qkv, module(*qkv), qkv)


@on_nvidia
def test_cudnn_serves_where_pytorch_puts_it_first(monkeypatch):
    keep_only(monkeypatch, "cudnn", "unfused")
    module, qkv = attention("cuda"), operands("cuda", BF16)
    module(*qkv)  # PyTorch sets its own order at its first choice, over any other
    both = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(both, set_priority=True):
        assert served_by(module, *qkv) == "sdpa-cudnn"
        assert served_by(module, *operands("cuda")) == "unfused"
        assert served_by(module, *operands("cuda", BF16, skv=1)) == "unfused"
    with sdpa_kernel(both[::-1], set_priority=True):
        assert served_by(module, *qkv) == "unfused"


@on_nvidia
def test_dropout_keeps_to_the_users_kernels(monkeypatch):
    keep_only(monkeypatch, "cudnn", "sdpa", "unfused")
    module, qkv = attention("cuda", attention_dropout=0.1), operands("cuda", BF16)
    for kernel, name in (SDPBackend.MATH, "sdpa-math"), (SDPBackend.CUDNN_ATTENTION, "unfused"):
        with sdpa_kernel(kernel):
            assert served_by(module, *qkv) == name


@pytest.mark.parametrize("dropout", [0.1, 0.25])
def test_a_reentrant_checkpoint_drops_the_same_weights(dropout, device):
    module, qkv = attention(device, attention_dropout=dropout), operands(device, BF16)

    def results(call):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in qkv]
        (out := call(*leaves)).sum().backward()
        return out, *(x.grad for x in leaves)

    got = results(lambda *x: checkpoint(module, *x, use_reentrant=True))
    torch.testing.assert_close(got, results(module))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the CPU's kernels always repeat")
@pytest.mark.parametrize("names", [ORDER, ("cudnn", "sdpa", "unfused")], ids=["all", "pytorch"])
def test_gradients_repeat_on_request(names, monkeypatch):
    keep_only(monkeypatch, *names)
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    module, qkv = attention("cuda"), operands("cuda", BF16, 2048, 2048)
    first, *others = (torch.autograd.grad(module(*qkv).square().sum(), qkv) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
