"""Runs checks on gloo ranks of this machine. They start once, since that is the slow part."""

import contextlib
import faulthandler
import gc
import multiprocessing
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from transformer_engine.common._environment import environment


def _all_reduce(x, operation, group):
    dist.all_reduce(x, getattr(dist.ReduceOp, operation.upper()), group)
    return x


def _all_gather(x, size, group):
    parts = [torch.empty_like(x) for _ in range(size)]
    dist.all_gather(parts, x, group)
    return torch.cat(parts)


def _reduce_scatter(x, operation, size, group):
    return _all_reduce(x, operation, group).chunk(size)[group.rank()].clone()


def _all_to_all(x, taken, sent, group):
    out = x.new_empty(sum(taken), *x.shape[1:])
    dist.all_to_all_single(out, x, taken, sent, group)
    return out


def _through_the_host(device):
    """Gloo does not serve all functional collectives on a GPU, and NCCL wants one for each rank."""

    def staged(collective):
        def call(x, *operands):
            group = dist.distributed_c10d._resolve_process_group(operands[-1])
            return collective(x.contiguous().to("cpu", copy=True), *operands[:-1], group).to(
                x.device
            )

        return call

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("wait_tensor", lambda x: x, device.upper())
    library.impl("all_reduce", staged(_all_reduce), device.upper())
    library.impl("all_gather_into_tensor", staged(_all_gather), device.upper())
    library.impl("reduce_scatter_tensor", staged(_reduce_scatter), device.upper())
    library.impl("all_to_all_single", staged(_all_to_all), device.upper())
    return library


def _main(rank, ranks, folder, function, device):
    faulthandler.enable()
    gc.freeze()  # as in conftest.py
    _kept_alive = None if device == "cpu" else _through_the_host(device)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    store, patience = f"file://{folder}/store", timedelta(seconds=240)
    dist.init_process_group("gloo", store, patience, world_size=ranks, rank=rank)
    function(folder)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(ranks, function, folder, device="cpu"):
    """Call `function(folder)` on each. They are forked from a process that has done the imports."""
    modules = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest"]
    multiprocessing.set_forkserver_preload(modules)
    arguments = (ranks, folder, function, device)
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    method = "forkserver" if device == "cpu" else "spawn"  # the server has seen no GPU
    with environment(GLOO_SOCKET_IFNAME="lo", **hidden):
        torch.multiprocessing.start_processes(_main, arguments, ranks, start_method=method)


class _Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and "wait" not in func.__name__:
            tensor = tree_leaves(args)[0]
            self.sent.append((func.__name__.split(".")[0], tensor.dtype, tensor.numel()))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def collectives():
    """A list that takes the name, the dtype and the size of each collective."""
    with _Traffic() as traffic:
        yield traffic.sent
