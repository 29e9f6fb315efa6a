"""Delayed scaling on ranks that do not all run the same modules."""

import torch
import torch.distributed as dist
from parallel_layers import under
from ranks import collectives
from training import scales_of

import transformer_engine.pytorch as te


def linear(width=16):
    return te.Linear(width, width, device="cpu")


def step(group, layers, size):
    """Each layer sees an input and a gradient whose amaxes are `size`."""
    with under("delayed", group):
        outputs = [layer(torch.full((2, layer.in_features), float(size))) for layer in layers]
    if outputs:
        (sum(y.sum() for y in outputs) * size).backward()


def amaxes(layer):
    """Those that the scales of the input and of the gradient came from."""
    forward, _, backward, _ = scales_of(layer)
    return round(448 / forward[0].item(), 3), round(57344 / backward[0].item(), 3)


def check_other_orders(group):
    rank, ranks, layers = group.rank(), group.size(), [linear() for _ in range(2)]
    with under("delayed", group):
        order = (rank % 2, 1 - rank % 2)
        outputs = [layers[i](torch.full((2, 16), (rank + 1.0) * (i + 1))) for i in order]
    (sum(outputs).sum() * (rank + 1)).backward()
    assert [amaxes(layer) for layer in layers] == [(ranks, ranks), (2 * ranks, ranks)]
    with collectives() as sent:
        step(group, layers, 1)
    assert [name for name, *_ in sent] == ["all_reduce"] * 2  # forward and backward


def check_idle_experts(group):
    rank, ranks = group.rank(), group.size()
    shared, late, *experts = (linear() for _ in range(2 + ranks))
    step(group, [shared, experts[rank]], rank + 2)
    assert amaxes(shared) == (ranks + 1, ranks + 1) and not scales_of(late)
    assert [amaxes(expert) for expert in experts] == [(r + 2, r + 2) for r in range(ranks)]
    step(group, [shared, late] if rank == 1 else [shared], 10 + rank)
    assert amaxes(late) == (11, 11) and amaxes(experts[0]) == (2, 2)


def check_a_rank_that_runs_nothing(group):
    layer = linear()
    step(group, [layer] if group.rank() else [], 4)
    assert amaxes(layer) == (4, 57344)  # it had no backward pass in which to hear of the gradient
    step(group, [], 1)
    assert amaxes(layer) == (4, 4)
    if group.rank() == 0:  # nor does an evaluation wait for the others
        with under("delayed", group), torch.no_grad():
            layer(torch.ones(16))


def check_pipeline_stages(group):
    """Each rank builds its own layers, and one autocast spans the sends and the backward pass."""
    rank, last = group.rank(), group.size() - 1
    stage = torch.nn.Sequential(*(linear(16 + rank) for _ in range(rank + 1)))
    peers, token = dist.get_process_group_ranks(group), torch.zeros(1)
    with under("delayed", group):
        if rank:
            dist.recv(token, peers[rank - 1])
        y = stage(torch.full((2, 16 + rank), rank + 2.0))
        if rank < last:
            dist.send(token, peers[rank + 1])
            dist.recv(token, peers[rank + 1])
        (y.sum() * (rank + 3)).backward()
        if rank:
            dist.send(token, peers[rank - 1])
    assert (amaxes(stage[0])[0], amaxes(stage[-1])[1]) == (rank + 2, rank + 3)
    check_other_orders(group)  # although the ranks have now built different numbers of modules


def check_amaxes(group):
    check_other_orders(group)
    check_idle_experts(group)
    check_a_rank_that_runs_nothing(group)
    check_pipeline_stages(group)
