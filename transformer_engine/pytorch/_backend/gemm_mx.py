"""MX scales in the order that hipBLASLt reads them, as found by a trial."""

from __future__ import annotations

import torch
from torch import Tensor

from ...common._arch import Arch
from ...common._formats import Fp8, Scaling, scale_shape
from ...common._mx_layouts import MX_LAYOUTS, TRIAL, MxLayout
from . import native, reference
from .gemm_call import Call, aside


def _arranged(layout: MxLayout, scales: Tensor, rows: int) -> Tensor:
    """The result keeps the shape of our scales."""
    used = scales if layout.padded else scales[:rows]
    if (shape := layout.shape(*used.shape)) is None:
        raise native.core.Unsupported("its MX scale tiles need a k that is a multiple of 256")
    result, tiles = torch.empty_like(scales), used.view(shape).permute(layout.order)
    result[: len(used)].view(tiles.shape).copy_(tiles)
    return result


def arrange(layout: MxLayout, op: Call) -> Call:
    if not layout.blocks:
        return op
    native.core.check_gemm(*op)
    m, n, _ = op.sizes()
    a_scales, b_scales = _arranged(layout, op.a_scale_inv, m), _arranged(layout, op.b_scale_inv, n)
    return op._replace(a_scale_inv=a_scales, b_scale_inv=b_scales)


def _trial() -> Call:
    """On the CPU, with its answer in `out`. Every sum is exact in float32, in any order."""
    generator = torch.Generator().manual_seed(0)

    def draw(low: int, high: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu")

    (*sides, k), mx = TRIAL, Scaling.MX_1D
    data = [draw(-1, 2, (rows, k)).to(torch.float8_e4m3fn) for rows in sides]
    scales = [draw(126, 129, scale_shape(mx, rows, k)).to(torch.uint8) for rows in sides]
    out = torch.empty(sides, dtype=torch.bfloat16, device="cpu")
    op = Call(
        *(x.view(torch.uint8) for x in data), *scales, None, None, out, None,
        False, False, mx, mx, Fp8.E4M3, Fp8.E4M3, False, False,
    )  # fmt: skip
    reference.gemm(*op)
    return op


def _is_right(layout: MxLayout, trial: Call, device: torch.device, workspace_mib: int) -> bool:
    op = Call(*(x.to(device) if isinstance(x, Tensor) else x for x in trial))
    # For so few tiles the library may have only Stream-K kernels, which need a workspace.
    op = op._replace(out=torch.zeros_like(op.out), workspace=op.a.new_empty(workspace_mib << 20))
    try:
        native.core.gemm_with(*arrange(layout, op), 0, layout.mode)
    except RuntimeError:  # not only Unsupported: a kernel that it fails to generate is an error
        return False
    return torch.allclose(op.out.cpu(), trial.out, rtol=2**-7, atol=0)  # it may round otherwise


def find_layout(device: torch.device, arch: Arch) -> MxLayout | None:
    """The first of the card's layouts that the library gets right."""
    if native.core.is_capturing(*native.queue_of(device)):
        raise native.core.Unsupported("its MX scale layout cannot be tried in a graph capture")
    with aside():
        trial, layouts = _trial(), (MX_LAYOUTS[name] for name in arch.mx_layouts)
        return next((x for x in layouts if _is_right(x, trial, device, arch.workspace_mib)), None)
