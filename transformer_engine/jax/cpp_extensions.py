"""The collectives around a tensor-parallel product, under the module name that MaxText imports.

They only name a layout. XLA inserts and schedules the collective itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from ..common._checks import check_choice, check_size, divide

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]


class CollectiveOp(Enum):
    """Gather the sequence before a product, or scatter it after, over `tpsp_resource`."""

    NONE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = -1


@dataclass(frozen=True)
class CollectiveOpSet:
    """The collective of each pass of `dense`."""

    forward: CollectiveOp
    backward: CollectiveOp

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> CollectiveOpSet:
        """Pair a collective with its transpose."""
        check_choice("forward_collective_op", forward_collective_op, list(CollectiveOp))
        return CollectiveOpSet(forward_collective_op, CollectiveOp(-forward_collective_op.value))


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    num_max_streams: int = 3,
    compute_stream_priority: int = 0,
    communication_stream_priority: int = 0,
    num_sm_for_communication: int = 2,
    use_ce: bool = True,
    aggregate_all_gather: bool = False,
    use_cublasmp: bool = False,
) -> None:
    """Check that the devices divide as told. XLA owns the communicators, so none is made here.

    The arguments with defaults are speed hints, and have no effect.
    """
    check_size("num_total_devices", num_total_devices)
    check_size("num_devices_per_process", num_devices_per_process)
    check_size("tensor_parallel_size", tensor_parallel_size)
    total = "num_total_devices", num_total_devices
    divide(*total, "tensor_parallel_size", tensor_parallel_size)
    processes = divide(*total, "num_devices_per_process", num_devices_per_process)
    if not 0 <= process_id < processes:
        raise ValueError(f"process_id is {process_id}, expected 0 to {processes - 1}.")
