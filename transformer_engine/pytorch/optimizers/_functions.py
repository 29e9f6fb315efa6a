"""The `multi_tensor_*` functions.

Each takes `chunk_size`, a hint that the kernels have no use for; `noop_flag`, one int32; and
`tensor_lists`, equally long lists on the flag's device. Tensors at the same place in the lists
have the same shape. Each is float32, float16 or bfloat16, unless its function says more.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common._formats import ceil_div
from ...common._op_table import NORM_CHUNK
from .._checks import FLOATS, check_choice, check_size
from ..constants import DType
from ..tensor import Float8Quantizer, Float8Tensor
from ._lists import Row, check_like, check_range, check_writable, launch, local, one_number

Lists = Sequence[Sequence[Tensor]]

_FLOAT32, _BYTES = (torch.float32,), (torch.uint8,)
_VALUES_PER_NORM = 8 * NORM_CHUNK  # for a block: enough to pay for its sum, few enough to be many


def _flag(noop_flag: Tensor) -> Tensor:
    check_like("noop_flag", noop_flag, noop_flag, (torch.int32,))
    return one_number("noop_flag", noop_flag, torch.int32, noop_flag.device)


def _rows(
    flag: Tensor, lists: Lists, *dtypes: Collection[torch.dtype], inputs: int = 1
) -> list[Row]:
    """One list for each of `dtypes`. All but the first `inputs` of them are written."""
    lengths = [len(tensors) for tensors in lists]
    if len(lengths) != len(dtypes) or len(set(lengths)) > 1:
        raise ValueError(
            f"tensor_lists has lists of {lengths} tensors, expected {len(dtypes)} equally long."
        )
    rows: list[Row] = [[local(tensor) for tensor in row] for row in zip(*lists)]
    for j, row in enumerate(rows):
        for i, tensor in enumerate(row):
            name = f"tensor_lists[{i}][{j}]"
            check_like(name, tensor, row[0], dtypes[i])
            if i >= inputs:
                check_writable(name, tensor)
        if row[0].device != flag.device:
            raise ValueError(
                f"tensor_lists[0][{j}] is on {row[0].device}, but noop_flag is on {flag.device}."
            )
    return rows


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float
) -> None:
    """For `[inputs, outputs]`, output = input * scale. They may be the same tensors.

    An infinity or a NaN in an input sets `noop_flag` to 1.
    """
    flag = _flag(noop_flag)
    launch("rescale", _rows(flag, tensor_lists, FLOATS, FLOATS), overflow=flag, factor=scale)


def multi_tensor_scale_tensor(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Tensor
) -> None:
    """As `multi_tensor_scale`, with a factor of one element that is read on the device."""
    flag = _flag(noop_flag)
    factor = one_number("scale", scale, torch.float32, flag.device)
    rows = _rows(flag, tensor_lists, FLOATS, FLOATS)
    launch("rescale", rows, device_factor=factor, overflow=flag, factor=1)


def _norms(
    flag: Tensor, lists: Lists, inv_scale: Tensor | None, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    """The norm of the norms of parts, whose order is fixed, so that it repeats bit for bit."""
    tensors = [row[0] for row in _rows(flag, lists, FLOATS)]
    counts = [max(ceil_div(tensor.numel(), _VALUES_PER_NORM), 1) for tensor in tensors]
    sizes = (sum(counts), 1, len(tensors) if per_tensor else 0)
    partial, total, each = (flag.new_empty(size, dtype=torch.float32) for size in sizes)
    parts = partial.split(counts)
    launch("partial_norms", [(x, inv_scale, p) for x, p in zip(tensors, parts)], overflow=flag)
    rows = [(partial, None, total)]
    rows += [(part, None, norm) for part, norm in zip(parts, each[:, None])]
    launch("partial_norms", rows, overflow=flag)
    return total, each


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """For `[tensors]`, the L2 norm of them all, float32 [1], and of each, float32 [count], which
    is [0] without `per_tensor`. A norm that is not finite sets `noop_flag` to 1."""
    return _norms(_flag(noop_flag), tensor_lists, None, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    inv_scale: Tensor,
    per_tensor: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """As `multi_tensor_l2norm`, of the tensors times `inv_scale` [1]. They are not changed."""
    flag = _flag(noop_flag)
    inv_scale = one_number("inv_scale", inv_scale, torch.float32, flag.device)
    return _norms(flag, tensor_lists, inv_scale, per_tensor)


def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    max_fp8: float,
    force_pow_2_scales: bool,
    epsilon: float,
) -> None:
    """For float32 `[amaxes, scales, inverse scales]`, scale = max_fp8 / max(amax, epsilon).

    An amax that is zero or not finite gives 1. `noop_flag` only names the device.
    """
    rows = _rows(_flag(noop_flag), tensor_lists, *[_FLOAT32] * 3)
    launch(
        "compute_scales", rows, fp8_max=max_fp8, power_of_two=force_pow_2_scales, epsilon=epsilon
    )


def _adam(flag: Tensor, rows: list[Row], *options: Any, **on_device: Tensor) -> None:
    lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay = options
    check_choice("mode", mode, (0, 1))
    check_size("step", step)
    check_range("beta1", beta1, 1)
    check_range("beta2", beta2, 1)
    rows = [(g, *master, m, v, p) if master else (g, p, m, v, None) for g, p, m, v, *master in rows]
    shared = {
        "lr": lr,
        "step": step,
        "beta1": beta1,
        "beta2": beta2,
        "eps": eps,
        "weight_decay": weight_decay,
    }
    shared.update(on_device, skip=flag, decoupled=mode, bias_correction=bias_correction)
    launch("adam", rows, **shared)


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Adam's step number `step`, from 1, for `[grads, params, exp_avgs, exp_avg_sqs]` and perhaps
    master weights. `mode` is 0 for an L2 penalty and 1 for AdamW. `noop_flag`, if set, skips it."""
    flag = _flag(noop_flag)
    rows = _rows(flag, tensor_lists, *[FLOATS] * (5 if len(tensor_lists) > 4 else 4))
    _adam(flag, rows, lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay)


def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """As `multi_tensor_adam`, with `lr`, `step` and `inv_scale` as tensors of one element.

    The gradients are multiplied by `inv_scale`, in place.
    """
    flag = _flag(noop_flag)
    rows = _rows(flag, tensor_lists, *[FLOATS] * (5 if len(tensor_lists) > 4 else 4), inputs=0)
    on_device = {
        "device_lr": one_number("lr", lr, torch.float32, flag.device),
        "device_step": one_number("step", step, torch.int32, flag.device),
        "inv_scale": one_number("inv_scale", inv_scale, torch.float32, flag.device),
    }
    _adam(flag, rows, 0, beta1, beta2, epsilon, 1, mode, bias_correction, weight_decay, **on_device)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


@torch.no_grad()
def multi_tensor_adam_fp8(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    fp8_dtype: DType,
) -> None:
    """As `multi_tensor_adam` with master weights, for parameters that are uint8 FP8 data.

    Three more lists have each one's scale, running amax and inverse scale, all float32 [1].
    """
    flag = _flag(noop_flag)
    if len(tensor_lists) != 8 or len(tensor_lists[0]) != len(tensor_lists[5]):
        lengths = [len(tensors) for tensors in tensor_lists]
        raise ValueError(f"tensor_lists has lists of {lengths} tensors, expected 8 equally long.")
    rows = _rows(flag, tensor_lists[:5], FLOATS, _BYTES, FLOATS, FLOATS, FLOATS)
    casts = []
    for row, (scale, amax, scale_inv) in zip(rows, _rows(flag, tensor_lists[5:], *[_FLOAT32] * 3)):
        quantizer = Float8Quantizer(scale, amax, fp8_dtype)
        fp8 = Float8Tensor(data=row[1], fp8_scale_inv=scale_inv, fp8_dtype=fp8_dtype)
        casts.append((quantizer, row[4], fp8, row[1]))
    masters: list[Row] = [(g, master, m, v) for g, _, m, v, master in rows]
    _adam(flag, masters, lr, beta1, beta2, epsilon, step, mode, bias_correction, weight_decay)
    for quantizer, master, fp8, data in casts:
        quantizer.update_quantized(master.reshape(data.shape), fp8, noop_flag=flag != 0)
        if not data.is_contiguous():
            data.copy_(fp8._data)


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """SGD's step for `[grads, params, momentum buffers]` and perhaps copies of the new parameters
    in another dtype. `scale` multiplies the gradients. `noop_flag`, if set, skips it."""
    flag = _flag(noop_flag)
    rows = _rows(flag, tensor_lists, *[FLOATS] * (4 if len(tensor_lists) > 3 else 3))
    rows = [(g, p, v if momentum else None, *copy) for g, p, v, *copy in rows]
    shared = {
        "lr": lr,
        "momentum": momentum,
        "dampening": dampening,
        "weight_decay": wd,
        "inv_scale": scale,
    }
    shared.update(nesterov=nesterov, decay_after_momentum=wd_after_momentum, first=first_run)
    launch("sgd", rows, skip=flag, **shared)
