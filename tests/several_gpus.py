"""For torchrun: a rank on each GPU over RCCL or NCCL, or on the CPU over gloo, equals one rank."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from parallel_data import TOKENS, build, whole
from parallel_layers import own, shard, under
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from training import error

import transformer_engine.pytorch as te

TOLERANCES = {"plain": 5e-3, "delayed": 0.05, "current": 0.05}  # a GPU may multiply in TF32


def step(model, x, mode, group, weight=1):
    model.zero_grad()
    with under(mode, group):
        y = model(x)
    (weight * y.square().sum()).backward()
    return y


def check_tensor_parallel(mode, group, device):
    options = {"activation": "swiglu", "device": device}
    alone = te.LayerNormMLP(128, 128, **options)
    part = te.LayerNormMLP(
        128, 128, set_parallel_mode=True, sequence_parallel=True, tp_group=group, **options
    )
    pairs = [(name, p, part.get_parameter(name)) for name, p in alone.named_parameters()]
    for name, p, mine in pairs:
        dist.broadcast(p.data, 0)
        mine.data.copy_(shard(name, p, mine, group))
    for size in (1, 4):  # the second step has the scales of the first
        x = size * torch.randn(64, 128).to(device)
        want, got = step(alone, x, mode, group), step(part, own(x, group), mode, group)
        assert error(got, own(want, group)) < TOLERANCES[mode]
        for name, p, mine in pairs:
            if getattr(mine, "sequence_parallel", False):
                dist.all_reduce(mine.grad, group=group)
            wrong = error(mine.grad, shard(name, p.grad, mine, group))
            assert wrong < TOLERANCES[mode], (mode, size, name, wrong)


def check_fsdp(mode, group, device):
    alone, model = build(mode, device=device), build(mode, device=device)
    fully_shard(model, mesh=DeviceMesh.from_group(group, device))
    for size in (1, 4):
        x = size * torch.randn(TOKENS * group.size(), 32).to(device)
        step(alone, x, mode, group, 1 / group.size())
        step(model, own(x, group), mode, group)
        for p, mine in zip(alone.parameters(), model.parameters(), strict=True):
            assert error(whole(mine.grad), p.grad) < TOLERANCES[mode]


def main(device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(minutes=4))
    has_fp8 = device == "cpu" or te.is_fp8_available()
    for mode in TOLERANCES if has_fp8 else ["plain"]:
        for check in (check_tensor_parallel, check_fsdp):
            torch.manual_seed(0)
            check(mode, dist.group.WORLD, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
