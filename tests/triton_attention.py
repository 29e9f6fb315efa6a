"""Makes our Triton kernels the only attention back end: on the GPU, or else in the interpreter."""

import contextlib
import functools
from unittest import mock

import torch
from triton.language import core
from triton.runtime.jit import JITFunction
from triton_interpreter import interpreter

from transformer_engine.pytorch._backend import triton_replay
from transformer_engine.pytorch._backend.flash import forward, ops
from transformer_engine.pytorch.attention import _backends

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}
_interpreted = functools.cache(interpreter.InterpretedFunction)
_convert = interpreter._convert_float


def _convert_with_nan(values, source, target, rounding):
    """The interpreter widens FP8's NaN to a number."""
    if source.name in _FP8 and target.name == "fp16":
        return torch.tensor(values).view(_FP8[source.name]).half().view(torch.uint16).numpy()
    return _convert(values, source, target, rounding)


@contextlib.contextmanager
def _in_the_interpreter():
    """As under TRITON_INTERPRET=1, but other tests can still compile the kernels afterwards."""
    as_interpreted = {
        "__call__": lambda self, *args, **named: _interpreted(self.fn)(*args, **named),
        "run": lambda self, *args, **named: _interpreted(self.fn).run(*args, **named),
    }
    with (
        mock.patch.multiple(JITFunction, **as_interpreted),
        mock.patch.object(interpreter, "_convert_float", _convert_with_nan),
        mock.patch.dict(vars(core)),  # a call of tl.sum or its like would leave this interpreted
        mock.patch.object(forward, "_INTERPRETED", True),
        mock.patch.dict(vars(ops), _needs_a_gpu=lambda device: False, _why_not_loaded=lambda _: ""),
    ):
        yield


@contextlib.contextmanager
def only_triton():
    chosen = tuple(each for each in _backends.BACKENDS if each.name == "triton")
    runnable = contextlib.nullcontext() if DEVICE == "cuda" else _in_the_interpreter()
    triton_replay._known.cache_clear()  # some tests change how it launches
    with mock.patch.object(_backends, "BACKENDS", chosen), runnable:
        yield
    triton_replay._known.cache_clear()
