"""Our ops, called as the modules call them, against the same ops of the reference."""

from __future__ import annotations

import importlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from case import ONE_OP, Case, Skip
from torch import Tensor
from torch_tools import BF16, normal, replayed, require

from transformer_engine.common._formats import Cast, Fp8, Scaling
from transformer_engine.pytorch._backend import gemm as routes
from transformer_engine.pytorch._backend import native, ops_for, reference
from transformer_engine.pytorch._backend.device import arch_of, current_device
from transformer_engine.pytorch._backend.reference.scaling import FP8_DTYPES, decoded
from transformer_engine.pytorch._core.operand import AS_IS, Request, allocate

Shape = tuple[int, ...]
FAST_SUMS = 0.03  # NVIDIA's cards then keep about 14 bits, and cut off the rest at each step
SWIGLU = (1, True, 1.0, math.inf, 0.0)
SCALINGS = {"delayed": Scaling.TENSOR, "1x128": Scaling.BLOCK_1D, "128x128": Scaling.BLOCK_2D}
SCALINGS["mxfp8"] = Scaling.MX_1D


def e4m3() -> Fp8:
    require("delayed")
    return Fp8.E4M3.in_flavour(arch_of(current_device()).fp8)


def request_of(how: str) -> Request:
    if how == "bf16":
        return AS_IS
    return Request(Cast(SCALINGS[how], e4m3(), power_of_two="x128" in how), False, True, True)


def size_of(*values: Any) -> dict[str, float]:
    return {"bytes": sum(value.nbytes for value in values if isinstance(value, Tensor))}


def limit(_: str, __: str, shape: Shape, kind: str) -> Case:
    """What PyTorch reaches with a copy, or with a large square GEMM."""
    a = normal(*shape)
    if kind == "bytes":
        return replayed(Case(lambda: [a.clone()], lambda: [a], 0, size_of(a, a)))
    b, product, work = normal(*shape), torch.mm, {kind: 2.0 * len(a) ** 3}
    if kind == "fp8":
        a, b, one = a.to(FP8_DTYPES[e4m3()]), b.to(FP8_DTYPES[e4m3()]), a.new_ones(()).float()
        options: Any = {"out_dtype": torch.bfloat16, "use_fast_accum": not torch.version.hip}
        product = partial(torch._scaled_mm, scale_a=one, scale_b=one, **options)
    case = Case(lambda: [product(a, b.T)], lambda: [a.float() @ b.float().T], work=work)
    return replayed(replace(case, tolerance=FAST_SUMS) if kind == "fp8" else case)


def sink_for(x: Tensor, width: int, request: Request) -> Any:
    scale, amax = (torch.ones(1, device=x.device) for _ in range(2))
    delayed = request.cast.scaling == Scaling.TENSOR
    return allocate(x, (len(x), width), request, scale, amax if delayed else None)


def producer(name: str, inputs: tuple[Any, ...], width: int, request: Request) -> Case:
    def bound(ops: Any) -> Any:
        made, sink = sink_for(inputs[0], width, request)
        forms = made.data, made.scale_inv, made.data_t, made.scale_inv_t
        results = made.plain, made.column_sum, *forms
        run = partial(getattr(ops, name), *inputs, *sink)
        return lambda: run() or results, size_of(*inputs, *sink)

    def read(results: Any) -> list[Tensor]:
        forms = [form for form in (results[2:4], results[4:]) if form[0] is not None]
        values = [decoded(data, scales, *request.cast[:2]) for data, scales in forms]
        return values + [each for each in results[:2] if each is not None]

    step, work = bound(ops_for(inputs[0]))
    return replayed(Case(step, lambda: read(bound(reference)[0]()), work=work, read=read))


def filler(name: str, before: tuple[Any, ...], out: Tensor, *after: Any) -> Case:
    """An op that writes one tensor."""
    run, work = partial(getattr(ops_for(out), name), *before, out, *after), size_of(*before, out)

    def expected() -> list[Tensor]:
        getattr(reference, name)(*before, exact := torch.empty_like(out), *after)
        return [exact]

    return replayed(Case(lambda: run() or [out], expected, work=work))


def cast(_: str, __: str, shape: Shape, option: str) -> Case:
    dtype, sums = (torch.float32, None) if option == "float32" else (torch.bfloat16,) * 2
    request = request_of("delayed")._replace(column_sum=sums)
    return producer("quantize", (normal(*shape, dtype=dtype),), shape[1], request)


def norm_to_fp8(_: str, __: str, shape: Shape) -> Case:
    rstd = normal(shape[0], dtype=torch.float32)
    inputs = (normal(*shape), None, None, normal(shape[1]), None, None, rstd, 1e-5, False)
    return producer("norm_forward", inputs, shape[1], request_of("delayed"))


def swiglu(_: str, __: str, shape: Shape, how: str, way: str) -> Case:
    x = normal(shape[0], 2 * shape[1])
    inputs, width = ((x,), shape[1]) if way == "forward" else ((normal(*shape), x), x.shape[1])
    return producer(f"activation_{way}", (*inputs, *SWIGLU), width, request_of(how))


def dropout(_: str, __: str, shape: Shape) -> Case:
    seed = torch.ones(2, dtype=torch.int64, device=BF16["device"])
    inputs = (normal(*shape), normal(shape[1]), normal(*shape), seed, 0.1)
    return producer("dropout_add", inputs, shape[1], AS_IS)


def transpose(_: str, __: str, shape: Shape) -> Case:
    x = normal(*shape).view(torch.uint8)
    return replace(filler("transpose", (x,), x.new_empty(x.shape[::-1])), tolerance=0)


def rope(_: str, __: str, shape: Shape) -> Case:
    x, angles = normal(*shape), normal(shape[1], shape[-1], dtype=torch.float32)
    return filler("rope", (x,), torch.empty_like(x), angles, None, True, False, False)


def softmax(_: str, __: str, shape: Shape, form: str, dtype: str) -> Case:
    x = normal(*shape, dtype=torch.bfloat16 if dtype == "bf16" else torch.float32)
    if form == "backward":
        return filler("softmax_backward", (x, x.softmax(-1)), torch.empty_like(x), 0.1)
    mask = (x[:, :1] > 1).view(torch.uint8) if form == "masked" else None
    case = filler("softmax_forward", (x, mask), torch.empty_like(x), 0.1, form == "causal", False)
    case.work["bytes"] -= x.nbytes // 2 if form == "causal" else 0
    return case


def gemm(_: str, route: str, shape: Shape, kind: str, weight_gradient: bool) -> Case:
    """By one route alone, with no fallback to another."""
    hows = ("1x128", "1x128" if weight_gradient else "128x128") if kind == "block" else (kind, kind)
    fast = "per-tensor" in route  # as in a forward pass under delayed scaling
    casts = [request_of("delayed" if fast else how).cast for how in hows]
    (m, n, k), device, factors = shape, current_device(), []
    for rows, how in zip((m, n), casts):
        x = normal(rows, k) * normal(rows, 1)  # so that the scales differ
        factor, sink = sink_for(x, k, Request(how, False, True))
        ops_for(x).quantize(x, *sink)
        factors.append(factor)
    (a, b), out, arch = factors, normal(m, n), arch_of(device)
    if route == "Triton":
        run = importlib.import_module("transformer_engine.pytorch._backend.triton_gemm").gemm
    elif isinstance(library := routes._blaslt(device, arch, a.cast.scaling.family), str):
        raise Skip(library)
    else:
        run = library[0].run
    workspace = a.data.new_empty(arch.workspace_mib << 20) if arch.workspace_mib else None
    tensors = (a.data, b.data, a.scale_inv, b.scale_inv, None, None, out, workspace)
    options = (False, False, a.cast.scaling, b.cast.scaling, e4m3(), e4m3(), False, fast)

    def step() -> list[Tensor]:
        run(*tensors, *options)
        return [out]

    def expected() -> list[Tensor]:
        left, right = (decoded(x.data, x.scale_inv, *x.cast[:2]) for x in factors)
        return [left @ right.T]

    try:
        return replayed(Case(step, expected, FAST_SUMS if fast else ONE_OP, {"fp8": 2 * m * n * k}))
    except native.core.Unsupported as error:
        raise Skip(str(error)) from None
