"""The ops, which write to their first operands: direct, or traced by `torch.compile`.

reference.py says what each does. Tensors are dense, and the callers have checked them.
"""

from __future__ import annotations

import functools
import importlib
import types
from typing import Any

import torch
from torch import Tensor

from ....common._formats import Scaling
from ..dispatch import ops_on
from ..library import register
from ..memory import PLAIN_TYPES
from . import reference

_FACTORS = (
    "Tensor a, Tensor[] b, Tensor? a_scale_inv, Tensor? b_scale_inv, Tensor sizes, int a_scaling, "
    "int b_scaling, int a_format, int b_format, bool fast"
)
_SCALES = (
    "Tensor(e!)? amax, Tensor? scale, int slot, int scaling, int format, bool power_of_two, "
    "float epsilon"
)
_ROUTING = "str score, str over, bool keep_all, float scale, int topk, int groups, int group_topk"
_MAPPED = "Tensor x, Tensor places, Tensor? weights, Tensor? extra"
_SCHEMAS = {
    "product": f"Tensor(a!) out, Tensor? bias, bool b_transposed, {_FACTORS}",
    "outer_product": f"Tensor(a!)[] out, bool accumulate, SymInt rows, {_FACTORS}",
    "spread": "Tensor x, Tensor sizes, Tensor(a!)? out, Tensor(b!)? data, Tensor(c!)? data_t, "
    f"Tensor(d!)? scale_inv, {_SCALES}",
    "quantize_stack": "Tensor[] x, Tensor(a!)? data, Tensor(b!)? scale_inv, Tensor(c!)? data_t, "
    f"Tensor(d!)? scale_inv_t, {_SCALES}",
    "gather": f"Tensor(a!) out, Tensor(b!)? out_extra, {_MAPPED}",
    "scatter": f"Tensor(a!) out, Tensor(b!)? out_extra, Tensor(c!)? dots, {_MAPPED}, Tensor? other",
    "route": f"Tensor(a!) probs, Tensor(b!) chosen, Tensor logits, Tensor? bias, {_ROUTING}",
    "route_backward": f"Tensor(a!) dx, Tensor dprobs, Tensor chosen, Tensor logits, {_ROUTING}",
    "balance": "Tensor(a!) loss, Tensor(b!) scale, Tensor probs, Tensor counts, Tensor? total, "
    "Scalar known_total, float factor",
    "balance_backward": "Tensor(a!) dprobs, Tensor dloss, Tensor scale, Tensor counts",
}


def _quantize_stack(x: list[Tensor], *operands: Any) -> None:
    """`quantize` for each matrix, into stacks of the four forms. `amax` and `scale` have the same
    number of slots for each."""
    *forms, amax, scale, slot, scaling = operands[:-3]
    scale, amax = (
        slots if slots is None else slots.view(len(x), -1, 1)[:, slot] for slots in (scale, amax)
    )
    sink = (None, *forms, scale, amax, None, None, Scaling(scaling), *operands[-3:])
    ops_on(x[0].device).quantize_many(list(x), *sink)


@functools.cache
def _launcher() -> Any:
    """Importing Triton takes a while, and it may be absent."""
    try:
        return importlib.import_module(f"{__package__}.launch")
    except ImportError as error:
        raise RuntimeError(
            f"On a GPU the mixture of experts needs Triton, which cannot be imported ({error}). "
            "Install the Triton that goes with your PyTorch."
        ) from error


def _uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _run(name: str, *operands: Any) -> None:
    tensor = next(operand for operand in operands if isinstance(operand, Tensor))
    if _uses_kernels(tensor):
        _launcher().run(name, operands, tensor.device)
    else:
        getattr(reference, name)(*operands)


_direct = types.SimpleNamespace(**{name: functools.partial(_run, name) for name in _SCHEMAS})
_direct.quantize_stack = _quantize_stack
_traced = types.ModuleType(f"{__name__}.traced")
vars(_traced).update(
    {name: register(f"moe_{name}", _SCHEMAS[name], run) for name, run in vars(_direct).items()}
)


def moe_ops(tensor: Tensor) -> Any:
    traced = torch.compiler.is_compiling() or type(tensor) not in PLAIN_TYPES or tensor.is_meta
    return _traced if traced else _direct
