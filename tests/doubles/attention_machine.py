"""A machine whose build has the attention libraries that cover its card."""

import contextlib
import ctypes
from unittest import mock

import pytest

from transformer_engine.common import _arch, _attention_rules
from transformer_engine.common._build import Build
from transformer_engine.common._ck_kernels import CK_KERNELS
from transformer_engine.pytorch.attention import _vendor

from .machine import LIBRARY, running_as

_AOTRITON = LIBRARY.with_name("libte_aotriton_double.so")
HAS_AOTRITON = _AOTRITON.exists()
_needs_headers = pytest.mark.skipif(
    not HAS_AOTRITON, reason="AOTriton's headers come with ROCm's PyTorch, or NVTE_AOTRITON_PATH"
)
LIBRARIES = ["ck", pytest.param("aotriton", marks=_needs_headers)]


@contextlib.contextmanager
def with_attention(card, only=None, compute_units=304, ck_kernels=None):
    built = [only] if only else ["aiter", "ck", *(["aotriton"] if HAS_AOTRITON else [])]
    record = Build(
        "hip",
        [card],
        {"aotriton": f"0.{ctypes.CDLL(_AOTRITON).doubles_aotriton_release()}"}
        if HAS_AOTRITON
        else {},
        attention={
            card: {name: "left out" * (name not in built) for name in _arch.find(card).attention}
        },
        ck_kernels=ck_kernels or [kernel.name for kernel in CK_KERNELS],
    )
    with (
        running_as(card) as machine,
        mock.patch.object(_attention_rules, "build", lambda: record),
        mock.patch.object(_vendor, "compute_units", lambda device: compute_units),
    ):
        machine.set(compute_units=compute_units)
        yield machine
