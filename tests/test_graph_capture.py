"""A whole training step in `torch.cuda.graph`, and the double that stands in for it on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import GPUS
from graph_double import graphs_on
from training import MODES, assert_same_run, batch, scales_of, small_model, under

from transformer_engine.pytorch._graphs import gpu


@pytest.fixture(autouse=True)
def _graphs(device):
    with graphs_on(device):
        yield


def captured(function, device):
    pool = torch.cuda.graph_pool_handle()
    with gpu.side_stream(torch.device(device)), gpu.capturing(pool) as graph:
        result = function()
    return graph, result


def test_a_capture_has_no_effect_and_a_replay_runs_no_python(device):
    x, calls = torch.ones(4, device=device), []
    graph, y = captured(lambda: calls.append(x.add_(1)) or x * 2, device)
    assert x.tolist() == [1] * 4
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist(), len(calls)) == ([3] * 4, [6] * 4, 1)


@pytest.mark.parametrize("device", ["cpu"])  # either fault may take a GPU's context with it
def test_the_double_refuses_host_reads_and_freed_memory(device):
    tensors = [torch.ones(4)]
    for read in (torch.Tensor.tolist, lambda x: x.sum().item(), lambda x: x[x > 0]):
        with pytest.raises(RuntimeError, match="host read"):
            captured(lambda read=read: read(tensors[0]), device)
    graph, _ = captured(lambda: tensors[0] * 2, device)
    tensors.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_another_thread_may_wait_for_its_stream(device):
    x, other = torch.ones(4, device=device), torch.cuda.Stream()
    with ThreadPoolExecutor(1) as thread:
        graph, y = captured(lambda: thread.submit(other.synchronize).result() or x * 2, device)
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="PyTorch ends the allocation itself")
@pytest.mark.parametrize("device", GPUS)
def test_a_spoiled_capture_gives_its_memory_back(device):
    pool, x = torch.cuda.graph_pool_handle(), torch.ones(1, device=device)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with gpu.side_stream(x.device):
        with pytest.raises(RuntimeError, match="not permitted"), gpu.capturing(pool):
            x.repeat(1 << 26)[0].item()
        with pytest.raises(RuntimeError, match="Get another"), gpu.capturing(pool):
            pass
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + (1 << 26)
    assert torch.rand(8, device=device).cpu().pin_memory().is_pinned()


def test_graphs_of_one_pool_share_freed_memory(device):
    x, pool, addresses = torch.ones(64, device=device), torch.cuda.graph_pool_handle(), {}
    with gpu.side_stream(x.device):
        for _ in range(2):
            with gpu.capturing(pool) as graph:
                addresses[graph] = (x * 2).data_ptr()
    assert len(set(addresses.values())) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_whole_step_with_microbatches_an_evaluation_and_a_reload(device, mode):
    def run(graphed):
        model, x, trace = small_model(device), batch(0, device).detach(), []

        def step():
            for first, gain in ((True, 1), (False, 3)):
                with under(mode):
                    y = model[2](model[1](model[0](x * gain, first), first), first)
                y.square().sum().backward()
            grads = [p.grad for p in model.parameters()]
            with torch.no_grad():
                torch._foreach_sub_(list(model.parameters()), [0.01 * g.sign() for g in grads])
            model.zero_grad()
            return [y.detach(), *grads]

        with gpu.side_stream(x.device):
            step()
        saved = copy.deepcopy(model.state_dict())
        graph, results = captured(step, device) if graphed else (None, None)
        for index in range(1, 5):
            x.copy_(batch(index, device).detach())
            results = (graph.replay() or results) if graphed else step()
            trace += [t.clone() for t in (*results, *scales_of(model))]
            with torch.no_grad(), under(mode):
                trace.append(model(x * 100))
            if index == 2:
                model.load_state_dict(saved)
        return trace

    assert_same_run(run(True), run(False))
