"""DotProductAttention through the real adapters, against the definition of attention."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from attention_formulas import assert_same_function, attended, exact
from training import strict_backend

import transformer_engine.pytorch as te
from transformer_engine.pytorch._backend import native
from transformer_engine.pytorch.attention import _vendor

from .attention_machine import LIBRARIES, with_attention

B, H, G = 2, 4, 2
BF16, FP16 = torch.bfloat16, torch.float16
CAUSAL = (-1, 0)


@pytest.fixture(params=LIBRARIES)
def library(request):
    """Only one library is in the build, and the test fails unless that one serves every call."""
    card = "gfx90a" if request.param == "ck" else "gfx1201"
    with with_attention(card, only=request.param) as machine:
        machine.library = request.param
        yield machine
        assert te.backends_used()["attention"] == getattr(machine, "expected", [request.param])


def attention(d=32, groups=G, **options):
    return te.DotProductAttention(H, d, groups, **{"qkv_format": "bshd", **options})


def operands(sq=12, skv=12, d=32, dtype=BF16, size_v=None, batch=(B,), groups=G):
    shapes = (*batch, sq, H, d), (*batch, skv, groups, d), (*batch, skv, groups, size_v or d)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def each_sequence(q, k, v, **options):
    return torch.stack([attended(*rows, **options) for rows in zip(q, k, v, strict=True)])


def check(module, inputs, formula, **arguments):
    wide = exact(*inputs)
    assert_same_function(module(*inputs, **arguments), inputs, formula(*wide), wide)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


MASKS = [
    ({"attn_mask_type": "no_mask"}, {}),
    ({"attn_mask_type": "causal"}, {"window": CAUSAL}),
    ({"attn_mask_type": "causal_bottom_right"}, {"window": CAUSAL, "bottom_right": True}),
    ({"attn_mask_type": "causal", "window_size": (3, 0)}, {"window": (3, 0)}),
    ({"attn_mask_type": "causal", "window_size": (0, 0)}, {"window": (0, 0)}),
    ({"attn_mask_type": "causal", "window_size": (1 << 40, 0)}, {"window": CAUSAL}),
    *(
        ({"attn_mask_type": "no_mask", "window_size": each}, {"window": each, "bottom_right": True})
        for each in ((2, 1), (2, -1))
    ),
]


@pytest.mark.parametrize(("sq", "skv"), [(12, 12), (5, 12), (12, 5), (1, 12)])
@pytest.mark.parametrize(("options", "formula"), MASKS)
def test_masks(library, options, formula, sq, skv):
    check(attention(**options), operands(sq, skv), lambda *x: each_sequence(*x, **formula))


@pytest.mark.parametrize(("d", "size_v"), [(8, 8), (20, 20), (24, 12), (12, 40), (256, 256)])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_head_sizes_in_sbhd(library, dtype, d, size_v):
    module = attention((d, size_v), qkv_format="sbhd")
    inputs = operands(d=d, size_v=size_v, dtype=dtype)
    check(
        lambda *x: module(*(each.transpose(0, 1) for each in x)).transpose(0, 1),
        inputs,
        lambda *x: each_sequence(*x, window=CAUSAL),
    )


@pytest.mark.parametrize("batch", [1, B])
def test_interleaved_operands_are_not_copied(library, batch):
    qkv = torch.randn(12, batch, 3, H, 16).to(BF16).requires_grad_()
    module = te.DotProductAttention(H, 16)
    check(
        lambda x: module(qkv_layer=x, qkv_interleave_dim=-3).transpose(0, 1),
        [qkv],
        lambda x: each_sequence(*x.transpose(0, 1).unbind(2), window=CAUSAL),
    )
    (call,) = library.take("mha_fwd") + library.take("attn_fwd")
    assert call["q"] == qkv.data_ptr()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.cat((x[..., :1], x), -1)[..., 1:],
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x[:1].expand_as(x),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    ],
)
def test_views(library, view):
    module = attention()
    check(
        lambda *x: module(*map(view, x)),
        operands(),
        lambda *x: each_sequence(*map(view, x), window=CAUSAL),
    )


BIASES = [(B, H, 5, 11), (1, H, 5, 11), (B, 1, 1, 11), (11,)]


@pytest.mark.parametrize(
    ("shape", "trained"),
    [*itertools.product(BIASES, (False, True)), ((5, 1), False)],  # the last has no gradient
)
@pytest.mark.parametrize("groups", [G, H])
def test_bias(library, shape, trained, groups):
    if groups != H and library.library == "aotriton":
        library.expected = ["unfused"]
    module, bias = attention(groups=groups, attn_mask_type="no_mask"), torch.randn(shape).to(BF16)

    def run(q, k, v, bias=bias):
        return module(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)

    def formula(q, k, v, bias=bias):
        rows = zip(q, k, v, bias.expand(B, H, 5, 11), strict=True)
        return torch.stack([attended(*x, post=post) for *x, post in rows])

    check(
        run,
        [*operands(5, 11, groups=groups), *([bias.requires_grad_()] if trained else [])],
        formula,
    )


def test_bias_under_a_mask(library):
    library.expected = ["ck" if library.library == "ck" else "unfused"]
    module, bias = attention(), torch.randn(H, 16, 16).to(BF16).requires_grad_()
    check(
        lambda *x: module(
            *x[:3], core_attention_bias_type="post_scale_bias", core_attention_bias=x[3]
        ),
        [*operands(16, 16), bias],
        lambda *x: each_sequence(*x[:3], post=x[3], window=CAUSAL),
    )


@pytest.mark.parametrize(("sq", "skv"), [(12, 12), (5, 12), (12, 5)])
@pytest.mark.parametrize(("options", "formula"), MASKS)
def test_alibi(options, formula, sq, skv):
    slopes, formula = torch.rand(B, H), {"bottom_right": not formula, **formula}

    def want(*inputs):
        rows = zip(*inputs, slopes, strict=True)
        return torch.stack([attended(*x, slopes=each, **formula) for *x, each in rows])

    with with_attention("gfx90a"):
        arguments = {"core_attention_bias_type": "alibi", "alibi_slopes": slopes}
        check(attention(**options), operands(sq, skv), want, **arguments)
        assert te.backends_used()["attention"] == ["ck"]


def within(q, k, v, q_spans, kv_spans, **options):
    out = q.new_zeros(len(q), q[0].numel())
    for (a, b), (c, d) in zip(q_spans, kv_spans, strict=True):
        if b > a:
            out[a:b] = attended(q[a:b], k[c:d], v[c:d], **options)
    return out


def poisoned(x, spans):
    idle = torch.tensor([not any(a <= i < b for a, b in spans) for i in range(len(x))])
    return x.masked_fill(idle[:, None, None], float("nan"))


@pytest.mark.parametrize("longest", [None, 8, 100])
@pytest.mark.parametrize("starts", [None, [0, 6, 7, 16]])
@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (2, 0)])
def test_packed(library, window, starts, longest):
    if starts and library.library == "aotriton":
        library.expected = ["sdpa-flash"]
    offsets, lengths = integers(0, 5, 5, 13), (5, 0, 8)
    spans = [(a, a + n) for a, n in zip(starts or offsets.tolist(), lengths, strict=False)]
    mask = "padding_causal" if window[1] == 0 else "padding"
    module = attention(qkv_format="thd", attn_mask_type=mask, window_size=window)
    arguments = {"cu_seqlens_q": offsets, "max_seqlen_q": longest}
    arguments["cu_seqlens_q_padded"] = torch.tensor(starts) if starts else None
    check(
        lambda *x: module(*(poisoned(each, spans) for each in x), **arguments),
        operands(17, 17, batch=()),
        lambda *x: within(*x, spans, spans, window=window),
    )


@pytest.mark.parametrize("mask", ["padding", "padding_causal", "padding_causal_bottom_right"])
def test_packed_cross_attention(library, mask):
    if library.library == "aotriton":
        library.expected = ["sdpa-flash"]
    for_q, for_kv = [0, 3, 3, 9, 11], [0, 7, 9, 11, 11]
    module = attention(qkv_format="thd", attn_mask_type=mask, attention_type="cross")
    formula = {"window": CAUSAL, "bottom_right": "right" in mask} if "causal" in mask else {}
    check(
        module,
        operands(11, 14, batch=()),
        lambda *x: within(*x, *map(itertools.pairwise, (for_q, for_kv)), **formula),
        cu_seqlens_q=integers(*for_q),
        cu_seqlens_kv=integers(*for_kv),
    )


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("padded", ["both", "keys"])
def test_a_padded_batch_goes_to_ck_as_packed(layout, padded):
    module = attention(qkv_format=layout, attn_mask_type="padding_causal_bottom_right")
    offsets, axis = integers(0, 7, 19), layout.find("b")
    arguments = {"cu_seqlens_q" if padded == "both" else "cu_seqlens_kv": offsets}

    def want(*inputs):
        rows = zip(*inputs, (7, 12), strict=True)
        options = {"window": CAUSAL, "bottom_right": True}
        return torch.stack(
            [
                within(*x, [(0, n if padded == "both" else 12)], [(0, n)], **options)
                for *x, n in rows
            ]
        )

    def run(*inputs):
        return module(*(x.transpose(0, axis) for x in inputs), **arguments).transpose(0, axis)

    with with_attention("gfx942") as machine:
        check(run, operands(), want)
        assert [call["group"] for call in machine.take("mha_fwd")] == [1]


@pytest.mark.parametrize(
    ("offsets", "longest"), [((0, 9, 12), 8), ((0, 6, 13), 8), ((0, 8, 4), 8), ((-1, 4, 8), 8)]
)
def test_bad_offsets_that_only_the_device_can_see_give_nan(library, offsets, longest):
    module, inputs = attention(qkv_format="thd", attn_mask_type="padding"), operands(batch=())
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        out = module(*inputs, cu_seqlens_q=integers(*offsets), max_seqlen_q=longest)
    assert out.isnan().all()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), inputs))


def test_dropout_keeps_its_share_and_replays_in_the_backward_pass(library):
    module = attention(64, attention_dropout=0.25, attn_mask_type="no_mask")
    q, k, _ = operands(64, 64, 64, FP16)
    v = torch.eye(64)[None, :, None].repeat(B, 1, G, 1).half().requires_grad_()
    torch.manual_seed(1)
    out = module(q, k, v)
    kept = out.detach() != 0  # with this v, the output is the weights
    assert abs(kept.float().mean() - 0.75) < 0.01
    assert not torch.equal(kept[..., :64], kept[..., 64:128])
    wide = exact(q, k, v)
    weights = each_sequence(*wide[:2], wide[2].detach()) * kept / 0.75
    values = wide[2].repeat_interleave(H // G, 2)
    want = torch.einsum("bihj,bjhd->bihd", weights.unflatten(-1, (H, 64)), values).flatten(2)
    assert_same_function(out, [q, k, v], want, wide)
    assert not torch.equal(module(q, k, v), out)
    torch.manual_seed(1)
    assert torch.equal(module(q, k, v, checkpoint_core_attention=True), out)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("card", ["gfx942", "gfx1250"])
@pytest.mark.parametrize("by", ["variable", "pytorch"])
def test_determinism(card, by, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0" if by == "variable" else "1")
    switch = deterministic_algorithms() if by == "pytorch" else contextlib.nullcontext()
    with with_attention(card) as machine, switch:
        check(attention(64), operands(130, 130, 64), lambda *x: each_sequence(*x, window=CAUSAL))
        (call,) = machine.take("mha_bwd")
        assert call["deterministic"] and not call["assembly"]


@pytest.mark.parametrize("case", ["batched", "sbhd", "packed", "bias", "dropout"])
def test_compiles(library, case):
    torch._dynamo.reset()
    layout = {"packed": "thd", "sbhd": "sbhd"}.get(case, "bshd")
    mask = {"packed": "padding_causal", "bias": "no_mask"}.get(case, "causal")
    groups = H if case == "bias" else G
    module = attention(groups=groups, qkv_format=layout, attn_mask_type=mask, attention_dropout=0.5)
    module.train(case == "dropout")
    compiled = torch.compile(module, backend=strict_backend, fullgraph=True)
    for length in (12, 20):  # the second is traced with symbolic sizes
        inputs = operands(length, length, batch=() if case == "packed" else (B,), groups=groups)
        trained, arguments = list(inputs), {}
        if case == "packed":
            arguments = {"cu_seqlens_q": integers(0, 5, 11), "max_seqlen_q": 6}
        elif case == "bias":
            trained.append(torch.randn(H, length, length).to(BF16).requires_grad_())
            arguments = {"core_attention_bias_type": "post_scale_bias"}
            arguments["core_attention_bias"] = trained[-1]
        results = []
        for run in (compiled, module):
            torch.manual_seed(0)
            out = run(*inputs, **arguments)
            results.append((out, *torch.autograd.grad(out.square().sum(), trained)))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(library.take("mha_bwd") + library.take("attn_bwd")) == 4


@pytest.mark.parametrize("card", ["gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("d", [56, 64, 96, 128, 192, 200])
def test_assembly_runs_just_where_the_rules_expect_it(card, dtype, d):
    """The double puts the question to AITER's own dispatch code."""
    shapes = [(16, 16), (64, 64), (130, 130), (130, 70)]
    windows = [(-1, -1), CAUSAL, (7, 0), (7, 3)]
    passes, served = [], set()
    choose = _vendor.rules.choose

    def spy(*arguments):
        passes.append(choose(*arguments))
        return passes[-1]

    with with_attention(card) as machine, mock.patch.object(_vendor.rules, "choose", spy):
        for (sq, skv), window in itertools.product(shapes, windows):
            mask = "causal" if window[1] == 0 else "no_mask"
            module = te.DotProductAttention(2, d, 1, attn_mask_type=mask, window_size=window)
            inputs = [torch.randn(s, 1, h, d).to(dtype) for s, h in ((sq, 2), (skv, 1), (skv, 1))]
            formula = {"window": window, "bottom_right": mask == "no_mask"}
            check(
                module,
                [x.requires_grad_() for x in inputs],
                lambda *x, formula=formula: attended(*(y[:, 0] for y in x), **formula)[:, None],
            )
            ran = [bool(machine.take(call)[0]["assembly"]) for call in ("mha_fwd", "mha_bwd")]
            assert ran == [each.name == "AITER" for each in passes[-1]], (sq, skv, window)
            served |= {way for way, assembly in zip(("fwd", "bwd"), ran, strict=True) if assembly}
    assert ("fwd" in served) == (d == 128 and dtype == BF16)
    assert ("bwd" in served) == (64 <= d <= 192)


@pytest.mark.parametrize("card", ["gfx942", "gfx950"])
@pytest.mark.parametrize("starts", [None, [0, 140, 160]])
def test_packed_sequences_take_the_assembly_forward_only_and_without_gaps(card, starts):
    spans = [(0, 130), (140, 150)] if starts else [(0, 130), (130, 140)]
    module = attention(128, qkv_format="thd", attn_mask_type="padding_causal")
    with with_attention(card) as machine:
        check(
            module,
            operands(160, 160, 128, batch=()),
            lambda *x: within(*x, spans, spans, window=CAUSAL),
            cu_seqlens_q=integers(0, 130, 140),
            cu_seqlens_q_padded=integers(*starts) if starts else None,
        )
        assert machine.take("mha_fwd")[0]["assembly"] == (starts is None)
        assert not machine.take("mha_bwd")[0]["assembly"]


def test_packed_cross_attention_with_no_keys_avoids_the_assembly():
    module = attention(128, qkv_format="thd", attn_mask_type="padding", attention_type="cross")
    with with_attention("gfx950"):
        check(
            module,
            operands(140, 9, 128, batch=()),
            lambda *x: within(*x, [(0, 130), (130, 140)], [(0, 9), (9, 9)]),
            cu_seqlens_q=integers(0, 130, 140),
            cu_seqlens_kv=integers(0, 9, 9),
        )
        assert te.backends_used()["attention"] == ["ck"]


def test_a_long_stride_avoids_the_assembly():
    def spread(x):
        return x.new_empty_strided(x.shape, (H * 64, 1 << 22, 64, 1)).copy_(x)

    with with_attention("gfx942"):
        check(
            lambda q, k, v: attention(64)(spread(q), k, v),
            operands(17, 17, 64),
            lambda *x: each_sequence(*x, window=CAUSAL),
        )
        assert te.backends_used()["attention"] == ["ck"]


def test_queries_that_see_no_key_with_an_odd_head_size(library):
    if library.library == "aotriton":
        library.expected = ["sdpa-flash"]
    formula = {"window": CAUSAL, "bottom_right": True}
    module = attention(72, attn_mask_type="causal_bottom_right")
    check(module, operands(12, 5, 72), lambda *x: each_sequence(*x, **formula))


def test_a_reentrant_checkpoint_drops_with_one_library():
    """CK could run the first pass, which has no gradients, but not the deterministic second."""
    module, inputs = attention(attention_dropout=0.5), operands()
    built = ["bf16-64-batched-mask-nobias-dropout-atomic"]
    with with_attention("gfx90a", "ck", ck_kernels=built), deterministic_algorithms():
        torch.utils.checkpoint.checkpoint(module, *inputs, use_reentrant=True).sum().backward()
        assert "ck" not in te.backends_used()["attention"]


def test_what_the_rules_would_decline_the_adapter_refuses(library):
    """Its exception crosses the boundary of a shared library."""
    inputs, alibi = operands(5, 12), {"core_attention_bias_type": "alibi"}
    passes = (_vendor.rules.AttentionLibrary[library.library.upper()],) * 2
    module = attention(attn_mask_type="no_mask", bottom_right_diagonal=False)
    with (
        mock.patch.object(_vendor.rules, "choose", lambda *_: passes),
        pytest.raises(native.core.Unsupported, match="ALiBi"),
    ):
        module(*inputs, **alibi)


def test_an_mi300a_has_assembly_only_for_the_backward_pass():
    with with_attention("gfx942", compute_units=228) as machine:
        check(attention(128), operands(130, 130, 128), lambda *x: each_sequence(*x, window=CAUSAL))
        assert [machine.take(call)[0]["assembly"] for call in ("mha_fwd", "mha_bwd")] == [0, 1]


def test_a_kernel_that_the_build_left_out_is_not_called():
    with with_attention(
        "gfx90a", "ck", ck_kernels=["bf16-64-batched-mask-nobias-nodropout-atomic"]
    ):
        attention()(*operands())
        attention()(*operands(dtype=FP16))
        assert te.backends_used()["attention"] == ["ck", "sdpa-flash"]
