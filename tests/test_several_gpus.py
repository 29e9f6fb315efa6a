"""What only a multi-GPU runner can test. The same script also runs on two CPU ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.level2), pytest.param("cuda", marks=TWO_GPUS)],
)
def test_two_ranks_equal_one(where):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "--nproc-per-node=2", HERE / "several_gpus.py", where]
    variables = {"PYTHONPATH": str(HERE.parent), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=os.environ | variables, check=True)
