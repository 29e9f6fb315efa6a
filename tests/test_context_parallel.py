"""Context parallelism on two and four gloo ranks, which share the GPU if there is one."""

import os

import pytest
import torch.distributed as dist
from parallel_context import check_compiled, check_context, check_mixes, ways
from ranks import on_ranks
from triton_attention import DEVICE, only_triton

pytestmark = pytest.mark.level2

MIXES = int(os.getenv("CONTEXT_MIXES", 12 if DEVICE == "cuda" else 48))


def on_each_rank(folder):
    check_context(dist.group.WORLD, MIXES)
    pair, _ = dist.new_subgroups(2)
    if dist.get_rank() < 2:
        check_mixes(pair, ways(pair), range(MIXES // 2))
        check_compiled(pair, {"p2p": pair, "a2a": pair})
        with only_triton():
            check_compiled(pair, {"p2p": pair})


def test_several_ranks_equal_one(tmp_path):
    on_ranks(4, on_each_rank, tmp_path, DEVICE)
