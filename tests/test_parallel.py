"""Every kind of parallelism, on four gloo ranks and on two of them."""

import parallel_amaxes
import parallel_data
import parallel_layers
import parallel_ops
import pytest
import torch.distributed as dist
from ranks import on_ranks

pytestmark = pytest.mark.level2


def on_each_rank(folder):
    pair, _ = dist.new_subgroups(2)
    first_pair = [pair] if dist.get_rank() < 2 else []
    for group in (dist.group.WORLD, *first_pair):
        parallel_layers.check_layers(group)
        parallel_layers.check_gathers(group)
        parallel_layers.check_overlap(group)
        parallel_layers.check_bad_sizes(group)
        parallel_layers.check_tools(group)
        parallel_data.check_data_parallel(group)
    parallel_data.check_resuming(folder, dist.group.WORLD, pair)
    parallel_amaxes.check_amaxes(dist.group.WORLD)
    for group in first_pair:
        parallel_layers.check_compiled_layer(group)
        parallel_ops.check_operations(group)


def test_several_ranks_equal_one(tmp_path):
    on_ranks(4, on_each_rank, tmp_path)
