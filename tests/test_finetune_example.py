"""examples/finetune_hf.py, on a tiny random Llama whose tokens are bytes."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.level2

TEXT = "".join(f"Line {i}: the naïve fox jumps over the lazy dog.\n" for i in range(40))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    folder, by_bytes = tmp_path_factory.mktemp("model"), tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: i for i, byte in enumerate(sorted(by_bytes.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = by_bytes(), tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(config)
    attention = llama.model.layers[0].self_attn  # two large features cancel, unless rounded apart
    attention.v_proj.weight.data[:2] = 1e4 * attention.v_proj.weight.data[0]
    attention.o_proj.weight.data[:, 1] = -attention.o_proj.weight.data[:, 0]
    llama.save_pretrained(folder)
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[1] / "examples")
    example = importlib.import_module("finetune_hf")

    def run(*flags, encoding="utf-8"):
        (tmp_path / "text.txt").write_text(TEXT, encoding)
        usual = ["--model", model, "--text", tmp_path / "text.txt", "--sequence", 32]
        return example.main([str(flag) for flag in (*usual, *flags)]), capsys.readouterr()

    return run


def perplexities(output):
    rows = re.findall(r"^  (original|converted|FP8, \w+).* (\d+\.\d{4})\b", output, re.MULTILINE)
    return [(name, float(value)) for name, value in rows]


def test_it_measures_trains_reports_and_saves(run, tmp_path):
    files = ["--out", tmp_path / "tuned", "--numerics", tmp_path / "numerics"]
    status, output = run("--recipe", "all", "--steps", 6, "--learning-rate", 0.01, *files)
    (_, original), (_, converted), *in_fp8, (_, trained) = perplexities(output.out)
    assert status == 0 and converted == pytest.approx(original, rel=1e-3) and len(in_fp8) == 4
    assert all(0 < abs(value / original - 1) < 0.03 for _, value in in_fp8)
    assert trained < 0.5 * original
    recorded = json.loads((tmp_path / "numerics.json").read_text())["tensors"]
    assert [t["layer"].removeprefix("model.layers.") for t in recorded[::3]] == [
        "0.self_attn.q_proj",
        "0.self_attn.k_proj",
        "0.mlp.gate_proj+up_proj",
        "0.mlp.down_proj",
        "1.self_attn.q_proj+k_proj+v_proj",
        "1.self_attn.o_proj",
        "1.mlp.gate_proj+up_proj",
        "1.mlp.down_proj",
    ]

    _, again = run("--model", tmp_path / "tuned", "--steps", 0, "--all-layers", encoding="utf-16")
    assert "filter" in output.out and "filter" not in again.out
    assert perplexities(again.out)[0][1] == pytest.approx(trained, rel=0.03)


def test_what_a_user_can_mend_is_said_in_one_line(run):
    cases = [
        (run(encoding="cp1252"), "is not UTF-8 at byte 14"),
        (run("--sequence", 2000), "needs twice --sequence"),
        (run("--sequence", 5000), "at most 2048 tokens"),
        (run("--text", "absent.txt"), "cannot read absent.txt"),
    ]
    for (status, output), message in cases:
        assert status == 1 and message in output.err.splitlines()[-1]
