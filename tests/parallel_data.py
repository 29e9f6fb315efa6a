"""DDP, FSDP2 and distributed checkpoints, as one rank of a group sees them."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_layers import EXACT, own, under
from ranks import collectives
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from training import RECIPES, assert_same_run, error, scales_of

import transformer_engine.pytorch as te

TOKENS = 128  # on each rank, so that no block of the weight gradient's operands spans two


def build(mode, quantized=False, device="cpu"):
    """The first weight splits into whole blocks. The second has too few rows to split evenly."""
    torch.manual_seed(1)
    with te.quantized_model_init(quantized, EXACT.get(mode)):
        layers = te.LayerNormLinear(32, 512, device=device), te.Linear(512, 5, device=device)
    return torch.nn.Sequential(*layers)


def sharded(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradients(model, mode, group, step, split=True, ranks=None):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(TOKENS * (ranks or group.size()), 32, generator=generator) * (1 + step)
    model.zero_grad()
    with under(mode, group):
        y = model(own(x, group) if split else x)
    (y.square().sum() / (1 if split else group.size())).backward()
    return [whole(p.grad).clone() for p in model.parameters()]


def check_against_one_rank(group, mode, wrap, quantized=False):
    alone, model = build(mode, quantized), wrap(build(mode, quantized))
    for step in range(2):
        with collectives() as sent:
            got = gradients(model, mode, group, step)
        want = gradients(alone, mode, group, step, split=False)
        worst = max(map(error, got, want))
        assert worst < (1e-5 if mode == "plain" else 0.02), (mode, quantized, step, worst)
        with torch.no_grad():  # exact in FP8, and a stale gather would show
            for p in (*alone.parameters(), *model.parameters()):
                p.mul_(2)
    return model, sent


def check_data_parallel(group):
    def replicated(model):
        return torch.nn.parallel.DistributedDataParallel(model, process_group=group)

    def recasting(model):
        for layer in model:
            layer.keep_fp8_weight_transpose_cache = False
        return sharded(model, group)

    for quantized in (False, True):
        check_against_one_rank(group, "delayed", recasting, quantized)
    for mode in ("plain", "delayed"):
        check_against_one_rank(group, mode, replicated)
        check_against_one_rank(group, mode, lambda model: sharded(model, group))
    check_against_one_rank(group, "current", replicated, True)
    # NVFP4 scales each rank's tokens by their own amax, so one rank is no reference for it.
    models = replicated(build("nvfp4", True)), sharded(build("nvfp4", True), group)
    assert max(map(error, *(gradients(model, "nvfp4", group, 0) for model in models))) < 1e-5
    for mode in RECIPES:
        _, sent = check_against_one_rank(group, mode, lambda model: sharded(model, group), True)
        # The first gather is the first layer's, whose weight would take 32 KiB in bfloat16.
        dtype, size = next((dtype, size) for name, dtype, size in sent if "allgather" in name)
        assert dtype == torch.uint8 and size < 32 << 10, (mode, sent)


def check_resuming(folder, everyone, fewer):
    """Saved by all ranks, and loaded by some into a model that has never run."""

    def start(group, quantized):
        model = sharded(build("delayed", quantized, "meta"), group)
        for layer in model:
            layer.reset_parameters()
        return model, torch.optim.Adam(model.parameters(), 1e-3)

    def train(model, optimizer, group, step):
        gradients(model, "delayed", group, step, ranks=everyone.size())
        for p in model.parameters():  # the mean over ranks, as if there were as many as before
            p.grad *= group.size() / everyone.size()
        optimizer.step()
        return [whole(p.detach()).clone() for p in model.parameters()]

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    for quantized in (False, True):
        path, first = folder / f"checkpoint-{quantized}", start(everyone, quantized)
        before = [train(*first, everyone, step) for step in range(2)][-1]
        scales = scales_of(first[0])
        dcp.save(state(*first), checkpoint_id=path)
        want = train(*first, everyone, 2)
        if dist.get_rank() < fewer.size():
            second = start(fewer, quantized)
            loaded = state(*second)
            dcp.load(loaded, checkpoint_id=path, process_group=fewer)
            set_state_dict(
                *second, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
            )
            assert_same_run(scales_of(second[0]), scales)
            for got, after, old in zip(train(*second, fewer, 2), want, before, strict=True):
                assert error(got - old, after - old) < 1e-3
