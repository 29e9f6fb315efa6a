"""`convert`, on tiny random models of Transformers."""

import copy
import inspect

import pytest
import torch
from training import assert_same_run, error, scales_of, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import convert

pytestmark = pytest.mark.level2

TOKENS = torch.arange(3, 3 + 2 * 9).view(2, 9)
COMMON = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def build(transformers, device):
    def build(kind="llama"):
        sizes = GPT2 if kind == "gpt2" else LLAMA
        config = transformers.AutoConfig.for_model(kind, **COMMON, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        with torch.no_grad():  # so that no bias is 0 and no gain is 1
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        return model.to(device).eval(), copy.deepcopy(model)

    return build


def step(model, mode="plain"):
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    with under(mode):
        output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return [output.logits, *(p.grad for p in model.parameters() if p.requires_grad)]


def assert_alike(model, original):
    for got, want in zip(step(model), step(original), strict=True):
        assert error(got, want) < 1e-4


@pytest.mark.parametrize(
    ("kind", "fused"),
    [(kind, [3, 3]) for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "granite")]
    + [("gemma3_text", [3, 3]), ("phi3", [1, 1]), ("olmo2", []), ("gpt2", [])],
)
def test_a_family_computes_what_it_did(build, kind, fused):
    model, original = build(kind)
    report = convert(model)
    assert [len(layers) for layers in report.fused.values()] == fused * 2
    embeddings = {name for name, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    assert set(report.left_alone) == {"lm_head", *embeddings}
    assert_alike(model, original)
    assert 1e-3 < error(step(model, "current")[0], step(original)[0]) < 0.2
    assert all(m.fp8 for name, m in model.named_modules() if name.endswith(".fused"))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_it_generates_and_saves_for_plain_transformers(build, transformers, kind, tmp_path):
    model, original = build(kind)
    convert(model, head=True)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    step(model, "delayed")
    options = {"inputs": TOKENS.to(model.device), "max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (torch.stack(m.generate(**options).logits) for m in (model, original))
    assert error(got, want) < 1e-5
    with under("block"):  # with a scale for each token, a cache changes no cast
        cached, whole = (model.generate(**options, use_cache=c).logits for c in (True, False))
    assert error(cached[-1], whole[-1]) < 0.02 and error(cached[0], want[0]) > 1e-3

    model.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded, info = load(tmp_path, output_loading_info=True)
    assert not any(info.values()) and type(loaded) is type(original)
    assert loaded.config.architectures == [type(original).__name__]
    assert_same_run(step(loaded.to(model.device)), step(original))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(build, reentrant):
    model, plain = build()
    convert(model.train()), convert(plain.train())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls, layer = [], model.model.layers[0]
    layer.self_attn.o_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        assert_same_run(step(model, "delayed"), step(plain, "delayed"))
    assert_same_run(scales_of(model), scales_of(plain))
    assert len(calls) == 4 and layer.self_attn.fused.fp8


def test_hidden_states_and_a_larger_vocabulary(build):
    model, original = build()
    convert(model, head=True)
    tokens = TOKENS.to(model.device)
    with torch.no_grad():
        got, want = (m(tokens, output_hidden_states=True).hidden_states for m in (model, original))
    assert error(torch.stack(got), torch.stack(want)) < 1e-5
    step(model, "current")
    assert model.model.layers[0].self_attn.fused.fp8  # despite the hooks that this has left
    signatures = [inspect.signature(m.model.layers[0].forward) for m in (model, original)]
    assert signatures[0] == signatures[1]
    for each in (model, original):
        torch.manual_seed(0)
        each.resize_token_embeddings(70, mean_resizing=False)
    assert_alike(model, original)


@pytest.mark.parametrize("first", ["convert", "peft"])
def test_lora(build, first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, original = build()
    if first == "convert":
        convert(model)
    model, original = adapted(model), adapted(original)
    if first == "peft":
        convert(model, filter=lambda name, _: "lora_" not in name)
    assert_alike(model, original)
    step(model, "current")
    layer = model.base_model.model.model.layers[0]
    assert layer.mlp.fused.fp8 and layer.self_attn.v_proj.base_layer.fp8
    if first == "peft":
        assert (
            error(*(m.merge_and_unload()(TOKENS.to(m.device))[0] for m in (model, original))) < 1e-5
        )


def test_trainer_updates_the_scales_of_a_wrapped_forward(build, transformers, tmp_path):
    pytest.importorskip("accelerate")
    model, _ = build()
    convert(model)
    model.forward = te.autocast()(model.forward)
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in TOKENS]
    options = {"max_steps": 3, "learning_rate": 0.01, "use_cpu": model.device.type == "cpu"}
    arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    meta = model.model.layers[0].mlp.fused.fp8_meta
    assert meta["scaling_fwd"].scale[0] > 1 and meta["scaling_bwd"].scale[0] > 1


def test_t5_in_float16_keeps_its_residual_in_float32(transformers):
    from transformers.models.t5.modeling_t5 import T5LayerFF

    model = T5LayerFF(transformers.T5Config(d_model=32, d_ff=48)).half().eval()
    x = torch.randn(4, 32) * 1e5
    want = model(x) - x
    assert convert(model).fused and error(model(x) - x, want) < 0.05


def test_accelerate_takes_it_as_converted(build):
    accelerate = pytest.importorskip("accelerate")
    for kind in ("llama", "gpt2"):
        model, _ = build(kind)
        convert(model)
        assert accelerate.utils.has_transformer_engine_layers(model)


def test_the_norms_of_t5_and_cohere(transformers):
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    model = torch.nn.Sequential(T5LayerNorm(32).half(), CohereLayerNorm(32))
    x = torch.randn(4, 32) * 1e6  # beyond float16, as T5's residuals are
    want = model[0](x)
    assert list(convert(model).left_alone) == ["1"] and isinstance(model[0], te.RMSNorm)
    assert model[0](x).dtype == want.dtype and error(model[0](x), want) < 1e-3
