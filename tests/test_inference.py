"""The KV cache: generating step by step must equal the forward pass over whole sequences."""

import contextlib
import copy
import logging
from collections import OrderedDict

import pytest
import torch
from attention_formulas import attended
from torch.nn.utils.rnn import pad_sequence
from training import capturing

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._selftest.attention import TOLERANCES
from transformer_engine.pytorch._selftest.check import relative_error
from transformer_engine.pytorch.attention import _cache_managers, _cached_call
from transformer_engine.pytorch.attention.inference import KVCacheManager, PagedKVCacheManager

H, G, D, WIDTH, BATCH, LONGEST = 4, 2, 16, 32, 3, 12
FORMATS = ["bshd", "sbhd", "thd"]
PAGED = {"is_paged": True, "page_size": 2, "total_num_pages": 13}  # too few for three full rows
each_cache = pytest.mark.parametrize("layout", [{}, PAGED], ids=["plain", "paged"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Prompts in chunks, a sequence that ends, one that joins, another order, a wait, an id used again.
STEPS = [
    {"a": 3, "b": 5, "c": 2},
    {"a": 1, "b": 1, "c": 4},
    {"b": 1, "c": 1},
    {"d": 4, "c": 1, "b": 0},
    {"b": 0, "c": 0, "d": 0},
    {"b": 5, "d": 1, "a": 2},
    {"d": 1},
    {},
    {"c": 2, "a": 2},
]


def cache_of(dtype=torch.float32, **options):
    sizes = {"max_batch_size": BATCH, "max_sequence_length": LONGEST, "num_heads_kv": G}
    return te.InferenceParams(**{**sizes, "head_dim_k": D, "dtype": dtype, **options})


def laid_out(rows, qkv_format, like, padded_to=None):
    """A list of [tokens, ...] as one input, whose padding is NaN."""
    batch, width = padded_to or (len(rows), max(map(len, rows), default=0))
    x = like.new_full((batch, width, *like.shape[1:]), torch.nan)
    if qkv_format == "thd":
        tokens = torch.cat([like[:0], *rows])
        return torch.cat((tokens, x.flatten(0, 1)[len(tokens) :])) if padded_to else tokens
    for index, row in enumerate(rows):
        x[index, : len(row)] = row
    return x if qkv_format == "bshd" else x.transpose(0, 1)


def rows_of(out, counts, qkv_format):
    if qkv_format == "thd":
        return out[: sum(counts)].split(counts)
    out = out if qkv_format == "bshd" else out.transpose(0, 1)
    return [row[:count] for row, count in zip(out, counts, strict=False)]


def assert_close(got, want, tolerance=None):
    assert got.shape == want.shape
    assert relative_error(got.cpu(), want.cpu()) <= (tolerance or TOLERANCES[got.dtype])


@torch.no_grad()
def assert_generates(model, cache, inputs, want, qkv_format, padded_to=None, tolerance=None):
    """`inputs` has a list of [LONGEST, ...] for each sequence, and `want` its whole output."""
    done, got, wanted = {}, [], []
    for step in STEPS:
        done = {name: done.get(name, 0) + count for name, count in step.items()}
        spans = {name: slice(done[name] - count, done[name]) for name, count in step.items()}
        cache.pre_step(OrderedDict(step))
        operands = [
            laid_out([inputs[name][i][spans[name]] for name in step], qkv_format, like, padded_to)
            for i, like in enumerate(inputs["a"])
        ]
        out = model(*operands, inference_params=cache)
        got += [row.clone() for row in rows_of(out, list(step.values()), qkv_format)]
        wanted += [want[name][spans[name]] for name in step]
        assert list(cache.sequences.items()) == list(done.items())
    assert_close(torch.cat(got), torch.cat(wanted), tolerance)


def qkv(*tokens, device="cpu", dtype=torch.float32, size_v=D):
    shapes = (H, D), (G, D), (G, size_v)
    return [torch.randn(*tokens, *shape).to(device, dtype) for shape in shapes]


def attention_case(device, dtype=torch.float32, size_v=D, **formula):
    inputs = {name: qkv(LONGEST, device=device, dtype=dtype, size_v=size_v) for name in "abcd"}
    formula = {"window": (-1, 0), **formula}
    want = {
        name: attended(*(x.cpu().double() for x in operands), **formula)
        for name, operands in inputs.items()
    }
    return inputs, want


def poisoned(cache):
    cache.allocate_memory(1)
    for x in cache.cache_manager.cache[1]:
        x.fill_(torch.nan)
    return cache


@each_cache
@pytest.mark.parametrize("qkv_format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(dtype, qkv_format, layout, device):
    module = te.DotProductAttention(H, (D, 8), G, qkv_format=qkv_format)
    cache = poisoned(cache_of(dtype, head_dim_v=8, **layout))
    assert_generates(module, cache, *attention_case(device, dtype, size_v=8), qkv_format)


@each_cache
@pytest.mark.parametrize("qkv_format", FORMATS)
def test_window_alibi_sinks_and_softcap(qkv_format, layout, device):
    options = {"window_size": (3, 0), "softcap": 2.0, "softmax_type": "learnable"}
    module = te.DotProductAttention(H, D, G, 0, qkv_format, "padding_causal", **options).to(device)
    slopes, sinks = torch.rand(H), module.softmax_offset.detach().normal_().cpu()
    case = attention_case(device, window=(3, 0), softcap=2.0, slopes=slopes, sinks=sinks)
    alibi = {"core_attention_bias_type": "alibi", "alibi_slopes": slopes.to(device)}

    def model(*operands, **cache):
        return module(*operands, **alibi, **cache)

    assert_generates(model, cache_of(**layout), *case, qkv_format, padded_to=(BATCH, 6))


class Model(torch.nn.Module):
    def __init__(self, device, qkv_format="bshd", dtype=torch.float32, **options):
        super().__init__()
        options.update(hidden_dropout=0, attention_dropout=0, kv_channels=D, params_dtype=dtype)
        options.update(device=device, attn_input_format=qkv_format, init_method=self.wide)
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(WIDTH, 48, H, G, layer_number=number, **options)
            for number in (1, 2)
        )
        self.angles = torch.randn(LONGEST, 1, 1, D // 2, device=device)
        self.qkv_format = qkv_format
        self.eval()

    @staticmethod
    def wide(weight):
        """Otherwise attention is too even to show a wrong position."""
        torch.nn.init.normal_(weight, std=0.2)

    def forward(self, x, **options):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles, **options)
        return x

    @torch.no_grad()
    def whole(self, x, **options):
        """The output for one sequence, with no cache."""
        if self.qkv_format == "thd":
            options["cu_seqlens_q"] = torch.tensor([0, len(x)], device=x.device)
        out = self(laid_out([x], self.qkv_format, x), **options)
        return rows_of(out, [len(x)], self.qkv_format)[0]

    def case(self):
        like = next(self.parameters())
        inputs = {name: [torch.randn(LONGEST, WIDTH).to(like)] for name in "abcd"}
        return inputs, {name: self.whole(x) for name, (x,) in inputs.items()}


@pytest.mark.parametrize(
    ("qkv_format", "layout", "options"),
    [
        ("bshd", {}, {"fuse_qkv_params": True}),
        ("sbhd", PAGED, {"qk_norm_type": "RMSNorm", "rotary_pos_interleaved": True}),
        ("thd", {}, {"qk_norm_type": "L2Normalization", "qk_norm_before_rope": True}),
        ("thd", PAGED, {"window_size": (2, 0), "softmax_type": "off-by-one"}),
    ],
)
def test_layers(qkv_format, layout, options, any_backend):
    model = Model(any_backend, qkv_format, **options)
    cache = cache_of(qkv_format=qkv_format, max_ctx_len=5, **layout)
    assert_generates(model, cache, *model.case(), qkv_format)


def test_fp8_layers(device):
    if device == "cuda" and not te.is_fp8_available():
        pytest.skip("this card has no FP8")
    model = Model(device)
    plain = model.case()
    # An evaluation leaves delayed scales alone, so each token is quantized alike in both passes.
    with torch.no_grad(), te.autocast(recipe=recipe.DelayedScaling()):
        want = {name: model.whole(x) for name, (x,) in plain[0].items()}
        assert relative_error(want["a"], plain[1]["a"]) > 5e-3
        assert_generates(model, cache_of(**PAGED), plain[0], want, "bshd", tolerance=1e-3)


@pytest.mark.parametrize("qkv_format", ["sbhd", "thd"])
@torch.no_grad()
def test_decoder(qkv_format, device):
    model, cache = Model(device, qkv_format, layer_type="decoder"), cache_of()
    x, memory = torch.randn(2, 5, WIDTH, device=device), torch.randn(2, 7, WIDTH, device=device)

    def encoded(rows):
        options = {"encoder_output": laid_out(list(rows), qkv_format, rows[0])}
        if qkv_format == "thd":
            options["cu_seqlens_kv"] = torch.arange(len(rows) + 1, device=device) * 7
        return options

    want = [model.whole(x[i], **encoded(memory[i : i + 1])) for i in (0, 1)]
    for spans in (slice(0, 3), slice(0, 1)), (slice(3, 5), slice(1, 2)):
        rows = [x[i, span] for i, span in enumerate(spans)]
        cache.pre_step(dict(enumerate(map(len, rows))))
        out = model(laid_out(rows, qkv_format, x[0]), inference_params=cache, **encoded(memory))
        for i, row in enumerate(rows_of(out, list(map(len, rows)), qkv_format)):
            assert_close(row, want[i][spans[i]])
    with pytest.raises(NotImplementedError, match="cross-attention"):
        x = laid_out(rows, qkv_format, x[0])
        model(x, inference_params=cache, enc_dec_window_size=(2, 2), **encoded(memory))


@pytest.mark.parametrize("counted", [False, True], ids=["real_lengths", "padded_lengths"])
@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd"])
@torch.no_grad()
def test_prompts_padded_on_the_left(qkv_format, counted, device):
    model, cache = Model(device, qkv_format), cache_of(**PAGED)
    model.angles = te.RotaryPositionEmbedding(D)(LONGEST).to(device)  # only distances matter
    x = torch.randn(2, 7, WIDTH, device=device)
    mask = torch.arange(7, device=device) < torch.tensor([2, 0], device=device).view(2, 1, 1, 1)
    outs = []
    for start, end in (0, 4), (4, 6), (6, 7):
        count = end - start
        cache.pre_step({0: count if counted or start else 2, 1: count})
        step = laid_out(list(x[:, start:end]), qkv_format, x[0])
        out = model(step, attention_mask=mask[..., :end], inference_params=cache)
        outs.append(torch.stack(rows_of(out, [count, count], qkv_format)))
    assert_close(torch.cat(outs, 1)[0, 2:], model.whole(x[0, 2:]))
    assert_close(torch.cat(outs, 1)[1], model.whole(x[1]))


@torch.no_grad()
def test_a_mask_that_contradicts_the_step(device):
    module, cache = te.DotProductAttention(H, D, G, qkv_format="bshd"), cache_of()
    cache.pre_step({0: 2, 1: 3})
    mask = torch.zeros(2, 1, 1, 3, dtype=torch.bool, device=device)
    on_cpu = pytest.raises(ValueError, match="row 0")
    with on_cpu if device == "cpu" else contextlib.nullcontext():
        out = module(*qkv(2, 3, device=device), mask, inference_params=cache)
        assert out[0].isnan().all() and out[1].isfinite().all()


@torch.no_grad()
def test_a_mask_and_a_bias_cover_the_cached_keys(device):
    module, cache = te.DotProductAttention(H, D, G, 0, "bshd", "arbitrary"), cache_of(**PAGED)
    operands, bias = qkv(1, 5), torch.randn(1, H, 5, LONGEST)
    mask = (torch.rand(1, 1, 5, 5) < 0.3) | torch.ones(5, 5, dtype=torch.bool).triu(1)
    want = attended(*(x[0].double() for x in operands), hidden=mask[0], post=bias[0, ..., :5])

    def step(span, keys):
        return module(
            *(x[:, span].to(device) for x in operands),
            mask[:, :, span, :keys].to(device),
            core_attention_bias_type="post_scale_bias",
            core_attention_bias=bias[:, :, span].to(device),
            inference_params=cache,
        )

    for span in slice(0, 3), slice(3, 5):
        cache.pre_step({0: span.stop - span.start})
        assert_close(step(span, span.stop)[0], want[span])
    with pytest.raises(ValueError, match="attention_mask covers 4 keys"):
        step(span, 4)


@torch.no_grad()
def test_sequences_longer_than_the_first_bound(device):
    module = te.DotProductAttention(H, D, G, 0, "bshd", "padding")
    cache = cache_of(max_sequence_length=150, is_paged=True, page_size=16, total_num_pages=10)
    operands, done = qkv(1, 150, device=device), 0
    for count in 63, 1, 1, 63, 1, 21:
        cache.pre_step({7: count})
        q, k, v = (x[:, done : done + count] for x in operands)
        done += count
        want = attended(q[0].cpu(), *(x[0, :done].cpu() for x in operands[1:]))
        assert_close(module(q, k, v, inference_params=cache)[0], want)


@each_cache
@pytest.mark.parametrize("qkv_format", FORMATS)
def test_the_path_that_a_graph_takes(qkv_format, layout, device, monkeypatch):
    for module in _cache_managers, _cached_call:
        monkeypatch.setattr(module, "may_be_replayed", lambda device: True)
    module = te.DotProductAttention(H, D, G, qkv_format=qkv_format)
    cache = poisoned(cache_of(**layout))
    assert_generates(module, cache, *attention_case(device), qkv_format, padded_to=(BATCH, 14))


@pytest.mark.parametrize(("qkv_format", "layout"), [("bshd", {}), ("thd", PAGED)])
def test_compiles_for_all_lengths(qkv_format, layout, device):
    module = te.MultiheadAttention(WIDTH, H, D, 0, num_gqa_groups=G, qkv_format=qkv_format)
    model, graphs = Model(device, qkv_format), []
    model.layers = torch.nn.ModuleList([module.to(device)])

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    cache, case = cache_of(**layout), model.case()
    cache.pre_step({0: 1})
    model(laid_out([case[0]["a"][0][:1]], qkv_format, case[0]["a"][0]), inference_params=cache)
    assert_generates(compiled, cache, *case, qkv_format, padded_to=(BATCH, 5))
    assert len(graphs) == 2  # Dynamo takes a step's size for a constant until it changes


@needs_gpu
@each_cache
@pytest.mark.parametrize("qkv_format", FORMATS)
@torch.no_grad()
def test_one_cuda_graph_serves_every_step(qkv_format, layout):
    model, cache = Model("cuda", qkv_format, torch.float16), cache_of(torch.float16, **layout)
    inputs, want = model.case()
    x = laid_out([inputs["a"][0][:2]], qkv_format, inputs["a"][0], (BATCH, 5))
    cache.pre_step({0: 2})
    model(x, inference_params=cache)
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        out = model(x, inference_params=cache)
    cache.reset()

    def replay(step, inference_params):
        x.copy_(step)
        graph.replay()
        return out

    assert_generates(replay, cache, inputs, want, qkv_format, padded_to=(BATCH, 5))


@needs_gpu
@each_cache
@pytest.mark.parametrize("qkv_format", FORMATS)
def test_no_step_waits_for_the_gpu(qkv_format, layout):
    model, cache = Model("cuda", qkv_format, torch.bfloat16), cache_of(torch.bfloat16, **layout)
    x = torch.randn(LONGEST, WIDTH, device="cuda", dtype=torch.bfloat16)
    try:
        for mode in "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            cache.reset()
            for step in STEPS:
                cache.pre_step(step)
                rows = [x[:count] for count in step.values()]
                out = model(laid_out(rows, qkv_format, x), inference_params=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@needs_gpu
def test_a_capture_refuses_what_a_replay_would_repeat():
    cache = cache_of()
    with capturing(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
        with pytest.raises(RuntimeError, match="before the capture"):
            cache.allocate_memory(1)
        with pytest.raises(RuntimeError, match="pre_step cannot be captured"):
            cache.pre_step({0: 1})


def state_of(cache):
    """Everything that a cache holds, in a form that can be compared."""
    state = copy.deepcopy({**vars(cache), **vars(cache.cache_manager)})
    state.update(state.pop("cache"), cache_manager=None)
    return {name: _plain(value) for name, value in state.items()}


def _plain(value):
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def started(**layout):
    """A module and a cache that has stored one step, and announced the next."""
    module, cache = te.DotProductAttention(H, D, G, qkv_format="bshd"), cache_of(**layout)
    cache.pre_step({0: 8, 1: 9})
    module(*qkv(2, 9), inference_params=cache)
    cache.pre_step({0: 1, 1: 2})
    return module, cache


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ({1: 2}, ValueError, "sequence 1 to 13 tokens, but max_sequence_length is 12"),
        ({2: 1, 3: 1, 4: 1, 5: 1}, ValueError, "4 sequences, but max_batch_size is 3"),
        ({2: 10}, ValueError, "max_ctx_len is 9"),
        ({2: 5, 1: 1, 0: 1}, RuntimeError, "needs 14 pages, but total_num_pages is 13"),
        ({0: 1, 1: -1}, ValueError, r"step_dict\[1\] is -1"),
        ({0: 1.0}, TypeError, "expected an integer"),
        ({torch.tensor(0): 1}, TypeError, "tensor for a sequence's id"),
        ([1, 1], TypeError, "step_dict is a list"),
    ],
)
def test_a_refused_pre_step_changes_nothing(step, error, message):
    _, cache = started(**PAGED, qkv_format="thd", max_ctx_len=9)
    before = state_of(cache)
    with pytest.raises(error, match=message):
        cache.pre_step(step)
    assert state_of(cache) == before


@pytest.mark.parametrize(
    ("operands", "options", "error", "message"),
    [
        (qkv(2, 2, dtype=torch.float16), {}, TypeError, "has dtype torch.float32"),
        (qkv(2, 1), {}, ValueError, "2 sequences of 1 tokens"),
        (qkv(1, 2), {}, ValueError, "1 sequences of 2 tokens"),
        (qkv(4, 2), {}, ValueError, "max_batch_size is 3"),
        (qkv(2), {"qkv_format": "thd"}, ValueError, "2 tokens, but step_dict has 3"),
        (qkv(3), {"qkv_format": "thd", "max_seqlen_q": 1}, ValueError, "max_seqlen_q is 1"),
        (qkv(2, 2)[:1] + qkv(2, 3)[1:], {}, ValueError, "2 queries and 3 keys"),
        (qkv(2, 2, device="meta"), {}, ValueError, "input is on meta"),
        (qkv(2, 2), {"cu_seqlens_q": torch.tensor([0, 2, 3])}, ValueError, "step_dict gives"),
        (qkv(2, 2), {"cu_seqlens_q_padded": torch.tensor([0, 2, 4])}, ValueError, "no gaps"),
        (qkv(2, 2), {"attention_mask": torch.zeros(2, 1, 1, 2)}, TypeError, "attention_mask"),
        (qkv(2, 2), {"core_attention_bias_type": "pre_scale_bias"}, ValueError, "needs core"),
    ],
)
def test_a_refused_call_changes_nothing(operands, options, error, message):
    module, cache = started()
    before = state_of(cache)
    with pytest.raises(error, match=message):
        module(*operands, inference_params=cache, **options)
    assert state_of(cache) == before


def test_a_layer_objects_before_its_projections():
    model, ran = Model("cpu"), []
    model.layers[0].self_attention.layernorm_qkv.register_forward_pre_hook(lambda *_: ran.append(1))
    for cache, step, error, message in (
        (cache_of(), None, RuntimeError, "call pre_step"),
        (cache_of(head_dim_v=8), 1, ValueError, r"head_dim_v\) = \(2, 16, 8\)"),
        (cache_of(torch.bfloat16), 1, TypeError, "dtype"),
        (cache_of(max_sequence_length=20), 13, ValueError, "12 positions, but 13 are needed"),
    ):
        if step:
            cache.pre_step({0: step})
        with pytest.raises(error, match=message):
            model(torch.zeros(1, 13, WIDTH), inference_params=cache)
    assert not ran


def test_a_first_step_asks_for_what_training_does(monkeypatch):
    module, cache, seen = te.DotProductAttention(H, D, G, qkv_format="bshd"), cache_of(), []
    attend = module._attend

    def spy(q, k, v, request):
        seen.append((request.keys.offsets is not None, request.keys.pages is not None))
        return attend(q, k, v, request)

    monkeypatch.setattr(module, "_attend", spy)
    for step in {0: 3, 1: 3}, {2: 3, 3: 1}, {2: 3, 4: 3}:
        cache.pre_step(step)
        module(*qkv(2, 3), inference_params=cache)
    assert seen == [(False, False), (True, False), (True, True)]


def test_a_full_cache_refuses_a_step_with_no_token():
    cache = cache_of(max_batch_size=1)
    cache.pre_step({0: LONGEST})
    with pytest.raises(RuntimeError, match="full"):
        cache.pre_step({0: 0})
    assert cache.sequences == cache.cache_manager.sequences == {0: LONGEST}


def test_layers_need_numbers_of_their_own():
    module, cache = started()
    for _ in range(2):  # the same module may repeat a step, as in a warm-up
        module(*qkv(2, 2), inference_params=cache)
    with pytest.raises(ValueError, match="Two modules have layer_number 1"):
        copy.deepcopy(module)(*qkv(2, 2), inference_params=cache)


def test_no_backward_pass():
    module, cache = started()
    out = module(*(x.requires_grad_() for x in qkv(2, 2)), inference_params=cache)
    assert not any(x.requires_grad for x in cache.cache_manager.cache[1])
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_batch_size": 0}, ValueError),
        ({"num_heads_kv": None}, TypeError),
        ({"dtype": torch.int8}, ValueError),
        ({"page_size": None, "is_paged": True, "total_num_pages": 4}, TypeError),
        ({"max_ctx_len": None, "qkv_format": "thd"}, TypeError),
        ({"custom_cache_manager": KVCacheManager()}, TypeError),
    ],
)
def test_constructor_errors(options, error):
    with pytest.raises(error, match=next(iter(options))):
        cache_of(**options)


@each_cache
def test_step_and_its_state(layout, device):
    with torch.inference_mode():
        cache, (_, k, v) = cache_of(**layout), qkv(5, 2, device=device)
        cache.pre_step({"a": 4, "b": 3})
        cache.step(1, k[:4], v[:4], "sbhd")
    addresses = [x.data_ptr() for x in (*cache.cache_manager.cache[1], cache.cu_seqlens_kv)]
    cache.pre_step({"b": 2})
    cache.allocate_memory(1)
    keys, values, new, whole, longest, formats = cache.step(1, k[3:, 1], v[3:, 1], "thd")
    assert keys.shape == ((13, 2, G, D) if layout else (BATCH, LONGEST, G, D))
    assert (new.tolist(), whole.tolist()) == ([0, 2, 2, 2], [0, 5, 5, 5])
    assert (longest, formats) == (LONGEST, "thd_2bshd")
    assert cache.get_seqlens_pre_step().tolist() == [3, 0, 0]
    for got, want in zip(cache.convert_paged_to_nonpaged(1), (k, v), strict=True):
        assert got.shape == (1, LONGEST, G, D) and torch.equal(got[0, :5], want[:, 1])
    cache.reset()
    assert not cache.sequences and not cache.get_seqlens_pre_step().any()
    cache.pre_step({"b": LONGEST, "a": LONGEST})
    assert [x.data_ptr() for x in (keys, values, cache.cu_seqlens_kv)] == addresses


def test_print_cache(caplog):
    manager = started(**PAGED)[1].cache_manager
    with caplog.at_level(logging.DEBUG, "transformer_engine"):
        manager.print_cache()
    assert isinstance(manager, PagedKVCacheManager) and "2 of 13 pages are free" in caplog.text


class Concatenating(KVCacheManager):
    """Keeps a tensor for each sequence, and none of the layout of the built-in managers."""

    def __init__(self, **sizes):
        super().__init__()

    def allocate_memory(self, layer_number):
        self.cache[layer_number] = {}, {}

    def pre_step(self, step_dict):
        self.past = {name: self.sequences.get(name, 0) for name in step_dict}
        self.sequences = OrderedDict((name, self.past[name] + n) for name, n in step_dict.items())
        return self.sequences

    def step(self, layer_number, new_k, new_v, cu_new_seqlens, cu_cached_seqlens, qkv_format):
        results = []
        for kept, new in zip(self.cache[layer_number], (new_k, new_v), strict=True):
            for name, row in zip(self.past, rows_of(new, cu_new_seqlens.diff().tolist(), "bshd")):
                kept[name] = torch.cat((kept.get(name, row)[: self.past[name]], row))
            rows = [kept[name] for name in self.past]
            results.append(pad_sequence(rows, True) if rows else new)
        return results


def test_custom_manager(device):
    module = te.DotProductAttention(H, D, G, qkv_format="bshd")
    cache = cache_of(custom_cache_manager=Concatenating)
    assert_generates(module, cache, *attention_case(device), "bshd")
