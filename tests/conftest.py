"""Fixtures that say where a test runs."""

import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from transformer_engine.pytorch._backend import native
from transformer_engine.pytorch._selftest.training import cpu_as

# `make sanitize` and `make doubles` test a copy of the tree, which has a core of its own.
_BESIDE = Path(__file__).resolve().parents[1] / "transformer_engine"
if _BESIDE.exists() and Path(native.core.__file__).resolve().parent != _BESIDE:
    raise RuntimeError(
        f"The tests are for {_BESIDE}, but {native.core.__file__} was imported. "
        "Remove the editable install of transformer-engine from this environment."
    )

# For JAX, which reads these when it is imported. It shares a GPU with PyTorch and other workers.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

torch.set_num_threads(1)  # the tensors are small, and workers share the cores

GPUS = ["cuda"] if torch.cuda.is_available() else []
HOST_BUILD = native.core.platform == "host"

# Wave 64 with FNUZ, and waves 64 and 32 with OCP. The kernel tests draw all four formats on each.
HOST_ARCHS = ["gfx942", "gfx950", "gfx1201"] if HOST_BUILD else []

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking over the host kernels takes minutes
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or each full collection of garbage goes through all that the tests have imported. On a GPU it
    runs as it does for users, since it can spoil the capture of a graph."""
    if not GPUS:
        gc.freeze()
        gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    """The reference on the CPU, and the GPU if there is one."""
    return request.param


@pytest.fixture(params=["cpu", *GPUS, *(["host"] if HOST_BUILD else [])])
def any_backend(request):
    """As `device`, and also the kernels on the CPU, which are slow."""
    with cpu_as(backend="native") if request.param == "host" else contextlib.nullcontext():
        yield "cpu" if request.param == "host" else request.param


@pytest.fixture(params=[*HOST_ARCHS, *GPUS])
def kernels(request):
    """The native kernels: on the GPU, or on the CPU as each kind of card."""
    on_gpu = request.param in GPUS
    with contextlib.nullcontext() if on_gpu else cpu_as(request.param, "native"):
        yield request.param if on_gpu else "cpu"
