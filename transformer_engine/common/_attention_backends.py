"""The names of the attention back ends, the variables that turn them off, and NVTE_DEBUG."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterator, Sequence

from ._checks import switch

# Best first, as BACKENDS in pytorch/attention/_backends.py. `info` reads this without PyTorch.
ORDER = (
    "aiter-triton",
    "aiter",
    "ck",
    "aotriton",
    "flash-attn",
    "cudnn",
    "triton",
    "sdpa",
    "unfused",
)

_FLASH, _FUSED = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"
# Any one of these turns a back end off. One that is not listed needs either of the two above.
_VARIABLES = {
    "aiter-triton": (_FLASH,),
    "aiter": (_FUSED, "NVTE_FUSED_ATTN_CK"),
    "ck": (_FUSED, "NVTE_FUSED_ATTN_CK"),
    "aotriton": (_FUSED, "NVTE_FUSED_ATTN_AOTRITON"),
    "flash-attn": (_FLASH,),
    "cudnn": (_FUSED,),
    "unfused": ("NVTE_UNFUSED_ATTN",),
}
_SWITCHES = tuple(dict.fromkeys(name for names in _VARIABLES.values() for name in names))
_OTHERS = ("NVTE_FLASH_ATTN_AITER", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "TRITON_INTERPRET")
_KEYS = tuple(map(os.fsencode, _SWITCHES))
_ALL_KEYS = (*_KEYS, *map(os.fsencode, (*_OTHERS, "NVTE_DEBUG", "NVTE_DEBUG_LEVEL")))


def variables() -> Iterator[bytes | None]:
    """The values of all those that a choice reads."""
    return map(vars(os.environ)["_data"].get, _ALL_KEYS)


def any_is_off() -> bool:
    """A quick test for each call, before `why_off` is asked about every back end."""
    # `os.environ.get` takes ten times as long as the dictionary behind it, for what is not set.
    if {*map(vars(os.environ)["_data"].get, _KEYS)} <= {None, b"1"}:
        return False
    return not all(switch(variable, True) for variable in _SWITCHES)


def why_off(backend: str) -> str:
    """Which variable turns a back end off at this moment; empty if none does."""
    if backend not in _VARIABLES:
        on = switch(_FLASH, True) or switch(_FUSED, True)
        return "" if on else f"{_FLASH} and {_FUSED} are both 0"
    for variable in _VARIABLES[backend]:
        if not switch(variable, True):
            return f"{variable} is 0"
    return ""


def listed(names: Sequence[str], reasons: Sequence[str]) -> str:
    return "".join([f"\n  {name}: {reason}" for name, reason in zip(names, reasons)])


def debug_level() -> int:
    """0 says nothing, 1 names the chosen back end, and more gives the reasons too."""
    if not switch("NVTE_DEBUG", False):
        return 0
    level = os.getenv("NVTE_DEBUG_LEVEL") or "2"
    if not level.isdecimal():
        raise ValueError(f"NVTE_DEBUG_LEVEL is {level!r}, expected 0, 1 or 2.")
    return int(level)


def explain(call: str, names: Sequence[str], declined: Sequence[str]) -> None:
    """Log, once, that the back end after those that declined serves a kind of call.

    `call` should have no sizes, or a run with ever new lengths would repeat the message.
    """
    chosen, *later = names[len(declined) :]
    message = f"Attention on {call} uses the {chosen} back end."
    if debug_level() > 1:
        others = [why_off(name) or "it comes later in the order" for name in later]
        message += listed(names, [*declined, "chosen", *others])
    _log_once(message)


@functools.cache
def _log_once(message: str) -> None:
    """As a warning, which Python shows even if the program sets up no logging."""
    logging.getLogger("transformer_engine").warning(message)
