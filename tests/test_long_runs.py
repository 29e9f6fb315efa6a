"""What a run of a month relies on: flat memory, no waiting for the GPU, and repeatable bits."""

import gc
import random
import sys

import pytest
import torch
from training import MODES, assert_same_run, under

import transformer_engine.pytorch as te

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Job:
    """A Transformer layer that is recomputed, experts and an optimizer."""

    def __init__(self, device, mode, width):
        torch.manual_seed(0)
        options = {"device": device, "params_dtype": torch.bfloat16}
        self.layer = te.TransformerLayer(width, width, 2, activation="swiglu", **options)
        self.experts = te.GroupedLinear(2, width, width, **options)
        self.parameters = [*self.layer.parameters(), *self.experts.parameters()]
        self.optimizer = te.optimizers.FusedAdam(self.parameters, master_weights=True)
        self.mode, self.width, self.device = mode, width, device

    def step(self, tokens):
        x = torch.randn(tokens, 1, self.width, dtype=torch.bfloat16, device=self.device)
        with under(self.mode):
            y = te.checkpoint(self.layer, x, use_reentrant=False)
            y = self.experts(y, [tokens // 3, tokens - tokens // 3])
        y.float().square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return y.detach()


def held(device):
    """The bytes of tensors, and the number of Python's objects."""
    gc.collect()
    sys._clear_type_cache()  # which keeps the names that C++ code looks up
    if device == "cuda":
        return torch.cuda.memory_allocated(), sys.getallocatedblocks()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta)
    return sum(x.numel() * x.element_size() for x in tensors), sys.getallocatedblocks()


def test_memory_stays_flat_as_shapes_change(device):
    """Every step has a new length. The bounded caches fill first."""
    steps, width = (2000, 128) if device == "cuda" else (15, 8)
    job, lengths = (
        Job(device, "delayed", width),
        random.Random(0).sample(range(3 * steps), 3 * steps),
    )
    for _ in range(20):  # until autograd's numbers are objects of their own
        job.step(1)
    for _ in range(1 << 13):  # the record of autocasts has room for this many
        with under("delayed"):
            pass
    found = []
    for first in range(0, 3 * steps, steps):
        for tokens in (*lengths[first : first + steps], 7):
            job.step(1 + tokens)
        found.append(held(device))
    (tensors, objects), (later_tensors, later_objects) = found[1:]
    assert later_tensors == tensors
    assert later_objects - objects < steps


@needs_gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_step_does_not_wait_for_the_gpu(mode):
    job = Job("cuda", mode, 128)
    job.step(256)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [job.step(tokens) for tokens in (256, 200)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(y.isfinite().all() for y in results)


@needs_gpu
@pytest.mark.parametrize("mode", MODES)
def test_deterministic_mode_repeats_bit_for_bit(mode, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")

    def run():
        job = Job("cuda", mode, 256)
        return [job.step(2048) for _ in range(5)] + job.parameters

    assert_same_run(run(), run())
