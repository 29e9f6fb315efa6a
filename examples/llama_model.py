"""A byte-level Llama made of `te.TransformerLayer`."""

from __future__ import annotations

from functools import partial

import torch
from corpus import VOCABULARY
from llama_runs import Size
from torch import Tensor

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Recipe


class Llama(torch.nn.Module):
    """Float32 weights, bf16 activations, and FP8 in the layers' linear maps under a recipe."""

    angles: Tensor

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.kv_heads, self.head_size = size.kv_heads, size.hidden // size.heads
        init = partial(torch.nn.init.normal_, std=0.02)
        self.embedding = torch.nn.Embedding(VOCABULARY, size.hidden, device=device)
        init(self.embedding.weight)
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                size.hidden,
                size.ffn,
                size.heads,
                num_gqa_groups=size.kv_heads,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                init_method=init,
                output_layer_init_method=partial(init, std=0.02 / (2 * size.layers) ** 0.5),
                layer_number=number,
                bias=False,
                normalization="RMSNorm",
                activation="swiglu",
                fuse_qkv_params=True,
                attn_input_format="bshd",
                device=device,
            )
            for number in range(1, size.layers + 1)
        )
        self.head = te.LayerNormLinear(
            size.hidden,
            VOCABULARY,
            init_method=init,
            bias=False,
            normalization="RMSNorm",
            device=device,
        )
        angles = te.RotaryPositionEmbedding(self.head_size)(size.sequence)
        self.register_buffer("angles", angles.to(device), persistent=False)

    def forward(
        self, tokens: Tensor, recipe: Recipe | None, cache: te.InferenceParams | None = None
    ) -> Tensor:
        """Take int64 [batch, sequence] to float32 logits of [batch, sequence, 256]."""
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.embedding(tokens)
            with te.autocast(enabled=recipe is not None, recipe=recipe):
                for layer in self.layers:
                    x = layer(x, rotary_pos_emb=self.angles, inference_params=cache)
            return self.head(x).float()  # in bf16: an error in a logit is an error in the loss

    def loss(self, windows: Tensor, recipe: Recipe | None) -> Tensor:
        """Return the mean loss, in nats a byte, of predicting uint8 [batch, sequence + 1]."""
        windows = windows.to(self.angles.device).long()
        logits = self(windows[:, :-1], recipe)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompt: bytes, count: int, seed: int, temperature: float = 0.6) -> bytes:
        """Return `prompt` and `count` more bytes, sampled in bf16 with a KV cache."""
        text, width, device = list(prompt), len(self.angles), self.angles.device
        generator = torch.Generator().manual_seed(seed)
        cache = te.InferenceParams(1, width, self.kv_heads, self.head_size, torch.bfloat16)
        new = text[-width:]
        for _ in range(count):
            cache.pre_step({0: len(new)})
            logits = self(torch.tensor([new], device=device), None, cache)[0, -1].cpu()
            weights = (logits / temperature).softmax(-1)
            new = [int(torch.multinomial(weights, 1, generator=generator))]
            text += new
            if cache.sequences[0] == width:  # the model never trained on later positions
                cache.reset()
                new = text[-(width // 2) :]
        return bytes(text)
