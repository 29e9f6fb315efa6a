"""What training frameworks use beside the modules, on one rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from training import MODES, RECIPES, assert_same_run, batch, error, small_model, train, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import distributed
from transformer_engine.pytorch._backend.device import current_device
from transformer_engine.pytorch.cpp_extensions import general_gemm
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("mode", ["plain", "delayed", "mxfp8"])
def test_checkpoint_replays_scales_and_random_streams(mode, reentrant):
    def run(checkpointed):
        model, tracker, seen = small_model(current_device()), te.CudaRNGStatesTracker(), []
        tracker.add("model-parallel-rng", 5)

        def segment(x, *, rate):
            phase = distributed.in_fp8_activation_recompute_phase()
            seen.append((FP8GlobalStateManager.is_fp8_enabled(), phase))
            with tracker.fork():
                x = F.dropout(x, rate)
            return model(F.dropout(x, rate))

        @under(mode)
        def forward(x):
            if not checkpointed:
                return segment(x, rate=0.3)
            options = {"use_reentrant": reentrant, "get_rng_state_tracker": lambda: tracker}
            return te.checkpoint(segment, x, rate=0.3, **options)

        return train(model, forward), seen

    (got, seen), (want, _) = run(True), run(False)
    assert_same_run(got, want)
    assert seen == [(mode != "plain", False), (mode != "plain", True)] * 3


def test_a_stream_is_apart_from_the_others():
    def draw():
        return torch.rand(4, device=current_device()).tolist()

    def two_draws(seed):
        torch.manual_seed(seed)
        return [draw(), draw()]

    first, second, default = two_draws(1), two_draws(2), two_draws(3)
    tracker = te.CudaRNGStatesTracker()
    tracker.add("a", 1), tracker.add("b", 2), torch.manual_seed(3)
    start, generator = tracker.get_states(), distributed.get_all_rng_states()["a"]
    assert draw() == default[0]
    with tracker.fork("a"):
        assert draw() == first[0]
        with tracker.fork("b"):
            assert draw() == second[0]
    with tracker.fork("a"):
        assert draw() == first[1]
    assert draw() == default[1]
    tracker.set_states(start)
    with tracker.fork("a"):
        assert draw() == first[0] and distributed.get_all_rng_states()["a"] is generator
    for name, seed in (("a", 7), ("c", 2)):
        with pytest.raises(RuntimeError, match=r"already|another"):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="add first"), tracker.fork("c"):
        pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("smoothing", "mean", "overwrite"), [(0, 0, 0), (0.1, 1, 0), (0.2, 0, 1)])
def test_cross_entropy(device, dtype, smoothing, mean, overwrite, monkeypatch):
    monkeypatch.setattr(te.cross_entropy, "_VALUES_AT_ONCE", 200)
    logits = (5 * torch.randn(5, 3, 37, device=device)).to(dtype).requires_grad_()
    target = torch.randint(37, (5, 3), device=device)
    target[1] = -100
    options = {"label_smoothing": smoothing, "reduction": "mean" if mean else "none"}
    want = F.cross_entropy(logits.float().transpose(1, 2), target, **options)
    given = logits.clone()
    got = te.parallel_cross_entropy(given, target, smoothing, mean, overwrite_input=overwrite)
    dy = torch.randn_like(want)
    grads = [torch.autograd.grad(loss, logits, dy)[0] for loss in (got, want)]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*grads)
    assert torch.equal(given, grads[0] if overwrite else logits)


def test_cross_entropy_at_the_edges():
    logits = torch.tensor([[0, -torch.inf, 0]], requires_grad=True)
    assert te.parallel_cross_entropy(logits, torch.tensor([2])).exp().item() == pytest.approx(2)
    assert te.parallel_cross_entropy(logits, torch.tensor([-100]), reduce_loss=True) == 0
    assert te.parallel_cross_entropy(logits[:0], torch.tensor([0])[:0]).shape == (0,)
    with pytest.raises(RuntimeError, match="no class"):
        te.parallel_cross_entropy(logits, torch.tensor([3]))
    with pytest.raises(ValueError, match="that of target"):
        te.parallel_cross_entropy(logits, torch.tensor([0, 1]))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_delayed_weight_gradients_are_the_same(device, mode, fused):
    def run(delay):
        torch.manual_seed(0)
        options = {"device": device, "delay_wgrad_compute": delay, "fuse_wgrad_accumulation": fused}
        split = None if fused else ("a", "b")
        layers = (
            te.LayerNormMLP(32, 48, **options),
            te.Linear(32, 32, parameters_split=split, **options),
        )
        model, calls = torch.nn.Sequential(*layers), []
        weights = [p for p in model.parameters() if p.ndim == 2]
        for weight in weights:
            weight.main_grad = torch.zeros_like(weight)
        for step in range(2):
            under(mode)(model)(batch(step, device)).square().sum().backward()
        if delay:
            assert not any(w.grad is not None or w.main_grad.any() for w in weights)
            layers[0].register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(1))
            for layer in layers * 2:
                layer.backward_dw()
            assert len(calls) == 2
            with pytest.raises(RuntimeError, match="nothing to do"):
                layers[0].backward_dw()
        return [p.main_grad if fused and p.ndim == 2 else p.grad for p in model.parameters()]

    assert_same_run(run(True), run(False))


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_general_gemm(device, layout):
    left, right = (torch.randn(n, 24, device=device).bfloat16() for n in (7, 5))
    a = right if layout == "TN" else right.T
    b = left.T if layout == "NT" else left
    want, bias = left.float() @ right.float().T, torch.randn(5, device=device)
    torch.testing.assert_close(general_gemm(a, b, torch.float32, layout=layout)[0], want)
    torch.testing.assert_close(general_gemm(a, b, layout=layout)[0], want.bfloat16())
    out = torch.ones_like(want)
    general_gemm(a, b, alpha=2, beta=3, accumulate=True, layout=layout, out=out, bias=bias)
    torch.testing.assert_close(out, 2 * want + bias + 3)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        general_gemm(a[:-1, :-1], b, layout=layout)


@pytest.mark.parametrize("mode", RECIPES)
def test_quantized_weights(device, mode):
    with te.quantized_model_init(recipe=RECIPES[mode], preserve_high_precision_init_val=True):
        model = small_model(device)
    plain, weight = small_model(device), model[2].weight
    assert isinstance(weight, te.QuantizedTensor) and weight.partition_dim == 0
    assert torch.equal(weight.get_high_precision_init_val(), plain[2].weight.cpu())
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None
    plain.load_state_dict(model.state_dict())
    x = batch(0, device)
    assert torch.equal(copy.deepcopy(model)(x), plain(x))
    for _ in range(24 if mode == "delayed" else 1):  # until the scales have settled
        got, want = (
            torch.autograd.grad(under(mode)(m)(x).square().sum(), [x, *m.parameters()])
            for m in (model, plain)
        )
    assert max(map(error, got, want)) < 0.1
    before = weight.detach().dequantize()
    weight.grad = torch.ones_like(before)
    torch.optim.SGD([weight], lr=1).step()
    assert error(weight.detach().dequantize(), before - 1) < 0.07
    cast = model.bfloat16()[2].weight
    assert isinstance(cast, te.QuantizedTensor) and cast.dtype == torch.bfloat16
    assert error(cast.detach().dequantize(), before - 1) < 0.07


def test_the_state_manager_reports_what_is_open():
    state, kept = FP8GlobalStateManager.quantization_state, []
    with te.autocast(enabled=False):
        with te.autocast():
            assert state.autocast_depth == 2
        assert state.autocast_depth == 1
    assert state.autocast_depth == 0
    with pytest.raises(AttributeError):
        state.skip_fp8_weight_update_tensor = None
    for enabled, preserve in ((True, True), (True, False), (False, True)):
        with te.quantized_model_init(enabled, preserve_high_precision_init_val=preserve):
            kept.append(FP8GlobalStateManager.with_high_precision_init_val())
    assert kept == [True, False, False]
