"""Layers and whole models, through the API that both engines have, and in plain PyTorch."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from typing import Any

import plain
import torch
import torch.nn.functional as F
from case import BF16_LAYERS, FP8_LAYERS, ONE_OP, RECIPES, Case, recipe_of
from rows import Size
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_tools import BF16, GPU, Function, graphed, learning, normal, passes, require, widened

import transformer_engine.pytorch as te

PLACE = {"params_dtype": BF16["dtype"], "device": BF16["device"]}
FP8_PRODUCT = 0.08  # rounding to E4M3 and E5M2 is off by 2.7% and 5.3%


def under(variant: str, function: Function) -> Function:
    if (name := variant.partition(" ")[0]) in RECIPES:
        require(name)
    recipe = recipe_of(name)

    def call(*arguments: Any) -> Any:
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            return function(*arguments)

    return call


def products(variant: str, call: Function, exact: Function, x: Tensor, module: Any) -> Case:
    weights = list(module.parameters())
    tolerance, kind = (FP8_PRODUCT, "fp8") if variant in RECIPES else (ONE_OP, "bf16")
    return passes(call, exact, [x], weights, tolerance, {kind: 6 * len(x) * weights[0].numel()})


def linear(who: str, variant: str, tokens: int, k: int, n: int) -> Case:
    ours = who == "te"
    module = te.Linear(k, n, bias=False, **PLACE) if ours else torch.nn.Linear(k, n, False, **BF16)
    call = under(variant, module) if ours else module
    return products(variant, call, F.linear, normal(tokens, k), module)


def experts(_: str, variant: str, splits: list[int], k: int, n: int) -> Case:
    def exact(x: Tensor, *weights: Tensor) -> Tensor:
        return torch.cat([part @ w.T for part, w in zip(x.split(splits), weights, strict=True)])

    module = te.GroupedLinear(len(splits), k, n, bias=False, **PLACE)
    call = under(variant, lambda x: module(x, splits))
    return products(variant, call, exact, normal(sum(splits), k), module)


def engine_layer(size: Size, number: int, mask: str) -> Any:
    return te.TransformerLayer(
        size.hidden, size.ffn, size.heads, size.kv_heads, hidden_dropout=0.0, attention_dropout=0.0,
        layer_number=number, self_attn_mask_type=mask, bias=False, normalization="RMSNorm",
        activation="swiglu", fuse_qkv_params=True, attn_input_format="bshd", **PLACE,
    )  # fmt: skip


class Stack:
    """Llama's layers, as one contender runs them."""

    def __init__(
        self, who: str, variant: str, size: Size, count: int, mask: str = "causal"
    ) -> None:
        self.fp8 = who == "torchao" or variant.startswith(tuple(RECIPES))
        self.tolerance = FP8_LAYERS if self.fp8 else BF16_LAYERS
        self.exact = partial(plain.exact_layers, size, who == "te")
        width, device = size.hidden // size.heads, BF16["device"]
        if who == "te":
            self.call = under(variant, self._engine)
            self.layers = [engine_layer(size, number + 1, mask) for number in range(count)]
            self.table = te.RotaryPositionEmbedding(width)(size.sequence).to(device)
        else:
            self.call, self.layers = self._plain, [plain.Block(size, **BF16) for _ in range(count)]
            self.table = plain.turns(size.sequence, width, device).bfloat16()
        self.weights = [weight for layer in self.layers for weight in layer.parameters()]
        for weight in self.weights:  # by the width, so that errors are alike at every size
            if weight.ndim == 2:
                torch.nn.init.normal_(weight, std=(weight.shape[1] * count**0.5) ** -0.5)
        for layer in self.layers:
            if "recomputed" in variant:
                layer.layernorm_mlp.checkpoint = True
            if who == "torchao":
                from torchao import float8  # type: ignore[import-untyped]

                require("current")
                config = float8.Float8LinearConfig(emulate=not GPU)
                float8.convert_to_float8_training(layer, config=config)
            if who in ("compile", "torchao"):
                layer.compile(dynamic=False, fullgraph=True)  # the layers share one compilation

    def _engine(self, x: Tensor, cache: Any = None) -> Tensor:
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.table, inference_params=cache)
        return x

    def _plain(self, x: Tensor, cache: Tensor | None = None) -> Tensor:
        table = self.table if cache is None else self.table[:, : cache.shape[3]][:, -x.shape[1] :]
        for number, layer in enumerate(self.layers):
            x = layer(x, table, None if cache is None else cache[number])
        return x


def layers(who: str, variant: str, size: Size) -> Case:
    stack = Stack(who, variant, size, 10 if "10x layers" in variant else 1)
    x = normal(size.batch * (10 if "10x tokens" in variant else 1), size.sequence, size.hidden)
    work = {"bf16": 7.0 * x.numel() * size.sequence * len(stack.layers)}  # of attention
    kind, weights = "fp8" if stack.fp8 else "bf16", sum(w.numel() for w in stack.weights)
    work[kind] = work.get(kind, 0) + 6 * len(x) * size.sequence * weights
    return passes(stack.call, stack.exact, [x], stack.weights, stack.tolerance, work)


class Llama:
    """The embedding is also the head, as in Llama 3.2 1B. Both are PyTorch's, for everyone."""

    def __init__(self, stack: Stack, size: Size, vocabulary: int) -> None:
        self.stack, self.embedding = stack, normal(vocabulary, size.hidden).requires_grad_()
        # A larger gain would give all the probability to the token that came in.
        self.gain = torch.full((size.hidden,), 4 / size.hidden, **BF16, requires_grad=True)
        self.weights = [self.embedding, self.gain, *stack.weights]
        self.tokens = torch.randint(vocabulary, (size.batch, size.sequence + 1)).to(BF16["device"])

    def logits(self, tokens: Tensor, cache: Any = None) -> Tensor:
        x = self.stack.call(F.embedding(tokens, self.embedding), cache)
        x = x if cache is None else x[:, -1:]
        return F.linear(F.rms_norm(x, self.gain.shape, self.gain, plain.EPS), self.embedding)

    def exact(self, tokens: Tensor, *weights: Tensor, first: int = 0) -> Tensor:
        x = self.stack.exact(weights[0][tokens], *weights[2:])
        return plain.exact_norm(x[:, first:], weights[1]) @ weights[0].T


def train(who: str, variant: str, size: Size, count: int, vocabulary: int) -> Case:
    model = Llama(Stack(who, variant, size, count), size, vocabulary)
    return learning(model.logits, model.exact, model.tokens, model.weights, model.stack.tolerance)


def decode(who: str, variant: str, size: Size, count: int, vocabulary: int) -> Case:
    """One more token for each sequence, after a prompt that fills a quarter of the cache."""
    size = size._replace(sequence=2 * size.sequence)
    model = Llama(Stack(who, variant, size, count, "padding_causal"), size, vocabulary)
    shape = (size.batch, size.sequence, size.kv_heads, size.hidden // size.heads)
    cache: Any = (
        te.InferenceParams(*shape, BF16["dtype"]) if who == "te" else normal(count, 2, *shape)
    )
    length, newest = 0, model.tokens[:, :1].clone()

    @torch.no_grad()
    def logits(tokens: Tensor = newest) -> list[Tensor]:
        if who == "te":
            return [model.logits(tokens, cache)]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # cuDNN plans each length
            return [model.logits(tokens, cache[:, :, :, :length])]

    def advance(new: int) -> None:
        nonlocal length
        length += new
        newest.copy_(model.tokens[:, length - 1 : length])
        if who == "te":
            cache.pre_step(OrderedDict.fromkeys(range(size.batch), new))

    def step() -> list[Tensor]:
        advance(1)
        return run()

    @torch.no_grad()
    def expected() -> list[Tensor]:
        return [model.exact(model.tokens[:, : length + 1], *widened(model.weights), first=-1)]

    advance(size.sequence // 4)
    logits(model.tokens[:, :length])
    advance(1)
    logits()
    run = graphed(logits) if variant == "graph" else logits
    return Case(step, expected, BF16_LAYERS, {"tokens": size.batch})
