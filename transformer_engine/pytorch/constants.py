"""Names of data types and of ways to split a sequence, and block lengths."""

from enum import Enum, IntEnum
from typing import Any

import torch

MXFP8_BLOCK_SCALING_SIZE = 32
NVFP4_BLOCK_SCALING_SIZE = 16


class CPLoadBalancingStrategy(Enum):
    """Which tokens each of n context-parallel ranks holds.

    `DUAL_CHUNK_SWAP` cuts each sequence into 2n chunks, and gives rank r those numbered r and
    2n - 1 - r. `NO_LOAD_BALANCE` cuts the token dimension into n parts, across packed sequences.
    """

    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


class DType(IntEnum):
    """A data type. The FP8 members stand for the device's own flavour, OCP or FNUZ."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DType, (int(self),)  # some Pythons use getattr, which `weights_only` refuses


TE_DType = {
    torch.uint8: DType.kByte,
    torch.int32: DType.kInt32,
    torch.float32: DType.kFloat32,
    torch.float16: DType.kFloat16,
    torch.bfloat16: DType.kBFloat16,
    torch.float8_e4m3fn: DType.kFloat8E4M3,
    torch.float8_e4m3fnuz: DType.kFloat8E4M3,
    torch.float8_e5m2: DType.kFloat8E5M2,
    torch.float8_e5m2fnuz: DType.kFloat8E5M2,
}
