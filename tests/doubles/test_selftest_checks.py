"""The selftest's checks of the vendors' libraries, which a plain host build declines."""

import pytest
import torch

from transformer_engine.pytorch._selftest import worker

from .attention_machine import LIBRARIES, with_attention


def declined(prefix, suffix=""):
    """Runs these checks, and returns the reason for each that is declined. A failure raises."""
    names = [name for name in worker.checks(torch.device("cpu")) if name.startswith(prefix)]
    said = {name: dict(worker.run(name, "cpu", 0)) for name in names if name.endswith(suffix)}
    assert said
    return {
        name.removeprefix(prefix).removesuffix(suffix): each["declined"]
        for name, each in said.items()
        if "declined" in each
    }


@pytest.mark.parametrize(
    ("card", "families"), [("gfx942", ("block", "mx")), ("gfx950", ("block",))]
)
def test_the_library_alone(become, card, families):
    become(card)
    reasons, odd = declined("gemm/blaslt/"), {"tensor-odd", "mx-odd"}  # the modules pad such sizes
    assert "no kernels for block scaling" in reasons["block-forward"]
    assert {name for name in reasons if not name.startswith(families)} <= odd


@pytest.mark.parametrize("library", ["aiter", *LIBRARIES])
def test_attention(library):
    lacking = {
        "aiter": {"bottom-right", "bias", "dbias", "alibi", "dropout"},
        "ck": set(),
        "aotriton": {"bias", "alibi"},
    }
    ours = {"masks", "softcap", "pages", "fp8"}
    with with_attention("gfx942"):
        assert set(declined(f"attention/{library}/", "-bf16-128")) == lacking[library] | ours
