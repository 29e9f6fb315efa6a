"""How a PyTorch step is built, replayed, measured and compared, with either engine."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from case import ONE_OP, Case, Skip
from torch import Tensor

import transformer_engine.pytorch as te

GPU = torch.cuda.is_available()
BF16: Any = {"device": "cuda" if GPU else "cpu", "dtype": torch.bfloat16}
Function = Callable[..., Any]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
if GPU:
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured


def describe() -> dict[str, Any]:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = names[0] if names else "CPU"  # small layers measure it more than the card
    device = f"{torch.cuda.get_device_name()} with {cpu}" if GPU else cpu
    versions = f"PyTorch {torch.__version__}" + f", {runtime}" * GPU
    return {"gpu": GPU, "device": device, "versions": versions}


def wait(_: object) -> None:
    if GPU:
        torch.cuda.synchronize()


def release(everything: bool) -> None:
    """Raises if a fault or a failed capture has left the GPU or its generator unusable."""
    normal(1).item()
    if GPU:
        torch.cuda.empty_cache()
    if everything and "torch._inductor.compile_fx" in sys.modules:  # something was compiled
        torch.compiler.reset()
    if everything:  # the vendor's engine would go on updating the scales of modules that are gone
        te.quantization.FP8GlobalStateManager.reset()


def error(got: Tensor, want: Tensor) -> float:
    got, want = got.detach().float(), want.detach().float()
    return float((got.reshape(want.shape) - want).square().sum().div(want.square().sum()).sqrt())


def profile(step: Function) -> str:
    with torch.profiler.profile() as profiler:
        wait(step())
    order = "self_device_time_total" if GPU else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=40)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=BF16["device"], dtype=dtype)


def require(recipe: str) -> None:
    """Skips unless the engine has that recipe on this card."""
    kind = {"block": "fp8_block_scaling", "mxfp8": "mxfp8"}.get(recipe, "fp8")
    available, reason = getattr(te, f"is_{kind}_available")(return_reason=True)
    if not available:
        raise Skip(reason)


def mib(function: Function) -> tuple[float, float]:
    """What a call leaves allocated, with its results, and the most that it had."""
    gc.collect()  # or earlier garbage might go meanwhile
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before, _results = torch.cuda.memory_allocated(), function()
        sizes = [torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before]
    else:  # the CPU's allocator keeps no count
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            _results = function()
        events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
        sizes = [0, *itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")]
    return sizes[-1] / 2**20, max(sizes) / 2**20


def graphed(function: Function) -> Function:
    """Replays it from a graph, into the same results. A CPU has no graphs, and calls it."""
    for _ in range(3):
        function()
    if not GPU:
        return function
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, None, torch.cuda.current_stream(), "thread_local"):
        results = function()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def replayed(case: Case) -> Case:
    """Five steps in a graph, which leaves out the host's time."""

    def steps() -> Any:
        for _ in range(4):
            case.step()
        return case.step()

    def expected() -> Sequence[Any]:
        for each in step():  # so that what the warm-up left cannot pass for a replay's result
            if type(each) is Tensor:
                each.detach().zero_()
        return case.expected()

    step = graphed(steps)
    return dataclasses.replace(case, step=step, expected=expected, repeats=5)


def widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().float().requires_grad_() for each in tensors]


def passes(
    function: Function, exact: Function, inputs: list[Tensor], weights: Any = (),
    tolerance: float = ONE_OP, work: Any = (), backward: bool = True,
) -> Case:  # fmt: skip
    """One pass or both. `exact` is the same function of the inputs and the weights, in float32."""
    leaves = [*(each.requires_grad_(backward) for each in inputs), *weights]
    if not backward:
        forward = torch.no_grad()(lambda: [function(*inputs)])
        wanted = torch.no_grad()(lambda: [exact(*widened(leaves))])
        return Case(forward, wanted, tolerance, dict(work))
    dy = torch.randn_like(function(*inputs))

    def step() -> Any:
        y = function(*inputs)
        return y, *torch.autograd.grad(y, leaves, dy)

    def expected() -> Any:
        y = exact(*(wide := widened(leaves)))
        return y, *torch.autograd.grad(y, wide, dy.float().reshape(y.shape))

    def memory() -> dict[str, float]:
        given = sum(each.nbytes for each in (*inputs, dy)) / 2**20
        return {"peak_mib": given + mib(step)[1], "held_mib": mib(lambda: function(*inputs))[0]}

    return Case(step, expected, tolerance, dict(work), memory=memory)


def learning(
    logits: Function, exact: Function, tokens: Tensor, weights: Any, tolerance: float
) -> Case:
    """A step with clipping and PyTorch's fused AdamW, for every contender alike."""
    weights = list(weights)
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)  # too slow to learn the batch

    def gradients(scores: Tensor, leaves: list[Tensor]) -> list[Any]:
        loss = F.cross_entropy(scores.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        return [loss, *(each.grad for each in leaves)]

    def step() -> list[Any]:
        results = gradients(logits(tokens[:, :-1]), weights)
        optimizer.step()
        optimizer.zero_grad()
        return results

    def expected() -> list[Any]:
        return gradients(exact(tokens[:, :-1], *(wide := widened(weights))), wide)

    return Case(step, expected, tolerance, {"tokens": tokens[:, 1:].numel()})
