"""Offloaded activations leave the GPU, come back in time, and change no result."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
from stream_double import Stream, streams_on
from torch.utils.checkpoint import checkpoint
from training import assert_same_run, batch, small_model, train, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch._offload import block

PLAIN = (contextlib.nullcontext(), lambda x: x)


@pytest.fixture(autouse=True)
def _small_tensors_move(monkeypatch):
    monkeypatch.setattr(block, "LEAST_BYTES", 256)


@pytest.fixture
def copies(device):
    with streams_on(device) as found:
        yield found


def ways(copies):
    return [each.way for each in copies]


def offloading(count, layers, **options):
    return te.get_cpu_offload_context(True, count, layers, **options)


def through(layers, x, context, commit):
    for layer in layers:
        with context:
            x = layer(x)
        x = commit(x)
    return x


def leaf(device, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape or (256,), generator=generator).to(device).requires_grad_()


class Saving(torch.autograd.Function):
    """Saves what `make(x)` gives, and hands it to `check` in the backward pass."""

    @staticmethod
    def forward(ctx, x, make, check):
        ctx.save_for_backward(*make(x))
        ctx.check = check
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.check(ctx.saved_tensors)
        return grad, None, None


def round_trip(x, make):
    found = []
    y = through([lambda x: Saving.apply(x, make, found.extend)], x, *offloading(1, 1))
    y.sum().backward()
    return found


@pytest.mark.parametrize(("mode", "count"), [("plain", 3), ("delayed", 1), ("block", 2)])
def test_training_is_unchanged(device, copies, mode, count):
    def run(tools):
        model = small_model(device)
        return train(model, under(mode)(lambda x: through(model, x, *tools)), range(2))

    assert_same_run(run(offloading(count, 3)), run(PLAIN))
    assert "back" in ways(copies)
    assert torch.cuda.current_stream() not in {each.stream for each in copies}


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (0, "f0:0 f1:1 f2:2 f3:3 b3 b2 b1 b0"),
        (1, "f0:0 out f1:1 f2:2 f3:2 b3 back b2 b1 b0"),
        (2, "f0:0 out f1:1 out f2:1 f3:1 b3 back b2 back b1 b0"),
        (4, "f0:0 out f1:0 out f2:0 out f3:0 out back b3 back b2 back b1 back b0"),
    ],
)
def test_the_schedule(device, copies, count, expected):
    """f2:1 is layer 2's forward pass, which finds one earlier layer's activation on the GPU."""
    storages, log = [], []

    def note(event):
        log.extend([*ways(copies), event])
        copies.clear()

    def layer(x):
        index = len(storages)

        def make(x):
            note(f"f{index}:{sum(storage() is not None for storage in storages)}")
            storages.append(weakref.ref((kept := x * 2).untyped_storage()))
            return [kept]

        return Saving.apply(x, make, lambda saved: note(f"b{index}"))

    through([layer] * 4, leaf(device), *offloading(count, 4)).sum().backward()
    assert " ".join(log) == expected


def test_views_share_one_copy_and_keep_their_layout(device, copies):
    def views(x):
        whole = x * 2
        part = whole[8:24]
        return part[1:, 3:], part.T, part[2].expand(3, -1), part.view(torch.uint8)[:, 1::3]

    x = leaf(device, 64, 32)
    found, wanted = round_trip(x, views), views(x.detach())
    assert_same_run(found, wanted)
    assert [(t.stride(), t.data_ptr() % 64) for t in found] == [
        (t.stride(), t.data_ptr() % 64) for t in wanted
    ]
    assert len({t.untyped_storage().data_ptr() for t in found}) == 1
    assert [each[:2] for each in copies] == [("out", 16 * 32 * 4), ("back", 16 * 32 * 4)]


QUANTIZERS = {
    "current": lambda device: te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device),
    "mxfp8": lambda device: te.MXFP8Quantizer(te.DType.kFloat8E4M3),
    "nvfp4": lambda device: te.NVFP4Quantizer(),
    "identity": lambda device: te.IdentityQuantizer(),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantized_tensors_and_their_views_move_as_bytes(device, copies, name):
    def make(x):
        whole = QUANTIZERS[name](device)(x.detach() * 2)
        return whole, whole[32:], whole[3:, 5:9]

    x = leaf(device, 64, 32)
    found, wanted = round_trip(x, make), make(x)
    assert [type(t) for t in found] == [type(t) for t in wanted]
    assert_same_run([t.dequantize() for t in found], [t.dequantize() for t in wanted])
    large = [t.nbytes for t in wanted[0]._memory() if t.nbytes >= block.LEAST_BYTES]
    assert sorted(each.size for each in copies) == sorted(large * 2) != []


def test_what_stays_on_the_gpu(device, copies):
    weight = torch.nn.Parameter(leaf(device, 16, 16))

    def make(x):
        marked, quantized = x * 2, QUANTIZERS["current"](device)(x * 3)
        te.mark_not_offload(marked[:4], None, quantized)
        assert quantized._TE_do_not_offload
        return weight, weight.T, marked, quantized[1:], x[:2] * 2, x[:0] * 2, (x * 1j).conj()

    x = leaf(device, 32, 16)
    assert_same_run(round_trip(x, make), make(x.detach()))
    assert not copies


def test_memory_that_someone_else_kept_is_not_doubled(device, copies):
    kept = leaf(device).detach()
    (found,) = round_trip(leaf(device), lambda x: [kept[100:]])
    assert (found.data_ptr(), ways(copies)) == (kept[100:].data_ptr(), ["out"])


@pytest.mark.parametrize("kind", ["moved", "weight", "quantized"])
def test_a_write_to_a_saved_tensor_is_an_error_as_without_offloading(device, kind, copies):
    wrap = {"weight": torch.nn.Parameter, "quantized": QUANTIZERS["current"](device)}
    saved = [wrap.get(kind, torch.clone)(leaf(device, 16, 16).detach())]
    y = through([lambda x: Saving.apply(x, lambda x: saved, len)], leaf(device), *offloading(1, 1))
    with torch.no_grad():
        saved.pop().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "around each", "around all"])
def test_recomputation_with_microbatches_in_flight(device, copies, place, reentrant):
    def again(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    def run(tools):
        model = small_model(device)[::2]
        layers = {
            "inside": lambda x: through([again(model[0]), model[1]], x, *tools),
            "around each": lambda x: through(
                [again(lambda x, m=m: through([m], x, *tools)) for m in model], x, *PLAIN
            ),
            "around all": again(lambda x: through(model, x, *tools)),
        }
        forward = under("delayed")(layers[place])
        return train(model, lambda x: forward(x) + forward(x * 3), range(2))

    assert_same_run(run(offloading(1, 2)), run(PLAIN))
    assert ("back" in ways(copies)) == (place == "inside")


def test_a_pipeline_with_an_evaluation_a_second_backward_pass_and_a_dropped_graph(device, copies):
    def run(tools):
        model, inputs = small_model(device), [batch(i, device) for i in range(4)]
        forward = under("delayed")(lambda i: through(model, inputs[i], *tools).square().sum())
        first, second = forward(0), forward(1)
        torch.no_grad()(forward)(2)
        first.backward(retain_graph=True)
        third = forward(2)
        torch.autograd.grad(forward(3), model[2].weight)  # reloads a layer that it never reaches
        for loss in (second, first, third):
            loss.backward()
        return [*(x.grad for x in inputs[:3]), *(p.grad for p in model.parameters())]

    assert_same_run(run(offloading(1, 3)), run(PLAIN))
    assert "back" in ways(copies)


def test_a_model_on_a_stream_of_its_own(device, copies):
    def run(tools):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x = leaf(device)
            through([torch.sin] * 3, x * 2, *tools).sum().backward()
        torch.cuda.current_stream().wait_stream(stream)
        x.grad.record_stream(torch.cuda.current_stream())
        return [x.grad]

    assert_same_run(run(offloading(2, 3)), run(PLAIN))
    assert ways(copies) == ["out", "out", "back", "back"]


def test_by_hand(device, copies):
    stream, x = torch.cuda.Stream(), leaf(device)
    *tools, mover = offloading(None, 5, manual_synchronization=True, offload_stream=stream)
    assert isinstance(mover, te.ManualOffloadSynchronizer) and mover.offload_stream is stream
    start, reload = mover.start_offload_layer, mover.start_reload_layer
    release = mover.release_activation_forward_gpu_memory
    orders = [(start, release, reload), (release,), (start,), (), (release, reload, start, release)]
    moved = ["out back", "out back", "out", "", "out back out back"]
    outputs = [through([lambda x: (x * 2).sin()], x, *tools) for _ in orders]
    torch.no_grad()(through)([torch.sin] * 5, x, *tools)
    for index, (order, y) in enumerate(zip(orders, outputs)):
        for step in order:
            step(index)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (x * 2).cos() * 2)
        assert " ".join(ways(copies)) == moved[index]
        assert {each.stream for each in copies} <= {stream}
        copies.clear()


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_layers(device, copies, whole):
    def run(tools, wrap):
        model = small_model(device)[:1]
        layers = [model[0] if whole else wrap(model[0]), torch.sin]
        forward = (wrap if whole else lambda f: f)(lambda x: through(layers, x * 2, *tools))
        return train(model, under("delayed")(forward), range(2))

    torch._dynamo.reset()
    got = run(offloading(1, 2), torch.compile(backend="aot_eager"))
    assert_same_run(got, run(PLAIN, lambda f: f))
    assert "back" in ways(copies)


def test_a_failed_pass_and_a_copy_begin_at_the_first_layer(device, copies):
    context, commit = offloading(1, 3)
    with pytest.raises(RuntimeError, match="entered twice"), context:
        assert context.inside_context
        context.__enter__()
    assert not context.inside_context
    for tools in ((context, commit), copy.deepcopy((context, commit))):
        through([torch.sin, torch.neg, torch.neg], leaf(device) * 2, *tools).sum().backward()
    assert ways(copies) == ["out", "back"] * 2


def test_nothing_moves_during_a_capture(device, copies):
    capturing = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
    with mock.patch.multiple(torch.cuda, **capturing), pytest.warns(match="stay on the GPU"):
        round_trip(leaf(device), lambda x: [x * 2])
    assert not copies


def test_cpu_tensors_stay_where_they_are():
    x = leaf("cpu")
    assert_same_run(round_trip(x, lambda x: [x * 2]), [x * 2])


def test_arguments():
    assert te.get_cpu_offload_context(manual_synchronization=True)[2] is None
    assert not offloading(1, 2, offload_activations=False)[0].inside_context
    for call, message in [
        (lambda: offloading(3, 2), "num_layers is 3"),
        (lambda: offloading(None, 2), "num_layers is None"),
        (lambda: offloading(0, 0), "model_layers"),
        (lambda: offloading(1, 2, offload_stream=0), "offload_stream"),
        (lambda: offloading(1, 2, offload_activations=False, manual_synchronization=True), "False"),
        (lambda: te.ManualOffloadSynchronizer(2).start_reload_layer(-1), "layer_id is -1"),
        (lambda: te.mark_not_offload([]), r"tensors\[0\] is a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    ("owner", "name", "instead", "fault"),
    [
        (Stream, "wait_stream", lambda *_: None, "races"),
        (block.Block, "wait", lambda self: setattr(self, "_copy", None), "freed.*races"),
        (block.Block, "__del__", lambda _: None, "freed"),
    ],
)
def test_the_double_notices_a_missing_wait(owner, name, instead, fault):
    broken = mock.patch.object(owner, name, instead)
    with pytest.raises(AssertionError, match=fault), streams_on("cpu"), broken:
        through([torch.sin], leaf("cpu") * 2, *offloading(1, 3))
        through([torch.sin], leaf("cpu") * 2, *offloading(1, 1)).sum().backward()
