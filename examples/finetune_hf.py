#!/usr/bin/env python3
"""Fine-tune a pretrained Hugging Face language model in FP8.

It converts the model with one call, compares its perplexity with the original's, and trains it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import torch
from corpus import TextError, printable, read_text
from llama_command import RECIPES, exit_status, usable_recipes
from llama_runs import Stopped
from torch import Tensor

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Recipe

_CALIBRATION_STEPS = 2
_ROUNDING = 0.026  # E4M3's relative error, as a root mean square
_BUDGET = 0.01  # of loss, which is 1% of perplexity


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="in UTF-8 or UTF-16 (default: Python's help topics)",
    )
    add(
        "--recipe",
        nargs="+",
        choices=[*RECIPES, "all"],
        default=["current"],
        help="each one's perplexity is measured; it trains with the first (default: current)",
    )
    add("--all-layers", action="store_true", help="convert the layers that FP8 hurts most too")
    add("--steps", type=int, default=10, help="0 only measures (default: 10)")
    add("--batch", type=int, default=8, help="sequences in a step (default: 8)")
    add("--sequence", type=int, default=128, help="tokens in a sequence (default: 128)")
    add("--held-out", type=int, default=32, help="most sequences to measure on (default: 32)")
    add("--learning-rate", type=float, default=5e-5, help="AdamW's (default: 5e-5)")
    add("--numerics", type=Path, metavar="PATH", help="write a report to PATH.html and PATH.json")
    add("--out", type=Path, metavar="FOLDER", help="save the model for plain Transformers")
    args = parser.parse_args(argv)
    for name, least in {"steps": 0, "batch": 1, "sequence": 2, "held_out": 1}.items():
        if (value := getattr(args, name)) < least:
            parser.error(f"--{name.replace('_', '-')} is {value}, expected at least {least}")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate is {args.learning_rate}, expected a number above 0")
    if args.numerics and (args.numerics.is_dir() or not args.steps):
        parser.error("--numerics needs a name that is no folder's, and at least one step")
    return args


def load(name: str, sequence: int) -> tuple[Any, Any]:
    """The model, with float32 weights, and its tokenizer."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except ImportError as error:
        raise Stopped(f"this example needs `pip install transformers` ({error})") from None
    except (OSError, ValueError) as error:
        raise Stopped(f"cannot load --model {name}: {error}") from None
    longest = getattr(model.config, "max_position_embeddings", sequence)
    if sequence > longest:
        raise Stopped(f"--sequence is {sequence}, but {name} takes at most {longest} tokens")
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def read(path: Path | None) -> str:
    try:
        return read_text(path).decode().replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 at byte {error.start}; save it as that") from None


def split(text: str, tokenizer: Any, length: int) -> tuple[Tensor, Tensor]:
    """Tokens as [sequences, length], shuffled: nine tenths for training, and a tenth held out."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * length:
        raise TextError(f"the text has {len(tokens)} tokens, but needs twice --sequence {length}")
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held = math.ceil(len(rows) / 10)
    return rows[held:], rows[:held]


def loss_on(model: Any, tokens: Tensor, recipe: Recipe | None, calibrating: bool = False) -> Tensor:
    """In FP8 if there is a recipe. What is not FP8 is bfloat16 on a GPU, and float32 on a CPU."""
    tokens, on_gpu = tokens.to(model.device), model.device.type == "cuda"
    with (
        torch.autocast("cuda", torch.bfloat16) if on_gpu else contextlib.nullcontext(),
        te.autocast(
            enabled=bool(recipe) and not calibrating, calibrating=calibrating, recipe=recipe
        ),
    ):
        return model(tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def perplexity(model: Any, tokens: Tensor, batch: int, recipe: Recipe | None = None) -> float:
    total = sum(loss_on(model.eval(), part, recipe) * len(part) for part in tokens.split(batch))
    return torch.exp(torch.as_tensor(total) / len(tokens)).item()


def sensitive_layers(model: Any, tokens: Tensor) -> set[str]:
    """The fewest layers without which rounding should raise the loss by less than `_BUDGET`.

    The estimate is half the variance that rounding each input and weight gives a token's loss.
    """
    calls: list[tuple[str, Tensor, Tensor, Tensor]] = []

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        calls.append((name, weight.detach(), inputs[0].detach(), y))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            is_head = module is model.get_output_embeddings()
            if type(module).__name__ in ("Linear", "Conv1D") and not is_head:
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        loss = loss_on(model.eval(), tokens, None)
    outputs = [y for *_, y in calls]
    grads = torch.autograd.grad(loss, outputs, materialize_grads=True) if calls else ()
    rises: dict[str, float] = collections.defaultdict(float)
    for (name, weight, x, _), dy in zip(calls, map(Tensor.float, grads), strict=True):
        gain = (dy @ weight).square() + dy.square() @ weight.square()
        rises[name] += (gain * x.square()).sum().item() * tokens.numel() * _ROUNDING**2 / 2
    names = sorted(rises, key=rises.__getitem__)
    totals = itertools.accumulate(rises[name] for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total > _BUDGET}


def calibrate(model: Any, batches: list[Tensor], recipe: Recipe) -> None:
    """Delayed scales start at 1. Set those of the forward pass, and then those of the gradients."""
    with torch.no_grad():
        for tokens in batches:
            loss_on(model.eval(), tokens, recipe, calibrating=True)
    loss_on(model, batches[0], recipe).backward()
    model.zero_grad()


def train(model: Any, batches: list[Tensor], recipe: Recipe | None, args: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    with te.NumericsReport(model, args.numerics) if args.numerics else contextlib.nullcontext():
        for step in range(args.steps):
            loss = loss_on(model.train(), batches[step % len(batches)], recipe)
            loss.backward()
            print(f"  step {step + 1}: loss {loss.item():.4f}", flush=True)
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise Stopped("the run diverged; --numerics shows where")
            optimizer.step()
            optimizer.zero_grad()


def finetune(args: argparse.Namespace) -> None:
    text = read(args.text)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    model, tokenizer = load(args.model, args.sequence)
    training, held_out = split(text, tokenizer, args.sequence)
    batches, held_out = list(training.split(args.batch)), held_out[: args.held_out]
    print(f"Model: {args.model}, on {model.device}")
    print(f"Text:  {training.numel():,} tokens, and {held_out.numel():,} held out")
    original = perplexity(model, held_out, args.batch)
    left_out = set() if args.all_layers else sensitive_layers(model, batches[0])
    print(te.convert(model, filter=lambda name, _: name not in left_out))

    def measure(title: str, recipe: Recipe | None) -> None:
        value = perplexity(model, held_out, args.batch, recipe)
        print(f"  {title:22}{value:10.4f} {value / original - 1:+9.3%}", flush=True)

    print(f"Held-out perplexity before training:\n  {'original':22}{original:10.4f}")
    measure("converted, no FP8", None)
    names = usable_recipes(args.recipe, te.quantization.check_fp8_support()[1])
    recipes = {name: RECIPES[name]() for name in names}
    for name, recipe in recipes.items():
        if recipe.delayed():
            calibrate(model, batches[:_CALIBRATION_STEPS], recipe)
        measure(f"FP8, {name}", recipe)

    if args.steps:
        title, chosen = next(((f"FP8, {n}", r) for n, r in recipes.items()), ("no FP8", None))
        print(f"Training ({title}):")
        torch.manual_seed(0)
        train(model, batches, chosen, args)
        print("Held-out perplexity after training:")
        measure(title, chosen)
    prompt = held_out[:1, :16].to(model.device)
    options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": tokenizer.eos_token_id}
    sample = model.generate(prompt, max_new_tokens=16, do_sample=False, **options)[0]
    print(f"Sample: {printable(tokenizer.decode(sample).encode())!r}")
    if args.out:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"Saved in {args.out}")


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    return exit_status("finetune_hf", lambda: finetune(args))


if __name__ == "__main__":
    sys.exit(main())
