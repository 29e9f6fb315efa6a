import contextlib

import pytest

from transformer_engine.pytorch.attention import _backends

from .machine import LIBRARY, running_as

collect_ignore_glob = [] if LIBRARY.exists() else ["test_*.py"]  # only run.sh builds the doubles


@pytest.fixture(autouse=True)
def _without_our_attention_kernels(monkeypatch):
    """What a library declines would go to Triton's interpreter, which is on here and is slow."""
    others = [backend for backend in _backends.BACKENDS if backend.name != "triton"]
    monkeypatch.setattr(_backends, "BACKENDS", others)


@pytest.fixture
def become():
    """`machine = become("gfx950", rocm="7.1")` is `running_as` for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(running_as(*args, **kwargs))
