"""The `norm_forward` and `norm_backward` ops in Triton. `quantize` fills the rest of the sink."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...common._arch import Arch
from ...common._formats import Scaling, ceil_div
from ...common._op_table import OPS, SINK
from . import report
from . import triton_norm_kernel as kernels
from .device import arch_of
from .dispatch import ops_on
from .triton_launch import Launch, is_ragged, why_not_on
from .triton_norm_checks import check_operands, require

_LEAST_HELD, _MOST_HELD = 2048, 8192  # values that a program keeps in registers
_LEAST_BLOCK = 128  # narrower ones would only be more kernels to compile
_PER_THREAD, _MOST_THREADS = 8, 512
_MEAN = {
    name: [operand.name for operand in OPS[name].operands].index("mean")
    for name in ("norm_forward", "norm_backward")
}

# The launches, and the matrix that they write for the sink.
Plan = tuple[list[Launch], torch.Tensor]
Planner = Callable[[tuple[Any, ...], Arch], Plan]


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tile(rows: int, block: int, arch: Arch) -> dict[str, Any]:
    threads = min(rows * block // _PER_THREAD, _MOST_THREADS)
    # One stage: there is no matrix product for loads to hide behind.
    return {"ROWS": rows, "BLOCK": block, "num_warps": threads // arch.wave_size, "num_stages": 1}


def _row_tile(n: int, tensors: tuple[Any, ...], arch: Arch) -> dict[str, Any]:
    require(0 < n < 1 << 30, f"x has width {n}, expected 1 to 2^30")
    # The further blocks of a wide row need registers too, as do the masks of a ragged one.
    wide = n > _MOST_HELD or (n > _MOST_HELD // 2 and is_ragged([n], tensors))
    block = _MOST_HELD // 2 if wide else max(_next_power_of_two(n), _LEAST_BLOCK)
    return _tile(max(_LEAST_HELD // block, 1), block, arch) | {"WIDE": wide}


def _sum_columns(sums: torch.Tensor, rows: int, out: torch.Tensor, arch: Arch) -> Launch:
    height = 2 if rows <= 16 else 64
    block, n = _LEAST_HELD // height, len(out)
    tile = _tile(height, block, arch)
    return Launch(kernels.sum_columns_kernel, ceil_div(n, block), (sums, out, rows, n), tile)


def plan_forward(operands: tuple[Any, ...], arch: Arch) -> Plan:
    sizes = check_operands(OPS["norm_forward"], operands)
    x, residual, total, gamma, beta, mean, rstd, eps, zero_centered, out, *_ = operands
    m, n = sizes["m"], sizes["n"]
    tile = _row_tile(n, (x, residual, total, gamma, beta, out), arch)
    require((residual is None) == (total is None), "residual goes with total")
    out = torch.empty_like(x) if out is None else out
    tensors = (x, residual, total, gamma, beta, mean, rstd, out)
    arguments = (*tensors, m, n, float(eps), float(zero_centered))
    return [Launch(kernels.forward_kernel, ceil_div(m, tile["ROWS"]), arguments, tile)], out


def plan_backward(operands: tuple[Any, ...], arch: Arch) -> Plan:
    sizes = check_operands(OPS["norm_backward"], operands)
    dy, x, residual, gamma, mean, rstd, dgamma, dbeta, team_sums, zero_centered, out, *_ = operands
    m, n, teams = sizes["m"], sizes["n"], sizes["teams"]
    tile = _row_tile(n, (dy, x, residual, gamma, out, team_sums), arch)
    require(out is not None, "out is required")
    require((mean is None) == (dbeta is None), "mean goes with dbeta")
    grads = [dgamma] if dbeta is None else [dgamma, dbeta]
    require(
        sizes["sums"] == len(grads) and teams > 0,
        f"team_sums has shape {list(team_sums.shape)}, expected [{len(grads)}, 1 or more, {n}]",
    )
    # `teams` rows are in flight at once, as in the native kernel, but a program has several.
    programs = ceil_div(min(teams, m), tile["ROWS"])
    turns = ceil_div(m, max(programs, 1) * tile["ROWS"])
    sums: list[Any] = [*team_sums.unbind(), None][:2]
    arguments = (dy, x, residual, gamma, mean, rstd, out, *sums, m, n, turns, float(zero_centered))
    launch = Launch(kernels.backward_kernel, programs, arguments, tile)
    return [launch, *(_sum_columns(s, programs, g, arch) for s, g in zip(sums, grads))], out


def _run(plan: Planner, operands: tuple[Any, ...]) -> None:
    # If the first operand is no tensor, the plan's checks say so.
    device = getattr(operands[0] if operands else None, "device", torch.device("cpu"))
    launches, values = plan(operands, arch_of(device))
    problem = why_not_on(device)
    require(not problem, problem)
    for launch in launches:
        launch.run()
    _, *forms, scaling, fp8, power_of_two, epsilon = operands[-len(SINK) :]
    if scaling != Scaling.NONE or any(form is not None for form in forms):
        ops_on(device).quantize(values, None, *forms, scaling, fp8, power_of_two, epsilon)


def is_rms(name: str, operands: tuple[Any, ...]) -> bool:
    """Whether a call of the op of this name is RMSNorm's, and not LayerNorm's."""
    return operands[_MEAN[name]] is None


def _serve(name: str, plan: Planner, operands: tuple[Any, ...]) -> None:
    try:
        _run(plan, operands)
    except (TypeError, ValueError) as error:
        error.args = (f"{name}: {str(error).removeprefix('quantize: ')}",)
        raise
    report.note("kernels", "Triton RMSNorm" if is_rms(name, operands) else "Triton LayerNorm")


def norm_forward(*operands: Any) -> None:
    """Run the op table's `norm_forward` on the current stream of the operands' device."""
    _serve("norm_forward", plan_forward, operands)


def norm_backward(*operands: Any) -> None:
    """Run the op table's `norm_backward` on the current stream of the operands' device."""
    _serve("norm_backward", plan_backward, operands)
