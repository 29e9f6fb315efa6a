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


def work_of(step):
    """Calls of the native ops, and of the package's Python functions."""
    counts = collections.Counter()

    def count(frame, event, function):
        if event == "call":
            counts["python"] += frame.f_code.co_filename.startswith(PACKAGE)
        elif event == "c_call":
            counts["native"] += function.__name__ in ALL_OPS and "_native" in str(
                function.__module__
            )

    profile(step, count)
    return counts["native"], counts["python"]


@pytest.mark.skipif(not HOST_BUILD, reason="it runs the kernels on the host platform")
@pytest.mark.parametrize(
    ("name", "mode", "launches", "most_calls"),
    [
        ("linear", "plain", 4, 45),
        ("linear", "delayed", 7, 67),
        ("llama", "plain", 20, 124),
        ("llama", "delayed", 26, 176),
        ("llama", "current", 24, 133),
        ("llama", "block", 24, 133),
        ("llama apart", "plain", 20, 257),
        ("llama apart", "delayed", 28, 295),
    ],
)
def test_a_step_makes_few_launches_and_calls(name, mode, launches, most_calls):
    with cpu_as(backend="native"):
        layer, x = LAYERS[name](), torch.randn(16, 1, 32, requires_grad=True)
        options = {"rotary_pos_emb": torch.randn(16, 1, 1, 16)} if "llama" in name else {}

        def step():
            with under(mode):
                y = layer(x, **options)
            y.backward(y.detach())

        step(), step()
        native, python = work_of(step)
    assert native == launches
    assert python <= most_calls
