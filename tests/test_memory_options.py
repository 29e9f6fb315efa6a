"""Options that keep less for the backward pass: they do, and they change no result."""

import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from training import MODES, RECIPES, assert_same_run, batch, train, under

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._backend import reference
from transformer_engine.pytorch._core import remade

OPTIONS = [
    ("Linear", {"save_original_input": True}),
    ("Linear", {"keep_fp8_weight_transpose_cache": False}),
    ("LayerNormLinear", {"keep_fp8_weight_transpose_cache": False}),
    ("LayerNormMLP", {"keep_fp8_weight_transpose_cache": False}),
    ("LayerNormMLP", {"recompute_activation": True}),
    ("LayerNormMLP", {"checkpoint": True}),
]
ALL_AT_ONCE = {"keep_fp8_weight_transpose_cache": False, "recompute_activation": True}


def pair(name, options, device, **common):
    for own in ({}, options):
        torch.manual_seed(1)
        yield getattr(te, name)(32, 32, device=device, **common, **own)


def kept_bytes(module, x, context):
    """What the backward pass holds, besides the input and the parameters."""
    sizes = {}

    def note(tensor):
        if not isinstance(tensor, te.QuantizedTensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), context:
        y = module(x)
    for there_anyway in (x, *module.parameters()):
        if not isinstance(there_anyway, te.QuantizedTensor):
            sizes.pop(there_anyway.untyped_storage().data_ptr(), None)
    assert y.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_each_keeps_less_and_changes_no_result(device, mode, name, options):
    usual, lean = modules = list(pair(name, options, device))
    assert_same_run(*(train(m, under(mode)(m)) for m in modules))
    x = batch(0, device)
    assert kept_bytes(lean, x, under(mode)) <= kept_bytes(usual, x, under(mode)) - 1000


@pytest.mark.parametrize("mode", MODES)
def test_they_give_the_same_bits_from_the_kernels(any_backend, mode):
    common = {"activation": "swiglu", "params_dtype": torch.bfloat16}
    modules = pair("LayerNormMLP", ALL_AT_ONCE, any_backend, **common)
    assert_same_run(*(train(m, under(mode)(m), range(2)) for m in modules))


@pytest.mark.parametrize("override", ["dequantized", "high_precision"])
def test_with_a_backward_pass_that_is_not_in_fp8(device, override):
    context = te.autocast(recipe=recipe.Float8CurrentScaling(backward_override=override))
    modules = pair("LayerNormMLP", ALL_AT_ONCE, device)
    assert_same_run(*(train(m, context(m)) for m in modules))


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("quantized", [False, True])
def test_with_scales_that_move_before_the_backward_pass(device, mode, quantized):
    """And with cached weights, late weight gradients and a report that is open."""
    runs = []
    with te.quantized_model_init(quantized, RECIPES[mode]):
        modules = list(pair("LayerNormMLP", ALL_AT_ONCE, device, delay_wgrad_compute=True))
    for m, watch in zip(
        modules, (contextlib.nullcontext(), te.NumericsReport(modules[1], worst=0))
    ):
        inputs, outputs = [batch(step, device) for step in range(4)], []
        with watch:
            for x, first in zip(inputs, (None, None, True, False)):
                with under(mode):
                    outputs.append(m(x, is_first_microbatch=first))
            for y in outputs:
                y.square().sum().backward()
                m.backward_dw()
        runs.append([*outputs, *(t.grad for t in (*inputs, *m.parameters()))])
    assert_same_run(*runs)


def test_they_may_be_set_later(device):
    usual, lean = pair("LayerNormMLP", ALL_AT_ONCE, device)
    for name, value in ALL_AT_ONCE.items():
        setattr(usual, name, value)
    x = batch(0, device)
    assert kept_bytes(usual, x, under("current")) == kept_bytes(lean, x, under("current"))


@pytest.mark.parametrize("mode", RECIPES)
def test_a_layer_that_saves_memory_keeps_less_than_in_bf16(device, mode):
    def layer(**options):
        torch.manual_seed(1)
        options |= {"activation": "swiglu", "fuse_qkv_params": True, "device": device}
        return te.TransformerLayer(32, 112, 2, params_dtype=torch.bfloat16, **options)

    def run(module):
        torch.manual_seed(2)
        return train(module, under(mode)(module), range(2))

    usual, lean, x = layer(), layer(save_memory=True), batch(0, device, torch.bfloat16)
    assert kept_bytes(lean, x, under(mode)) < kept_bytes(usual, x, under("plain"))
    assert_same_run(run(layer()), run(layer(save_memory=True)))


@pytest.mark.parametrize("mode", RECIPES)
@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_a_gate_is_repeated_where_that_is_free(any_backend, mode, activation, monkeypatch):
    def run():
        torch.manual_seed(1)
        options = {"params_dtype": torch.bfloat16, "device": any_backend}
        mlp = te.LayerNormMLP(32, 128, activation=activation, **options)
        mlp._chain.forget()
        trace, x = train(mlp, under(mode)(mlp), range(3)), batch(0, any_backend, torch.bfloat16)
        with te.NumericsReport(mlp, worst=0):
            trace += train(mlp, under(mode)(mlp), range(1))
        kept = kept_bytes(mlp, x, under(mode))
        mlp._chain.forget()
        return trace, kept

    lean, lean_bytes = run()
    monkeypatch.setattr(remade, "is_free_to_repeat", lambda step: False)
    usual, usual_bytes = run()
    assert_same_run(lean, usual)
    assert lean_bytes <= usual_bytes - 128 * batch(0, "cpu").numel() // 32


@pytest.mark.parametrize("retained", [False, True])
def test_the_backward_pass_frees_each_activation_after_its_last_use(retained, monkeypatch):
    mlp, wide, alive = te.LayerNormMLP(32, 96, device="cpu"), [], []

    def note(tensor):
        if tensor.shape[-1] == 96 and tensor.ndim == 3:
            wide.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.detach()

    def last_op(*operands, run=reference.norm_backward):
        alive.append(sum(not each.expired() for each in wide))
        run(*operands)

    monkeypatch.setattr(reference, "norm_backward", last_op)
    for _ in range(4):  # the later ones are replayed
        wide.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = mlp(torch.randn(8, 2, 32, requires_grad=True))
        y.sum().backward(retain_graph=retained)
    assert len(wide) == 2 and alive == [2 * retained] * 4
