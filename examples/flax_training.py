"""One training run in Flax, with Optax and Orbax, in bf16 or under one FP8 recipe."""

from __future__ import annotations

import functools
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax  # type: ignore[import-untyped]
import orbax.checkpoint as ocp  # type: ignore[import-untyped]
from corpus import Tokens
from flax import linen as nn
from flax_model import Llama, random_key
from llama_checkpoint import Checkpoints, State, damaged
from llama_runs import BaseRun, Job

import transformer_engine.jax as te
from transformer_engine.common.recipe import Recipe

# The learning rate is applied in `train_step`, since it depends on the length of the run.
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.scale_by_adam(b1=0.9, b2=0.95),
    optax.add_decayed_weights(0.1, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
)


def initial_state(model: Llama, key: jax.Array) -> State:
    """Under delayed scaling, the variables have the collection "fp8_metas" beside "params"."""
    variables = nn.unbox(model.init(key, jnp.zeros((1, model.size.sequence), jnp.uint8)))
    return {"variables": variables, "optimizer": OPTIMIZER.init(variables["params"])}


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(
    model: Llama, state: State, batch: jax.Array, rate: float
) -> tuple[State, jax.Array]:
    """The gradient of the scaling state is its next value, and never meets the optimizer."""
    params = state["variables"]["params"]
    loss, grads = jax.value_and_grad(model.loss)(state["variables"], batch)
    updates, optimizer = OPTIMIZER.update(grads["params"], state["optimizer"], params)
    params = optax.apply_updates(params, jax.tree.map(lambda update: -rate * update, updates))
    return {
        "variables": te.update_collections({"params": params}, grads),
        "optimizer": optimizer,
    }, loss


evaluate = jax.jit(Llama.loss, static_argnums=0)


class Run(BaseRun):
    """A model's variables and its optimizer's state."""

    def __init__(self, job: Job, recipe: Recipe | None, checkpoints: Checkpoints) -> None:
        self.model, self.recipe = Llama(job.size), recipe
        with self._precision():
            self.state = jax.jit(initial_state, static_argnums=0)(self.model, random_key(job.seed))
        self._compiled_step: Any = None
        super().__init__(job, checkpoints)

    def _precision(self) -> Any:
        return te.autocast(enabled=self.recipe is not None, recipe=self.recipe)

    def _learn(self, batch: Tokens, rate: float) -> float:
        if self._compiled_step is None:
            with self._precision():
                self._compiled_step = train_step.lower(
                    self.model, self.state, batch, rate
                ).compile()
            memory = self._compiled_step.memory_analysis()
            self.peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        self.state, loss = self._compiled_step(self.state, batch, rate)
        return float(loss)  # waits for the GPU, so the time is the step's

    def _evaluate(self, batch: Tokens) -> float:
        with self._precision():
            return float(evaluate(self.model, self.state["variables"], batch))

    def _generate(self, prompt: bytes, count: int) -> bytes:
        return self.model.generate(self.state["variables"]["params"], prompt, count, self.job.seed)

    def _state(self) -> State:
        return {"arrays": self.state}

    def _restore(self, state: State) -> None:
        self.state = state["restore arrays like"](self.state)


class OrbaxCheckpoints(Checkpoints):
    """Each is the folder of a `CheckpointManager`, which drops a save once the next is whole."""

    suffix = ".orbax"

    def _write(self, path: Path, saved: State) -> None:
        log = {key: value for key, value in saved["state"].items() if key != "arrays"}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(saved["state"]["arrays"]),
            log=ocp.args.JsonSave({**saved, "state": log}),
        )
        with _manager(path) as manager:
            # Not the step, which goes back when a finished run is extended.
            manager.save((manager.latest_step() or 0) + 1, args=items)

    def _read(self, path: Path) -> Any:
        def restore(name: str, how: Any) -> Any:
            try:
                with _manager(path) as manager:
                    return manager.restore(None, args=ocp.args.Composite(**{name: how}))[name]
            except Exception:  # Orbax and its store raise many kinds
                raise damaged(path) from None

        def arrays_like(target: State) -> State:
            return restore("arrays", ocp.args.StandardRestore(target))

        saved = restore("log", ocp.args.JsonRestore())
        if isinstance(saved, dict) and isinstance(saved.get("state"), dict):
            saved["state"]["restore arrays like"] = arrays_like
        return saved

    def _existing(self) -> list[Path]:
        """A folder whose first save was cut short holds nothing."""
        paths = super()._existing()
        return [path for path in paths if any(each.name.isdigit() for each in path.iterdir())]

    def _remove(self, path: Path) -> None:
        shutil.rmtree(path)


def _manager(path: Path) -> Any:
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each item that is not read
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(path.resolve(), options=options)
