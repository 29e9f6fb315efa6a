"""Attention and softmax in JAX, on the default device. With a GPU, this tests its libraries."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax_attention_cases import Case, compile_for_tests, random_case
from jax_fixtures import BACKENDS, ON_GPU, cpu_as, running_on

from transformer_engine.common import _attention_backends
from transformer_engine.jax._attention import composed, spans
from transformer_engine.jax._attention.call import Band, Operands
from transformer_engine.jax.attention import SequenceDescriptor
from transformer_engine.jax.flax import DotProductAttention
from transformer_engine.jax.softmax import SoftmaxFusionType, softmax

HALF = Case("bfloat16")  # which a library takes, if there is one


def run(function, *arguments):
    return compile_for_tests(function, *arguments)(*arguments)


@pytest.mark.parametrize("seed", range(28 if ON_GPU else 14))
def test_mixes_of_options(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(composed, "BLOCK", 16)
    random_case(seed).check()


def test_memory_is_linear_in_the_length():
    length = 1 << 15
    x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
    ids = SequenceDescriptor.from_segment_ids_and_pos(jax.ShapeDtypeStruct((1, length), jnp.int32))
    case = Case(sequences="ids").dropping(0.1)
    compiled = compile_for_tests(case.train, dict.fromkeys("qkv", x), x, ids)
    assert compiled.memory_analysis().temp_size_in_bytes < length**2 // 16


def test_dropout(monkeypatch):
    case = Case(mask_type="no_mask", queries=40, keys=40, dv=40, bias="1hqk").dropping(0.25)
    kept = case.kept()
    monkeypatch.setattr(composed, "BLOCK", 16)  # the blocks make no difference
    jax.clear_caches()
    case.assert_right(run(case.train, *case.inputs(), None), kept)
    assert abs(kept.mean() - 1) < 0.02
    for axis in range(4):  # neighbours are independent
        assert abs((kept * np.roll(kept, 1, axis)).mean() - 1) < 0.04


def test_padding_may_hold_anything_but_a_real_nan_shows():
    case = HALF.but(sequences="ids", softmax_type="learnable")
    (x, dout), (descriptor, _) = case.inputs(), case.layout()
    padding = descriptor.segment_ids[0] == 0
    for array in (x["q"], x["k"], x["v"], dout):
        array[padding] = np.nan
    train = compile_for_tests(case.train, x, dout, descriptor)
    case.assert_right(train(x, dout, descriptor))
    x["q"][~padding] = np.nan
    assert np.isnan(np.float32(train(x, dout, descriptor)["out"])[~padding]).all()


def test_a_row_that_the_bias_hides_gives_zeros():
    case = HALF.but(bias="1hqk")
    x, dout = case.inputs()
    x["bias"][:, :, 3] = -np.inf
    results = jax.tree.map(np.float32, run(case.train, x, dout, None))
    assert not results["out"][:, 3].any()
    assert all(np.isfinite(each).all() for each in results.values())


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
def test_no_tokens(empty):
    x, dout = (case := HALF.but(**empty)).inputs()
    results = run(case.train, x, dout, None)
    for name, like in (x | {"out": dout}).items():
        np.testing.assert_array_equal(results[name], np.zeros_like(like), strict=True)


def test_vmap_scan_and_remat():
    cases = [HALF.but(sequences="lengths", seed=seed) for seed in range(4)]
    each = [(*case.inputs(), case.layout()[0]) for case in cases]
    stacked = jax.tree.map(lambda *arrays: np.reshape(arrays, (2, 2, *arrays[0].shape)), *each)

    def train(x, dout, descriptor):
        attend = jax.vmap(jax.checkpoint(HALF.attend))
        out, pull_back = jax.vjp(lambda x: jax.lax.map(lambda a: attend(*a), (x, descriptor)), x)
        return {"out": out, **pull_back(dout)[0]}

    results = jax.device_get(run(train, *stacked))
    for i, case in enumerate(cases):
        case.assert_right({name: array[divmod(i, 2)] for name, array in results.items()})


def test_the_checkpoint_name_saves_the_second_forward_pass():
    def passes(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        loss = jax.checkpoint(lambda x: HALF.attend(x, None).sum(), policy=policy)
        return str(jax.make_jaxpr(jax.grad(loss))(HALF.inputs()[0])).count("= transformer_engine")

    assert (passes("context"), passes("other")) == (2, 3)


def ids(text):
    return np.int32([list(map(int, text))])


@pytest.mark.parametrize(
    ("text", "band", "found"),
    [
        ("01122203", Band(right=0), [[1, 3, 7], [2, 3, 1]]),
        ("11110000", Band(1, 0), [[0, 8, 8], [4, 0, 0]]),
        ("11223344", Band(), None),  # more sequences than room
        ("11011222", Band(), None),  # padding inside a sequence
        ("11221133", Band(), None),
    ],
)
def test_spans_are_found_if_there_are_any(text, band, found):
    """Otherwise a library would only lose its speed, which no result shows."""
    q, same = np.zeros((1, 8, 1, 8)), ids(text)[:, :, None] == ids(text)
    by_ids = Operands(q, q, q, None, None, *[ids(text), ids("01234567")] * 2)
    by_mask = Operands(q, q, q, hidden=~(same & (ids(text) > 0))[None])
    for result, exact in run(
        lambda *xs: [spans.find(x, band, band, 3) for x in xs], by_ids, by_mask
    ):
        assert exact == (found is not None)
        assert not exact or np.array(result)[:, :, 0].tolist() == [found, found]


@pytest.mark.parametrize("layout", ["bs3hd", "THD_T2HD"])
def test_the_module_takes_packed_and_transposed_arrays(layout):
    case = Case(groups=4, sequences="lengths", softmax_type="learnable", scale=0.25)
    module = DotProductAttention(
        16, 4, qkv_layout=layout, transpose_batch_sequence=True, softmax_type="learnable",
        attention_dropout=0.5, return_max_logit=True,
    )  # fmt: skip

    def attend(x, descriptor):
        q, k, v = (x[name].swapaxes(0, 1) for name in "qkv")
        qkv = (jnp.stack((q, k, v), 2), None) if "3" in layout else (q, jnp.stack((k, v), 2))
        owner = "_FusedDotProductAttention_0" if "3" in layout else "_UnfusedDotProductAttention_0"
        variables = {"params": {owner: {"softmax_offset": x["offset"]}}}
        return module.apply(variables, *qkv, None, descriptor, deterministic=True)

    (x, _), (descriptor, seen) = case.inputs(), case.layout()
    out, peak = run(attend, x, descriptor)
    np.testing.assert_allclose(out.swapaxes(0, 1), case.expected()["out"], atol=1e-5)
    logits = np.einsum("bqhd,bkhd->bhqk", x["q"], x["k"]) * case.scale
    np.testing.assert_allclose(peak, logits.max((0, 2, 3), where=seen, initial=-99), atol=1e-5)


def test_as_maxtext_calls_it():
    case = HALF.but(mask_type="padding_causal", sequences="mask", window=(5, 0), scale=1.0)
    module = DotProductAttention(
        head_dim=16, num_attention_heads=4, num_gqa_groups=2, attn_mask_type="padding_causal",
        attn_bias_type="no_bias", dropout_rng_name="aqt", dtype=jnp.bfloat16, scale_factor=1.0,
        qkv_layout="BSHD_BSHD_BSHD", window_size=[5, 0], context_parallel_axis="context",
        context_parallel_strategy="all_gather", context_parallel_causal_load_balanced=True,
    )  # fmt: skip

    def train(x, dout, mask):
        def attend(x):
            layer = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0))
            layer.lazy_init(*(x[name][:1] for name in "qkv"), sequence_descriptor=mask[:1, None])
            return layer(x["q"], x["k"], x["v"], sequence_descriptor=mask[:, None])

        out, pull_back = jax.vjp(attend, x)
        return {"out": out, **pull_back(dout)[0]}

    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("context",))):
        case.check(train)
    with pytest.raises(TypeError):  # on which it tries again without
        SequenceDescriptor.from_segment_ids_and_pos(ids("1"), ids("0"), is_thd=True)


X = jnp.zeros((2, 8, 4, 16))
LENGTHS = SequenceDescriptor.from_seqlens


@pytest.mark.parametrize(
    ("fields", "arguments", "error", "message"),
    [
        ({"head_dim": 8}, {}, ValueError, "head_dim is 8, but the query has 16"),
        ({"num_gqa_groups": 2}, {}, ValueError, "num_gqa_groups is 2, but the key has 4"),
        ({}, {"key": X[:, :, :3], "value": X[:, :, :3]}, ValueError, "expected a multiple"),
        ({}, {"value": X[:, :7]}, ValueError, r"\[2, 7, 4, 16\], expected"),
        ({}, {"key": X.astype("float16")}, TypeError, "expected one dtype"),
        ({}, {"query": X.astype("int32")}, TypeError, "query is int32"),
        ({}, {"value": None}, TypeError, "value is NoneType"),
        ({"dtype": jnp.bfloat16}, {}, TypeError, "dtype is bfloat16, but"),
        ({"qkv_layout": "bs3hd"}, {}, ValueError, "length, 3, heads"),
        ({"attn_mask_type": "casual"}, {}, ValueError, "attn_mask_type is 'casual'"),
        ({"window_size": (3,)}, {}, ValueError, "window_size is"),
        ({"attention_dropout": 1.5}, {"deterministic": True}, ValueError, "is 1.5"),
        ({"attn_bias_type": "pre_scale_bias"}, {}, ValueError, "needs a bias"),
        ({}, {"bias": jnp.zeros((1, 3, 8, 8))}, ValueError, r"bias has shape \[1, 3, 8, 8\]"),
        ({}, {"sequence_descriptor": np.zeros((8, 8), bool)}, ValueError, "mask has shape"),
        ({}, {"sequence_descriptor": LENGTHS(np.int32([8]))}, ValueError, r"expected \[2\]"),
        ({}, {"sequence_descriptor": LENGTHS(np.ones(2))}, TypeError, "seqlens is float64"),
        ({}, {"sequence_descriptor": SequenceDescriptor()}, ValueError, "from_"),
        ({}, {"sequence_descriptor": X, "mask": X}, ValueError, "expected one"),
        ({"score_mod": print}, {}, NotImplementedError, "score_mod"),
    ],
)
def test_errors(fields, arguments, error, message):
    module = DotProductAttention(**{"head_dim": 16, "num_attention_heads": 4} | fields)
    with pytest.raises(error, match=message):
        module.apply({}, **{"query": X, "key": X, "value": X} | arguments)


def test_the_variables_explain_and_limit_the_choice(monkeypatch, caplog):
    def trace():
        return jax.eval_shape(lambda x: HALF.attend(x, None), HALF.inputs()[0])

    _attention_backends._log_once.cache_clear()
    monkeypatch.setenv("NVTE_DEBUG", "1")
    with cpu_as(), caplog.at_level(logging.WARNING):
        trace()
        assert "uses the unfused back end" in caplog.text
        assert "cudnn: it needs an NVIDIA GPU" in caplog.text
        monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
        with pytest.raises(RuntimeError, match="unfused: NVTE_UNFUSED_ATTN is 0"):
            trace()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", SoftmaxFusionType)
def test_softmax(kind, backend):
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 3, 5, 9), np.float32)
    mask = dy[:, :1] > 0.5 if kind == SoftmaxFusionType.SCALED_MASKED else None
    seen = np.tri(5, 9) if kind == SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED else 1
    if mask is not None:
        mask[0, 0, 2] = True
        seen = ~mask
    powers = np.exp(0.7 * np.float64(x)) * seen
    want = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300)

    def train(x):
        y, pull_back = jax.vjp(lambda x: softmax(x, mask, 0.7, kind), x)
        return y, *pull_back(dy)

    with running_on(backend):
        y, dx = run(train, x)
    np.testing.assert_allclose(y, want, atol=1e-6)
    np.testing.assert_allclose(dx, 0.7 * want * (dy - (want * dy).sum(3)[..., None]), atol=1e-6)


def test_softmax_with_a_sink():
    x, sink = np.float32([[[[0, 1]], [[2, 90]]]]), np.float32([0, 90]).reshape(1, 2, 1, 1)
    y = run(lambda x: softmax(x, softmax_offset=sink), x)
    np.testing.assert_allclose(y[0, :, 0], [[1, np.e] / np.float32(2 + np.e), [0, 0.5]], atol=1e-6)
