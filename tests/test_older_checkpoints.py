"""Checkpoints from earlier versions of NVIDIA's engine."""

import copy
import io
import random
import time
import zipfile

import pytest
import torch
from conftest import cpu_as
from extra_state_fuzz import accepts, mutations
from older_states import archived, as_version_1, content_of
from training import assert_same_run, batch, scales_of, small_model, train, trained, under

import transformer_engine.pytorch as te


def version_1_of(model):
    state = copy.deepcopy(model.state_dict())
    for name, module in model.named_modules():
        if (key := f"{name}._extra_state".lstrip(".")) in state:
            state[key] = archived(as_version_1(content_of(module)) if len(state[key]) else None)
    return state


def test_version_1_loads_with_no_unsafe_switch_and_continues(device):
    model, twin = trained(device), small_model(device)
    file = io.BytesIO(archived(version_1_of(model)).getvalue())
    with torch.serialization.safe_globals([io.BytesIO]):
        twin.load_state_dict(torch.load(file, weights_only=True))
    assert_same_run(*(train(m, under("delayed")(m), range(3, 5)) for m in (twin, model)))


def test_version_1_without_fp8(device):
    layer, twin = (te.TransformerLayer(32, 48, 2, device=device) for _ in range(2))
    under("delayed")(twin)(batch(0, device).reshape(-1, 1, 32))
    twin.load_state_dict(version_1_of(layer))
    assert_same_run(list(twin.parameters()), list(layer.parameters()))
    assert {value for scales in scales_of(twin) for value in scales.flatten().tolist()} == {0, 1}


def test_version_1_with_fnuz_scales():
    with cpu_as("gfx942"):
        model = trained("cpu")
    twins = small_model("cpu"), small_model("cpu")
    for twin, state in zip(twins, (model.state_dict(), version_1_of(model))):
        twin.load_state_dict(state)
    assert_same_run(*(train(twin, under("delayed")(twin), range(3, 5)) for twin in twins))


def files_of(stream):
    with zipfile.ZipFile(stream) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(f"archive/{name}", data)
    return stream


def with_files(content, **changes):
    files = files_of(archived(content))
    return zipped(files | {name.replace("_", "/"): data for name, data in changes.items()})


def with_a_flipped_bit(content):
    raw = bytearray(archived(content).getvalue())
    raw[raw.index(content["scale_fwd"].numpy().tobytes())] ^= 1
    return io.BytesIO(raw)


DAMAGE = {
    "names builtins.print|names __builtin__.print": lambda c: archived(c | {"more": print}),
    "not a zip file": lambda c: io.BytesIO(archived(c).getvalue()[:-40]),
    "File is not a zip file": lambda c: io.BytesIO(),
    "Bad CRC-32": with_a_flipped_bit,
    "is compressed": lambda c: zipped(files_of(archived(c)), zipfile.ZIP_DEFLATED),
    "not little-endian": lambda c: with_files(c, byteorder=b"big"),
    "is cut short": lambda c: with_files(c, data_0=bytes(4)),
    "names torch.IntStorage": lambda c: archived(c | {"scale_fwd": torch.ones(3).int()}),
    "lacks 'data.pkl'": lambda c: zipped({"other": b""}),
    "over 10000 files": lambda c: zipped(dict.fromkeys(range(10_001), b"")),
    "expected at most": lambda c: io.BytesIO(bytes((64 << 20) + 1)),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_archive_is_refused_and_changes_nothing(words):
    module = trained("cpu")[2]
    before = copy.deepcopy(module.state_dict())
    damaged = DAMAGE[words](as_version_1(content_of(module)))
    with pytest.raises(ValueError, match=f"_extra_state .*({words})"):
        module.load_state_dict({**before, "weight": before["weight"] + 1, "_extra_state": damaged})
    assert_same_run(list(module.state_dict().values()), list(before.values()))


def test_mutated_archives_are_refused_or_usable():
    stream = archived(as_version_1(content_of(trained("cpu")[2])))
    files, draw, start = files_of(stream), random.Random(0), time.process_time()
    pickles = mutations(400, seed=0, sources=[files["data.pkl"]])
    assert 4 < sum(accepts(zipped(files | {"data.pkl": raw})) for raw in pickles) < 300
    accepted = 0
    for _ in range(400):
        raw = bytearray(stream.getvalue())
        raw[-draw.randrange(1, 900)] = draw.choice((0, 255, draw.randrange(256)))  # the directory
        accepted += accepts(io.BytesIO(raw))
    assert 4 < accepted < 396 and time.process_time() - start < 20
