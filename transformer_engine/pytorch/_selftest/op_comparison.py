"""Runs an op between guards, and holds its results to the reference's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...common._formats import PLAIN
from ...common._op_table import OPS, SINK, Op, Tensor
from .._backend import reference

Operands = list[Any]
Device = torch.device | str

GUARD = 64  # elements on either side of a tensor, which nothing may touch
ALIGNED = (0,) * 32
EXACT_OPS = (
    "quantize",
    "quantize_many",
    "dequantize",
    "transpose",
    "update_scales",
    "compute_scales",
)
ROUNDING = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # one ulp, if 16 bits
NO_SINK = [None] * 9 + list(PLAIN)


class Placed:
    """Operands copied to a device, each at an offset into a larger buffer."""

    def __init__(self, op: Op, operands: Operands, device: Device, offsets: Sequence[int]) -> None:
        self._buffers: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self.operands = [
            self._place(spec, value, device, offset) if isinstance(value, torch.Tensor) else value
            for spec, value, offset in zip(op.operands, operands, offsets)
        ]

    def _place(self, spec: Any, tensor: torch.Tensor, device: Device, offset: int) -> torch.Tensor:
        shape = [size + (spec.strided and offset % 3) for size in tensor.shape]
        buffer = torch.full((math.prod(shape) + 2 * GUARD,), 77, dtype=tensor.dtype, device=device)
        view = buffer[GUARD - offset : -GUARD - offset].view(shape)
        view = view[tuple(slice(size) for size in tensor.shape)].copy_(tensor)
        self._buffers.append((spec.name, buffer, view))
        return view

    def results(self) -> Operands:
        results = [v.cpu().clone() if isinstance(v, torch.Tensor) else v for v in self.operands]
        for name, buffer, view in self._buffers:
            view.fill_(77)
            if touched := int((buffer != 77).sum()):
                raise AssertionError(f"{name}: a write outside the tensor, to {touched} elements")
        return results


def run(
    ops: Any,
    op: Op,
    batch: list[Operands],
    device: Device = "cpu",
    offsets: Sequence[int] = ALIGNED,
) -> list[Operands]:
    """The operands of each call of a batch, after it has run."""
    placed = [Placed(op, operands, device, offsets) for operands in batch]
    operands = placed[0].operands
    if op.batched:
        columns = zip(*(p.operands for p in placed), strict=True)
        operands = [list(c) if isinstance(c[0], torch.Tensor) else c[0] for c in columns]
    getattr(ops, op.name)(*operands)
    return [p.results() for p in placed]


def assert_same(
    name: str,
    got: torch.Tensor,
    want: torch.Tensor,
    exact: bool,
    terms: int = 1,
    rounded_terms: bool = False,
) -> None:
    exact = exact or not want.is_floating_point()
    rounding = 0 if exact else ROUNDING[want.dtype]
    largest = want.float().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    noise = 0 if exact else (rounding if rounded_terms else 1e-5) * max(largest, terms)
    torch.testing.assert_close(
        got, want, rtol=rounding, atol=noise, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


def check(ops: Any, op: Op, batch: list[Operands], device: Device, offsets: Sequence[int]) -> None:
    """Raise AssertionError unless `ops` does to the operands what the reference does."""
    results = run(ops, op, batch, device, offsets)
    expected = run(reference, op, batch)
    for operands, got, want in zip(batch, results, expected, strict=True):
        exact = {spec.name: op.name in EXACT_OPS for spec in op.operands}
        if op.sink and op.name not in EXACT_OPS:
            want[len(op.inputs) :] = _sink_of_own_values(ops, op, operands, device, offsets)
            exact |= {spec.name: True for spec in SINK}
        if op.name == "activation_remake":
            sink = [None, None, *operands[7:12], None, None, *operands[12:16]]
            forward = OPS["activation_forward"]
            want[7:12] = _sink_of_own_values(ops, forward, operands[1:7] + sink, device, ALIGNED)[
                2:7
            ]
            exact |= {spec.name: True for spec in op.inputs[7:]}
        for spec, before, a, b in zip(op.operands, operands, got, want, strict=True):
            if isinstance(spec, Tensor) and a is not None and spec.access != "scratch":
                summed = spec.name == "column_sum"
                if spec.access == "read":
                    assert_same(spec.name, a, before, exact=True)
                    continue
                # A vendor's GEMM may round its product before it adds the other terms.
                options = (100 if summed else 1, op.name == "gemm")
                assert_same(spec.name, a, b, exact[spec.name] and not summed, *options)


def _sink_of_own_values(
    ops: Any, op: Op, operands: Operands, device: Device, offsets: Sequence[int]
) -> Operands:
    """A producer may round a last bit differently. Given its values, the rest must be exact."""
    inputs, sink = operands[: len(op.inputs)], operands[len(op.inputs) :]
    named = dict(zip((spec.name for spec in op.inputs), inputs, strict=True))
    m, n = named["x"].shape
    if op.name == "activation_forward" and named["gated"]:
        n //= 2
    plain = [*inputs, named["x"].new_full((m, n), math.nan), *NO_SINK[1:]]
    values = run(ops, op, [plain], device, offsets)[0][len(inputs)]
    own = values
    if op.name == "norm_backward" and named["residual"] is not None:  # added after the rounding
        plain[list(named).index("residual")] = None
        own = run(ops, op, [plain], device, offsets)[0][len(inputs)]
        assert_same("out", values, own + named["residual"], exact=True)
    assert_same("out", own, run(reference, op, [plain])[0][len(inputs)], exact=False)
    return run(reference, OPS["quantize"], [[values, *sink]])[0][1:]
