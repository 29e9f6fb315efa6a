"""A layer that runs as one chain gives the bits that its modules give when each is called."""

import contextlib
import copy
import functools
import os
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from training import MODES, RECIPES, assert_same_run, batch, called_apart, train, under
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
from transformer_engine.common import _attention_backends, recipe
from transformer_engine.common._environment import environment
from transformer_engine.pytorch._core import function

LLAMA = {"bias": False, "normalization": "RMSNorm", "activation": "swiglu", "num_gqa_groups": 1}
KINDS = {
    "gpt": {},
    "llama": {**LLAMA, "fuse_qkv_params": True},
    "batch first": {**LLAMA, "attn_input_format": "bshd", "rotary_pos_interleaved": True},
    "interleaved": {"fuse_qkv_params": True, "self_attn_mask_type": "no_mask", "kv_channels": 24},
    "lean": {"fuse_qkv_params": True, "save_memory": True, "zero_centered_gamma": True},
}


def new_layer(device, dtype=torch.bfloat16, **options):
    torch.manual_seed(1)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, **options}
    layer = te.TransformerLayer(32, 128, 2, device=device, params_dtype=dtype, **options)
    for p in layer.parameters():
        p.data += torch.randn_like(p) * 0.1
    return layer


def table(device, length=12, width=16):
    return te.RotaryPositionEmbedding(width)(length).to(device)


def is_one_chain(y, x):
    return y.grad_fn.next_functions[0][0] is torch.autograd.graph.get_gradient_edge(x).node


def both_ways(build, call, joined=True, **schedule):
    """Four steps, of which the last two replay tapes."""
    runs = []
    for apart in (False, True):
        model = called_apart(build()) if apart else build()

        def forward(x, model=model, apart=apart):
            y = call(model, x)
            assert joined is None or is_one_chain(y, x) == (joined and not apart)
            return y

        runs.append(train(model, forward, range(4), **schedule))
    assert_same_run(*runs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer(device, kind, rotated, mode):
    options = {"rotary_pos_emb": table(device)} if rotated else {}
    call = under(mode)(lambda layer, x: layer(x, **options))
    both_ways(lambda: new_layer(device, **KINDS[kind]), call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_dtype_through_the_kernels(any_backend, dtype):
    angles = table(any_backend, width=8).to(dtype)
    call = under("delayed")(lambda layer, x: layer(x, rotary_pos_emb=angles))
    both_ways(lambda: new_layer(any_backend, dtype), call)


@pytest.mark.parametrize("rotated", [False, True])
def test_our_own_attention_kernels(rotated):
    options = {"window_size": (3, 0), "softcap": 5.0, "num_gqa_groups": 1}
    angles = table(DEVICE) if rotated else None
    with only_triton():
        both_ways(
            lambda: new_layer(DEVICE, torch.float16, **options),
            lambda layer, x: layer(x, rotary_pos_emb=angles),
        )


@pytest.mark.parametrize("return_bias", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_attention_alone(device, normed, return_bias):
    def build():
        torch.manual_seed(1)
        options = {"input_layernorm": normed, "return_bias": return_bias, "device": device}
        return te.MultiheadAttention(32, 2, attention_dropout=0.0, **options).bfloat16()

    @under("delayed")
    def call(attention, x):
        result = attention(x, rotary_pos_emb=table(device))
        y = result[0] if return_bias else result
        assert is_one_chain(y, x) != bool(attention.core_attention._forward_hooks)
        return y + result[1] if return_bias else y

    both_ways(build, call, None)


@pytest.mark.parametrize("rotated", [False, True])
def test_under_the_autocast_of_pytorch(device, rotated):
    @under("current")
    @torch.autocast(device, torch.bfloat16)
    def call(layer, x):
        return layer(x, rotary_pos_emb=table(device) if rotated else None)

    both_ways(lambda: new_layer(device, torch.float32), call, None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["delayed", "block"])
def test_under_a_checkpoint(device, mode, reentrant):
    call = under(mode)(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    both_ways(lambda: new_layer(device), call, None)


def test_under_a_checkpoint_that_keeps_attention(device):
    def policy(context, op, *_, **__):
        return "attention" in op.name() or op is torch.ops.aten._to_copy.default

    def call(layer, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        options = {"use_reentrant": False, "context_fn": contexts}
        return checkpoint(layer, x, rotary_pos_emb=table(device).half(), **options)

    both_ways(lambda: new_layer(device), call)


@pytest.mark.parametrize("other", [recipe.DelayedScaling(fp8_dpa=True), recipe.NVFP4BlockScaling()])
def test_recomputations_of_calls_that_were_joined_and_calls_that_were_not(device, other):
    def call(layer, x):
        for each in (RECIPES["current"], other, RECIPES["current"]):
            with te.autocast(recipe=each):
                x = checkpoint(layer, x, use_reentrant=False)
        return x

    both_ways(lambda: new_layer(device), call, None)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("mode", ["plain", "delayed", "block"])
def test_microbatches_with_cached_weights(device, mode, recomputed):
    runs = []
    for prepare in (lambda layer: layer, called_apart):
        layer, trace = prepare(new_layer(device)), []
        call = functools.partial(checkpoint, layer, use_reentrant=False) if recomputed else layer
        for step in range(8):
            x = batch(step, device, torch.bfloat16)
            with under(mode):
                if step == 0:  # which leaves one part with weights, and the others with none
                    trace += layer.layernorm_mlp(x, is_first_microbatch=True)
                    layer.layernorm_mlp.fc1_weight.data *= 2
                y = call(x, is_first_microbatch=step in (2, 5))
            trace += [y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]
            for p in layer.parameters():  # which a cached weight does not follow
                p.data *= 0.9
        runs.append(trace)
    assert_same_run(*runs)


def test_a_backward_pass_for_the_mlp_leaves_the_other_main_grads(device):
    layer = new_layer(device, fuse_qkv_params=True, fuse_wgrad_accumulation=True)
    for p in layer.parameters():
        p.main_grad = torch.zeros_like(p)
    y = layer(batch(0, device, torch.bfloat16))
    y.backward(y.detach(), inputs=list(layer.layernorm_mlp.parameters()))
    assert layer.layernorm_mlp.fc1_weight.main_grad.any()
    assert not any(p.main_grad.any() for p in layer.self_attention.parameters())


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_with_hooks_in_one_pass_alone(device, watched):
    layer, x = new_layer(device), batch(0, device, torch.bfloat16)
    want = torch.autograd.grad(layer(x).sum(), x)

    def hooks(when):
        register = torch.nn.modules.module.register_module_forward_hook
        return register(lambda *_: None) if when == watched else contextlib.nullcontext()

    with hooks("forward"):
        y = checkpoint(layer, x, use_reentrant=False)
    with hooks("backward"):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x), want, rtol=0.02, atol=0.05)


def test_a_checkpoint_whose_backward_pass_runs_inside_compiled_code(device):
    layer, x = new_layer(device, torch.float32), batch(0, device)
    want = torch.autograd.grad(layer(x).sum(), x)

    def step():
        te.checkpoint(layer, x, use_reentrant=False).sum().backward()

    torch.compiler.reset()
    torch.compile(step, backend="eager")()
    assert_same_run([x.grad], want)


def test_a_layer_whose_own_frame_dynamo_skips(device):
    layer, x, graphs = new_layer(device), batch(0, device, torch.bfloat16), []
    forward = torch.compiler.disable(layer.forward, recursive=False)
    torch.compiler.reset()
    y = torch.compile(lambda: forward(x), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert is_one_chain(y, x) and torch.equal(y, layer(x)) and not graphs


@pytest.mark.parametrize("part", ["", "layernorm_mlp"])
def test_a_gradient_penalty_raises(device, part):
    layer, x = new_layer(device, torch.float32), batch(0, device)
    y = layer.get_submodule(part)(x)[0]
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        (y.sum() + grad.square().sum()).backward()


@pytest.mark.parametrize("rotated", [False, True])
def test_both_passes_are_replayed(device, rotated, monkeypatch):
    layer, angles = new_layer(device), table(device) if rotated else None
    for step in range(4):
        if step == 3:
            monkeypatch.setattr(function, "_forward_pass", None)
            monkeypatch.setattr(function, "_backward_pass", None)
        x = batch(step, device, torch.bfloat16)
        layer(x, rotary_pos_emb=angles).sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("trained", ["layernorm_mlp", "proj", "layernorm_qkv.layer_norm"])
def test_a_layer_that_is_mostly_frozen(device, trained):
    runs = []
    for prepare in (lambda layer: layer, called_apart):
        layer, trace = prepare(new_layer(device)), []
        leaves = [p for name, p in layer.named_parameters() if trained in name]
        for p in layer.parameters():
            p.requires_grad_(any(p is leaf for leaf in leaves))
        for step in range(3):
            with under("delayed"):
                y = layer(batch(step, device, torch.bfloat16).detach())
            trace += [y, *torch.autograd.grad(y, leaves, y.detach())]
        runs.append(trace)
    assert_same_run(*runs)


CHANGES = {
    "self_attn_mask_type": "no_mask",
    "softcap": 1.0,
    "hidden_dropout": 0.5,
    "self_attention.window_size": (1, 0),
    "self_attention.rotary_pos_interleaved": True,
    "self_attention.layernorm_qkv.eps": 1.0,
    "self_attention.core_attention.window_size": (1, 0),
    "self_attention.core_attention.softmax_scale": 2.0,
    "self_attention.core_attention.softmax_type": "off-by-one",
    "self_attention.core_attention.attention_dropout": 0.5,
    "self_attention.core_attention.softmax_offset": torch.ones(2),
    "layernorm_mlp.activation": "relu",
}


@pytest.mark.parametrize("path", CHANGES)
def test_an_attribute_that_changes_after_a_call(device, path):
    layer, x, angles = new_layer(device), batch(0, device, torch.bfloat16), table(device)
    before = [layer(x, rotary_pos_emb=angles) for _ in range(3)][-1]
    owner, _, name = path.rpartition(".")
    value = CHANGES[path]
    setattr(layer.get_submodule(owner), name, value.to(device) if torch.is_tensor(value) else value)
    results = []
    for each in (layer, called_apart(copy.deepcopy(layer))):
        torch.manual_seed(2)
        results.append(each(x, rotary_pos_emb=angles))
    assert torch.equal(*results) and not torch.equal(results[0], before)


def test_a_window_that_changes_in_place(device):
    layer, x, window = new_layer(device), batch(0, device, torch.bfloat16), [-1, 0]
    layer.self_attention.core_attention.window_size = window
    layer(x)
    window[0] = 1
    assert torch.equal(layer(x), layer(x, window_size=(1, 0)))


@pytest.mark.parametrize(
    "setting",
    [
        lambda: environment(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="0"),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
)
def test_the_choice_of_back_end_follows_settings_that_change(setting):
    layer, x = new_layer("cpu"), batch(0, "cpu", torch.bfloat16)
    for changed in (False, True, False):
        with setting() if changed else contextlib.nullcontext():
            y = layer(x)
        assert is_one_chain(y, x) != changed


def test_a_choice_is_remembered_by_every_variable_that_it_reads(device):
    layer, x, read = new_layer(device), batch(0, device, torch.bfloat16), set()
    copy.deepcopy(layer)(x)  # what is read once
    lookup = type(os.environ).__getitem__
    with (
        environment(NVTE_DEBUG="1", NVTE_UNFUSED_ATTN="0"),
        mock.patch.object(
            type(os.environ), "__getitem__", lambda e, n: read.add(n) or lookup(e, n)
        ),
    ):
        layer(x)
    assert "NVTE_DEBUG" in read and {*map(os.fsencode, read)} <= {*_attention_backends._ALL_KEYS}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_pos_emb": torch.zeros(9, 1, 1, 16)}, "9 positions"),
        ({"rotary_pos_emb": torch.zeros(12, 1, 1, 16, dtype=torch.int32)}, "dtype"),
        ({"rotary_pos_emb": torch.zeros(12, 1, 1, 16, requires_grad=True)}, "detach it"),
        ({"self_attn_mask_type": "padding"}, "needs attention_mask"),
        ({"core_attention_bias_type": "post_scale_bias"}, "needs core_attention_bias"),
        ({"window_size": (-2, 0)}, "window_size"),
    ],
)
def test_a_bad_call_after_good_ones_raises_and_changes_no_scale(options, message):
    layer, x, good = new_layer("cpu"), batch(0, "cpu", torch.bfloat16), table("cpu")
    with under("delayed"):
        layer(x, rotary_pos_emb=good), layer(x, rotary_pos_emb=good)
    before = copy.deepcopy(layer.state_dict())
    with under("delayed"), pytest.raises(Exception, match=message):
        layer(x, **{"rotary_pos_emb": good, **options})
    assert_same_run(*(list(each.values()) for each in (layer.state_dict(), before)))


@pytest.mark.parametrize(
    "part",
    [f"self_attention{part}" for part in ("", ".layernorm_qkv", ".core_attention", ".proj")]
    + ["layernorm_mlp"],
)
def test_a_part_with_a_hook_or_another_forward_is_called(part):
    layer, x, calls = new_layer("cpu"), batch(0, "cpu", torch.bfloat16), []
    module, want = layer.get_submodule(part), layer(x)
    if part == "layernorm_mlp":  # whose product is then rounded before the residual is added
        with module.register_forward_hook(lambda *_: None):
            want = layer(x)
    with module.register_forward_pre_hook(lambda *_: calls.append("hook")):
        assert torch.equal(layer(x), want)
    for owner, name in (
        (type(module), "forward"),
        (module, "forward"),
        (module, "_compiled_call_impl"),
    ):
        usual = owner.forward

        def spy(*arguments, usual=usual, name=name, **options):
            calls.append(name)
            return usual(*arguments, **options)

        with mock.patch.object(owner, name, spy):
            assert torch.equal(layer(x), want)
    assert calls == ["hook", "forward", "forward", "_compiled_call_impl"]


def test_a_hook_may_return_a_bias_of_another_shape():
    layer, x = new_layer("cpu"), batch(0, "cpu", torch.bfloat16)
    want = layer(x)
    layer.self_attention.register_forward_hook(lambda _, __, out: (out[0], out[1][None, None]))
    assert torch.equal(layer(x), want)


def test_a_layer_that_has_run_can_be_pickled(device):
    layer, x = new_layer(device), batch(0, device, torch.bfloat16)
    want = layer(x)
    del layer.layernorm_mlp._biased_block_chain
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), want)
