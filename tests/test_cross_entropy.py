"""What `parallel_cross_entropy` takes on one rank."""

import pytest
import torch
import torch.nn.functional as F

import transformer_engine.pytorch as te


@pytest.mark.parametrize("overwrite", [False, True])
def test_flat_targets_and_logits_that_share_memory(device, overwrite):
    x, target = torch.randn(8, device=device, requires_grad=True), torch.arange(6, device=device)
    want = F.cross_entropy(x.expand(6, 8), target, reduction="none").view(2, 3)
    got = te.parallel_cross_entropy((x * 1).expand(2, 3, 8), target, overwrite_input=overwrite)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), x) for loss in (got, want)))


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        ([0] * 6, TypeError, "target is a list"),
        (torch.zeros(3, 2, dtype=torch.long), ValueError, r"that of target, \[3, 2\]"),
        (torch.zeros(2, 3, dtype=torch.long, device="meta"), ValueError, "target is on meta"),
    ],
)
def test_bad_targets_are_named(target, kind, words):
    with pytest.raises(kind, match=words):
        te.parallel_cross_entropy(torch.zeros(2, 3, 8), target)
