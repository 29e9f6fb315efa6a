"""examples/train_llama.py, on a model small enough for a test."""

import codecs
import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TEXT = "".join(f"Line {i}: the naïve fox jumps over the lazy dog.\n" for i in range(40))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    module = importlib.import_module("train_llama")
    shared = importlib.import_module("llama_runs")
    monkeypatch.setitem(shared.SIZES, "tiny", shared.Size(1, 64, 64, 2, 1, 32, 4, 1e-2, 2, 10))
    monkeypatch.setattr("llama_runs._SAMPLE_BYTES", 4)
    deterministic = torch.are_deterministic_algorithms_enabled()
    threads = torch.get_num_threads()
    yield module
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(deterministic)


@pytest.fixture
def train(example, tmp_path):
    """Run the example with its output in a folder `out`, and return the exit status."""
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def run(*flags, out="out", device="cpu"):
        files = ["--text", tmp_path / "text.txt", "--out", tmp_path / out]
        return example.main(
            [str(x) for x in ("--size", "tiny", "--device", device, *files, *flags)]
        )

    return run


def runs(folder):
    return json.loads((folder / "tiny" / "summary.json").read_text())["runs"]


def assert_same_runs(first, second):
    for name, run in runs(first).items():
        for key in "losses", "held_out_loss", "sample":
            assert run[key] == runs(second)[name][key]
        a, b = (torch.load(out / "tiny" / f"{name}.pt")["state"] for out in (first, second))
        torch.testing.assert_close(a["model"], b["model"], rtol=0, atol=0)
        torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)


def test_every_recipe_learns(train, tmp_path, capsys, device):
    assert train("--recipe", "all", "--steps", 16, device=device) == 0
    results, printed = runs(tmp_path / "out"), capsys.readouterr().out
    for name in "bf16", "delayed", "current", "block", "mxfp8":
        assert name in results or "Leaving out" in printed
    for name, run in results.items():
        assert run["held_out_loss"] < 0.6 * run["losses"][0]
        assert run["tokens_per_second"] > 0 and run["peak_bytes"] > 0
        assert name == "bf16" or run["losses"] != results["bf16"]["losses"]
        assert run["losses"][0] == pytest.approx(results["bf16"]["losses"][0], rel=0.01)
    assert "held-out loss" in printed and "attention: " in printed
    assert (tmp_path / "out" / "tiny" / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_stopped_run_resumes_bit_for_bit(train, example, tmp_path, monkeypatch, capsys, device):
    assert train(out="whole", device=device) == 0
    step = example.Run._step

    def interrupted(run):
        if run.recipe is not None and len(run.losses) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        step(run)

    monkeypatch.setattr(example.Run, "_step", interrupted)
    assert train(device=device) == 1
    assert "delayed is saved after step 4" in capsys.readouterr().err
    assert train(device=device) == 0
    assert "delayed: resumed after step 4 of 10" in capsys.readouterr().out
    assert_same_runs(tmp_path / "whole", tmp_path / "out")


def test_more_steps_equal_a_longer_run(train, tmp_path, capsys, device):
    assert train(out="whole", device=device) == 0
    assert train("--steps", 5, device=device) == 0
    assert train(device=device) == 0
    assert "delayed: resumed after step 3 of 10" in capsys.readouterr().out
    assert_same_runs(tmp_path / "whole", tmp_path / "out")


def test_the_sample_follows_the_full_forward_pass(example, device):
    llama = importlib.import_module("llama_model")
    size = llama.Size(2, 64, 64, 2, 1, 8, 4, 1e-2, 2, 10)
    model, seen = llama.Llama(size, torch.device(device)).eval(), []
    hook = model.register_forward_hook(lambda _, inputs, out: seen.append((inputs[0], out[0, -1])))
    text = model.generate(b"Line", 8, seed=0)
    hook.remove()
    assert [tokens.shape[1] for tokens, _ in seen] == [4, 1, 1, 1, 1, 4, 1, 1]
    for index, (_, logits) in enumerate(seen):
        context = torch.tensor([list(text[0 if index < 5 else 5 : 4 + index])], device=device)
        torch.testing.assert_close(logits, model(context, None)[0, -1], rtol=0, atol=0.01)


def test_a_finished_run_is_only_reported(train, tmp_path):
    assert train("--steps", 3) == 0
    first = runs(tmp_path / "out")
    assert train("--steps", 3) == 0
    assert runs(tmp_path / "out") == first


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--steps", 4, "--seed", 1], "--seed was 0 and is now 1"), (["--steps", 1], "too far along")],
)
def test_other_settings_are_refused_unless_fresh(flags, message, train, capsys):
    assert train("--steps", 4) == 0
    assert train(*flags) == 1
    assert message in capsys.readouterr().err
    assert train(*flags, "--fresh") == 0


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_damaged_checkpoint_is_refused(keep, train, tmp_path, capsys):
    assert train("--steps", 1) == 0
    path = tmp_path / "out" / "tiny" / "delayed.pt"
    path.write_bytes(path.read_bytes()[:keep])
    assert train("--steps", 1) == 1
    assert "delayed.pt is damaged" in capsys.readouterr().err


def test_a_card_without_fp8_is_told_why(example, capsys):
    assert importlib.import_module("llama_command").usable_recipes(["delayed"], "no FP8") == []
    assert "Leaving out delayed: no FP8" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_encodings_and_line_ends_give_one_text(encoding, example, tmp_path):
    (tmp_path / "plain").write_bytes(TEXT.encode())
    (tmp_path / "other").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    load_corpus = importlib.import_module("corpus").load_corpus
    plain, other = (load_corpus(tmp_path / name, 32) for name in ("plain", "other"))
    assert plain.digest == other.digest


def test_text_that_is_not_unicode_trains(train, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode("latin-1"))
    assert train("--steps", 1) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "has 0 bytes"),
        (b"short", "needs at least"),
        (codecs.BOM_UTF16_LE + b"odd", "starts as utf-16"),
    ],
)
def test_bad_text(content, message, train, tmp_path, capsys):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    assert train("--text", tmp_path / "bad") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--steps", 0], ["--seed", -1], ["--device", "cuda:99"]])
def test_bad_flags(flags, train, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(*flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_runs_as_a_script_on_the_default_text(tmp_path):
    command = [sys.executable, EXAMPLES / "train_llama.py", "--steps", "2", "--out", tmp_path]
    path = os.pathsep.join(entry for entry in sys.path if entry)
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Python's help topics" in done.stdout and "tokens per second" in done.stdout
