"""A capture leaves the parameters their autograd nodes, their views and their memory."""

import warnings

import pytest
import torch
from graph_fixtures import Block, both, graphed, noting_replays  # noqa: F401
from training import assert_same_run, batch, small_model, train, under

import transformer_engine.pytorch as te

pytestmark = pytest.mark.filterwarnings("error:.*graph:UserWarning")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_capture_while_an_eager_loss_is_alive(device, as_function):
    def run(wrap):
        model = small_model(device)
        loss = model(batch(0, device)).sum()  # it ties the parameters' nodes to this stream
        call = wrap((lambda x: model(x)) if as_function else model, device)
        return [*train(model, under("delayed")(call), range(1)), loss]

    both(run)


def test_a_capture_has_autograd_nodes_of_its_own(device):
    """Data-parallel wrappers hold the parameters' nodes, and have hooks on them."""
    layer, calls = te.Linear(32, 32, device=device), []
    node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    node.register_hook(lambda *_: calls.append(None))
    graphed(layer, device, "plain", retain_graph_in_backward=True, post_warmup_hook=calls.clear)
    assert not calls
    layer(batch(0, device)).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("postponed", [False, True])
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("mode", ["plain", "delayed", "block"])
def test_no_autograd_node_of_the_warm_up_outlives_it(device, mode, cached, postponed):
    """On a GPU, later steps would wait for its stream."""
    model = Block(device, **{"delay_wgrad_compute": True} if postponed else {})

    def notes():
        return [torch.autograd.graph.get_gradient_edge(p).node.metadata for p in model.parameters()]

    def mark():
        for each in notes():
            each["warm"] = True

    graphed(model, device, mode, cache_quantized_params=cached, post_warmup_hook=mark)
    assert not any(notes())


class Tied(torch.nn.Module):
    """Its head is a view of its first weight, which it stores at once or on first use."""

    def __init__(self, device, at_once):
        super().__init__()
        torch.manual_seed(2)
        self.first = te.Linear(32, 32, device=device)
        self.head = self.first.weight.t() if at_once else None

    def forward(self, x):
        self.head = self.first.weight.t() if self.head is None else self.head
        return self.first(x) @ self.head


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_stored_view_of_a_parameter_passes_its_gradient_on(device, at_once, as_function):
    if at_once and device != "cpu" and not hasattr(torch._C, "_override_stale_capture_stream"):
        pytest.skip("this PyTorch cannot move the view's node to the capturing stream")
    # The view keeps the node. As a mark, this filter would lose to the module's.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")

    def run(wrap):
        model, grads = Tied(device, at_once), []
        call = wrap((lambda x: model(x)) if as_function else model, device, "plain")
        for each in (call, lambda x: Tied.forward(model, x)):
            each(batch(0, device)).sum().backward()
            grads.append(model.first.weight.grad.clone())
            model.zero_grad()
        return grads

    torch.testing.assert_close(run(graphed), run(lambda model, *args: model))


def test_warm_up_may_give_a_parameter_its_memory(device):
    def run(wrap):
        torch.manual_seed(2)
        model = torch.nn.Sequential(te.Linear(32, 32), torch.nn.LazyLinear(4)).to(device)

        def renew():
            torch.manual_seed(3)
            for parameter in model.parameters():
                parameter.data = torch.randn_like(parameter)

        wrap(model, renew)(batch(0, device)).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    def eager(model, renew):
        model(batch(0, device)), renew()
        return model

    got = run(lambda model, renew: graphed(model, device, "plain", post_warmup_hook=renew))
    assert_same_run(got, run(eager))
