"""Single operations, through the API that both engines have, and as the peers do them."""

from __future__ import annotations

import contextlib
import importlib
from functools import partial
from typing import Any
from unittest import mock

import plain
import torch
from case import Case, Skip
from rows import Size
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_tools import BF16, GPU, Function, normal, passes, replayed, require

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

Shape = tuple[int, ...]
E4M3_ROUNDING = 0.03  # normal values are off by 2.7%


def quantizer(how: str, columnwise: bool = True) -> Any:
    require("block" if "x128" in how else how)
    names: Any = te if hasattr(te, "DType") else importlib.import_module("transformer_engine_torch")
    e4m3, device = names.DType.kFloat8E4M3, BF16["device"]
    if how == "delayed":
        scale, amax = (torch.ones(1, device=device) for _ in range(2))
        return te.Float8Quantizer(scale, amax, e4m3, columnwise=columnwise)
    if "x128" in how:
        sides = 1 if how == "1x128" else 2
        return te.Float8BlockQuantizer(e4m3, rowwise=True, columnwise=True, block_scaling_dim=sides)
    if how == "current":
        return te.Float8CurrentScalingQuantizer(e4m3, device)
    return te.MXFP8Quantizer(e4m3)


def cast(_: str, __: str, shape: Shape, how: str, columnwise: bool) -> Case:
    def read(results: list[Any]) -> list[Tensor]:
        forms = [results[0].dequantize()]
        if columnwise:
            results[0].update_usage(rowwise_usage=False)
            forms.append(results[0].dequantize())
        return forms

    x, quantize, forms = normal(*shape), quantizer(how, columnwise), 1 + columnwise
    work = {"bytes": x.numel() * (2 + forms * (1 + (how in ("1x128", "mxfp8")) / 32))}
    return replayed(Case(lambda: [quantize(x)], lambda: [x] * forms, E4M3_ROUNDING, work, read))


def dequantize(_: str, __: str, shape: Shape) -> Case:
    quantized = quantizer("mxfp8")(x := normal(*shape))
    work = {"bytes": 3.0 * x.numel()}
    return replayed(Case(lambda: [quantized.dequantize()], lambda: [x], E4M3_ROUNDING, work))


def norm(who: str, _: str, kind: str, shape: Shape, backward: bool) -> Case:
    if who == "liger":
        liger = importlib.import_module("liger_kernel.transformers.rms_norm")
        if not GPU:
            raise Skip("Liger needs a GPU")
        module = liger.LigerRMSNorm(shape[1], plain.EPS, in_place=False).to(**BF16)  # keeps dy
    else:
        module = getattr(te if who == "te" else torch.nn, kind)(shape[1], plain.EPS, **BF16)
    torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    call, x = torch.compile(module, dynamic=False) if who == "compile" else module, normal(*shape)
    work = {"bytes": (5 if backward else 2) * x.nbytes}
    case = passes(call, plain.exact_norm, [x], module.parameters(), work=work, backward=backward)
    return replayed(case)


def swiglu(who: str, _: str, shape: Shape) -> Case:
    call: Any = te.ops.SwiGLU() if who == "te" else torch.compile(plain.swiglu, dynamic=False)
    x = normal(shape[0], 2 * shape[1])
    return replayed(passes(call, plain.swiglu, [x], work={"bytes": 4 * x.nbytes}))


def adam(who: str, _: str, shape: Shape, kind: str) -> Case:
    """With its Python. Under a constant gradient, each step moves by the rate, against its sign."""
    dtype, steps = torch.float32 if kind == "float32" else torch.bfloat16, 0
    first, grads = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype)
    params = [torch.nn.Parameter(each.clone()) for each in first]
    for param, grad in zip(params, grads):
        param.grad = grad.clone()
    masters, remainders = "bf16" in kind, "remainders" in kind
    options: Any = {"master_weights": masters, "store_param_remainders": remainders}
    ours = partial(te.optimizers.FusedAdam, **options)
    make: Any = ours if who == "te" else partial(torch.optim.AdamW, fused=True)
    optimizer = make(params, lr=0.1, weight_decay=0.0)

    def step() -> list[Any]:
        nonlocal steps
        steps += 1
        optimizer.step()
        return params

    def expected() -> list[Tensor]:
        direction = grads.float() / (grads.float().abs() + 1e-8)
        return list(first.float() - 0.1 * (steps + 1) * direction)

    # The gradient is read, and the parameter and its states are also written, or only written.
    size = 26 if remainders else 28
    return Case(step, expected, 0.005, {"bytes": size * first.numel()})


def listed(_: str, __: str, shape: Shape, kind: str) -> Case:
    whole = normal(*shape, dtype=torch.float32)
    grads, flag = [each.clone() for each in whole], whole.new_zeros(1, dtype=torch.int32)
    if kind == "L2 norm":
        norm = partial(te.optimizers.multi_tensor_l2norm, 0, flag, [grads], False)
        return Case(
            lambda: norm()[:1], lambda: [whole.double().norm()], 1e-4, {"bytes": whole.nbytes}
        )
    scale = partial(te.optimizers.multi_tensor_scale, 0, flag, [grads, grads], -1.0)
    work = {"bytes": 2.0 * whole.nbytes}
    return Case(scale, lambda: [-each for each in grads], 0, work, lambda _: grads)


def attention_of(variant: str, size: Size) -> tuple[Function, Function]:
    """An engine's attention with the options that the variant names, and its reference."""
    batch, length = size.batch, size.sequence
    places = torch.arange(length, device=BF16["device"])
    options: dict[str, Any] = {"num_gqa_groups": size.kv_heads, "qkv_format": "bshd"}
    given, hidden = {}, places < 0
    if "dropout" in variant:
        options["attention_dropout"] = 0.1
    if "softcap" in variant:
        options["softcap"] = 30.0
    if "window" in variant:
        options["window_size"], hidden = (length // 8, 0), places[:, None] - places > length // 8
    if "mask" in variant:
        hidden = torch.rand(batch, length, length, device=places.device) < 0.1
        options["attn_mask_type"], given["attention_mask"] = "padding_causal", hidden[:, None]
    if "packed" in variant:  # six sequences, of an eighth to a half of the length
        offsets = places.new_tensor([0, 4, 5, 8, 10, 14, 16]) * (length // 8)
        owner = torch.bucketize(torch.stack((places, places + length)), offsets, right=True)
        options |= {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        given["cu_seqlens_q"], hidden = offsets.int(), owner[:, :, None] != owner[:, None]
    module = te.DotProductAttention(size.heads, size.hidden // size.heads, **options)

    def attend(*qkv: Tensor) -> Any:
        return module(*(x.flatten(0, 1) if "packed" in variant else x for x in qkv), **given)

    return attend, partial(plain.exact_attention, hidden=hidden, cap=options.get("softcap", 0))


def attention(who: str, variant: str, size: Size, backward: bool) -> Case:
    call, exact = (
        attention_of(variant, size) if who == "te" else (plain.sdpa, plain.exact_attention)
    )
    contexts: list[Function] = []
    if who == "cudnn" and (torch.version.hip or not GPU):
        raise Skip("cuDNN needs an NVIDIA GPU")
    if who != "te":
        backend = SDPBackend.CUDNN_ATTENTION if who == "cudnn" else SDPBackend.FLASH_ATTENTION
        contexts.append(partial(sdpa_kernel, backend))
    if "triton" in variant:  # as the only back end, so that no other's time can pass for its own
        choice = importlib.import_module("transformer_engine.pytorch.attention._backends")
        only = [each for each in choice.BACKENDS if each.name == "triton"]
        contexts.append(partial(mock.patch.object, choice, "BACKENDS", only))
    if "FP8" in variant:
        require("current")
        contexts.append(partial(te.autocast, recipe=recipe.Float8CurrentScaling(fp8_dpa=True)))

    def attend(*qkv: Tensor) -> Any:
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return call(*qkv)

    def at(length: int) -> Case:
        counts, width = (size.heads, size.kv_heads, size.kv_heads), size.hidden // size.heads
        qkv = [normal(size.batch, length, heads, width) for heads in counts]
        return passes(attend, exact, qkv, backward=backward)

    case = at(size.sequence)
    if variant in ("", "triton"):  # two products over half the scores, and five more backward
        case.work = {"bf16": (7 if backward else 2) * size.batch * size.hidden * size.sequence**2}
    # The reference drops nothing, and dropping a tenth of the weights moves a sum by a third.
    case.tolerance = 0.5 if "dropout" in variant else 0.12 if "FP8" in variant else case.tolerance
    if backward and variant in ("triton", "triton softcap window"):
        short = case.memory
        case.memory = lambda: (
            short() | {"peak_mib_10x": at(10 * size.sequence).memory()["peak_mib"]}
        )
    return case
