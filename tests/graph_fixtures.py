"""What the tests of `make_graphed_callables` share."""

import pytest
import torch
from graph_double import graphs_on
from training import RECIPES, assert_same_run, batch

import transformer_engine.pytorch as te
from transformer_engine.pytorch import graph
from transformer_engine.pytorch._graphs import gpu


@pytest.fixture(autouse=True, name="replays")
def noting_replays(device, monkeypatch):
    """The graphs that have been replayed."""
    seen, replay = [], gpu.replay
    monkeypatch.setattr(gpu, "replay", lambda *args: seen.append(args[0]) or replay(*args))
    with graphs_on(device):
        yield seen


def graphed(model, device, mode="delayed", **options):
    options = {"enabled": mode != "plain", "recipe": RECIPES.get(mode), **options}
    sample = options.pop("sample", (batch(7, device),))
    return graph.make_graphed_callables(model, sample, options.pop("rounds", 1), **options)


def both(run):
    """`run(wrap)` is the same whether or not `wrap` makes graphs."""
    assert_same_run(run(graphed), run(lambda model, *args, **options: model))


class Block(torch.nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        torch.manual_seed(2)
        split = None if options else ("a", "b")
        self.first = te.LayerNormLinear(32, 32, device=device, parameters_split=split, **options)
        self.second = te.LayerNormMLP(32, 48, device=device, **options)
        self.experts = te.GroupedLinear(2, 32, 32, device=device, **options)

    def forward(self, x, is_first_microbatch=None):
        x = self.second(self.first(x, is_first_microbatch), is_first_microbatch)
        return self.experts(x, [10, 20], is_first_microbatch)

    def backward_dw(self):
        for module in self.children():
            module.backward_dw()
