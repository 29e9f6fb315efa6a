"""The BLASLt adapter behind what a card needs: routes around faults, MX layouts and autotuning."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...common._arch import Arch
from ...common._gemm_faults import DECLINE, WIDE_BIAS, Fault, Product, faults, first_hit
from ...common._mx_layouts import MxLayout
from . import gemm_mx, native
from .gemm_call import Call
from .gemm_routes import ROUTES, Gemm
from .gemm_tuning import Tuner

_REMEMBERED_SHAPES = 4096


class Library:
    """For one device and one family of scaling. It asks the library nothing until its first GEMM,
    and again later if a graph capture was in the way."""

    def __init__(self, device: torch.device, arch: Arch, family: str, tuned: bool, gemm: Gemm):
        self._device, self._arch, self._family, self._gemm = device, arch, family, gemm
        self._tuned = tuned
        self._has_mx_layouts = family == "mx" and bool(arch.mx_layouts)
        self._fault_by_shape: dict[tuple[Any, ...], Fault | None] = {}

    @functools.cached_property
    def _version(self) -> tuple[int, ...]:
        return native.core.blas_version(*native.queue_of(self._device))

    @functools.cached_property
    def _mx_layout(self) -> MxLayout | None:
        return gemm_mx.find_layout(self._device, self._arch)

    @functools.cached_property
    def _tuner(self) -> Tuner:
        return Tuner(self._device, self._arch, self._version)

    def _find_fault(self, op: Call) -> Fault | None:
        native.core.check_gemm(*op)
        if 0 in op.sizes():
            return None
        inputs, out = (str(x.dtype).removeprefix("torch.") for x in (op.a, op.out))
        inputs = inputs if self._family == "none" else self._family
        product = Product(*op.sizes(), inputs, out, "none" if op.bias is None else out)
        return first_hit(faults(self._arch, self._version), product)

    def _fault(self, operands: tuple[Any, ...]) -> Fault | None:
        a, b, _, _, bias, _, out, _, a_transposed, b_transposed = operands[:10]
        key = (a.shape, b.shape, a.dtype, out.dtype, bias is None, a_transposed, b_transposed)
        try:
            return self._fault_by_shape[key]
        except KeyError:
            if len(self._fault_by_shape) >= _REMEMBERED_SHAPES:
                self._fault_by_shape.clear()
            fault = self._fault_by_shape[key] = self._find_fault(Call(*operands))
            return fault

    def is_direct(self, operands: tuple[Any, ...]) -> bool:
        return not (self._has_mx_layouts or self._tuned or self._fault(operands))

    def run(self, *operands: Any) -> bool | None:
        """As a back end of gemm.py."""
        if self.is_direct(operands):
            return native.core.gemm(*operands)
        return self._run_with_care(Call(*operands), self._fault(operands))

    def _run_with_care(self, op: Call, fault: Fault | None) -> bool:
        if op.out.numel() == 0:
            return bool(native.core.gemm(*op))
        layout = self._mx_layout if self._has_mx_layouts else None
        if self._has_mx_layouts and layout is None:
            raise native.core.Unsupported("no known layout of MX scales gives the right answer")
        if fault and fault.route == DECLINE:
            raise native.core.Unsupported(fault.problem)
        if fault and fault.route == WIDE_BIAS:
            op = op._replace(bias=op.bias.detach().float())
        elif fault:
            native.core.check_gemm(*op)  # before a route writes to `out`
            with torch.no_grad():
                ROUTES[fault.route](op, self._gemm)
            return True

        op, mx_mode = (gemm_mx.arrange(layout, op), layout.mode) if layout else (op, 0)
        if self._tuned:
            self._tuner.run(op, mx_mode)
        else:
            native.core.gemm_with(*op, 0, mx_mode)
        return False
