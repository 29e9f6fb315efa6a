"""Our flash kernels, through DotProductAttention. ATTENTION_MIXES sets the size of the sweep."""

import functools
import math
import os
import pickle

import pytest
import torch
from attention_formulas import assert_same_function, attended, exact
from attention_sweep import check, draw
from torch.utils.checkpoint import checkpoint
from training import capturing
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
from transformer_engine.pytorch._backend.flash import shapes
from transformer_engine.pytorch._backend.triton_launch import Launch

MIXES = int(os.getenv("ATTENTION_MIXES", "96" if DEVICE == "cuda" else "20"))
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")
H, G, D = 2, 1, 16
PLAIN = {
    "window": None, "padding": None, "hidden": None, "bias_type": "no_bias", "softcap": 0.0,
    "softmax_type": "vanilla", "scale": None, "dropout": 0.0, "memory": "dense", "batch": 2,
    "dtype": torch.float16, "sizes": (D, D), "heads": (H, G), "lengths": (40, 40),
    "layout": "bshd", "mask_type": "causal", "max_logit": False,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _triton():
    with only_triton():
        yield


def attention(**options):
    return te.DotProductAttention(H, D, G, **{"qkv_format": "bshd", **options}).to(DEVICE)


def operands(*tokens, dtype=torch.float16):
    return [torch.randn(*tokens, h, D).to(DEVICE, dtype).requires_grad_() for h in (H, G, G)]


def results(function, *inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, torch.ones_like(out))]


def assert_equal(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("seed", range(MIXES))
def test_a_mix_of_options(seed):
    check(draw(seed))


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": (200, 200), "window": (150, 0), "batch": 1},
        {"lengths": (150, 70), "mask_type": "causal_bottom_right", "batch": 1},
        {"lengths": (3, 150), "heads": (10, 2), "mask_type": "causal_bottom_right"},
        {"sizes": (256, 200), "batch": 1},
        {"bias_type": "post_scale_bias", "bias": "11qk", "deterministic": True},
        {"bias_type": "pre_scale_bias", "bias": "b11k", "padding": "holes", "softcap": 2.0},
        {"layout": "thd", "padding": "holes", "batch": 5, "heads": (1, 1), "dropout": 0.5},
    ],
    ids=["window", "blind-rows", "few-queries", "wide", "shared-bias", "key-bias", "gaps"],
)
def test_a_chosen_mix(options):
    check(draw(1, **PLAIN | options))


@pytest.mark.parametrize(("keys", "dropout"), [(1, 0.1), (3, 0.0)])
def test_far_keys_do_not_magnify_rounding_in_the_gradient_of_slopes(keys, dropout):
    far = {"lengths": (300, keys), "mask_type": "no_mask", "bias_type": "alibi", "batch": 1}
    check(draw(1, **PLAIN | far | {"dropout": dropout}))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_decoding_shares_the_keys_among_programs(layout, monkeypatch):
    monkeypatch.setattr(te.attention._triton, "_LEAST_PART", 4)
    module = attention(
        qkv_format=layout,
        attn_mask_type="padding_causal_bottom_right",
        softmax_type="off-by-one",
        return_max_logit=True,
    )
    shapes = {"bshd": lambda s: (3, s), "sbhd": lambda s: (s, 3), "thd": lambda s: (3 * s,)}[layout]
    q, (_, k, v) = operands(*shapes(2))[0], operands(*shapes(200))
    call = {"cu_seqlens_q": integers(0, 2, 3, 5), "cu_seqlens_kv": integers(0, 200, 240, 240)}
    call |= {"max_seqlen_q": 2, "max_seqlen_kv": 200}
    want, parts, run = module(q, k, v, **call), [], Launch.run
    monkeypatch.setattr(
        Launch, "run", lambda *a: (parts.append(a[0].constants.get("PARTS")), run(*a))[1]
    )
    with torch.no_grad():
        torch.testing.assert_close(module(q, k, v, **call), want, rtol=1e-3, atol=1e-3)
    assert parts[-1] == 4


def test_decoding_after_padding_on_the_left(monkeypatch):
    monkeypatch.setattr(te.attention._triton, "_LEAST_PART", 4)
    module = attention(attn_mask_type="padding", attention_type="cross")
    q, (_, k, v) = operands(1, 3)[0], operands(1, 200)
    masks = [torch.arange(n, device=DEVICE).view(1, 1, 1, n) < 1 for n in (3, 200)]
    want = module(q, k, v, masks)
    with torch.no_grad():
        torch.testing.assert_close(module(q, k, v, masks), want, rtol=1e-3, atol=1e-3)


def test_a_window_does_not_read_hidden_tiles():
    q, k, v = operands(1, 400)
    spoiled = [
        x + torch.where(torch.arange(400) == 0, torch.nan, 0).to(x)[:, None, None]
        for x in (q, k, v)
    ]
    out = attention(window_size=(8, 0))(*spoiled)
    for x in (out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))):
        assert x[:, 0].isnan().all() and x[:, 272:].isfinite().all()


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_bias_that_is_a_mask(value):
    """A row that is all one finite value is uniform, as in PyTorch. One of -inf sees no key."""
    qkv, bias = operands(1, 20), torch.zeros(1, 1, 20, 20, device=DEVICE)
    bias[..., 15:], bias[..., 3, :] = value, value
    hidden, row = bias[0, 0].cpu() != 0, torch.arange(20) == 3
    hidden[3] = value == -math.inf
    q, k, v = wide = exact(*qkv)
    want = attended(
        torch.where(row[:, None, None], q - q.detach(), q)[0], k[0], v[0], hidden=hidden
    )
    call = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    got = attention(attn_mask_type="no_mask")(*qkv, **call)[0]
    assert_same_function(got, qkv[::2], want, wide[::2])


@pytest.mark.parametrize(
    ("offsets", "longest"),
    [((0, 9, 4, 20), None), ((0, 4, 9, 21), None), ((-1, 4, 9, 20), None), ((0, 4, 9, 20), 10)],
    ids=["falling", "past-the-end", "negative", "too-long"],
)
@pytest.mark.parametrize("side", ["q", "kv"])
def test_bad_offsets_on_the_device_give_nan(offsets, longest, side, monkeypatch):
    for module in ("_request", "_sequences"):
        monkeypatch.setattr(f"{te.attention.__name__}.{module}.free_to_read", lambda _: False)
    call = {"cu_seqlens_q": integers(0, 5, 10, 20), "cu_seqlens_kv": integers(0, 5, 10, 20)}
    call |= {f"cu_seqlens_{side}": integers(*offsets), f"max_seqlen_{side}": longest}
    module = attention(qkv_format="thd", attn_mask_type="padding", attention_type="cross")
    out, *grads = results(lambda *qkv: module(*qkv, **call), *operands(20))
    assert out.isnan().all() and not any(grad.any() for grad in grads)


def test_views_are_read_in_place(monkeypatch):
    seen, run = set(), Launch.run

    def spy(launch, device):
        seen.update(
            getattr(a, "data", a).data_ptr() for a in launch.arguments if hasattr(a, "unit")
        )
        return run(launch, device)

    monkeypatch.setattr(Launch, "run", spy)
    packed = torch.randn(9, 2, H, 3, D + 1, device=DEVICE)[..., 1:]
    te.DotProductAttention(H, D).to(DEVICE)(qkv_layer=packed, qkv_interleave_dim=-2)
    assert {part.data_ptr() for part in packed.unbind(-2)} <= seen


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_replays_under_recomputation(reentrant):
    module, qkv = attention(attention_dropout=0.5), operands(1, 20)

    def gradients(function):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in qkv]
        (out := function(*leaves)).sum().backward()
        return [out, *(x.grad for x in leaves)]

    plain = gradients(module)
    assert_equal(gradients(lambda *x: checkpoint(module, *x, use_reentrant=reentrant)), plain)
    assert not torch.equal(module(*qkv), plain[0])


@pytest.mark.parametrize("bias_type", ["alibi", "pre_scale_bias"])
def test_second_derivatives(bias_type):
    q, k, _ = operands(1, 12, dtype=torch.float32)
    added = torch.rand(
        (H,) if bias_type == "alibi" else (12, 12), device=DEVICE, requires_grad=True
    )
    wide, call = exact(q, k, added), {"core_attention_bias_type": bias_type}
    call["alibi_slopes" if bias_type == "alibi" else "core_attention_bias"] = added
    options = {"slopes" if bias_type == "alibi" else "pre": wide[2], "window": (-1, 0)}
    outputs = attention()(q, k, k, **call), attended(wide[0][0], wide[1][0], wide[1][0], **options)
    got, want = (
        torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]
        for out, x in zip(outputs, (k, wide[1]))
    )
    assert_same_function(got, (q, k, added), want, wide)


@pytest.mark.parametrize(
    ("layout", "padding"), [("thd", "holes"), ("sbhd", "holes"), ("bshd", "offsets")]
)
def test_gradients_with_a_graph_drop_the_same_weights(layout, padding):
    options = {"layout": layout, "padding": padding, "dropout": 0.5, "lengths": (20, 14)}
    check(draw(3, **PLAIN | options | {"softmax_type": "learnable"}), twice=True)


def test_batched_gradients():
    q, k, v = operands(1, 2, dtype=torch.float32)
    plain, batched = (
        torch.autograd.functional.jacobian(
            lambda x: attention()(q, k, x)[0, 1, :2], v, vectorize=on
        )
        for on in (False, True)
    )
    torch.testing.assert_close(batched, plain)


def test_loose_arguments():
    """A length that is a tensor, a mask from an evaluation, strided sinks and an older pickle."""
    qkv, offsets, module = operands(20), integers(0, 5, 20), attention(softmax_type="learnable")
    module.softmax_offset.data = torch.randn(H, device=DEVICE)
    mask = torch.rand(1, 1, 20, 20, device=DEVICE) < 0.3
    call = {"qkv_format": "thd", "cu_seqlens_q": offsets, "attn_mask_type": "padding"}
    want = results(lambda *x: module(*x, mask, **call), *qkv)
    module.softmax_offset.data = module.softmax_offset.data.repeat_interleave(2)[::2]
    with torch.inference_mode():
        mask = mask.clone()
    del module._fp8
    module, call["max_seqlen_q"] = pickle.loads(pickle.dumps(module)), offsets.diff().max()
    assert_equal(results(lambda *x: module(*x, mask, **call), *qkv), want)


def test_torch_func_is_left_to_others():
    q, k, v = (x.detach() for x in operands(1, 12))
    with pytest.raises(RuntimeError, match=r"triton: it has no rules for torch\.func"):
        torch.func.grad(lambda x: attention()(x, k, v).sum())(q)


def test_dropping_everything_gives_zeros():
    assert not any(x.any() for x in results(attention(attention_dropout=1.0), *operands(1, 20)))


@pytest.mark.parametrize("wanted", [0, 2, 3])
def test_frozen_operands(wanted):
    inputs = [*operands(2, 20), torch.randn(2, 1, 1, 20, device=DEVICE, requires_grad=True)]

    def function(q, k, v, bias):
        return attention()(
            q, k, v, core_attention_bias_type="pre_scale_bias", core_attention_bias=bias
        )

    frozen = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(inputs)]
    function(*frozen).sum().backward()
    torch.testing.assert_close(frozen[wanted].grad, results(function, *inputs)[1 + wanted])


@pytest.mark.parametrize("case", ["bias", "packed"])
def test_compiles_to_one_graph(case):
    torch._dynamo.reset()
    module = attention(softcap=3.0, softmax_type="learnable", return_max_logit=True)
    compiled = torch.compile(
        module,
        backend="inductor" if DEVICE == "cuda" or case == "packed" else "aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for length in (20, 33):
        inputs, call = operands(2, length), {"core_attention_bias_type": "post_scale_bias"}
        if case == "packed":
            inputs, call = (
                operands(length),
                {"qkv_format": "thd", "cu_seqlens_q": integers(0, 5, 19)},
            )
        else:
            bias = torch.randn(1, H, length, length, device=DEVICE, requires_grad=True)
            padding = torch.arange(length, device=DEVICE) < integers(0, 4).view(2, 1, 1, 1)
            call |= {"core_attention_bias": bias, "attention_mask": padding}
            call["attn_mask_type"] = "padding_causal"
        leaves = [*inputs, module.softmax_offset, *([bias] if case == "bias" else [])]
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, want = (
                results(lambda *x, f=f, call=call: f(*x[:3], **call)[0], *leaves)
                for f in (compiled, module)
            )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@on_a_gpu
def test_tiles_that_do_not_fit_are_made_smaller(monkeypatch):
    usual = shapes.constants
    monkeypatch.setattr(shapes, "constants", lambda *a: usual(*a) | {"num_stages": 9})
    check(draw(1, **PLAIN | {"sizes": (128, 128), "lengths": (300, 300)}))


@on_a_gpu
def test_a_graph_replays_with_new_offsets_and_new_dropout():
    module = attention(qkv_format="thd", attn_mask_type="padding_causal", attention_dropout=0.3)
    module = functools.partial(module, core_attention_bias_type="alibi")
    offsets, graph = integers(0, 100, 300), torch.cuda.CUDAGraph()

    def step():
        leaves = [x.detach().requires_grad_() for x in qkv]
        return results(lambda *x: module(*x, cu_seqlens_q=offsets), *leaves)

    qkv = operands(300)
    step()
    with capturing(graph):  # which also fails if anything waits for the GPU
        captured = step()
    offsets.copy_(integers(0, 250, 290))
    torch.manual_seed(5)
    want = [step(), step()]
    torch.manual_seed(5)
    for each in want:
        graph.replay()
        assert_equal(captured, each)
    assert not torch.equal(want[0][0], want[1][0])


@on_a_gpu
def test_a_shared_bias_has_a_deterministic_gradient(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    inputs = [*operands(16, 256), torch.randn(256, 256, device=DEVICE, requires_grad=True)]

    def function(q, k, v, bias):
        return attention()(
            q, k, v, core_attention_bias_type="pre_scale_bias", core_attention_bias=bias
        )

    first = results(function, *inputs)
    for _ in range(5):
        assert_equal(results(function, *inputs), first)


@on_a_gpu
def test_memory_is_linear_in_the_length():
    module, peaks = attention(softcap=30.0, window_size=(1024, 0), attention_dropout=0.1), []
    for length in (8192, 81920):
        qkv = operands(1, length)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results(module, *qkv)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 11 * peaks[0]


@on_a_gpu
def test_offsets_beyond_32_bits():
    """Tokens are 2^25 values apart, so offsets within one tile overflow too."""
    storage = torch.empty(70, 1 << 25, dtype=torch.float16, device=DEVICE)
    qkv = operands(1, 70)
    far = [
        storage[None, :, 64 * i : 64 * i + x[0, 0].numel()].view(x.shape) for i, x in enumerate(qkv)
    ]
    far = [view.copy_(x.detach()).detach().requires_grad_() for view, x in zip(far, qkv)]
    assert_equal(results(attention(), *far), results(attention(), *qkv))
