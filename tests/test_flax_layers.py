"""The fields of the Flax layers that the parity cases leave out, and their errors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax_fixtures import (  # noqa: F401
    BLOCK,
    LLAMA,
    assert_close,
    exact_and_quick,
    loss_of,
    variables_of,
)
from jax.ad_checkpoint import print_saved_residuals
from jax_fixtures import BACKENDS, RECIPES, running_on
from parity.flax_kinds import leaves, normal

import transformer_engine.jax as te
from transformer_engine.jax.flax import (
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayer,
    TransformerLayerType,
)

X, MEMORY = normal("x", (2, 6, 32)), normal("memory", (2, 5, 32))
DECODER = {"layer_type": TransformerLayerType.DECODER}
KEY = jax.random.key(0)


def run(module, variables, *args, **kwargs):
    return jax.jit(functools.partial(module.apply, **kwargs))(variables, *args)


def shapes(module, *args, **kwargs):
    return jax.eval_shape(lambda: module.init_with_output(KEY, *args, **kwargs))


def test_dense_over_any_axes_with_low_rank_adaptation():
    lora = {"low_rank_adaptation_dim": 4, "low_rank_adaptation_alpha": 2.0}
    module = DenseGeneral((3, 5), axis=(2, 0), enable_low_rank_adaptation=True, **lora)
    p = (variables := variables_of(module, X))["params"]
    kernel = p["kernel"] + np.einsum("hbnr,nrf->hbnf", p["lora_a_kernel"], p["lora_b_kernel"]) / 2
    assert_close(run(module, variables, X), np.einsum("bsh,hbnf->snf", X, kernel) + p["bias"])


def test_low_rank_adaptation_equals_merged_kernels():
    adapted = TransformerLayer(**LLAMA, low_rank_adaptation_scope="all", low_rank_adaptation_dim=2)
    variables = variables_of(adapted, X)
    merged = jax.tree.map(np.copy, variables)
    for group in *merged["params"]["attention"].values(), merged["params"]["mlp"]:
        for prefix in ("",) if "kernel" in group else ("wi_", "wo_"):
            pair = (group.pop(f"{prefix}lora_{side}_kernel") for side in "ab")
            group[f"{prefix}kernel"] += np.einsum("h...r,...rf->h...f", *pair)
    assert_close(run(adapted, variables, X), run(TransformerLayer(**LLAMA), merged, X))


@pytest.mark.parametrize(
    ("scope", "adapted"), [("qkv_proj", {"qkv"}), ("exclude_output_proj", {"qkv", "mlp"})]
)
def test_low_rank_scopes(scope, adapted):
    _, variables = shapes(TransformerLayer(**BLOCK, low_rank_adaptation_scope=scope), X)
    assert {path.split("/")[-2] for path in leaves(variables) if "lora" in path} == adapted


@pytest.mark.parametrize(
    ("activations", "params", "formula"),
    [
        (("linear", "ReLU"), None, lambda a, b: nn.relu(a) * b),
        (("quick_gelu", jnp.sin), None, lambda a, b: a * nn.sigmoid(1.702 * a) * jnp.sin(b)),
        (("tanh", "linear"), None, lambda a, b: jnp.tanh(a) * b),
        (
            ("clamped_silu", "clamped_linear"),
            {"limit": 0.5, "alpha": 1.0, "glu_linear_offset": 2.0},
            lambda a, b: nn.silu(a.clip(max=0.5)) * (b.clip(-0.5, 0.5) + 2),
        ),
    ],
)
def test_activations(activations, params, formula):
    module = LayerNormMLP(8, False, activations=activations, activation_params=params)
    p = (variables := variables_of(module, X))["params"]
    want = jax.jit(formula)(*np.einsum("bsh,hnf->nbsf", X, p["wi_kernel"]))
    assert_close(run(module, variables, X)[0], np.asarray(want) @ p["wo_kernel"])


@pytest.mark.parametrize(
    "field", ["hidden_dropout", "attention_dropout", "intermediate_dropout", "drop_path"]
)
def test_dropout_draws_from_the_named_stream_unless_deterministic(field):
    plain = TransformerLayer(**BLOCK)
    module, variables = (
        plain.clone(**{field: 0.5}, dropout_rng_name="noise"),
        variables_of(plain, X),
    )
    apply = jax.jit(lambda key: module.apply(variables, X, rngs={"noise": key}))
    assert not np.allclose(apply(KEY), apply(jax.random.key(1)), atol=1e-2)
    traces = (
        jax.make_jaxpr(functools.partial(each.apply, deterministic=True))(variables, X)
        for each in (module, plain)
    )
    assert len({len(trace.eqns) for trace in traces}) == 1


@pytest.mark.parametrize(
    "options", [{"drop_path": 0.5}, {"hidden_dropout": 0.5, "hidden_dropout_dims": (0, -1)}]
)
def test_whole_examples_are_dropped(options):
    module = TransformerLayer(**BLOCK | options, transpose_batch_sequence=True)
    x = normal("x", (3, 32, 32))
    unchanged = np.asarray(run(module, variables_of(module, x), x, rngs={"dropout": KEY})) == x
    assert (unchanged.all((0, 2)) == unchanged.any((0, 2))).all() and 0 < unchanged.mean() < 1


def test_residuals_from_the_norms_and_a_norm_at_the_end():
    options = {"apply_residual_connection_post_layernorm": True, "output_layernorm": True}
    module = TransformerLayer(**BLOCK, **options)
    p = (variables := variables_of(module, X))["params"]
    p["attention"]["out"]["kernel"] *= 0  # which leaves only the residual stream
    p["mlp"]["wo_kernel"] *= 0
    want = X
    for norm in p["mlp"], p["output_layernorm"]:
        centred = want - want.mean(-1, keepdims=True)
        want = centred / want.std(-1, keepdims=True) * norm["scale"] + norm["ln_bias"]
    assert "scale" not in p["attention"]["qkv"]
    assert_close(run(module, variables, X), want)


def test_sequence_first_equals_batch_first():
    module = TransformerLayer(**LLAMA | DECODER | {"enable_relative_embedding": True})
    variables = variables_of(module, X, MEMORY)
    inputs = X.swapaxes(0, 1), MEMORY.swapaxes(0, 1)
    y = run(module.clone(transpose_batch_sequence=True), variables, *inputs)
    assert_close(y.swapaxes(0, 1), run(module, variables, X, MEMORY))


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        (BLOCK | {"enable_rotary_pos_emb": True, "transpose_batch_sequence": True}, None),
        (LLAMA | DECODER | {"enable_relative_embedding": True, "window_size": (2, 0)}, MEMORY),
    ],
)
def test_decoding_equals_one_pass(options, memory):
    module, axis = TransformerLayer(**options), 0 if options.get("transpose_batch_sequence") else 1
    x, padding = X.swapaxes(1, axis), np.zeros((2, 1, 6, 6), bool)
    padding[1, 0, 1:, 0] = True
    variables = variables_of(module, x, memory, decode=True)
    want = run(module, {"params": variables["params"]}, x, memory, padding)
    decode = jax.jit(functools.partial(module.apply, decode=True, mutable="cache"))
    pieces = []
    for piece in np.split(x, [2, 4], axis):
        y, cache = decode(variables, piece, memory, padding)
        pieces.append(y)
        variables |= cache
    assert_close(np.concatenate(pieces, axis), want)
    assert np.isnan(decode(variables, piece, memory, padding)[0]).all()  # the cache is full


def test_a_shared_relative_embedding_is_stored_once():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            shared = RelativePositionBiases(8, 20, 4, name="shared")
            options = BLOCK | {"enable_relative_embedding": True, "relative_embedding": shared}
            return TransformerLayer(**options)(TransformerLayer(**options)(x))

    paths = leaves(shapes(Stack(), X)[1])
    assert [path for path in paths if "embedding" in path] == ["params/shared/rel_embedding"]


def test_the_initial_query_kernel_is_scaled():
    module = MultiHeadAttention(16, 2, kernel_init=nn.initializers.ones)
    kernel = nn.unbox(jax.jit(module.init)(KEY, X, None))["params"]["qkv"]["kernel"]
    np.testing.assert_array_equal(kernel[0, :, 0], [0.25, 1, 1])


def test_old_field_names_count():
    with pytest.warns(DeprecationWarning, match="is deprecated"):
        module = MultiHeadAttention(8, 4, num_heads=2, fuse_qkv=False)
    assert leaves(shapes(module, X, X)[1])["params/key/kernel"].shape == (32, 16)


def test_checkpoint_policies_find_the_named_values(capsys):
    module = LayerNormMLP(40, ffn1_ckpt_name="wide", quantization_checkpoint_name="operands")
    with te.autocast(True, RECIPES["current"]):
        variables = variables_of(module, X)
        for name, saved in ("wide", "f32[2,6,1,40]"), ("operands", "u8[40,32]"), ("other", None):
            policy = jax.checkpoint_policies.save_only_these_names(name)
            function = jax.checkpoint(lambda v: loss_of(module.apply(v, X)), policy=policy)
            print_saved_residuals(function, variables)
            kept = re.findall(r"(\S+) (?:named|output of)", capsys.readouterr().out)
            assert saved in kept if saved else not kept


def test_no_tokens_give_zero_gradients():
    module, x = TransformerLayer(**LLAMA | {"enable_relative_embedding": True}), X[:, :0]
    with te.autocast(True):
        grads = jax.jit(jax.grad(lambda v: module.apply(v, x).sum()))(variables_of(module, X))
    assert not any(np.any(grad) for grad in jax.tree.leaves(grads["params"]))


@pytest.mark.parametrize(("kind", "fp8"), [(DenseGeneral, False), (LayerNormDenseGeneral, True)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_input_of_no_width_gives_the_bias(kind, fp8, backend):
    module, x = kind(4, use_bias=True, bias_init=nn.initializers.ones), X[..., :0]

    def total(variables):
        return jax.tree.leaves(module.apply(variables, x))[0].sum()

    with running_on(backend), te.autocast(fp8):
        value, grads = jax.jit(lambda: jax.value_and_grad(total)(nn.unbox(module.init(KEY, x))))()
    assert value == 2 * 6 * 4 and grads["params"]["kernel"].shape == (0, 4)
    assert grads["params"]["bias"].tolist() == [2 * 6] * 4


def test_a_negative_length_of_a_sequence_is_refused():
    with pytest.raises(ValueError, match="seqlens holds -3"):
        te.attention.SequenceDescriptor.from_seqlens(np.array([4, -3]))


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        (LayerNorm(layernorm_type="batch"), (X,), "layernorm_type is 'batch'"),
        (LayerNorm(), (X.astype(int),), "x has dtype int"),
        (DenseGeneral(0), (X,), "features is 0"),
        (DenseGeneral(4, axis=3), (X,), "axis is 3"),
        (DenseGeneral(4, axis=None), (X,), "axis is None"),
        (TransformerLayer(32, hidden_dropout_dims=1), (X,), "hidden_dropout_dims is 1"),
        (te.flax.DotProductAttention(32, 6, 0), (X[None],) * 3, "num_gqa_groups is 0"),
        (DenseGeneral(4, axis=(2, -1)), (X,), "expected distinct axes"),
        (DenseGeneral(4, kernel_axes=("embed",)), (X,), "kernel_axes is .* 2 logical"),
        (DenseGeneral(4, input_axes=("batch",)), (X,), "input_axes is .* 3 logical"),
        (LayerNormDenseGeneral(4, axis=1), (X,), "axis is 1, expected -1"),
        (LayerNormMLP(activations="gelu"), (X,), "expected a tuple"),
        (LayerNormMLP(activations=("gleu",)), (X,), "activations has 'gleu'"),
        (LayerNormMLP(activation_params={"limit": 1}), (X,), "takes none"),
        (LayerNormMLP(intermediate_dropout_rate=2), (X,), "intermediate_dropout_rate is 2"),
        (MultiHeadAttention(8, 4, 3), (X, X), "multiple of num_gqa_groups"),
        (MultiHeadAttention(8, 4), (X[0], None), "inputs_q has shape"),
        (MultiHeadAttention(8, 4), (X, MEMORY[:1]), "batch size of inputs_q"),
        (MultiHeadAttention(7, 4, enable_rotary_pos_emb=True), (X, X), "head_dim is 7"),
        (MultiHeadAttention(8, 4, low_rank_adaptation_scope="q"), (X, X), "scope is 'q'"),
        (RelativePositionBiases(2, 8, 4), (6, 6), "num_buckets is 2"),
        (RelativePositionBiases(8, 8, 4), (-1, 6), "q_seqlen is -1"),
        (RelativePositionBiases(8, 8, 4), (6, -2), "k_seqlen is -2"),
        (TransformerLayer(32), (X, None, None, None, True, False, -1), "max_decode_length is -1"),
        (
            TransformerLayer(**BLOCK, relative_embedding=RelativePositionBiases(8, 8, 4)),
            (X,),
            "relative_embedding is given",
        ),
        (MultiHeadAttention(8, 4), (X[..., :0], None), "width of inputs_q is 0"),
        (te.flax.module.Softmax(np.nan), (X[None],), "scale_factor is nan"),
        (te.flax.DotProductAttention(32, 6, scale_factor=np.nan), (X[None],) * 3, "is nan"),
        (LayerNorm(np.inf), (X,), "epsilon is inf"),
        (LayerNormDenseGeneral(4, depth_scaling=np.nan), (X,), "depth_scaling is nan"),
        (
            DenseGeneral(4, enable_low_rank_adaptation=True, low_rank_adaptation_alpha=np.nan),
            (X,),
            "low_rank_adaptation_alpha is nan",
        ),
        (
            LayerNormMLP(
                activations=("clamped_silu", "clamped_linear"), activation_params={"limit": np.nan}
            ),
            (X,),
            "'limit'. is nan",
        ),
        (
            MultiHeadAttention(
                8, 4, enable_rotary_pos_emb=True, rotary_pos_emb_windows=(1, np.nan)
            ),
            (X, None),
            "rotary_pos_emb_windows is",
        ),
        (TransformerLayer(30, 8, 4), (X,), "hidden_size is 30"),
        (TransformerLayer(32, layer_type="encoder"), (X,), "layer_type is 'encoder'"),
        (TransformerLayer(32, hidden_dropout_dims=(3,)), (X,), "hidden_dropout_dims is"),
        (TransformerLayer(32, **DECODER), (X,), "encoded is None"),
        (TransformerLayer(32), (X, MEMORY), "An encoder takes no encoded"),
        (TransformerLayer(32), (X, None, None, None, True, True, 9), "max_decode_length is 9"),
    ],
)
def test_bad_arguments_are_named(module, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shapes(module, *args)


@pytest.mark.parametrize("name", ["attention_mask", "encoder_decoder_mask"])
def test_decoding_refuses_a_mask_that_lacks_later_positions(name):
    module = TransformerLayer(32, 8, 4, **DECODER)
    variables = jax.eval_shape(lambda: module.init(KEY, X, X, deterministic=True, decode=True))
    options = {name: np.zeros((2, 1, 3, 6), bool), "deterministic": True, "decode": True}
    step = functools.partial(module.apply, mutable="cache", **options)
    with pytest.raises(ValueError, match="the cache's 6 positions"):
        jax.eval_shape(step, variables, X[:, :1], X)


@pytest.mark.parametrize("dims", [(1, 0), (((1,), (0,)), ((), ())), ((1,),), ((1.0,), (0,))])
def test_malformed_contracting_dims_are_named(dims):
    with pytest.raises(ValueError, match="contracting_dims"):
        te.dense.dense(X[0], X[0].T, contracting_dims=dims)


def test_self_attention_whose_input_a_transformation_has_copied():
    module = MultiHeadAttention(8, 4)
    variables = shapes(module, X, X)[1]
    assert jax.eval_shape(module.apply, variables, X, None)[0].shape == X.shape
    with pytest.raises(ValueError, match="pass inputs_kv=None"):
        jax.eval_shape(module.apply, variables, X, X)
    with pytest.raises(ValueError, match="the cache cannot be written"):
        jax.eval_shape(functools.partial(module.apply, decode=True), variables, X, None)
