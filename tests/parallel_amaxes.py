"""Delayed scaling on ranks that do not all run the same modules."""

import warnings
from unittest import mock

import torch
import torch.distributed as dist
from parallel_layers import under
from ranks import collectives
from torch.utils.checkpoint import checkpoint
from training import assert_same_run, scales_of

import transformer_engine.pytorch as te
from transformer_engine.pytorch._scaling import exchange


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


def check_reset(group):
    """Modules keep their scales, and the ranks agree on a list again."""
    rank, layers = group.rank(), [linear(), linear()]
    step(group, layers, 3)
    te.quantization.FP8GlobalStateManager.reset()
    assert not exchange._BY_GROUP and amaxes(layers[0]) == (3, 3)
    step(group, layers[::-1] if rank else layers, 4 + rank)
    assert [amaxes(layer) for layer in layers] == [(3 + group.size(),) * 2] * 2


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


def pipelined(order, stage_group, recompute):
    """Ranks 0 and 1 feed ranks 2 and 3. Each "F" or "B" in `order` is a microbatch's pass."""
    rank, last, peer = dist.get_rank(), dist.get_rank() >= 2, (dist.get_rank() + 2) % 4
    torch.manual_seed(last)
    layer, waiting, received, sizes = linear(), [], torch.empty(2, 16), []
    if last:
        dist.recv(received, peer)
    for this, following in zip(order, [*order[1:], None]):
        if this == "F":
            x = received.clone() if last else torch.full((2, 16), (rank + 1.0) * (len(sizes) + 1))
            sizes.append(x.requires_grad_().abs().max().item())
            with under("delayed", stage_group):
                out = checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)
            waiting.append((x, out))
        else:
            x, y = waiting.pop(0)
            y.backward(2 * y.detach() if last else received.clone())
            out = x.grad
        # A send and the next receive begin together, or the two stages would both be sending.
        transfers = [dist.isend(out.detach(), peer)] if this == "FB"[last] else []
        transfers += [dist.irecv(received, peer)] if following == "BF"[last] else []
        for transfer in transfers:
            transfer.wait()
    both = [None, None]
    dist.all_gather_object(both, (max(sizes), scales_of(layer)), stage_group)
    assert_same_run(both[0][1], both[1][1])
    assert scales_of(layer)[1][:, 0].max() == max(both[0][0], both[1][0])
    return [layer.weight.grad, *scales_of(layer)]


def check_schedules_with_a_group_for_each_stage():
    stage_group, _ = dist.new_subgroups(2)
    for first, last in (("FFFBBB", "FFFBBB"), ("FFBFBB", "FBFBFB")):  # GPipe, and 1F1B
        order = first if dist.get_rank() < 2 else last
        assert_same_run(pipelined(order, stage_group, True), pipelined(order, stage_group, False))


def check_stages_in_one_group_are_warned():
    """The second stage waits for the first, whose warning here sends what it waits for."""
    (stages, _), rank, heard = dist.new_subgroups(2), dist.get_rank(), []

    def release(message, *details):
        heard.append(str(message))
        dist.send(torch.zeros(1), rank + 1)

    if rank % 2:
        dist.recv(torch.zeros(1), rank - 1)
        step(stages, [linear()], 1)
        return
    with warnings.catch_warnings(), mock.patch.object(exchange, "_PATIENCE_S", 0.05):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "te.autocast has waited")
        warnings.showwarning = release
        step(stages, [linear()], 1)
    assert len(heard) == 1 and "give each stage a group" in heard[0]


def check_amaxes(group):
    check_other_orders(group)
    check_idle_experts(group)
    check_reset(group)
    check_a_rank_that_runs_nothing(group)
    check_pipeline_stages(group)
    check_schedules_with_a_group_for_each_stage()
    check_stages_in_one_group_are_warned()
