"""A tape's launches go in a few calls of the core, and give what they would one by one."""

import threading
import weakref

import pytest
import torch
from conftest import GPUS, HOST_BUILD, cpu_as
from test_joint import KINDS, new_layer, table
from training import (
    MODES,
    assert_same_run,
    assert_same_without_tapes,
    batch,
    misaligned,
    small_model,
    train,
    under,
)

import transformer_engine.pytorch as te
from transformer_engine.common._formats import PLAIN
from transformer_engine.pytorch._backend import native, ops_for
from transformer_engine.pytorch._core import tape

core = native.core
NO_SINK = (None,) * 8 + PLAIN


@pytest.fixture
def device():
    with cpu_as(backend="native"):
        yield "cpu" if HOST_BUILD else "cuda"


@pytest.fixture
def runs(device, monkeypatch):
    """Whether each call of a sequence has found its tensors fit."""
    answers = []

    class Watched(core.Sequence):
        def run(self, tensors):
            answers.append(super().run(tensors))
            return answers[-1]

    monkeypatch.setattr(ops_for(torch.empty(0, device=device)), "Sequence", Watched)
    return answers


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_modules(device, mode, dtype, runs):
    def run():
        model = small_model(device, dtype)
        return train(model, under(mode)(model), range(4))

    assert_same_without_tapes(run)
    assert runs and all(runs)


@pytest.mark.parametrize("mode", ["plain", "delayed", "current"])
@pytest.mark.parametrize("kind", ["gpt", "llama", "lean"])
def test_a_layer(device, kind, mode, runs):
    def run():
        layer, angles = new_layer(device, **KINDS[kind]), table(device)
        return train(layer, under(mode)(lambda x: layer(x, rotary_pos_emb=angles)), range(4))

    assert_same_without_tapes(run)
    assert runs and all(runs)


def test_without_the_exchange_api(device, runs):
    def run():
        model = small_model(device)
        return train(model, under("delayed")(model), range(4))

    native.connect(use_exchange_api=False)
    try:
        assert_same_without_tapes(run)
    finally:
        native.connect()
    assert runs and all(runs)


@pytest.mark.parametrize("change", [misaligned, lambda x: x.flatten(0, -2) if x.ndim > 2 else x])
def test_saved_tensors_that_come_back_in_another_layout(device, change, runs):
    def run():
        torch.manual_seed(1)
        layer, unpacks = te.Linear(32, 32, device=device), [torch.clone] * 3 + [change, torch.clone]

        def forward(x):
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpacks.pop(0)):
                return layer(x)

        return train(layer, forward, range(5))

    assert_same_without_tapes(run)
    assert runs.count(False) == 1


def test_a_weight_that_shrinks_between_the_passes(device):
    layer = te.Linear(32, 32, device=device)
    train(layer, layer)
    y = layer(batch(0, device))
    layer.weight.data = layer.weight.data[:4].clone()
    with pytest.raises(ValueError, match="has shape"):
        y.sum().backward()


@pytest.fixture
def made(device, monkeypatch):
    """Weak references to what tapes allocate, and the bytes that were alive after each."""
    raw, references, alive = tape.raw_allocator(torch.empty(0, device=device)), [], []

    def allocate(*arguments):
        references.append(weakref.ref(tensor := raw(*arguments)))
        alive.append(sum(each().nbytes for each in references if each() is not None))
        return tensor

    monkeypatch.setattr(tape, "raw_allocator", lambda like: allocate)
    return references, alive


def test_small_temporaries_share_an_allocation(device, made):
    mlp = te.LayerNormMLP(32, 48, device=device).bfloat16()
    x = torch.randn(16, 32, device=device).bfloat16()
    with torch.no_grad(), under("current"):
        results = [mlp(x) for _ in range(3)]
    assert [id(each()) for each in made[0]] == [id(None), id(results[-1])]


def test_large_temporaries_go_after_their_last_use(device, made, monkeypatch):
    monkeypatch.setattr(f"{tape.__package__}.tape_code._MOST_CARVED_BYTES", 0)
    mlp, x, (_, alive) = te.LayerNormMLP(32, 64, device=device), batch(0, device), made
    with torch.no_grad():
        mlp(x), mlp(x), mlp(x)
    wide = 2 * x.nbytes  # what the activation reads, and what it writes
    assert 2 * wide <= max(alive) < 2 * wide + x.nbytes


def test_a_step_after_one_that_ran_out_of_memory(device, monkeypatch):
    raw, failures = tape.raw_allocator(torch.empty(0, device=device)), []

    def allocate(*arguments):
        if failures and failures.pop():
            raise torch.OutOfMemoryError("no room")
        return raw(*arguments)

    monkeypatch.setattr(tape, "raw_allocator", lambda like: allocate)
    model, x = small_model(device), batch(0, device)
    want = [model(x) for _ in range(3)][-1]
    failures += [True, False, False]
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        model(x)
    assert torch.equal(model(x), want)


def test_threads_share_a_sequence(device, monkeypatch):
    """They take turns at each allocation."""
    raw, barriers = tape.raw_allocator(torch.empty(0, device=device)), []

    def allocate(*arguments):
        for barrier in barriers:
            barrier.wait(60)
        return raw(*arguments)

    monkeypatch.setattr(tape, "raw_allocator", lambda like: allocate)
    model, inputs, got = small_model(device), [batch(i, device) for i in range(2)], {}
    want = [model(x) for x in inputs * 2][2:]
    barriers.append(threading.Barrier(2))
    threads = [
        threading.Thread(target=lambda i=i: got.update({i: model(inputs[i])})) for i in range(2)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_same_run([got[0], got[1]], want)


@pytest.mark.skipif(not GPUS, reason="it needs streams")
def test_a_sequence_follows_the_current_stream(device, runs):
    model, x = small_model(device), batch(0, device).detach()
    want = [model(x) for _ in range(3)][-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model(x)
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        assert torch.equal(model(late.add_(x)), want)
    assert all(runs)


def copying(device):
    """A sequence that copies the tensor at place 0 to that at place 1."""
    x, out = torch.randn(2, 4, 16, device=device).unbind()
    recorded, tensors = core.record("quantize", (x, out, *NO_SINK))
    assert torch.equal(out, x) and [*map(id, tensors)] == [id(x), id(out)]
    sequence = core.Sequence()
    sequence.launch(recorded, [0, 1])
    return sequence


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: None,
        lambda x: x[:3],
        lambda x: x.view(2, 2, 16),
        lambda x: x.int(),
        lambda x: x.T.contiguous().T,
        misaligned,
    ],
)
def test_a_tensor_of_another_kind_is_declined(device, spoil):
    sequence, x = copying(device), torch.randn(4, 16, device=device)
    out = torch.zeros_like(x)
    assert not sequence.run([spoil(x), out]) and not out.any()
    assert sequence.run([x, out]) and torch.equal(out, x)


def test_the_items_of_a_stack_keep_their_places(device):
    def operands():
        return [*torch.randn(3, 2, 16, device=device)], torch.zeros(3, 2, 16, device=device)

    recorded, _ = core.record("quantize_many", (*operands(), *NO_SINK))
    sequence, (parts, stack) = core.Sequence(), operands()
    sequence.launch(recorded, [0, 3, 1, 3, 2, 3])
    assert sequence.run([*parts, stack]) and torch.equal(stack, torch.stack(parts))


def test_wrong_steps(device):
    with pytest.raises(ValueError, match="no op named"):
        core.record("other", ())
    with pytest.raises(ValueError, match="too short"):
        copying(device).run([None])
    with pytest.raises(ValueError, match="has not been allocated"):
        core.Sequence().carve(0, 1, 0)
