"""Checkpoints from which a run continues exactly as if it had never stopped.

The learning rate is constant until the last part of a run, where it decays. A run keeps its
latest state and the state from just before the decay, which any longer run also passes through.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

State = dict[str, Any]

_ADVICE = "Give another --out to keep it, or --fresh to replace it."


class CheckpointError(Exception):
    """A checkpoint cannot be used or written."""


def damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is damaged, or is not from this example. {_ADVICE}")


def decay_start(steps: int) -> int:
    """Return how many of `steps` come before the learning rate decays."""
    return steps * 6 // 10


@dataclass(frozen=True)
class Checkpoints(ABC):
    """The files of one run. `settings` is all that decides its course, besides `steps`."""

    folder: Path
    name: str
    settings: dict[str, Any]
    steps: int
    suffix: ClassVar[str]

    @property
    def latest(self) -> Path:
        return self.folder / f"{self.name}{self.suffix}"

    @property
    def before_decay(self) -> Path:
        return self.folder / f"{self.name}-before-decay{self.suffix}"

    def save(self, state: State, step: int) -> None:
        """Write `state` so that a crash at any moment leaves a whole file, old or new."""
        path = self.before_decay if step == decay_start(self.steps) else self.latest
        header = {"settings": self.settings, "steps": self.steps, "step": step}
        try:
            self._write(path, {**header, "state": state})
        except (OSError, RuntimeError, ValueError) as error:
            raise CheckpointError(f"cannot write {path}: {error}") from None

    def load(self) -> State | None:
        """Return the furthest saved state that lies on this run's path, or None to start it."""
        saved = [self._checked(path) for path in self._existing()]
        usable = [each for each in saved if self._on_path(each["step"], each["steps"])]
        if usable:
            state: State = max(usable, key=lambda each: each["step"])["state"]
            return state
        if saved and saved[0]["steps"] > self.steps:
            raise CheckpointError(
                f"{self.folder} holds step {saved[0]['step']} of a {saved[0]['steps']}-step "
                f"{self.name} run, too far along for --steps {self.steps}. {_ADVICE}"
            )
        return None

    def remove(self) -> None:
        for path in self._existing():
            self._remove(path)

    def _existing(self) -> list[Path]:
        return [path for path in (self.latest, self.before_decay) if path.exists()]

    def _on_path(self, step: int, steps: int) -> bool:
        return steps == self.steps or step <= decay_start(min(steps, self.steps))

    def _checked(self, path: Path) -> dict[str, Any]:
        saved = self._read(path)
        if not isinstance(saved, dict) or saved.keys() != {"settings", "steps", "step", "state"}:
            raise damaged(path)
        changes = [
            f"{key} was {saved['settings'].get(key)} and is now {value}"
            for key, value in self.settings.items()
            if saved["settings"].get(key) != value
        ]
        if changes:
            raise CheckpointError(f"{path} has other settings: {'; '.join(changes)}. {_ADVICE}")
        return saved

    @abstractmethod
    def _write(self, path: Path, saved: State) -> None:
        """Replace what is at `path` in one step."""

    @abstractmethod
    def _read(self, path: Path) -> Any:
        """What `_write` was given, or None if it is damaged."""

    @abstractmethod
    def _remove(self, path: Path) -> None:
        """Delete one checkpoint."""
