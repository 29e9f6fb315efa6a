"""DotProductAttention against the definition of attention."""

import contextlib
import warnings

import pytest
import torch
from attention_formulas import assert_same_function, attended, exact

import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import _backends, _sdpa

B, H, G, D = 3, 4, 2, 16
CAUSAL = (-1, 0)


def keep_only(monkeypatch, *names):
    kept = [backend for backend in _backends.BACKENDS if backend.name in names]
    monkeypatch.setattr(_backends, "BACKENDS", kept)


# On the CPU, "sdpa" is the best.
@pytest.fixture(params=["best", "unfused", *(["sdpa"] if torch.cuda.is_available() else [])])
def backend(request, monkeypatch):
    if request.param != "best":
        keep_only(monkeypatch, request.param, "unfused")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def sdpa_calls(monkeypatch):
    """The (mask, is_causal) of each call to PyTorch's fused attention."""
    keep_only(monkeypatch, "sdpa", "unfused")
    calls, real = [], _sdpa.scaled_dot_product_attention

    def spy(q, k, v, mask, dropout, causal, **options):
        calls.append((mask, causal))
        return real(q, k, v, mask, dropout, causal, **options)

    monkeypatch.setattr(_sdpa, "scaled_dot_product_attention", spy)
    return calls


def attention(device, sizes=D, **options):
    return te.DotProductAttention(H, sizes, G, **{"qkv_format": "bshd", **options}).to(device)


def operands(device, dtype=torch.float32, sq=12, skv=12, size_v=D):
    shapes = (B, sq, H, D), (B, skv, G, D), (B, skv, G, size_v)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def each_sequence(q, k, v, **options):
    return torch.stack([attended(*rows, **options) for rows in zip(q, k, v, strict=True)])


def padding(spans, length):
    """[b, length], True outside each (start, stop)."""
    return torch.tensor([[not a <= i < b for i in range(length)] for a, b in spans])


def within_spans(q, k, v, q_spans, kv_spans, **options):
    out = q.new_zeros(*q.shape[:2], H * D)
    for i, ((a, b), (c, d)) in enumerate(zip(q_spans, kv_spans, strict=True)):
        out[i, a:b] = attended(q[i, a:b], k[i, c:d], v[i, c:d], **options)
    return out


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("sq", "skv"), [(12, 12), (5, 12), (12, 5), (1, 12)])
@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({}, {"window": CAUSAL}),
        ({"attn_mask_type": "no_mask", "softmax_scale": 0.1}, {"scale": 0.1}),
        ({"attn_mask_type": "causal_bottom_right"}, {"window": CAUSAL, "bottom_right": True}),
        ({"window_size": (3, 0)}, {"window": (3, 0)}),
        (
            {"attn_mask_type": "no_mask", "window_size": (2, 1)},
            {"window": (2, 1), "bottom_right": True},
        ),
        (
            {"attn_mask_type": "no_mask", "window_size": (2, 1), "bottom_right_diagonal": False},
            {"window": (2, 1)},
        ),
    ],
    ids=["causal", "no-mask", "bottom-right", "window", "two-sided", "two-sided-top-left"],
)
def test_mask_types(options, formula, sq, skv, backend, dtype, device):
    qkv = operands(device, dtype, sq, skv)
    wide = exact(*qkv)
    got = attention(device, **options)(*qkv)
    assert got.dtype == dtype
    assert_same_function(got, qkv, each_sequence(*wide, **formula), wide)


def test_sbhd_with_another_value_size(backend, dtype, device):
    qkv = operands(device, dtype, size_v=8)
    wide = exact(*qkv)
    got = attention(device, (D, 8))(*(x.transpose(0, 1) for x in qkv), qkv_format="sbhd")
    assert_same_function(got.transpose(0, 1), qkv, each_sequence(*wide, window=CAUSAL), wide)


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
def test_padding_on_either_side_may_hold_nan(mask_type, backend, dtype, device):
    spans = [(4, 12), (0, 7), (0, 0)]
    qkv, pad = operands(device, dtype), padding(spans, 12).to(device)
    wide = exact(*qkv)
    spoiled = [x + torch.where(pad, torch.nan, 0).to(dtype)[..., None, None] for x in qkv]
    got = attention(device, attn_mask_type=mask_type)(*spoiled, pad[:, None, None])
    want = within_spans(*wide, spans, spans, window=CAUSAL if "causal" in mask_type else (-1, -1))
    assert_same_function(got, qkv, want, wide)


@pytest.mark.parametrize("by", ["masks", "offsets"])
def test_padded_cross_attention_aligns_each_sequence(by, backend, dtype, device):
    q_spans, kv_spans = [(0, 2), (0, 5), (0, 4)], [(0, 12), (0, 3), (0, 0)]
    call = {
        "cu_seqlens_q": integers([0, 2, 7, 11], device),
        "cu_seqlens_kv": integers([0, 12, 15, 15], device),
    }
    if by == "masks":
        q_spans[0], kv_spans[1] = (3, 5), (6, 9)
        masks = padding(q_spans, 5), padding(kv_spans, 12)
        call = {"attention_mask": tuple(mask[:, None, None].to(device) for mask in masks)}
    qkv = operands(device, dtype, sq=5)
    wide = exact(*qkv)
    module = attention(device, attn_mask_type="padding_causal_bottom_right", attention_type="cross")
    want = within_spans(*wide, q_spans, kv_spans, window=CAUSAL, bottom_right=True)
    assert_same_function(module(*qkv, **call), qkv, want, wide)


@pytest.mark.parametrize("mask_type", ["causal", "no_mask", "arbitrary"])
def test_padding_mask_applies_under_any_type(mask_type, backend, device):
    qkv, pad = operands(device), padding([(4, 12)] * B, 12)
    wide = exact(*qkv)
    got = attention(device, attn_mask_type=mask_type)(*qkv, pad[:, None, None].to(device))
    window = CAUSAL if mask_type == "causal" else (-1, -1)
    assert_same_function(got, qkv, each_sequence(*wide, window=window, hidden=pad[0]), wide)


def test_arbitrary_mask_with_a_blind_row(backend, dtype, device):
    qkv, hidden = operands(device, dtype), torch.rand(H, 12, 12) > 0.6
    hidden[:, 3] = True
    wide = exact(*qkv)
    got = attention(device, attn_mask_type="arbitrary")(*qkv, hidden.to(device))
    assert not got[:, 3].any()
    assert_same_function(got, qkv, each_sequence(*wide, hidden=hidden), wide)


def test_causal_mask_with_causal_type_keeps_the_fast_path(sdpa_calls, device):
    module, qkv = attention(device), operands(device)
    mask = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device).triu(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module(*qkv, mask), module(*qkv, mask)
    assert sdpa_calls == [(None, True), (None, True)]


def test_a_padding_mask_applies_after_one_that_was_only_causal(device):
    module, qkv = attention(device, attn_mask_type="padding_causal"), operands(device)
    mask = torch.ones(1, 1, 12, 12, dtype=torch.bool, device=device).triu(1)
    first = module(*qkv, mask)
    mask[..., 1] = True
    assert not torch.allclose(module(*qkv, mask), first, atol=0.05)


def test_other_mask_with_causal_type_warns_and_applies(device):
    module, qkv, hidden = attention(device), operands(device), torch.rand(12, 12) > 0.6
    with pytest.warns(UserWarning, match="attention_mask is not causal"):
        first = module(*qkv, hidden[None, None].to(device))
    for got in first, module(*qkv, hidden[None, None].to(device)):
        wide = exact(*qkv)
        assert_same_function(got, qkv, each_sequence(*wide, window=CAUSAL, hidden=hidden), wide)


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_bias_with_softcap(kind, dtype, device):
    inputs = [
        *operands(device, dtype),
        torch.randn(1, H, 12, 12).to(device, dtype).requires_grad_(),
    ]
    *wide, bias = exact(*inputs)
    got = attention(device, softcap=2.0)(
        *inputs[:3], core_attention_bias_type=f"{kind}_scale_bias", core_attention_bias=inputs[3]
    )
    want = each_sequence(*wide, window=CAUSAL, softcap=2.0, **{kind: bias[0]})
    assert_same_function(got, inputs, want, [*wide, bias])


@pytest.mark.parametrize("given", [False, True])
def test_alibi(given, device):
    qkv = [torch.randn(B, s, 6, D, device=device, requires_grad=True) for s in (5, 12, 12)]
    slopes = torch.rand(6) if given else 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
    module = te.DotProductAttention(6, D, qkv_format="bshd", attn_mask_type="no_mask")
    given_slopes = slopes.to(device) if given else None
    got = module(*qkv, core_attention_bias_type="alibi", alibi_slopes=given_slopes)
    wide = exact(*qkv)
    assert_same_function(got, qkv, each_sequence(*wide, slopes=slopes, bottom_right=True), wide)


def test_learnable_sinks(dtype, device):
    module = attention(device, softmax_type="learnable")
    torch.nn.init.normal_(module.softmax_offset)
    inputs = [*operands(device, dtype), module.softmax_offset]
    *wide, sinks = exact(*inputs)
    want = each_sequence(*wide, window=CAUSAL, sinks=sinks)
    assert_same_function(module(*inputs[:3]), inputs, want, [*wide, sinks])


def test_max_logit(device):
    q, k, v = operands(device)
    out, largest = attention(device, return_max_logit=True)(q, k, v)
    scores = torch.einsum("bihd,bjhd->hbij", q, k.repeat_interleave(H // G, 2)) * D**-0.5
    torch.testing.assert_close(largest, scores.tril().amax((1, 2, 3)))
    torch.testing.assert_close(out, attention(device)(q, k, v))


@pytest.mark.parametrize("longest", [None, 8])
@pytest.mark.parametrize("starts", [None, [0, 6, 7, 16]])
@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
def test_packed(mask_type, starts, longest, backend, dtype, device):
    offsets = [0, 4, 4, 11]
    qkv = [torch.randn(16, h, D).to(device, dtype).requires_grad_() for h in (H, G, G)]
    got = attention(device, qkv_format="thd", attn_mask_type=mask_type)(
        *qkv,
        cu_seqlens_q=integers(offsets, device),
        cu_seqlens_q_padded=starts and integers(starts, device),
        max_seqlen_q=longest,
    )
    wide, want = exact(*qkv), torch.zeros(16, H * D, dtype=torch.float64)
    for start, length in zip((starts or offsets)[:-1], (4, 0, 7), strict=True):
        rows = slice(start, start + length)
        window = CAUSAL if "causal" in mask_type else (-1, -1)
        want[rows] = attended(*(x[rows] for x in wide), window=window)
    assert_same_function(got, qkv, want, wide)


def test_packed_with_a_mask_over_all_tokens(backend, device):
    qkv = [torch.randn(9, h, D, device=device, requires_grad=True) for h in (H, G, G)]
    hidden, sequence = torch.rand(9, 9) > 0.7, torch.arange(9) >= 4
    module = attention(device, qkv_format="thd", attn_mask_type="padding")
    got = module(*qkv, hidden[None, None].to(device), cu_seqlens_q=integers([0, 4, 9], device))
    wide = exact(*qkv)
    want = attended(*wide, hidden=hidden | (sequence[:, None] != sequence))
    assert_same_function(got, qkv, want, wide)


def test_compiled_code_marks_a_sequence_over_max_seqlen_with_nan(device):
    module = attention(device, qkv_format="thd", attn_mask_type="padding_causal")
    qkv = [torch.randn(9, h, D, device=device) for h in (H, G, G)]
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    out = compiled(*qkv, cu_seqlens_q=integers([0, 4, 9], device), max_seqlen_q=4)
    assert out[4:].isnan().all()
    assert (out[:4].isfinite() if device == "cpu" else out[:4].isnan()).all()  # as fused kernels do


@pytest.mark.parametrize("dim", [-3, -2])
def test_stacked_operands(dim, dtype, device):
    module = te.DotProductAttention(H, D)
    q, k, v = torch.randn(3, 12, B, H, D).to(device, dtype)
    want = module(q, k, v)
    got = module(qkv_layer=torch.stack((q, k, v), dim), qkv_interleave_dim=dim)
    torch.testing.assert_close(got, want)
    got = module(q, kv_layer=torch.stack((k, v), dim), qkv_interleave_dim=dim)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1 : D + 1],
        lambda x: x[..., ::2],
        lambda x: x[:1, ..., :D].expand(B, -1, -1, -1),
    ],
    ids=["unaligned", "stepped", "expanded"],
)
def test_views(view, dtype, device):
    bases = [torch.randn(B, 12, h, 2 * D).to(device, dtype).requires_grad_() for h in (H, G, G)]
    wide = exact(*bases)
    want = each_sequence(*map(view, wide), window=CAUSAL)
    assert_same_function(attention(device)(*map(view, bases)), bases, want, wide)


def test_gradient_may_change_layout_between_calls(dtype, device):
    module, qkv = attention(device), operands(device, dtype)
    for order in (0, 1, 2), (1, 0, 2), (2, 0, 1):
        wide = exact(*qkv)
        want = each_sequence(*wide, window=CAUSAL)
        assert_same_function(module(*qkv).permute(order), qkv, want.permute(order), wide)


@pytest.mark.parametrize(("sq", "skv"), [(0, 0), (0, 4), (4, 0)])
def test_no_tokens(sq, skv, device):
    qkv = operands(device, sq=sq, skv=skv)
    out = attention(device)(*qkv)
    assert out.shape == (B, sq, H * D) and not out.any()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), qkv))


def test_dropout_keeps_its_share_in_training_only(backend, dtype, device):
    q = torch.zeros(64, D, H, D, device=device, dtype=dtype)
    v = torch.eye(D, device=device, dtype=dtype)[:, None].expand(64, D, G, D)
    module = attention(device, attention_dropout=0.1, attn_mask_type="no_mask")
    weights = module(q, v, v).float() * D
    assert (weights == 0).float().mean().item() == pytest.approx(0.1, abs=0.01)
    assert weights.max().item() == pytest.approx(1 / 0.9, abs=0.02)
    assert module.eval()(q, v, v).all()


class Tracker:
    """Runs `fork` on a generator state of its own."""

    def __init__(self, device):
        self.devices = [] if device == "cpu" else [torch.cuda.current_device()]

    @contextlib.contextmanager
    def fork(self):
        with torch.random.fork_rng(self.devices):
            torch.manual_seed(5)
            yield


def test_recomputation_replays_the_trackers_dropout(backend, device):
    module = attention(device, attention_dropout=0.5, get_rng_state_tracker=lambda: Tracker(device))
    qkv = operands(device)
    got = module(*qkv, checkpoint_core_attention=True)
    assert_same_function(got, qkv, module(*qkv), qkv)


def test_follows_torch_autocast(backend, device):
    q, k, v = operands(device)
    with torch.autocast(device, torch.bfloat16):
        got = attention(device)(q, k, v.bfloat16())
    assert torch.equal(got, attention(device)(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize("case", ["causal", "padding", "unfused", "recomputed", "dropout"])
def test_compiles(case, device):
    torch.compiler.reset()
    module = attention(device, attention_dropout=1e-9 if case == "dropout" else 0.0)
    qkv, mask = operands(device, torch.bfloat16), padding([(2, 9)] * B, 12)[:, None, None]
    call = {
        "padding": {"attention_mask": mask.to(device), "attn_mask_type": "padding_causal"},
        "unfused": {"core_attention_bias_type": "alibi", "softcap": 3.0, "window_size": (4, 0)},
        "recomputed": {"checkpoint_core_attention": True},
    }.get(case, {})
    got = torch.compile(module, backend="aot_eager", fullgraph=True)(*qkv, **call)
    assert_same_function(got, qkv, attention(device)(*qkv, **call), qkv)


def test_reports_its_back_end(device, monkeypatch):
    keep_only(monkeypatch, "sdpa", "unfused")
    attention(device)(*operands(device))
    attention(device, softcap=1.0)(*operands(device))
    used = te.backends_used()["attention"]
    assert ("unfused" if device == "cpu" else "triton") in used
    assert device != "cpu" or any(name.startswith("sdpa") for name in used)


def flags(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bool, device=device)


PACKED = {
    "qkv_format": "thd",
    "query_layer": torch.zeros(9, H, D),
    "key_layer": torch.zeros(9, G, D),
    "value_layer": torch.zeros(9, G, D),
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query_layer": torch.zeros(B, 12, 3, D)}, ValueError, "query_layer has shape"),
        ({"key_layer": torch.zeros(B, 11, G, D)}, ValueError, "a value a key"),
        ({"key_layer": torch.zeros(B, 12, G, D).half()}, TypeError, "one dtype"),
        ({"key_layer": torch.zeros(B, 12, G, D, device="meta")}, ValueError, "key_layer is on"),
        ({"value_layer": None}, ValueError, "value_layer"),
        ({"qkv_format": "bhsd"}, ValueError, "qkv_format"),
        ({"attn_mask_type": "casual"}, ValueError, "attn_mask_type"),
        ({"attn_mask_type": "padding"}, ValueError, "needs attention_mask"),
        ({"attention_mask": torch.zeros(B, 1, 1, 12)}, TypeError, "attention_mask is torch.float"),
        ({"attention_mask": flags(B, 12)}, ValueError, "4 dimensions"),
        ({"attention_mask": flags(B, 1, 1, 11)}, ValueError, "attention_mask has shape"),
        ({"attention_mask": flags(B, 1, 1, 12, device="meta")}, ValueError, "attention_mask is on"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"core_attention_bias": torch.zeros(12, 12)}, ValueError, "takes no core_attention_bias"),
        ({"core_attention_bias_type": "pre_scale_bias"}, ValueError, "needs core_attention_bias"),
        ({"alibi_slopes": torch.ones(H)}, ValueError, "alibi_slopes needs"),
        ({"cu_seqlens_q": integers([0, 13, 14, 15])}, ValueError, "a sequence of 13"),
        (PACKED, ValueError, "needs cu_seqlens_q"),
        ({**PACKED, "cu_seqlens_q": torch.tensor([0.0, 9.0])}, TypeError, "cu_seqlens_q"),
        ({**PACKED, "cu_seqlens_q": integers([0, 10])}, ValueError, "at most 9"),
        ({**PACKED, "cu_seqlens_q": integers([0, 9]), "max_seqlen_q": 8}, ValueError, "max_seqlen"),
        ({"score_mod": print}, NotImplementedError, "score_mod"),
        ({"thd_attention_policies": []}, NotImplementedError, "thd_attention_policies"),
    ],
)
def test_call_errors(change, error, message):
    arguments = dict(zip(("query_layer", "key_layer", "value_layer"), operands("cpu"), strict=True))
    with pytest.raises(error, match=message):
        attention("cpu")(**{**arguments, **change})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_gqa_groups": 3}, ValueError),
        ({"tp_size": 3}, ValueError),
        ({"attention_dropout": 1.5}, ValueError),
        ({"softmax_type": "soft"}, ValueError),
        ({"cp_global_ranks": [0, 1]}, ValueError),
    ],
)
def test_constructor_errors(options, error):
    with pytest.raises(error, match=next(iter(options))):
        te.DotProductAttention(H, D, **options)
