"""One training run in PyTorch, in bf16 or under one FP8 recipe."""

from __future__ import annotations

import copy
import itertools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from corpus import Tokens
from llama_checkpoint import Checkpoints, State
from llama_model import Llama
from llama_runs import BaseRun, Job

from transformer_engine.common.recipe import Recipe


class TorchCheckpoints(Checkpoints):
    """Each is one file from `torch.save`."""

    suffix = ".pt"

    def _write(self, path: Path, saved: State) -> None:
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                torch.save(saved, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _read(self, path: Path) -> Any:
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
            return None

    def _remove(self, path: Path) -> None:
        path.unlink()


class Run(BaseRun):
    """A model and its optimizer."""

    def __init__(
        self, job: Job, recipe: Recipe | None, checkpoints: Checkpoints, device: torch.device
    ) -> None:
        self.recipe, self.device = recipe, device
        torch.manual_seed(job.seed)
        self.model = Llama(job.size, device)
        groups = [
            {"params": [p for p in self.model.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        super().__init__(job, checkpoints)

    def _learn(self, batch: Tokens, rate: float) -> float:
        def step() -> float:
            loss = self.model.loss(torch.from_numpy(batch), self.recipe)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
            self.optimizer.zero_grad()
            return loss.item()  # waits for the GPU, so the time is the step's

        return step() if len(self.losses) + 1 < self.job.steps else self._measuring_memory(step)

    def _measuring_memory(self, step: Callable[[], float]) -> float:
        """Record the most bytes that tensors hold at once during a step."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            loss = step()
            self.peak_bytes = torch.cuda.max_memory_allocated(self.device)
            return loss
        # The CPU allocator keeps no peak, and the size of the process is mostly PyTorch itself.
        moments = [x for state in self.optimizer.state.values() for x in state.values()]
        held = sum(x.nbytes for x in (*self.model.parameters(), *moments))
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            loss = step()
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
        self.peak_bytes = max(itertools.accumulate(changes, initial=held))
        return loss

    @torch.no_grad()
    def _evaluate(self, batch: Tokens) -> float:
        return self.model.eval().loss(torch.from_numpy(batch), self.recipe).item()

    def _generate(self, prompt: bytes, count: int) -> bytes:
        return self.model.generate(prompt, count, self.job.seed)

    def _state(self) -> State:
        # FP8 scales and histories are in the model's `_extra_state`.
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def _restore(self, state: State) -> None:
        self.model.load_state_dict(state["model"])
        # The optimizer adopts CPU tensors as they are, and these are views of a mapped file.
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
