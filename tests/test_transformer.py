"""MultiheadAttention and TransformerLayer against the same layers in plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_formulas import assert_same_function, attended, exact, rotated
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

S, B, H, G, D, WIDTH = 6, 2, 4, 2, 8, 32
LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "fuse_qkv_params": True}


def randomized(module):
    for name, parameter in module.named_parameters():
        gain = parameter.ndim == 1 and "weight" in name
        torch.nn.init.normal_(parameter, mean=float(gain), std=0.15)
    return module


def layer(device, **options):
    defaults = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd"}
    return randomized(te.TransformerLayer(WIDTH, 48, H, G, device=device, **defaults | options))


def inputs(device, length=S):
    return torch.randn(B, length, WIDTH).to(device).requires_grad_()


def table(device, length=S):
    return te.RotaryPositionEmbedding(D)(length).to(device)


class Formula:
    """A layer with LayerNorm, GELU and biases, for one sequence of [s, WIDTH], in float64."""

    def __init__(self, module, options):
        names, values = zip(*module.named_parameters(), strict=True)
        self.p, self.option = dict(zip(names, exact(*values), strict=True)), options.get

    def linear(self, x, prefix):
        return F.linear(x, self.p[f"{prefix}weight"], self.p[f"{prefix}bias"])

    def norm(self, x, prefix, eps=1e-5):
        return F.layer_norm(
            x, x.shape[-1:], self.p[f"{prefix}weight"], self.p[f"{prefix}bias"], eps
        )

    def heads(self, x, prefix, counts):
        if not self.option("fuse_qkv_params"):
            return [self.linear(x, f"{prefix}{name}_").unflatten(1, (-1, D)) for name in counts]
        groups = G if self.option("qkv_weight_interleaved", True) else 1
        packed = self.linear(x, prefix).unflatten(1, (groups, -1, D))
        return [x.flatten(1, 2) for x in packed.split([n // groups for n in counts.values()], 2)]

    def query_or_key(self, x, prefix, angles):
        def norm(x):
            if self.option("qk_norm_type") == "L2Normalization":
                return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
            return self.norm(x, prefix, 1e-6) if self.option("qk_norm_type") else x

        rope = partial(rotated, angles=angles[: len(x)], interleaved=self.option("interleaved"))
        return rope(norm(x)) if self.option("qk_norm_before_rope") else norm(rope(x))

    def attention(self, prefix, q, k, v, angles, **options):
        q = self.query_or_key(q, f"{prefix}q_norm.", angles)
        k = self.query_or_key(k, f"{prefix}k_norm.", angles)
        return self.linear(attended(q, k, v, **options), f"{prefix}proj.")

    def residual(self, x, normed):
        return normed if self.option("apply_residual_connection_post_layernorm") else x

    def __call__(self, x, memory, angles):
        post_norm = self.option("output_layernorm")
        prefix = "self_attention.qkv." if post_norm else "self_attention.layernorm_qkv."
        normed = x if post_norm else self.norm(x, f"{prefix}layer_norm_")
        qkv = self.heads(normed, prefix, {"query": H, "key": G, "value": G})
        options = {"window": self.option("window_size", (-1, 0)), "softcap": self.option("softcap")}
        h = self.residual(x, normed) + self.attention("self_attention.", *qkv, angles, **options)
        if memory is not None:
            normed = self.norm(h, "inter_attention.layernorm_query.layer_norm_")
            (q,) = self.heads(normed, "inter_attention.layernorm_query.", {"query": H})
            k, v = self.heads(memory, "inter_attention.key_value.", {"key": G, "value": G})
            h = self.residual(h, normed) + self.attention("inter_attention.", q, k, v, angles)
        source = x if self.option("parallel_attention_mlp") else h
        normed = self.norm(source, "layernorm_mlp.layer_norm_")
        inner = F.gelu(self.linear(normed, "layernorm_mlp.fc1_"), approximate="tanh")
        out = self.residual(h, normed) + self.linear(inner, "layernorm_mlp.fc2_")
        return self.norm(out, "layernorm.") if post_norm else out


OPTIONS = [
    {},
    {"fuse_qkv_params": True},
    {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "rotary_pos_interleaved": True},
    {"attn_input_format": "sbhd", "window_size": (2, 0), "softcap": 1.0},
    {"output_layernorm": True},
    {"apply_residual_connection_post_layernorm": True},
    {"apply_residual_connection_post_layernorm": True, "output_layernorm": True},
    {"parallel_attention_mlp": True},
    {"qk_norm_type": "LayerNorm"},
    {"qk_norm_type": "LayerNorm", "qk_norm_before_rope": True, "fuse_qkv_params": True},
    {"qk_norm_type": "L2Normalization"},
    {"layer_type": "decoder"},
    {"layer_type": "decoder", "fuse_qkv_params": True, "attn_input_format": "sbhd"},
    {"layer_type": "decoder", "apply_residual_connection_post_layernorm": True},
]


@pytest.mark.parametrize("rope", [True, False])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_layer(options, rope, device):
    module, decoder = layer(device, **options), "layer_type" in options
    sources = [inputs(device), inputs(device, 9)][: 1 + decoder]
    swap = (lambda t: t.transpose(0, 1)) if "attn_input_format" in options else (lambda t: t)
    angles = table(device, 9) * rope
    got = module(
        swap(sources[0]),
        encoder_output=swap(sources[1]) if decoder else None,
        rotary_pos_emb=angles if rope else None,
    )
    formula = Formula(module, {**options, "interleaved": "rotary_pos_interleaved" in options})
    wide, angles = exact(*sources), angles[:, 0, 0].cpu()
    rows = [formula(wide[0][i], wide[1][i] if decoder else None, angles) for i in range(B)]
    leaves = [*sources, *module.parameters()]
    assert_same_function(swap(got), leaves, torch.stack(rows), [*wide, *formula.p.values()])


def test_packed_projection_with_a_table_for_each_side(any_backend):
    module = te.MultiheadAttention(
        WIDTH, H, None, 0.0, num_gqa_groups=G, fuse_qkv_params=True, device=any_backend
    )
    formula, x = Formula(randomized(module), {"fuse_qkv_params": True}), inputs(any_backend)
    tables = torch.randn(S, 1, 1, D), torch.randn(S, 1, 1, 4)
    got = module(x[0, :, None], rotary_pos_emb=tuple(each.to(x.device) for each in tables))
    (wide,) = exact(x)
    q, k, v = formula.heads(wide[0], "qkv.", {"query": H, "key": G, "value": G})
    q, k = rotated(q, tables[0][:, 0, 0]), rotated(k, tables[1][:, 0, 0])
    want = formula.linear(attended(q, k, v, window=(-1, 0)), "proj.")
    assert_same_function(got[:, 0], [x], want, [wide])


def test_attention_returns_bias_and_norm_output(device):
    build = partial(te.MultiheadAttention, WIDTH, H, None, 0.0, input_layernorm=True, device=device)
    whole, split = randomized(build()), build(return_bias=True, return_layernorm_output=True)
    split.load_state_dict(whole.state_dict())
    x, qkv = inputs(device), whole.layernorm_qkv
    out, bias, normed = split(x)
    torch.testing.assert_close(out + bias, whole(x))
    expected = F.layer_norm(x, (WIDTH,), qkv.layer_norm_weight, qkv.layer_norm_bias)
    torch.testing.assert_close(normed, expected)


def test_packed_sequences_with_gaps_equal_a_batch(device):
    batched = layer(device, **LLAMA)
    packed = layer(device, **LLAMA, attn_input_format="thd", self_attn_mask_type="padding_causal")
    packed.load_state_dict(batched.state_dict())
    x, angles = inputs(device), table(device)
    offsets, starts = torch.tensor([[0, 6, 12], [0, 9, 18]], dtype=torch.int32, device=device)
    tokens = F.pad(x, (0, 0, 0, 3), value=1.0).flatten(0, 1)
    got = packed(tokens, cu_seqlens_q=offsets, cu_seqlens_q_padded=starts, rotary_pos_emb=angles)
    want = batched(x, rotary_pos_emb=angles)
    got = got.view(B, 9, WIDTH)[:, :S]
    assert_same_function(got, [x, *packed.parameters()], want, [x, *batched.parameters()])


def test_hooks_on_every_child_run_and_change_nothing(device):
    module, x, called = layer(device), inputs(device), []
    want = module(x)
    for name, child in module.named_modules():
        child.register_forward_hook(lambda *_, name=name: called.append(name))
    assert_same_function(module(x), [x], want, [x])
    assert sorted(called) == sorted(name for name, _ in module.named_modules())


@pytest.mark.parametrize("option", ["hidden_dropout", "drop_path_rate"])
def test_dropping_everything_leaves_the_input_in_training_only(option, device):
    module, plain, x = layer(device, **{option: 1.0}), layer(device), inputs(device)
    plain.load_state_dict(module.state_dict())
    assert torch.equal(module(x), x)
    assert torch.equal(module.eval()(x), plain(x))


def test_drop_path_drops_whole_sequences(device):
    x = torch.randn(S, 64, WIDTH, device=device)
    same = (layer(device, drop_path_rate=0.5, attn_input_format="sbhd")(x) == x).all(-1)
    assert torch.equal(same.all(0), same.any(0))
    assert 4 < same[0].sum() < 32


@pytest.mark.parametrize("options", [LLAMA, {"hidden_dropout": 1e-9}], ids=["fused", "unfused"])
def test_follows_torch_autocast(options, device):
    module, x = layer(device, **options), inputs(device)
    with torch.autocast(device, torch.bfloat16):
        got = module(x, rotary_pos_emb=table(device))
    assert got.dtype == torch.bfloat16
    assert_same_function(got, [x], module(x, rotary_pos_emb=table(device)), [x])


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "core"])
def test_recomputation_under_delayed_scaling(how, device):
    plain = layer(device, **LLAMA)
    recomputed, angles = copy.deepcopy(plain), table(device)
    call = partial(recomputed, rotary_pos_emb=angles, checkpoint_core_attention=how == "core")
    if how != "core":
        call = partial(checkpoint, call, use_reentrant=how == "reentrant")
    for _ in range(2):
        x = inputs(device)
        for run in call, partial(plain, rotary_pos_emb=angles):
            with te.autocast(recipe=recipe.DelayedScaling()):
                out = run(x)
            out.square().sum().backward()
    for got, want in zip(recomputed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad)


@pytest.mark.parametrize("options", [LLAMA, OPTIONS[-1]], ids=["llama", "decoder"])
def test_compiles_for_two_lengths(options, device):
    torch.compiler.reset()
    module = layer(device, **options)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    memory = None if options is LLAMA else inputs(device, 9)
    call = {"rotary_pos_emb": table(device, 9), "encoder_output": memory}
    for length in (S, 7) if options is LLAMA else (S,):
        leaves = [inputs(device, length), *module.parameters()]
        assert_same_function(compiled(leaves[0], **call), leaves, module(leaves[0], **call), leaves)


def test_compiles_in_fp8(device):
    torch.compiler.reset()
    module, x, angles = layer(device, **LLAMA), inputs(device), table(device)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with te.autocast(recipe=recipe.Float8CurrentScaling()):
        got, want = compiled(x, rotary_pos_emb=angles), module(x, rotary_pos_emb=angles)
    assert_same_function(got, [x], want, [x])


@pytest.mark.parametrize("options", [LLAMA, {"softmax_type": "learnable"}], ids=["sdpa", "unfused"])
def test_meta_device(options):
    module, x = layer("meta", **options), inputs("meta")
    assert all(parameter.is_meta for parameter in module.parameters())
    module(x, rotary_pos_emb=table("meta")).sum().backward()
    assert x.grad.shape == x.shape


def test_no_tokens(device):
    module, x = layer(device, **LLAMA), inputs(device, 0)
    module(x, rotary_pos_emb=table(device)).sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_tensor_parallel_sizes():
    module = layer("cpu", **LLAMA, tp_size=2, set_parallel_mode=True)
    assert module.self_attention.layernorm_qkv.weight.shape == ((H + 2 * G) * D // 2, WIDTH)
    assert module.self_attention.proj.weight.shape == (WIDTH, H * D // 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden_states": torch.zeros(B, S, 31)}, ValueError, "hidden_states has shape"),
        ({"hidden_states": torch.zeros(B, S, WIDTH).long()}, TypeError, "hidden_states"),
        ({"attention_mask": torch.zeros(B, 1, 1, 5).bool()}, ValueError, "attention_mask"),
        ({"enc_dec_attn_mask": torch.zeros(B, 1, 1, S).bool()}, ValueError, "mask has shape"),
        ({"self_attn_mask_type": "padding"}, ValueError, "needs attention_mask"),
        ({"encoder_output": None}, ValueError, "needs encoder_output"),
        ({"encoder_output": torch.zeros(3, 9, WIDTH)}, ValueError, "encoder_output has 3"),
        ({"encoder_output": torch.zeros(B, 9, WIDTH).half()}, TypeError, "encoder_output"),
        ({"rotary_pos_emb": torch.zeros(S, 1, 1, D)}, ValueError, "rotary_pos_emb has 6 pos"),
        ({"rotary_pos_emb": torch.zeros(9, 1, 1, 16)}, ValueError, "rotary_pos_emb has width"),
        ({"core_attention_bias_type": "post_scale_bias"}, ValueError, "core_attention_bias"),
        ({"inference_params": object()}, TypeError, "inference_params"),
    ],
)
def test_errors_come_before_any_projection(change, error, message):
    module, ran = layer("cpu", layer_type="decoder"), []
    module.self_attention.layernorm_qkv.register_forward_pre_hook(lambda *_: ran.append(True))
    arguments = {"hidden_states": inputs("cpu"), "encoder_output": inputs("cpu", 9), **change}
    with pytest.raises(error, match=message):
        module(**arguments)
    assert not ran


def test_encoder_refuses_encoder_output():
    with pytest.raises(ValueError, match="layer_type='decoder'"):
        layer("cpu")(inputs("cpu"), encoder_output=inputs("cpu"))


@pytest.mark.parametrize(
    "options",
    [
        {"layer_type": "both"},
        {"attn_input_format": "bhsd"},
        {"self_attn_mask_type": "casual"},
        {"hidden_dropout": -0.1},
        {"qk_norm_type": "BatchNorm"},
        {"fuse_wgrad_accumulation": True},
        {"tp_size": 2},
        {"parallel_attention_mlp": True, "output_layernorm": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_constructor_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        layer("cpu", **options)
