"""Megatron-core's graph capture and its offloading, on the CPU doubles, against its plain run.

    python tests/megatron_graphs.py

It takes about a minute, so the tests do not run it.
"""

import contextlib
import heapq
import tempfile
from unittest import mock

import graph_double
import megatron_gpt as gpt
import torch
import torch.distributed as dist
from stream_double import streams_on

from transformer_engine.pytorch._offload import block

TEXT = torch.tensor(list(heapq.__about__.encode()))
GRAPHS = {"cuda_graph_impl": "transformer_engine"}


def train(recipe, experts, **switches):
    from megatron.core.transformer.cuda_graphs import TECudaGraphHelper

    model, optimizer = gpt.build(recipe, experts, 0, **switches)
    for step in range(3):
        if step == 1 and "cuda_graph_impl" in switches:
            sizes = (gpt.SEQ, gpt.BATCH)
            TECudaGraphHelper([model], model.config, *sizes, [optimizer]).create_cudagraphs()
        gpt.train_step(model, optimizer, TEXT, step)
    return gpt.snapshot(model.module.module)


@contextlib.contextmanager
def replaying():
    before, streams = graph_double.replays["all"], ("current_stream", "synchronize")
    mocks = mock.patch.multiple(torch.cuda, **dict.fromkeys(streams, mock.DEFAULT))
    with graph_double.graphs_on("cpu"), mocks:
        yield
    assert graph_double.replays["all"] > before


@contextlib.contextmanager
def offloading():
    with mock.patch.object(block, "LEAST_BYTES", 1024), streams_on("cpu") as copies:
        yield
    assert "back" in {copy.way for copy in copies}


def main():
    gpt.start()
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator

    sizes = {"global_batch_size": gpt.BATCH * gpt.MICROBATCHES, "micro_batch_size": gpt.BATCH}
    init_num_microbatches_calculator(rank=0, data_parallel_size=1, **sizes)
    for recipe, experts, double, switches in [
        ("none", False, replaying, GRAPHS),
        ("delayed", False, replaying, GRAPHS),
        ("blockwise", False, replaying, GRAPHS),
        ("delayed", True, replaying, {**GRAPHS, "cuda_graph_modules": ["attn"]}),
        ("delayed", False, offloading, {"cpu_offloading": True, "cpu_offloading_num_layers": 1}),
    ]:
        with double():
            found = train(recipe, experts, **switches)
        torch.testing.assert_close(found, train(recipe, experts), rtol=0, atol=0)
        print("equal:", recipe, "experts" if experts else "dense", switches, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        main()
