"""The kernels of a mixture of experts against their references, through the public functions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...common._recipe_names import RECIPES
from .. import permutation, router
from .._backend.device import arch_of
from .._backend.moe import ops
from ..module import GroupedLinear
from ..quantization import autocast
from .check import Check, Declined, Steps, assert_within, relative_error, triton_backend
from .training import cpu_as

# What is run, a function of tensors on any device, those tensors, and the error that is allowed.
Case = tuple[str, Callable[..., Any], list[Tensor], float]

_BF16 = 8e-3  # one step of bfloat16, since Triton's interpreter rounds it towards zero


def _experts(name: str, device: torch.device) -> Iterator[Case]:
    recipe = RECIPES[name][0]() if name in RECIPES else None
    if recipe is not None and (reason := arch_of(device).why_no_fp8):
        raise Declined(reason)
    splits, dtype = [130, 0, 7], torch.float32 if name == "fp32" else torch.bfloat16
    widths = (37, 50) if name == "fp32" else (144, 48)
    layer = GroupedLinear(len(splits), *widths, params_dtype=dtype, device="cpu")
    names = list(dict(layer.named_parameters()))

    def run(x: Tensor, sizes: Tensor, *parameters: Tensor) -> Any:
        own = copy.deepcopy(layer).to(x.device)
        for _ in range(2 if name == "delayed" else 1):  # the first step sets its scales
            with autocast(enabled=recipe is not None, recipe=recipe):
                y = torch.func.functional_call(own, dict(zip(names, parameters)), (x, sizes))
        return [y]

    x = torch.randn(sum(splits), widths[0]) * torch.linspace(1, 9, sum(splits))[:, None]
    tensors = [x.to(dtype), torch.tensor(splits), *map(torch.randn_like, layer.parameters())]
    yield f"{layer}, m_splits={splits}", run, tensors, 1e-5 if name == "fp32" else _BF16


def _permutation(device: torch.device) -> Iterator[Case]:
    def run(x: Tensor, probs: Tensor, mask: Tensor) -> Any:
        y, moved, places, offsets, _ = permutation.moe_permute_and_pad_with_probs(
            x, probs, mask, mask.sum(0), 4
        )
        return y, moved, permutation.moe_unpermute(y, places, probs, pad_offsets=offsets)

    for width, dtype, allowed in ((2064, torch.bfloat16, 2 * _BF16), (33, torch.float32, 1e-5)):
        tensors = [torch.randn(9, width).to(dtype), torch.rand(9, 5), torch.rand(9, 5) < 0.4]
        yield f"permute, pad and unpermute {dtype} [9, {width}]", run, tensors, allowed


def _router(device: torch.device) -> Iterator[Case]:
    def run(score: str, early: bool, groups: int, logits: Tensor, *bias: Tensor) -> Any:
        options = (4, early, groups, groups // 2, 2.5, score, bias[0].detach() if bias else None)
        chosen = router.fused_topk_with_score_function(logits, *options)
        return *chosen, *router.fused_compute_score_for_moe_aux_loss(logits, 3, score)

    for options in (
        ("softmax", False, 0),
        ("softmax", True, 4),
        ("sigmoid", False, 4),
        ("sqrtsoftplus", False, 0),
    ):
        bias = [] if options[0] == "softmax" else [torch.randn(24) / 10]
        text = "score_function={} use_pre_softmax={} num_groups={}".format(*options)
        yield text, partial(run, *options), [torch.randn(11, 24) * 2, *bias], 1e-5


def _aux_loss(device: torch.device) -> Iterator[Case]:
    def run(probs: Tensor, counts: Tensor, total: Tensor) -> Any:
        loss = partial(router.fused_moe_aux_loss, num_experts=8, topk=2, coeff=0.3)
        # One output, since gradients of random signs could cancel.
        return [loss(probs.T, counts[::2], 70) + loss(probs.T, counts[1::2], total)]

    for tokens, columns, dtype, counted, allowed in (
        (70, 24, torch.float32, torch.int64, 1e-5),
        (9, 300, torch.bfloat16, torch.float32, 2 * _BF16),
        (1, 1, torch.float64, torch.int32, 1e-12),
        (0, 24, torch.float32, torch.int64, 0),
        (70000 if device.type == "cuda" else 20, 64, torch.float32, torch.int64, 1e-5),
    ):
        probs, counts = torch.rand(columns, tokens).to(dtype), torch.randint(1, 99, (2 * columns,))
        tensors = [probs, counts.to(counted), torch.tensor(3 * tokens)]
        yield (
            f"probs={dtype} [{tokens}, {columns}] tokens_per_expert={counted}",
            run,
            tensors,
            allowed,
        )


CASES: dict[str, Callable[[torch.device], Iterator[Case]]] = {
    **{f"experts/{name}": partial(_experts, name) for name in ("bf16", "fp32", *RECIPES)},
    "permutation": _permutation,
    "router": _router,
    "aux-loss": _aux_loss,
}


def _results(run: Callable[..., Any], tensors: list[Tensor], device: Any) -> list[Tensor]:
    """The outputs, then the gradients."""
    leaves = [t.detach().to(device).requires_grad_(t.is_floating_point()) for t in tensors]
    outputs, generator = run(*leaves), torch.Generator().manual_seed(0)
    live = [y for y in outputs if y.requires_grad]
    torch.autograd.backward(live, [torch.randn(y.shape, generator=generator).to(y) for y in live])
    return [*outputs, *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def compare(name: str, device: torch.device) -> Steps:
    for text, run, tensors, allowed in CASES[name](device):
        yield text
        with cpu_as(arch_of(device).name):
            wanted = _results(run, tensors, "cpu")
        with mock.patch.object(
            ops, "_uses_kernels", lambda tensor: True
        ):  # also in the interpreter
            found = _results(run, tensors, device)
        for i, (got, want) in enumerate(zip(found, wanted, strict=True)):
            assert_within(f"Result {i}", relative_error(got, want), allowed)


def _check(name: str, device: torch.device, seed: int) -> Steps:
    triton_backend("moe.launch", device)
    return compare(name, device)


def checks() -> Iterator[tuple[str, Check]]:
    for name in CASES:
        yield f"moe/{name}", partial(_check, name)
