"""Small layers are bound by the host, so its work in a step may only go down.

If a change needs more, time it with `benchmarks/layers.py` on a GPU before raising a limit.
"""

import collections
from pathlib import Path

import pytest
import torch
from call_events import profile
from conftest import HOST_BUILD, cpu_as
from training import called_apart, under

import transformer_engine
import transformer_engine.pytorch as te
from transformer_engine.common._op_table import ALL_OPS
from transformer_engine.pytorch._backend import ops_for

PACKAGE = str(Path(transformer_engine.__file__).parent)

LAYERS = {
    "linear": lambda: te.Linear(32, 32, device="cpu"),
    "llama": lambda: te.TransformerLayer(
        *(32, 32, 2),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bias=False,
        fuse_qkv_params=True,
        normalization="RMSNorm",
        activation="swiglu",
        device="cpu",
    ),
    "llama apart": lambda: called_apart(LAYERS["llama"]()),
}


def work_of(name, mode, in_sequences):
    """A step's calls of the core, and of the package's Python functions."""
    counts = collections.Counter()

    def count(frame, event, function):
        if event == "call":
            counts["python"] += frame.f_code.co_filename.startswith(PACKAGE)
        elif event == "c_call" and function.__name__ in (*ALL_OPS, "run"):
            counts["native"] += "_native" in str(function.__module__)

    with cpu_as(backend="native"):
        layer, x = LAYERS[name](), torch.randn(16, 1, 32, requires_grad=True)
        options = {"rotary_pos_emb": torch.randn(16, 1, 1, 16)} if "llama" in name else {}
        if not in_sequences:  # which would hide their launches
            ops_for(x).record = None

        def step():
            with under(mode):
                y = layer(x, **options)
            y.backward(y.detach())

        step(), step()
        profile(step, count)
    return counts["native"], counts["python"]


@pytest.mark.skipif(not HOST_BUILD, reason="it runs the kernels on the host platform")
@pytest.mark.parametrize(
    ("name", "mode", "launches", "native_calls", "most_python_calls"),
    [
        ("linear", "plain", 4, 2, 30),
        ("linear", "delayed", 7, 4, 53),
        ("llama", "plain", 20, 5, 93),
        ("llama", "delayed", 26, 7, 117),
        ("llama", "current", 24, 5, 102),
        ("llama", "block", 24, 5, 102),
        ("llama apart", "plain", 20, 8, 210),
        ("llama apart", "delayed", 28, 10, 251),
    ],
)
def test_a_step_makes_few_launches_and_calls(name, mode, launches, native_calls, most_python_calls):
    assert work_of(name, mode, in_sequences=False)[0] == launches
    native, python = work_of(name, mode, in_sequences=True)
    assert native == native_calls
    assert python <= most_python_calls
