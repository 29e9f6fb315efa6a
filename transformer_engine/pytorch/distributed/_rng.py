"""Named streams of random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Generator, Tensor

from .._backend.device import current_device

_latest: dict[str, Generator] = {}
_lent_to_cpu = Generator()  # the generator whose state the CPU's default one holds


def _draw_from(generator: Generator) -> Generator:
    """Make it the source of its device's random numbers, and return the previous source."""
    global _lent_to_cpu
    if generator.device.type == "cpu":
        previous, _lent_to_cpu = _lent_to_cpu, generator
        previous.set_state(torch.get_rng_state())
        torch.set_rng_state(generator.get_state())
        return previous
    torch.cuda.init()
    default = torch.cuda.default_generators[generator.device.index]
    previous = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    return previous


def get_all_rng_states() -> dict[str, Generator]:
    """The generators of the tracker that was last set up, to register with a CUDA graph."""
    return _latest


class CudaRNGStatesTracker:
    """Named random streams of the current GPU, or of the CPU on a machine with none.

    Tensor-parallel ranks seed one alike and another differently, for values that they share and
    values that they split.
    """

    def __init__(self) -> None:
        self.states_: dict[str, Generator] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forget every stream."""
        self.states_, self.seeds_ = {}, set()

    def add(self, name: str, seed: int) -> None:
        """Start a stream. Its name and its seed must both be new."""
        global _latest
        if name in self.states_:
            raise RuntimeError(f"name is {name!r}, which the tracker has already.")
        if seed in self.seeds_:
            raise RuntimeError(f"seed is {seed}, which another stream has. Use a new one.")
        self.states_[name] = Generator(current_device()).manual_seed(seed)
        self.seeds_.add(seed)
        _latest = self.states_

    def get_states(self) -> dict[str, Tensor]:
        """A copy of each stream's state, as a uint8 tensor."""
        return {name: generator.get_state() for name, generator in self.states_.items()}

    def set_states(self, states: Mapping[str, Tensor | Generator]) -> None:
        """Keep just these streams, in these states. Existing generators stay the same objects."""
        global _latest
        loaded = {}
        for name, state in states.items():
            values = state.get_state() if isinstance(state, Generator) else state.cpu()
            loaded[name] = Generator(current_device()).set_state(values)
        for name in loaded.keys() & self.states_.keys():
            loaded[name] = self.states_[name].set_state(loaded[name].get_state())
        self.states_ = _latest = loaded

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, random numbers come from this stream, and the default one stands still."""
        if name not in self.states_:
            raise KeyError(f"name is {name!r}, expected one of {[*self.states_]}. Call add first.")
        previous = _draw_from(self.states_[name])
        try:
            yield
        finally:
            _draw_from(previous)
