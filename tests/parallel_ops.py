"""Parallel operations, as one rank of a group sees them."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from parallel_layers import own, under
from test_modules import assert_near, results
from test_ops_custom import everything
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from training import error

from transformer_engine.pytorch import ops


def check_mlp(group, mode, sequences, last_kind):
    torch.manual_seed(0)
    whole = ops.Sequential(ops.Linear(32, 64), ops.GELU(), ops.BasicLinear(64, 32), ops.Bias(32))
    shared = {"tensor_parallel_group": group, "sequence_parallel": sequences}
    first = ops.Linear(32, 64, tensor_parallel_mode="column", **shared)
    options = {"bias": False} if last_kind is ops.Linear else {}
    last = last_kind(64, 32, tensor_parallel_mode="row", **shared, **options)
    part = ops.Sequential(first, ops.GELU(), last, ops.Bias(32))
    shards = [lambda p: own(p, group)] * 2 + [lambda p: own(p, group, 1), lambda p: p]
    pairs = list(zip(shards, whole.parameters(), part.parameters(), strict=True))
    for shard, p, mine in pairs:
        mine.data.copy_(shard(p.data.normal_(std=0.2)))

    x, dy = torch.randn(2, 8, 32)
    tokens = (lambda t: own(t, group)) if sequences else (lambda t: t)
    own_x = tokens(x).clone().requires_grad_()
    want, got = under(mode, group)(whole)(x.requires_grad_()), under(mode, group)(part)(own_x)
    want.backward(dy)
    got.backward(tokens(dy))
    if sequences:
        dist.all_reduce(part[3].bias.grad, group=group)
    found = [(got, tokens(want)), (own_x.grad, tokens(x.grad))]
    for a, b in found + [(mine.grad, shard(p.grad)) for shard, p, mine in pairs]:
        assert error(a, b) < (1e-5 if mode == "plain" else 0.05), (mode, sequences, last_kind)


def check_collectives(group):
    ranks, whole = group.size(), torch.arange(8.0 * group.size())
    for values in (whole, whole.view(-1, 2)):
        cases = {
            ops.AllGather: (own(values, group), values, ranks * own(values, group)),
            ops.ReduceScatter: (values, ranks * own(values, group), ranks * values),
            ops.AllReduce: (values, ranks * values, ranks * values),
        }
        for kind, (x, want, want_dx) in cases.items():
            y = kind(group)(x := x.clone().requires_grad_())
            assert torch.equal(y, want) and torch.equal(torch.autograd.grad(y, x, y)[0], want_dx)
    with pytest.raises(ValueError, match="first dimension of the input of ReduceScatter"):
        ops.ReduceScatter(group)(torch.ones(ranks + 1, 2))
    with pytest.raises(ValueError, match="expected the same on each"):
        ops.AllGather(group)(torch.ones(group.rank() + 1, 2))


def check_sharded(group):
    torch.manual_seed(0)
    model = ops.Sequential(ops.RMSNorm(16), ops.Linear(16, 32), ops.SwiGLU(), ops.Linear(16, 16))
    twin, x, mesh = copy.deepcopy(model), torch.randn(4, 16), DeviceMesh.from_group(group, "cpu")
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    want = results(twin, under("delayed", group)(twin), x)
    y = under("delayed", group)(model)(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(2)))
    got = [y, *(p.grad.full_tensor() for p in model.parameters())]
    assert_near(got, [want[0], *want[2:]], 1e-6)


def check_operations(group):
    for options in itertools.product(("plain", "delayed"), (False, True)):
        check_mlp(group, *options, ops.Linear)
        check_mlp(group, *options, ops.BasicLinear)
    check_collectives(group)
    check_sharded(group)
    ops.register_backward_fusion(everything)  # which takes each operation's own passes
    for sequences in (False, True):
        check_mlp(group, "plain", sequences, ops.BasicLinear)
    check_collectives(group)
    ops.fuser.registered.clear()
