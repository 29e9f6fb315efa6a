"""The attention back ends, best first, and the choice among them. It is made for one shard."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...common._attention_backends import debug_level, explain, listed, why_off
from ...common._checks import switch
from . import composed, cudnn, library, vendor
from .call import Call, Gradients, Operands, Outcome, Partial, Settings
from .library import Kernels

# Each gives its kernels for a call, or the reason why it declines.
LIBRARIES: dict[str, Callable[[Operands, Call], Kernels | str]] = {
    **{name: partial(vendor.accept, name) for name in ("aiter", "ck", "aotriton")},
    "cudnn": cudnn.accept,
}
NAMES = (*LIBRARIES, "unfused")


def settings() -> Settings:
    """What the environment says now. A shard may be traced later, or from a cache."""
    deterministic = not switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO", True)
    return Settings(tuple(map(why_off, NAMES)), deterministic, debug_level())


def _choose(x: Operands, call: Call) -> Kernels | None:
    """None stands for composed attention."""
    chosen, reasons = None, []
    for accept, off in zip(LIBRARIES.values(), call.settings.off):
        if not isinstance(answer := off or accept(x, call), str):
            chosen = answer
            break
        reasons.append(answer)
    if chosen is None and (off := call.settings.off[-1]):
        table = listed(NAMES, [*reasons, off])
        raise RuntimeError(f"No attention back end accepts this call.{table}")
    if call.settings.debug_level:
        explain(f"{call.target.arch.name} ({x.q.dtype}, JAX)", NAMES, reasons)
    return chosen


def _attempts(x: Operands, call: Call) -> list[Call]:
    """What to ask of a library, in turn, until the device finds that one shows the right keys."""
    if x.hidden is None or call.band.left < 1:
        return [call]
    # MaxText's mask of a window counts the query's own key, and its window_size does not.
    return [call._replace(stored_band=call.band._replace(left=call.band.left - 1)), call]


def _best(x: Operands, call: Call, by_composing: Callable[..., Any]) -> Callable[..., Any]:
    run = by_composing
    for attempt in reversed(_attempts(x, call)):
        if kernels := _choose(x, attempt):
            run = partial(library.run, kernels, attempt, run)
    return run


def forward(x: Operands, call: Call) -> Partial:
    return _best(x, call, lambda x: composed.forward(x, call))(x)


def backward(x: Operands, call: Call, outcome: Outcome) -> Gradients:
    return _best(x, call, lambda x, outcome: composed.backward(x, call, outcome))(x, outcome)
