"""Libraries that use this one, unmodified. `make test LEVEL=2` installs them."""

import importlib.util

import megatron_gpt
import pytest
import torch
from megatron_gpt import TEXT
from ranks import on_ranks
from training import scales_of

import transformer_engine.pytorch as te

pytestmark = pytest.mark.level2


def train_megatron(folder):
    megatron_gpt.start()
    # The last of 20 losses, with NVIDIA Transformer Engine 2.20.2 on one H100.
    dense = megatron_gpt.train("delayed", False, 20)
    assert dense[-1] == pytest.approx(2.9361, rel=0.01)
    want = megatron_gpt.train("none", True, 2)
    for recipe in ("tensorwise", "blockwise", "mxfp8", "delayed"):
        losses = megatron_gpt.train(
            recipe, True, 2, folder / "saved" if recipe == "delayed" else None
        )
        assert losses == pytest.approx(want, rel=0.01), recipe
    megatron_gpt.check_operations()
    for kind in ("pipeline_model_parallel_size", "context_parallel_size"):
        megatron_gpt.divide(**{kind: 2})
        assert megatron_gpt.train("delayed", False, 3) == pytest.approx(dense[:3], rel=0.002), kind
    all_experts = megatron_gpt.train("delayed", True, 3)
    megatron_gpt.divide(context_parallel_size=2, expert_model_parallel_size=2)
    assert megatron_gpt.train("delayed", True, 3) == pytest.approx(all_experts, rel=0.002)
    megatron_gpt.check_resuming_with_all_experts(folder / "experts")


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="megatron-core is absent")
def test_megatron_on_two_ranks(tmp_path):
    for name in ("saved", "experts"):
        (tmp_path / name).mkdir()
    on_ranks(2, train_megatron, tmp_path)


def test_accelerate_trains_saves_and_restores(tmp_path):
    accelerate, transformers = map(pytest.importorskip, ("accelerate", "transformers"))
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    model = transformers.GPTNeoXForCausalLM(
        transformers.GPTNeoXConfig(num_attention_heads=2, **sizes)
    )
    handler = accelerate.utils.TERecipeKwargs(fp8_format="HYBRID", amax_history_len=16)
    accelerator = accelerate.Accelerator(mixed_precision="fp8", kwargs_handlers=[handler])
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-3))

    def step(seed):
        tokens = TEXT[seed * 64 :][:256].view(4, 64).to(accelerator.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = [step(seed) for seed in range(10)]
    assert losses[-1] < 0.8 * losses[0]
    assert not any(isinstance(m, (torch.nn.Linear, torch.nn.LayerNorm)) for m in model.modules())
    assert all(m.fp8 for m in model.modules() if isinstance(m, te.Linear))
    accelerator.save_state(tmp_path)
    want = [step(10), step(11)]
    accelerator.load_state(tmp_path, strict=False)  # it drops all but one of the empty states
    assert [step(10), step(11)] == pytest.approx(want, rel=1e-4)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def fit(model, optimizer, x, backward=torch.Tensor.backward):
    losses = []
    for _ in range(60):
        loss = (model(x).float() - x.flip(-1)).square().mean()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0], losses


def test_lightning_converts_and_trains(device):
    fabric = pytest.importorskip("lightning.fabric")
    options = {"weights_dtype": torch.bfloat16, "recipe": {"fp8_format": "HYBRID"}}
    precision = fabric.plugins.TransformerEnginePrecision(**options, replace_layers=True)
    trainer = fabric.Fabric(accelerator=device, devices=1, plugins=precision)
    with trainer.init_module():
        model = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.Linear(32, 32))
    wrapped = trainer.setup(model)
    optimizer = trainer.setup_optimizers(torch.optim.Adam(model.parameters(), 0.01))
    fit(wrapped, optimizer, torch.randn(16, 32, device=device), trainer.backward)
    assert [type(layer) for layer in model] == [te.LayerNorm, te.Linear]
    assert model[1].fp8 and scales_of(model)[2][0] != 1


def test_peft_trains_adapters_over_frozen_layers(device):
    peft = pytest.importorskip("peft")
    kinds = (te.LayerNormLinear, te.LayerNormMLP, te.Linear)
    model = torch.nn.Sequential(*(kind(32, 32, device=device) for kind in kinds))
    base = {p: p.detach().clone() for p in model.parameters()}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["0", "1", "2"]))
    adapters = {p: p.detach().clone() for p in adapted.parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(adapters, 0.02)
    fit(te.autocast()(adapted), optimizer, torch.randn(16, 32, device=device))
    assert len(adapters) == 6 and not any(torch.equal(p, old) for p, old in adapters.items())
    assert all(torch.equal(p, old) for p, old in base.items()) and len(scales_of(model)) == 12
