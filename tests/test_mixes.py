"""Seeded mixes of features, each of which must train exactly as the plain run does.

`MIXES=2000 pytest tests/test_mixes.py` draws more of them.
"""

import contextlib
import copy
import io
import os
import random
from typing import NamedTuple

import graph_double
import pytest
import torch
import torch._functorch.config
import torch.utils.checkpoint
from stream_double import streams_on
from torch._functorch import config as functorch_config
from training import RECIPES, error, misaligned, scales_of, without_tapes

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import ops
from transformer_engine.pytorch._core import tape
from transformer_engine.pytorch._offload import block

STEPS = 3


def mixed_formats(role):
    if role.name.endswith("fc2"):
        return te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    if role.tensor_type == "weight":
        return te.Float8BlockQuantizer(te.DType.kFloat8E4M3, rowwise=True, columnwise=True)
    return te.DelayedScalingRequest(amax_history_len=3)


ALL_RECIPES = RECIPES | {
    "plain": None,
    "recent": recipe.DelayedScaling(margin=1, amax_history_len=2, amax_compute_algo="most_recent"),
    "dequantized": recipe.Float8CurrentScaling(backward_override="dequantized"),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    "custom": recipe.CustomRecipe(mixed_formats),
}
DELAYED = ("delayed", "recent", "custom")

MODULES = {
    "Linear": lambda n, **o: te.Linear(n, n, **o),
    "LayerNormLinear": lambda n, **o: te.LayerNormLinear(n, n, bias=False, **o),
    "LayerNormMLP": lambda n, **o: te.LayerNormMLP(n, 20, activation="swiglu", **o),
    "wide LayerNormMLP": lambda n, **o: te.LayerNormMLP(n, 128, activation="swiglu", **o),
    "GroupedLinear": lambda n, **o: te.GroupedLinear(3, n, n, **o),
    "TransformerLayer": lambda n, **o: te.TransformerLayer(n, 24, 2, attention_dropout=0.0, **o),
    "Sequential": lambda n, device, params_dtype: ops.Sequential(
        ops.RMSNorm(n, device=device, dtype=params_dtype),
        ops.Linear(n, 20, device=device, dtype=params_dtype),
        ops.GELU(),
        ops.Linear(20, n, device=device, dtype=params_dtype),
    ),
}

VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "sliced": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": misaligned,
}

LESS_MEMORY = {
    "keep_fp8_weight_transpose_cache": False,
    "recompute_activation": True,
    "save_original_input": True,
}

CHECKPOINTS = {"ours": te.checkpoint, "torch": torch.utils.checkpoint.checkpoint}


def through_a_file(model, fresh):
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    stream.seek(0)
    fresh.load_state_dict(torch.load(stream, map_location="cpu", weights_only=True))
    return fresh


RESUMES = {"file": through_a_file, "deepcopy": lambda model, fresh: copy.deepcopy(model)}


class Problem(NamedTuple):
    """What decides the results."""

    module: str
    recipe: str
    dtype: torch.dtype
    autocast: bool  # float32 weights, and activations of `dtype`
    width: int
    tokens: tuple[tuple[int, int], ...]  # for each step
    microbatches: int
    in_flight: bool  # all forward passes come before the backward ones
    calls: int  # of the module in each pass
    frozen: float  # the share of the parameters


class Features(NamedTuple):
    """What must not change them."""

    view: str = "contiguous"
    checkpoint: str | None = None
    reentrant: bool = False
    compiled: str | None = None  # the "module", or the whole "pass" with its autocast
    freezes: bool = False  # else the frozen parameters' gradients are computed, and dropped
    caches_weights: bool = False
    evaluates: str | None = None
    resumes: str | None = None
    graphed: bool = False
    saves_memory: bool = False
    offloads: bool = False


def for_a_graph(problem, features):
    """A graph has one shape and holds one call's activations. Experts may need the host."""
    if problem.module == "GroupedLinear" and problem.recipe in ("nvfp4", "custom"):
        return problem, features
    problem = problem._replace(tokens=problem.tokens[:1] * STEPS, calls=1, in_flight=False)
    return problem, features._replace(graphed=True, resumes=features.resumes and "file")


def draw(seed):
    generator = random.Random(seed)
    pick = generator.choice

    def sometimes(options, chance=0.5):
        return pick(list(options)) if generator.random() < chance else None

    problem = Problem(
        module=pick(list(MODULES)),
        recipe=pick(["delayed", "delayed", *ALL_RECIPES]),
        dtype=pick([torch.float32, torch.bfloat16, torch.float16]),
        autocast=generator.random() < 0.25,
        width=pick([8, 36, 64, 132]),
        tokens=tuple((pick([0, 1, 7, 16, 45]), pick([1, 3])) for _ in range(STEPS)),
        microbatches=pick([1, 1, 2, 3]),
        in_flight=pick([False, True]),
        calls=pick([1, 1, 2]),
        frozen=pick([0, 0, 0.5, 1]),
    )
    features = Features(
        view=pick(list(VIEWS)),
        checkpoint=sometimes(CHECKPOINTS, 0.7),
        reentrant=pick([False, True]),
        compiled=sometimes(["module", "pass"], 0.12),
        freezes=True,
        caches_weights=pick([False, True]) and problem.module != "Sequential",
        evaluates=sometimes(["no_grad", "inference_mode"]),
        resumes=sometimes(RESUMES),
        saves_memory=seed % 3 == 0,
    )
    if not features.compiled and generator.random() < 0.25:
        return for_a_graph(problem, features._replace(checkpoint=sometimes(CHECKPOINTS, 0.2)))
    if features.compiled:  # each new shape takes seconds, and compiled code caches no weights
        problem = problem._replace(tokens=problem.tokens[:1] * STEPS)
        return problem, features._replace(caches_weights=False)
    return problem, features._replace(offloads=generator.random() < 0.15)


class Trainer:
    def __init__(self, problem, features, device):
        self.problem, self.features, self.device = problem, features, device
        self.recipe = ALL_RECIPES[problem.recipe]
        self.mixes_dtypes = problem.autocast and problem.dtype != torch.float32
        self.offload, self.commit = te.get_cpu_offload_context(features.offloads, 1, problem.calls)
        self.use(self.build(seed=1))

    def build(self, seed):
        torch.manual_seed(seed)
        dtype = torch.float32 if self.mixes_dtypes else self.problem.dtype
        return MODULES[self.problem.module](
            self.problem.width, device=self.device, params_dtype=dtype
        )

    def use(self, model):
        self.model, generator, self.trained = model, random.Random(0), []
        for parameter in model.parameters():
            trains = generator.random() >= self.problem.frozen
            parameter.requires_grad_(trains or not self.features.freezes)
            self.trained += [parameter] * trains
        for module in model.modules() if self.features.saves_memory else ():
            for name, value in LESS_MEMORY.items():
                if hasattr(module, name):
                    setattr(module, name, value)
        self.layer, self.whole = self.call, self.forward
        if self.features.graphed:
            self.capture()
        if self.features.compiled:
            torch._dynamo.reset()
            name = "layer" if self.features.compiled == "module" else "whole"
            setattr(self, name, torch.compile(getattr(self, name), backend="aot_eager"))

    def capture(self):
        shape, caches = (*self.problem.tokens[0], self.problem.width), self.features.caches_weights
        x = self.values(0, shape, next(self.model.parameters()).dtype).requires_grad_()
        arguments, options = self.arguments(x, caches or None)
        fp8 = {"enabled": self.recipe is not None, "recipe": self.recipe}
        with self.dtypes():
            te.make_graphed_callables(
                self.model,
                arguments,
                1,
                sample_kwargs=options,
                cache_quantized_params=caches,
                **fp8,
            )

    def dtypes(self):
        options = {"enabled": self.mixes_dtypes, "cache_enabled": not self.features.graphed}
        return torch.autocast(self.device, self.problem.dtype, **options)

    def arguments(self, x, first):
        rows = x.shape[0] * x.shape[1]
        splits = [[rows // 3, 0, rows - rows // 3]] * (self.problem.module == "GroupedLinear")
        return (x, *splits), {} if first is None else {"is_first_microbatch": first}

    def call(self, x, first):
        arguments, options = self.arguments(x, first)
        return self.model(*arguments, **options)

    def forward(self, x, first):
        checkpoint = CHECKPOINTS.get(self.features.checkpoint)
        with self.dtypes(), te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
            for _ in range(self.problem.calls):
                with self.offload:
                    if checkpoint is None or not torch.is_grad_enabled():
                        x = self.layer(x, first)
                    else:
                        x = checkpoint(self.layer, x, first, use_reentrant=self.features.reentrant)
                x = self.commit(x)
        return x

    def values(self, seed, shape, dtype):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return (values * (1.0, 5.0, 0.3, 2.0)[seed % 4]).to(self.device, dtype)

    def step(self, step):
        """Its outputs, input gradients and scales; and the parameters' gradients."""
        problem, view, exact, waiting = self.problem, VIEWS[self.features.view], [], []
        shape, dtype = (*problem.tokens[step], problem.width), next(self.model.parameters()).dtype
        for i in range(problem.microbatches):
            x = view(self.values(5 * step + i, shape, dtype)).requires_grad_()
            y = self.whole(x, i == 0 if self.features.caches_weights else None)
            waiting.append((x, y, view(self.values(7 * step + i + 99, shape, y.dtype))))
            if not problem.in_flight or i == problem.microbatches - 1:
                self.evaluate(shape, dtype)
                for x, y, dy in waiting:
                    y.backward(dy)
                    exact += [y.detach().clone(), x.grad, *scales_of(self.model)]
                waiting.clear()
        grads = [parameter.grad for parameter in self.trained]
        self.model.zero_grad()
        with torch.no_grad():
            for i, parameter in enumerate(self.trained):
                parameter += 0.01 * self.values(step + i, parameter.shape, dtype)
        return exact, grads

    def evaluate(self, shape, dtype):
        if self.features.evaluates:
            with getattr(torch, self.features.evaluates)():
                self.model.eval()
                self.whole(20 * self.values(1, shape, dtype), None)
                self.model.train()

    def run(self):
        for step in range(STEPS):
            if step == STEPS - 1 and self.features.resumes:
                self.use(RESUMES[self.features.resumes](self.model, self.build(seed=2)))
            torch.manual_seed(step)
            yield self.step(step)


def same(a, b):
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


@pytest.fixture(autouse=True)
def _one_generator():
    """Or on a GPU, a compiled checkpoint draws its dropout from generators of its own."""
    with functorch_config.patch(graphsafe_rng_functionalization=False):
        yield


@pytest.mark.parametrize("seed", range(int(os.getenv("MIXES", "60"))))
def test_a_mix_of_features_equals_the_plain_run(device, seed, monkeypatch):
    problem, features = draw(seed)
    print(problem, features, sep="\n")
    # A cached weight keeps the delayed scale of the first microbatch, so that is no plain run.
    plain = Features(caches_weights=features.caches_weights and problem.recipe in DELAYED)
    with without_tapes():
        wanted = list(Trainer(problem, plain, device).run())
    monkeypatch.setattr(tape, "_FIRST_WAIT", 1)  # so that any pass that repeats is replayed
    monkeypatch.setattr(tape, "_LONGER_WAIT", 0)
    replays = graph_double.replays["all"]
    monkeypatch.setattr(block, "LEAST_BYTES", 64)
    double = graph_double.graphs_on if features.graphed else streams_on
    with double(device) if features.graphed or features.offloads else contextlib.nullcontext():
        found = list(Trainer(problem, features, device).run())
    if device == "cpu" and features.graphed and not features.checkpoint:  # under which it is eager
        assert graph_double.replays["all"] > replays
    # A reentrant segment adds to `grad` by itself, which reorders a sum of three or more terms.
    reorders = features.checkpoint and features.reentrant and problem.calls > 1
    for step, ((exact, grads), (wanted_exact, wanted_grads)) in enumerate(zip(found, wanted)):
        for i, (a, b) in enumerate(zip(exact, wanted_exact, strict=True)):
            assert same(a, b), f"result {i} of step {step} is off by {error(a, b):.1e}"
        for i, (a, b) in enumerate(zip(grads, wanted_grads, strict=True)):
            room = 2 * torch.finfo(a.dtype).eps if reorders and problem.microbatches > 1 else 0
            assert same(a, b) or error(a, b) < room, f"gradient {i} of step {step} is off"
