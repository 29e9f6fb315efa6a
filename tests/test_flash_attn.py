"""The flash-attn back end, on a double of the library."""

import itertools
import logging
import sys

import pytest
import torch
from attention_formulas import assert_same_function, attended, exact
from doubles import flash_attn as double
from test_attention import (
    CAUSAL,
    B,
    D,
    G,
    H,
    attention,
    each_sequence,
    integers,
    keep_only,
    operands,
)

from transformer_engine.pytorch._selftest import worker
from transformer_engine.pytorch.attention import _flash_attn

BF16 = torch.bfloat16
FROM_THE_END = {"window": CAUSAL, "bottom_right": True}


@pytest.fixture
def calls(monkeypatch):
    """Installs the double, with only this back end. Holds the `deterministic` of each call."""
    keep_only(monkeypatch, "flash-attn")
    monkeypatch.setattr(_flash_attn, "_load", lambda: double)
    monkeypatch.setattr(_flash_attn, "_why_absent", lambda device: None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(double, "calls", [])
    return double.calls


def window(left, right):
    options = {"attn_mask_type": "no_mask", "window_size": (left, right)}
    return options, {"window": (left, right), "bottom_right": True}


@pytest.mark.parametrize(
    ("options", "formula", "sq"),
    [
        ({"attn_mask_type": "no_mask", "softmax_scale": 0.1}, {"scale": 0.1}, 5),
        ({}, {"window": CAUSAL}, 12),
        ({"softcap": 2.0, "window_size": (3, 0)}, {"window": (3, 0), "softcap": 2.0}, 12),
        ({"window_size": (1 << 40, 0)}, {"window": CAUSAL}, 12),
        *(({"attn_mask_type": "causal_bottom_right"}, FROM_THE_END, sq) for sq in (1, 5, 20)),
        (*window(2, 1), 5),
        (*window(2, -1), 12),
    ],
)
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_batched(options, formula, sq, layout, calls, device):
    qkv, axis = operands(device, BF16, sq), layout.find("b")
    wide = exact(*qkv)
    got = attention(device, qkv_format=layout, **options)(*(x.transpose(0, axis) for x in qkv))
    assert_same_function(got.transpose(0, axis), qkv, each_sequence(*wide, **formula), wide)


@pytest.mark.parametrize("shape", [(H,), (B, H), (1, 1)])
def test_alibi(shape, calls, device):
    qkv, slopes = operands(device, BF16, sq=5), torch.rand(shape).bfloat16()
    wide, call = exact(*qkv), {"core_attention_bias_type": "alibi"}
    got = attention(device, attn_mask_type="no_mask")(*qkv, alibi_slopes=slopes.to(device), **call)
    rows = zip(*wide, slopes.double().expand(B, H), strict=True)
    want = torch.stack([attended(*row, slopes=each, bottom_right=True) for *row, each in rows])
    assert_same_function(got, qkv, want, wide)


@pytest.mark.parametrize("size", [D, 12])
def test_operands_and_gradient_at_odd_addresses(size, calls, device):
    bases = [torch.randn(B, 12, h, 2 * D).to(device, BF16).requires_grad_() for h in (H, G, G)]
    wide = exact(*bases)
    got = attention(device, size)(*(x[..., 1 : size + 1] for x in bases))
    want = each_sequence(*(x[..., 1 : size + 1] for x in wide), window=CAUSAL)
    got, want = (torch.cat((x.new_zeros(1), x.flatten())) for x in (got, want))
    assert_same_function(got, bases, want, wide)


@pytest.mark.parametrize(
    ("offsets_q", "offsets_k"),
    [([0, 4, 4, 11], None), ([0, 1, 1, 2], [0, 5, 9, 14]), ([2, 7, 9, 16], [0, 3, 3, 12])],
    ids=["self", "one-query", "no-keys"],
)
def test_packed_with_tokens_to_spare(offsets_q, offsets_k, calls, device):
    qkv = [torch.randn(16, h, D).to(device, BF16).requires_grad_() for h in (H, G, G)]
    module = attention(device, qkv_format="thd", attn_mask_type="padding_causal_bottom_right")
    keys = offsets_k and integers(offsets_k, device)
    got = module(*qkv, cu_seqlens_q=integers(offsets_q, device).long(), cu_seqlens_kv=keys)
    (q, k, v), want = exact(*qkv), torch.zeros(16, H * D, dtype=torch.float64)
    spans = map(itertools.pairwise, (offsets_q, offsets_k or offsets_q))
    for (a, b), (c, d) in zip(*spans, strict=True):
        want[a:b] = attended(q[a:b], k[c:d], v[c:d], **FROM_THE_END)
    assert_same_function(got, qkv, want, [q, k, v])


def test_offsets_that_cannot_be_read_ahead_never_reach_it(calls, device, monkeypatch):
    for name in "_request", "_sequences":
        module = sys.modules[f"transformer_engine.pytorch.attention.{name}"]
        monkeypatch.setattr(module, "free_to_read", lambda tensor: False)
    qkv = [torch.ones(9, h, D, device=device, dtype=BF16) for h in (H, G, G)]
    module = attention(device, qkv_format="thd", attn_mask_type="padding")
    assert module(*qkv, cu_seqlens_q=integers([0, 4, 99], device), max_seqlen_q=5).isnan().all()


def test_dropout_passes_the_selftest(calls, device, monkeypatch):
    monkeypatch.setattr(worker, "checks", worker.checks.__wrapped__)  # these are not all of them
    steps = worker.run("attention/flash-attn/dropout-bf16-128", device, 0)
    assert [kind for kind, _ in steps] == ["step"] and calls


def test_determinism_reaches_it(calls, device, monkeypatch):
    for allowed in "10":
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", allowed)
        attention(device)(*operands(device, BF16))
    assert calls == [False, True]


ALIBI = {"core_attention_bias_type": "alibi"}
BIAS = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(1)}


@pytest.mark.parametrize(
    ("build", "options", "call", "sq", "reason"),
    [
        ("CUDA", {}, {}, 5, "line up the last query"),
        ("CUDA", window(2, -1)[0], {}, 20, "right edge"),
        ("CUDA", window(-1, 14)[0], {}, 20, "right edge"),
        ("CUDA", {"softcap": 1.0, "attention_dropout": 0.1}, {}, 12, "no dropout with softcap"),
        ("CUDA", {"softmax_type": "off-by-one"}, {}, 12, "sinks"),
        ("CUDA", {}, BIAS, 12, "no bias"),
        ("CUDA", {}, {"cu_seqlens_q": integers([0, 3, 4, 9])}, 12, "padding between"),
        ("CUDA", {}, {**ALIBI, "alibi_slopes": torch.ones(H).requires_grad_()}, 12, "no gradient"),
        (
            "CUDA",
            {"attention_dropout": 0.1},
            {**ALIBI, "alibi_slopes": torch.ones(H)},
            12,
            "recomp",
        ),
        ("CK", {"softcap": 1.0}, {}, 12, "ignore softcap"),
        ("CK", {"attn_mask_type": "no_mask"}, ALIBI, 1 << 16, "16 bits"),
        ("Triton", {"softcap": 1.0}, {}, 12, "ignore softcap"),
        ("Triton", {"window_size": (3, 0)}, {}, 12, "ignores windows"),
        ("Triton", {"attention_dropout": 0.1}, {}, 12, "the generator"),
    ],
)
def test_what_it_would_get_wrong_is_declined(build, options, call, sq, reason, calls, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None if build == "CUDA" else "7.2")
    monkeypatch.setattr(double, "USE_TRITON_ROCM", build == "Triton")
    with pytest.raises(RuntimeError, match=f"flash-attn: .*{reason}"):
        attention("cpu", **options)(*operands("cpu", BF16, sq), **call)
    assert attention("cpu")(*operands("cpu", BF16)).isfinite().all() and len(calls) == 1


@pytest.mark.parametrize(
    ("source", "reason", "logged"),
    [
        ("__version__ = '2.8.3.post1'", None, False),
        ("__version__ = '2.7.4'", "flash-attn is 2.7.4, expected 2.8.x", False),
        ("__version__ = '2.80.0'", "flash-attn is 2.80.0", False),
        ("", "no number", False),
        ("raise ModuleNotFoundError(name='flash_attn')", "not installed", False),
        ("import flash_attn_2_cuda_", "No module named 'flash_attn_2_cuda_'", True),
        ("raise OSError('undefined symbol')", "OSError: undefined symbol", True),
    ],
)
def test_import(source, reason, logged, tmp_path, monkeypatch, caplog):
    (package := tmp_path / "flash_attn").mkdir()
    (package / "__init__.py").write_text(source)
    (package / "flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for name in "flash_attn", "flash_attn.flash_attn_interface":
        monkeypatch.setitem(sys.modules, name, None)  # so that it is put back as it was
        del sys.modules[name]
    with caplog.at_level(logging.WARNING, "transformer_engine"):
        loaded = _flash_attn._load.__wrapped__()
    assert reason in loaded if reason else loaded.__name__ == "flash_attn.flash_attn_interface"
    assert [reason in record.message for record in caplog.records] == [True] * logged
