"""Megatron with FP8 weights and a distributed optimizer, on two ranks. Run this file."""

import contextlib
import functools
import heapq
import tempfile
from unittest import mock

import megatron_gpt
import torch
from ranks import on_ranks

import transformer_engine.pytorch as te


def losses(fp8, quantized):
    from megatron.core import distributed, optimizer
    from megatron.core.distributed import param_and_grad_buffer

    both = {"use_distributed_optimizer": True}
    both["reuse_grad_buf_for_mxfp8_param_ag"] = quantized and fp8 == "mxfp8"
    ddp = functools.partial(
        distributed.DistributedDataParallelConfig, fp8_param_gather=quantized, **both
    )
    adam = functools.partial(optimizer.OptimizerConfig, fp8_recipe=fp8, **both)
    with (
        mock.patch.object(distributed, "DistributedDataParallelConfig", ddp),
        mock.patch.object(optimizer, "OptimizerConfig", adam),
        mock.patch.object(megatron_gpt, "seed_weights"),  # the masters start from the first values
        # Gloo garbles a coalesced gather of several dtypes.
        mock.patch.object(
            param_and_grad_buffer, "_coalescing_manager", lambda *_, **__: contextlib.nullcontext()
        ),
    ):
        torch.manual_seed(0)
        model, steps = megatron_gpt.build(fp8, False, 0, fp8_param=quantized)
        assert any(isinstance(p, te.QuantizedTensor) for p in model.parameters()) == quantized
        text = torch.tensor(list(heapq.__about__.encode()))
        return [megatron_gpt.train_step(model, steps, text, step) for step in range(3)]


def check(fp8):
    """The ranks must be context-parallel. A delayed weight scale lags, and a held one does not."""
    got, want = losses(fp8, True), losses(fp8, False)
    print(fp8, got, want)
    torch.testing.assert_close(got, want, rtol=0.005 if fp8 == "delayed" else 0, atol=0)


def on_each_rank(folder):
    megatron_gpt.start()
    megatron_gpt.divide(context_parallel_size=2)
    for fp8 in ("tensorwise", "blockwise", "delayed", "mxfp8"):
        check(fp8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(2, on_each_rank, folder)
