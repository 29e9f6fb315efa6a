"""Runs checks on gloo ranks of this machine. They start once, since that is the slow part."""

import contextlib
import multiprocessing
import os
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _main(rank, ranks, folder, function):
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
    arguments = (ranks, folder, function)
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    method = "forkserver" if device == "cpu" else "spawn"  # the server has seen no GPU
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", **hidden):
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
