"""Names of data types and of ways to split a sequence, and block lengths."""

from enum import Enum, IntEnum

MXFP8_BLOCK_SCALING_SIZE = 32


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
