"""`make_graphed_callables` gives the eager run's outputs, gradients and scales."""

import contextlib
import copy
import warnings

import pytest
import torch
from graph_fixtures import Block, both, graphed, noting_replays  # noqa: F401
from torch.utils.checkpoint import checkpoint
from training import MODES, RECIPES, assert_same_run, batch, scales_of, small_model, train, under

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import graph
from transformer_engine.pytorch._graphs import gpu

pytestmark = pytest.mark.filterwarnings("error:.*graph:UserWarning")


def descend(model, trace):
    grads = [getattr(p, "main_grad", p.grad) for p in model.parameters()]
    trace += [*(grad.clone() for grad in grads), *scales_of(model)]
    with torch.no_grad():
        for p, grad in zip(model.parameters(), grads):
            p -= 0.01 * grad.sign()
    model.zero_grad()


@pytest.mark.parametrize("mode", MODES)
def test_training_with_evaluations_and_a_reload(device, mode, replays):
    def run(wrap):
        model, trace = small_model(device), []
        trace += train(model, under(mode)(model), range(1))
        saved = copy.deepcopy(model.state_dict())
        forward = under(mode)(wrap(model, device, mode))

        @torch.no_grad()
        def evaluate():
            trace.append(forward(batch(8, device)[:4] * 100))
            model.eval()
            trace.append(forward(batch(9, device)))
            model.train()

        trace += train(model, forward, range(2), evaluate)
        model.load_state_dict(saved)
        return trace + train(model, forward, range(2))

    both(run)
    assert len(replays) == 8


def test_without_an_autocast_around_it_the_graph_has_its_own(device):
    model, eager = graphed(small_model(device), device), small_model(device)
    assert_same_run(train(model, model), train(eager, under("delayed")(eager)))
    with pytest.warns(UserWarning, match="differs"), under("block"):
        assert torch.equal(model(batch(0, device)), under("delayed")(eager)(batch(0, device)))


def test_scales_of_another_history_length_move_into_the_graph(device):
    other = small_model(device)
    train(other, te.autocast(recipe=recipe.DelayedScaling(amax_history_len=9))(other))

    def run(wrap):
        model = wrap(small_model(device), device)
        trace = train(model, under("delayed")(model), range(1))
        model.load_state_dict(other.state_dict())
        return trace + train(model, under("delayed")(model))

    both(run)


@pytest.mark.parametrize("kind", ["transformer", "operations", "checkpoint", "fp8 weights"])
def test_other_models(device, kind, replays):
    def run(wrap):
        torch.manual_seed(3)
        if kind == "transformer":  # with dropout
            model = te.TransformerLayer(32, 48, 2, device=device)
        elif kind == "operations":
            layers = (te.ops.RMSNorm(32, device=device), te.ops.Linear(32, 32, device=device))
            model = te.ops.Sequential(*layers, te.ops.GELU())
        else:
            with te.quantized_model_init(kind == "fp8 weights", RECIPES["delayed"]):
                model = small_model(device)
        call = (lambda x: te.checkpoint(model, x).sin()) if kind == "checkpoint" else model
        return [t.float() for t in train(model, under("delayed")(wrap(call, device)))]

    both(run)
    assert len(replays) == 6


def test_several_callables_each_with_its_own_setting(device, replays):
    def run(graphs):
        model, gain = small_model(device), torch.ones(48, device=device, requires_grad=True)
        calls = (model[0], lambda x, *, shift: {"y": model[1](x * gain) + shift}, model[2])
        if graphs:
            wide = torch.zeros(10, 3, 48, device=device, requires_grad=True)
            samples, kwargs = ((batch(7, device),), (wide,), (wide,)), ({}, {"shift": 1.5}, {})
            options = {"enabled": (True, True, False), "sample_kwargs": kwargs}
            calls = graphed(calls, device, sample=samples, **options)
        last = calls[2] if graphs else under("plain")(calls[2])
        forward = under("delayed")(lambda x: last(calls[1](calls[0](x), shift=1.5)["y"]))
        return [*train(model, forward), gain.grad]

    assert_same_run(run(True), run(False))
    assert len(replays) == 18


@pytest.mark.parametrize("mode", ["delayed", "block"])
@pytest.mark.parametrize("kind", ["plain", "fused", "postponed", "fused and postponed"])
def test_microbatches_with_cached_weights(device, mode, kind, replays):
    options = {"fuse_wgrad_accumulation": "fused" in kind, "delay_wgrad_compute": "post" in kind}

    def run(wrap):
        model, trace = Block(device, **options if kind != "plain" else {}), []
        for name, p in model.named_parameters():
            if "fused" in kind and p.ndim == 2 and "norm" not in name:
                p.main_grad = torch.ones_like(p)
        wrap(model, device, mode, cache_quantized_params=True)
        for step, first in enumerate([True, False, False, True, False]):
            x = batch(step, device)
            with under(mode):
                trace.append(model(x, is_first_microbatch=first))
            trace[-1].square().sum().backward()
            model.backward_dw()
            trace.append(x.grad)
            if step in (1, 2, 4):  # so one microbatch runs on stale weights, in both
                descend(model, trace)
        return trace

    both(run)
    assert len(replays) == 5 * (5 if "post" in kind else 2)


def test_postponed_gradients_of_a_split_weight_accumulate(device):
    def run(wrap):
        torch.manual_seed(5)
        options = {"delay_wgrad_compute": True, "parameters_split": ("a", "b")}
        layer = wrap(te.Linear(32, 32, device=device, **options), device)
        for step in range(2):
            under("delayed")(layer)(batch(step, device)).square().sum().backward()
            layer.backward_dw()
        return [p.grad for p in layer.parameters()]

    both(run)


def test_postponed_gradients_never_give_overwritten_results(device):
    x, options = batch(0, device), {"device": device, "delay_wgrad_compute": True}
    layers = (te.Linear(32, 32, **options), te.Linear(32, 32, **options))
    a, b = graphed(layers, device, sample=((x,), (x,)), retain_graph_in_backward=True)
    y = b(a(x)).sum()
    y.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="backward_dw"):
        y.backward(retain_graph=True)
    for _ in range(2):
        a.backward_dw()
        b.backward_dw()
        y.backward(retain_graph=True)

    layers = (te.Linear(32, 32, **options), te.Linear(32, 32, **options))
    a, b = graphed(layers, device, sample=((x,), (x,)))
    y = a(x)
    b(y.detach().requires_grad_()).sum().backward()
    b.backward_dw()  # which was captured after a's backward pass had freed its memory
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum().backward()


def test_a_partial_graph_leaves_the_other_postponed_gradients_alone(device):
    class Partial(Block):
        def forward(self, x):
            return x.sin()

    block, x = Partial(device, delay_wgrad_compute=True), batch(0, device)
    (call,) = graphed((block,), device, _order=[1, -1], sample=[(x,)])
    block.first(call(x)).sum().backward()
    call.backward_dw()
    assert block.first.weight.grad is None
    block.first.backward_dw()
    assert block.first.weight.grad.any()


@pytest.mark.parametrize("where", ["forward", "backward", "hidden"])
def test_a_spoiled_capture_leaves_training_and_later_captures_as_they_were(device, where):
    def read(x):
        x.sum().item()

    def reading(x):
        if where == "backward":
            x.register_hook(read)
        else:
            with contextlib.suppress(*[RuntimeError] * (where == "hidden")):
                read(x)
        return x

    def run(wrap):
        model, trace = small_model(device), []
        if wrap is graphed:
            message = "previous error" if where == "hidden" else "not permitted"
            with pytest.raises(RuntimeError, match=message):
                graphed(lambda x: reading(model(x)), device)
        trace.append(torch.rand(4, device=device))
        model = wrap(model, device)
        for index in range(2):
            with under("delayed"):
                model(batch(index, device)).square().sum().backward()
            descend(model, trace)
        return trace

    both(run)


def test_a_step_between_the_two_passes_is_an_error_as_in_eager_mode(device):
    layer = graphed(te.Linear(32, 32, device=device), device, "plain")
    y = layer(batch(0, device))
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_buffer_that_each_call_replaces_is_refused(device):
    class Averaging(torch.nn.Module):
        def forward(self, x):
            self.mean = 0.9 * self.mean + x.detach().mean()
            return x - self.mean

    model = Averaging()
    model.register_buffer("mean", mean := torch.ones((), device=device))
    with pytest.raises(RuntimeError, match=r"Averaging\.mean"):
        graphed(model, device)
    assert model.mean is mean and mean == 1


def test_a_reset_leaves_the_other_graphs_their_blas_workspace(device):
    def run(wrap):
        torch.manual_seed(6)
        layers, x = tuple(torch.nn.Linear(32, 32, device=device) for _ in "ab"), batch(7, device)
        if wrap is graphed:
            graphed(layers, device, "plain", sample=((x,), (x,)))
            layers[0].reset()
        return train(layers[1], layers[1])

    both(run)


def test_uncached_weights_follow_every_update(device):
    def run(graphs):
        model = Block(device)
        first = {"is_first_microbatch": False} if graphs else {}
        if graphs:
            graphed(model, device, sample_kwargs=first)
        return train(model, under("delayed")(lambda x: model(x, **first)))

    assert_same_run(run(True), run(False))


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("postponed", [False, True])
def test_an_interleaved_pipeline(device, reuse, postponed, replays):
    order = [1, 1, 2, -2, 2, -2, -1, 1, 2, -1, -2, -1]
    if postponed:  # each after the next forward or backward pass
        order = [1, 1, 2, -2, 2, -2.5, -2, -1, -2.5, 1, -1.5, 2, -1, -2, -1.5, -1, -2.5, -1.5]

    def run(graphs):
        torch.manual_seed(4)
        options = {"device": device, "delay_wgrad_compute": postponed}
        layers, trace = torch.nn.ModuleList(te.LayerNormMLP(32, 32, **options) for _ in "abc"), []
        calls = [*layers[:2]] * 3 + [layers[2]] * 3
        if graphs:
            extra = {"_reuse_graph_input_output_buffers": reuse, "_num_layers_per_chunk": [2, 1]}
            extra |= {"sample": [(batch(7, device),)] * 9, "cache_quantized_params": True}
            calls = graphed(tuple(layers), device, _order=order, **extra)
        chunks = {1: [calls[i : i + 2] for i in (0, 2, 4)], 2: [[call] for call in calls[6:]]}
        for step in range(2):
            waiting, counts = {1: [], 2: []}, dict.fromkeys(order, 0)
            for entry in order:
                chunk, index = int(abs(entry)), counts[entry]
                counts[entry] += 1
                if entry > 0:
                    x = y = batch(step + index + chunk, device)
                    with under("delayed"):
                        for call in chunks[chunk][index]:
                            y = call(y, is_first_microbatch=index == 0)
                    waiting[chunk].append((x, y))
                elif entry % 1:
                    for call in chunks[chunk][index]:
                        call.backward_dw()
                else:
                    x, y = waiting[chunk].pop(0)
                    y.square().sum().backward()
                    trace += [y, x.grad]
            descend(layers, trace)
        return trace

    assert_same_run(run(True), run(False))
    assert len(replays) == 2 * 9 * (2 + postponed)


def test_a_pipeline_may_pass_one_mask_for_all_sequences(device):
    x = batch(0, device)
    mask, options = x > 0, {"sample": [(x, x > 0)], "_order": [1, -1]}
    (call,) = graphed((lambda x, mask: x * mask,), device, **options)
    assert torch.equal(call(x, mask[:1]), x * mask[:1])
    for args in ((x, mask[0]), (x, mask[:2]), (x[:1], mask)):
        with pytest.raises(ValueError, match="was captured with"):
            call(*args)


def test_reused_buffers_are_fewer(device):
    def buffers(reuse):
        options = {"_order": [1, 1, -1, 1, -1, 1, -1, -1], "sample": [(batch(7, device),)] * 4}
        layer = te.Linear(32, 32, device=device)
        calls = graphed((layer,), device, _reuse_graph_input_output_buffers=reuse, **options)
        kept = [call._recording for call in calls]
        return len({t.data_ptr() for each in kept for t in (*each.inputs, *each.output_grads)})

    assert (buffers(False), buffers(True)) == (8, 3)


def test_warm_up_leaves_no_trace(device):
    model = torch.nn.Sequential(
        te.Linear(32, 32, device=device, fuse_wgrad_accumulation=True),
        torch.nn.BatchNorm1d(3, device=device),
        torch.nn.Dropout(),
    )
    weight, x, calls = model[0].weight, batch(1, device), []
    weight.main_grad = torch.zeros_like(weight)
    under("delayed")(model)(x).square().sum().backward()
    weight.grad_added_to_main_grad = False
    model[0].bias.register_hook(lambda grad: calls.append("grad"))

    def state():
        random = [generator.get_state() for generator in gpu.generators(x.device)]
        grads = [p.grad for p in model.parameters() if p is not weight]
        tensors = (x, x.grad, weight.main_grad, *grads, *model.state_dict().values(), *random)
        return [t.detach().clone() for t in tensors]

    def note(name):
        return lambda *module: calls.append((name, *module, graph.is_graph_capturing()))

    kinds = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    hooks = {"capture_time_hooks": [{kind: {0: note(kind)} for kind in kinds}]}
    hooks |= {"pre_warmup_hook": note("pre"), "post_warmup_hook": note("post")}
    before = state()
    graphed(model, device, sample=(x,), rounds=2, **hooks)
    assert_same_run(state(), before)
    assert not (weight.grad_added_to_main_grad or graph.is_graph_capturing())
    one_round = [(kind, model, True) for kind in kinds]
    assert calls == [("pre", True), *one_round * 2, ("post", True), *one_round]
    model(x).sum().backward()
    assert weight.grad_added_to_main_grad and calls[-1] == "grad" != calls[-2]


@pytest.mark.parametrize("how", ["twice", "reentrant", "non-reentrant", "ours", "torch.autocast"])
def test_calls_that_a_graph_would_get_wrong_run_eagerly(device, how):
    def run(wrap):
        model = wrap(small_model(device), device)
        forward = {
            "twice": lambda x: model(x) + model(x * 3),
            "ours": lambda x: te.checkpoint(model, x),
            "torch.autocast": torch.autocast(device, torch.bfloat16)(model),
        }.get(how, lambda x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=how[0] == "r"))
        with pytest.warns(match="eagerly") if wrap is graphed else contextlib.nullcontext():
            return train(model, under("delayed")(forward))

    both(run)


@pytest.mark.parametrize("calibrating", [False, True])
def test_a_graph_for_inference(device, calibrating, replays):
    def run(wrap):
        model = small_model(device)
        trace = train(model, under("delayed")(model), range(2))
        wrap(model.eval(), device, calibrating=calibrating)
        for step in range(2):
            with torch.inference_mode(), te.autocast(True, calibrating, RECIPES["delayed"]):
                trace.append(model(batch(step, device) * 100))
            trace += scales_of(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*for inference")
            return trace + train(model, te.autocast(True, calibrating, RECIPES["delayed"])(model))

    both(run)
    assert len(replays) == 2


@pytest.mark.parametrize("clones", [False, True])
def test_a_second_backward_pass(device, clones):
    def run(wrap):
        options = {"retain_graph_in_backward": True, "clone_param_grads_on_return": clones}
        model = wrap(small_model(device), device, **options)
        y = under("delayed")(model)(batch(0, device))
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return [*(p.grad for p in model.parameters()), *scales_of(model)]

    both(run)
    y = graphed(small_model(device), device)(batch(0, device))
    y.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="retain_graph_in_backward"):
        y.sum().backward()


def test_graphs_that_share_a_pool_never_give_overwritten_results(device):
    pool, x = torch.cuda.graph_pool_handle(), batch(0, device)
    a, b = (graphed(te.Linear(32, 32, device=device), device, pool=pool) for _ in "ab")
    y = a(x)
    with pytest.warns(UserWarning, match="no backward pass yet"):
        b(y).sum().backward()
    a, b = graphed((a, b), device, sample=((x,), (x,)))
    ya, yb = a(x), b(x)
    ya.sum().backward()
    with pytest.raises(RuntimeError, match="overwritten"):
        yb.sum().backward()


def test_an_input_that_is_written_to_and_one_that_is_unused(device):
    def function(x, count, unused):
        return x * count.add_(1), None, count > 0

    x, count = batch(0, device), torch.zeros((), device=device)
    with pytest.raises(RuntimeError, match=r"args\[2\].*allow_unused_input"):
        graphed(function, device, sample=(x, count, x))
    call = graphed(function, device, sample=(x, count, x), allow_unused_input=True)
    y, nothing, flag = call(x, count, x)
    assert torch.equal(y, x) and nothing is None and flag and count == 1


def test_copies_and_reset_callables_are_eager(device, replays):
    model, eager = graphed(small_model(device), device), small_model(device)
    twin = copy.deepcopy(model)
    model.reset()
    want = train(eager, under("delayed")(eager))
    assert_same_run([*train(twin, twin), *train(model, model)], want * 2)
    assert not replays


def test_calls_that_differ_from_the_sample_are_refused(device):
    layer, x = te.Linear(32, 32, device=device), batch(0, device).detach()
    options = {"sample_kwargs": {"fp8_grad": False}, "cache_quantized_params": True}
    graphed(layer, device, sample=(x,), **options)
    good = {"fp8_grad": False, "is_first_microbatch": True}
    for args, kwargs, message in [
        ((x[:1],), good, r"args\[0\] is a torch.float32 \[1, 3, 32\]"),
        ((x.double(),), good, "float64"),
        ((batch(0, device),), good, "requires a gradient"),
        ((x,), {**good, "fp8_grad": True}, "fp8_grad'] is True"),
        ((x,), {**good, "fp8_output": True}, "fp8_output"),
        ((x,), {"is_first_microbatch": True}, "lacks"),
        ((x,), {"fp8_grad": False}, "is_first_microbatch is None"),
        ((), good, "0 positional"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*args, **kwargs)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match=r"Linear\.weight has been replaced"):
        layer(x, **good)


def test_bad_arguments_are_refused_and_change_nothing(device):
    layer, x = te.Linear(32, 32, device=device), batch(0, device)
    under("delayed")(layer)(x)
    before, one = scales_of(layer), ((layer,), ((x,),))
    random = (lambda x: checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False), (x,))
    for args, options, message in [
        ((layer, x), {}, "expected a tuple"),
        (("layer", (x,)), {}, "modules has a str"),
        (((layer, layer), ((x,), (x,))), {}, "one twice"),
        (one, {"enabled": (True, True)}, "enabled has 2"),
        (one, {"enabled": True, "fp8_enabled": True}, "both given"),
        (one, {"num_warmup_iters": -1}, "num_warmup_iters"),
        (one, {"capture_time_hooks": [{"hooks": {}}]}, "keys"),
        (one, {"_reuse_graph_input_output_buffers": True}, "need _order"),
        (one, {"_order": [-1, 1]}, r"_order\[0\]"),
        (one, {"_order": [1, 1, -1]}, "same number"),
        (one, {"_order": [1, -1.25]}, "-1.25"),
        (one, {"_order": [1, -1, 1, -1]}, "expected 2"),
        (one, {"_order": [1, -1], "_num_layers_per_chunk": [2]}, "add up"),
        ((lambda x: layer(layer(x)[..., :5]), (x,)), {"enabled": True}, "last dimension"),
        (random, {}, "recomputes random numbers"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            graph.make_graphed_callables(*args, **options)
    assert_same_run(scales_of(layer), before)
    assert layer.weight.grad is None and not graph.is_graph_capturing()


def test_on_the_cpu_it_runs_eagerly_under_its_setting(monkeypatch, replays):
    monkeypatch.setattr(gpu, "has_graphs", lambda device: device.type == "cuda")
    model, eager = small_model("cpu"), small_model("cpu")
    with pytest.deprecated_call():
        options = {"fp8_enabled": True, "fp8_recipe": RECIPES["delayed"]}
        assert graph.make_graphed_callables(model, (batch(7, "cpu"),), **options) is model
    got = train(model, lambda x: model(x, is_first_microbatch=True))
    assert_same_run(got, train(eager, under("delayed")(eager)))
    assert not replays


def test_saved_scales_come_back_in_place(device):
    model = small_model(device)
    train(model, under("delayed")(model), range(1))
    before, saved = scales_of(model), graph.save_fp8_tensors([model], RECIPES["delayed"])
    scale = model[0].fp8_meta["scaling_fwd"].scale
    train(model, under("delayed")(model), range(1, 2))
    graph.restore_fp8_tensors([model], saved)
    assert_same_run(scales_of(model), before)
    assert model[0].fp8_meta["scaling_fwd"].scale is scale
    assert graph.save_fp8_tensors([model], RECIPES["block"]) is None
