"""Saving and loading delayed scaling's state, and quantized weights."""

import copy
import io
import os
import pickle
import struct
import time
import tracemalloc
from pathlib import Path

import extra_state_fuzz
import pytest
import safetensors.torch
import torch
from conftest import cpu_as
from training import (
    RECIPES,
    assert_same_run,
    batch,
    error,
    scales_of,
    small_model,
    train,
    trained,
    under,
)

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch._scaling.extra_state import FORMAT_VERSION


def through_torch(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, **options)


def loaded(state, device):
    model = small_model(device)
    model.load_state_dict(state, strict=True)
    return model


COPIES = {
    "weights_only": lambda m, d: loaded(through_torch(m.state_dict(), map_location="cpu"), d),
    "safetensors": lambda m, d: loaded(
        safetensors.torch.load(safetensors.torch.save(m.state_dict())), d
    ),
    "deepcopy": lambda m, d: copy.deepcopy(m),
    "pickle": lambda m, d: pickle.loads(pickle.dumps(m)),
    "moved": lambda m, d: copy.deepcopy(m).cpu().to(d),
}


@pytest.mark.parametrize("how", COPIES)
def test_resumes_bit_for_bit(device, how):
    model = trained(device)
    twin = COPIES[how](model, device)
    assert_same_run(list(twin.state_dict().values()), list(model.state_dict().values()))
    runs = [train(m, under("delayed")(m), range(3, 5)) for m in (twin, model)]
    assert_same_run(*runs)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_still_opens(device, version):
    """Each file was saved by the release that introduced its format, and never changes."""
    saved = torch.load(Path(__file__).with_name("data") / f"format-{version}.pt")
    model = loaded(saved["state_dict"], device)
    assert_same_run([t.cpu() for t in scales_of(model)], saved["scales"])
    with torch.no_grad():
        assert error(under("delayed")(model)(batch(3, device) * 4), saved["next output"]) < 0.06


def test_loading_rewinds_in_place(device):
    model = small_model(device)
    start = copy.deepcopy(model.state_dict())
    first = train(model, under("delayed")(model))
    scale, end = model[0].fp8_meta["scaling_fwd"].scale, copy.deepcopy(model.state_dict())
    model.load_state_dict(start)
    assert_same_run(train(model, under("delayed")(model)), first)
    model.load_state_dict(end)
    assert model[0].fp8_meta["scaling_fwd"].scale is scale


def test_takes_the_state_dict_of_nn_linear(device):
    plain, ours = torch.nn.Linear(8, 4, device=device), te.Linear(8, 4, device=device)
    ours.load_state_dict(plain.state_dict(), strict=True)
    x = torch.randn(3, 8, device=device)
    torch.testing.assert_close(ours(x), plain(x))
    assert under("current")(ours)(x).shape == (3, 4) and ours.get_extra_state().numel() == 0


def test_layout_is_the_one_that_megatron_opens():
    mlp = trained("cpu")[1]
    state = pickle.loads(mlp.get_extra_state().numpy().tobytes())
    assert state["recipe"] == recipe.DelayedScaling(amax_history_len=4)
    assert state["extra_fp8_variables"]["num_gemms"] == 2
    names = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
    assert_same_run([state[name] for name in names], scales_of(mlp))


@pytest.mark.parametrize("length", [2, 9])
def test_another_history_length_keeps_the_newest(device, length):
    model = loaded(trained(device).state_dict(), device)
    old = model[0].fp8_meta["scaling_fwd"].amax_history.to(device)
    with torch.no_grad(), te.autocast(recipe=recipe.DelayedScaling(amax_history_len=length)):
        model(batch(0, device))
    new = model[0].fp8_meta["scaling_fwd"].amax_history
    kept = min(length - 1, 3)
    assert len(new) == length and torch.equal(new[-kept:], old[-kept:])


@pytest.mark.parametrize(("source", "target"), [("gfx942", "gfx950"), ("gfx950", "gfx942")])
def test_moves_between_fp8_flavours(source, target):
    with cpu_as(source):
        model = trained("cpu")
        state, scale = model.state_dict(), model[0].fp8_meta["scaling_fwd"].scale[0].item()
    with cpu_as(target), torch.no_grad():
        model = loaded(state, "cpu")
        assert error(under("delayed")(model)(batch(1, "cpu")), model(batch(1, "cpu"))) < 0.15
    ratio = 448 / 240 if source == "gfx942" else 240 / 448
    assert model[0].fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(scale * ratio)


@pytest.mark.parametrize(
    "content", [None, {"recipe": recipe.Float8CurrentScaling(), "extra_fp8_variables": {}}]
)
def test_older_ways_of_saving_no_state(content):
    module = te.Linear(4, 4)
    module.set_extra_state(torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8))
    assert module.get_extra_state().numel() == 0


class Command:
    def __reduce__(self):
        return os.putenv, ("NEVER_SET", "1")


def edited(raw, edit):
    state = pickle.loads(raw)
    edit(state)
    return pickle.dumps(state)


DAMAGE = {
    "putenv, which is not allowed": lambda raw: pickle.dumps(Command()),
    "not a scaling state": lambda raw: raw[: len(raw) // 2],
    "format version 2": lambda raw: edited(
        raw, lambda s: s["extra_fp8_variables"].update(format_version=2)
    ),
    "lacks 'scale_bwd'": lambda raw: edited(raw, lambda s: s.pop("scale_bwd")),
    "scale_fwd has shape": lambda raw: edited(raw, lambda s: s.update(scale_fwd=torch.ones(7))),
    "format version 3; upgrade": lambda raw: edited(
        raw, lambda s: s["extra_fp8_variables"].update(format_version=3, new=Command())
    ),
    "names os.system": lambda raw: b"cos\nsystem\n(S'true'\ntR.",
    "fp8_flavour is 'other'": lambda raw: edited(
        raw, lambda s: s["extra_fp8_variables"].update(fp8_flavour="other")
    ),
    "fp8_max_bwd is 3": lambda raw: edited(
        raw, lambda s: s["extra_fp8_variables"].update(fp8_max_bwd=3)
    ),
    "amax_history_fwd has shape": lambda raw: edited(
        raw, lambda s: s.update(amax_history_fwd=torch.ones(4, 2))
    ),
    "scale_fwd is no tensor": lambda raw: edited(raw, lambda s: s.update(scale_fwd=[1.0] * 3)),
    "not float32": lambda raw: edited(raw, lambda s: s.update(scale_fwd=torch.ones(3).int())),
    "impossible value": lambda raw: edited(raw, lambda s: s["scale_bwd"].zero_()),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_state_is_refused_and_changes_nothing(words):
    module = trained("cpu")[2]
    before = copy.deepcopy(module.state_dict())
    raw = DAMAGE[words](before["_extra_state"].numpy().tobytes())
    state = {**before, "weight": before["weight"] + 1}
    state["_extra_state"] = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    with pytest.raises(ValueError, match=words):
        module.load_state_dict(state)
    assert_same_run(list(module.state_dict().values()), list(before.values()))


@pytest.mark.parametrize("source", ["gfx942", "gfx950"])
def test_a_state_that_does_not_name_its_flavour_shows_it_by_its_maximum(source):
    with cpu_as(source):
        module = trained("cpu")[2]
    saved = module.get_extra_state()
    raw = edited(saved.numpy().tobytes(), lambda s: s["extra_fp8_variables"].pop("fp8_flavour"))
    fresh = te.Linear(48, 32)
    fresh.set_extra_state(extra_state_fuzz.as_tensor(raw))
    assert torch.equal(fresh.get_extra_state(), saved)


def test_an_oversized_state_is_refused_unread():
    huge = torch.zeros(1, dtype=torch.uint8).expand(1 << 40)
    with pytest.raises(ValueError, match=r"_extra_state has \d+ bytes, expected at most"):
        te.Linear(4, 4).load_state_dict({"_extra_state": huge}, strict=False)


def test_a_failed_load_stops_at_the_damaged_module():
    """As in torch.nn, the modules before it have loaded."""
    model, newer = trained("cpu"), trained("cpu")
    train(newer, under("delayed")(newer), range(3, 5))
    before, state = copy.deepcopy(model.state_dict()), newer.state_dict()
    state["1._extra_state"] = state["1._extra_state"][:-9]
    with pytest.raises(ValueError, match=r"1\._extra_state is not a scaling state"):
        model.load_state_dict(state)
    for name, got in model.state_dict().items():
        assert torch.equal(got, (state if name.startswith("0.") else before)[name]), name


def _doubling(depth):
    """A tuple of 2**depth leaves, in 5 bytes a level."""
    return b")" + b"q\0h\0\x86" * depth


def _with_value(key, value):
    return b"}\x8c\x13extra_fp8_variables}\x8c" + bytes([len(key)]) + key + value + b"ss."


BOMBS = {
    "a deep key": b"})" + b"\x85" * 1_000_000 + b"Ns.",
    "a deep value": _with_value(b"format_version", b")" + b"\x85" * 9000),
    "a doubling key": b"}" + _doubling(100) + b"Ns.",
    "a doubling set": b"\x8f(" + _doubling(100) + b"\x90.",
    "a doubling version": _with_value(b"format_version", _doubling(100)),
    "many marks": b"(" * 4_000_000,
    "many memos": b"N" + b"\x94" * 4_000_000 + b".",
    "a far memo": b"Nr\xff\xff\xff\x7f]a.",
    "long bytes": b"\x8e" + struct.pack("<Q", 1 << 40) + b".",
    "a long bytearray": b"\x96" + struct.pack("<Q", 1 << 40) + b".",
    "a long number": b"L" + b"9" * 1_000_000 + b"L\n.",
    "a long name": b"c" + b"a" * 1_000_000 + b"\nb\n.",
    "a name by number": b"\x82\x01.",
    "one storage many times": b"ctorch.storage\n_load_from_bytes\nq\0B\0\0\x10\0"
    + bytes(1 << 20)
    + b"\x85q\1"
    + b"h\0h\1R" * 3000
    + b".",
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_pickle_bomb_costs_little(name):
    raw, start = b"\x80\x04" + BOMBS[name], time.process_time()
    tracemalloc.start()
    try:
        assert not extra_state_fuzz.accepts(raw)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(raw) + (2 << 20)
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 2


def test_mutated_states_are_refused_or_usable():
    assert all(map(extra_state_fuzz.accepts, extra_state_fuzz.seeds()))
    accepted, slowest = extra_state_fuzz.run(1500, seed=0)
    assert 15 < accepted < 750 and slowest < 2


WEIGHT_RECIPES = {**RECIPES, "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True)}


def with_quantized_weights(mode, device="cpu", state=None):
    with te.quantized_model_init(recipe=WEIGHT_RECIPES[mode]):
        model = small_model(device)
    if state is not None:
        model.load_state_dict(through_torch(state, weights_only=True, map_location="cpu"))
    return model


def run_of(model, mode, steps):
    return train(model, te.autocast(recipe=WEIGHT_RECIPES[mode])(model), steps)


def values_of(model):
    return [p.detach() + 0 for p in model.parameters()]


@pytest.mark.parametrize("mode", WEIGHT_RECIPES)
def test_quantized_weights_resume_bit_for_bit(device, mode):
    model = with_quantized_weights(mode, device)
    run_of(model, mode, range(2))
    twins = [with_quantized_weights(mode, device, model.state_dict())]
    twins += [COPIES[how](model, device) for how in ("deepcopy", "pickle", "moved")]
    want = run_of(model, mode, range(2, 4))
    for twin in twins:
        weight = twin[2].weight
        assert type(weight) is type(model[2].weight) and isinstance(weight, torch.nn.Parameter)
        assert_same_run(run_of(twin, mode, range(2, 4)), want)


@pytest.mark.parametrize("mode", WEIGHT_RECIPES)
def test_state_dicts_pass_between_plain_and_quantized_weights(device, mode):
    model, plain = with_quantized_weights(mode, device), small_model(device)
    first = copy.deepcopy(plain.state_dict())
    want = values_of(model)
    run_of(model, mode, range(1))
    plain.load_state_dict(through_torch(model.state_dict(), weights_only=True))
    assert type(plain[2].weight) is torch.nn.Parameter
    assert_same_run(values_of(plain), values_of(model))
    model.load_state_dict(first)
    assert_same_run(values_of(model), want)


@pytest.mark.parametrize("mode", WEIGHT_RECIPES)
@pytest.mark.parametrize(("source", "target"), [("gfx942", "gfx950"), ("gfx950", "gfx942")])
def test_quantized_weights_move_between_fp8_flavours(mode, source, target):
    with cpu_as(source):
        model = with_quantized_weights(mode)
        run_of(model, mode, range(2))
        state, values = copy.deepcopy(model.state_dict()), values_of(model)
        want = run_of(model, mode, range(2, 3))[0]
    with cpu_as(target):
        moved = with_quantized_weights(mode, state=state)
        assert mode == "nvfp4" or ("FNUZ" in repr(moved[2].weight)) == (target == "gfx942")
        for got, old in zip(values_of(moved), values):  # only FNUZ's least bit can be lost
            allowed = 0 if source == "gfx950" else old.abs().max() * 2**-10 / 239
            assert (got - old).abs().max() <= allowed
        there, arrived = copy.deepcopy(moved.state_dict()), values_of(moved)
        assert error(run_of(moved, mode, range(2, 3))[0], want) < 0.15
    with cpu_as(source):
        assert_same_run(values_of(with_quantized_weights(mode, state=there)), arrived)


@pytest.mark.parametrize(("number", "weights_only"), [(1, False), (2, False), (3, True)])
def test_earlier_files_of_fp8_weights_still_open(device, number, weights_only):
    """None of them ever changes. The first is from before `quantized_model_init`, and has weights
    that quantizers made. The third is the first of the pickles that `weights_only` takes."""
    path = Path(__file__).with_name("data") / f"fp8-weights-{number}.pt"
    saved = torch.load(path, weights_only=weights_only)
    assert torch.equal(saved["storage"].dequantize(), saved["mxfp8"]["values"])
    for mode in RECIPES:
        state, values = saved[mode]["state_dict"], saved[mode]["values"]
        with te.quantized_model_init(recipe=RECIPES[mode]):
            module = te.Linear(40, 8, device=device)
        module.load_state_dict(state)
        assert torch.equal(module.weight.cpu(), values)
        assert ("scaling_fwd" in module.fp8_meta) == (mode == "delayed")
        state["weight"][0].neg_()
        assert error(state["weight"][0], -values[0]) < 1e-6


def test_a_whole_layer_pickled_by_an_earlier_release_goes_on_training():
    """The file never changes. It has the layer after two steps, and the results of two more."""
    saved = torch.load(Path(__file__).with_name("data") / "pickled-layer-1.pt", weights_only=False)
    layer = saved["layer"]
    for x, want in saved["steps"]:
        y = under("delayed")(layer)(x.requires_grad_())
        y.square().sum().backward()
        assert max(map(error, (y, x.grad), want)) < 0.02
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    for got, want in zip(scales_of(layer), saved["scales"], strict=True):
        torch.testing.assert_close(got, want, rtol=0.1, atol=0)
