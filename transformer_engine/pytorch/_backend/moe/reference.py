"""The ops in plain PyTorch: what CPU tensors take, and the oracle for the kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....common._formats import Scaling, round_up
from ..reference.gemm import as_factor
from ..reference.quantize import as_matrix, quantize
from ..reference.scaling import decoded
from .layout import ALIGNMENT, TINY, Factors, Routing, each


def _groups(sizes: Tensor, rows: int) -> Iterator[tuple[int, slice, slice]]:
    """Each group's number, its tight rows and its spread rows."""
    numbers, tight, spread = sizes.tolist(), 0, 0
    if min(numbers) < 0 or sum(numbers) > rows:
        raise ValueError(f"m_splits is {numbers}, expected counts that add up to {rows} rows.")
    for group, size in enumerate(numbers):
        yield group, slice(tight, tight + size), slice(spread, spread + size)
        tight, spread = tight + size, spread + round_up(size, ALIGNMENT)


def _values(x: Tensor, scale_inv: Any, scaling: int, format: int) -> Tensor:
    """In float32. The groups' own scales are left for the product."""
    if scaling == Scaling.NONE:
        return as_factor(x)
    one = torch.ones(1, device=x.device)
    return decoded(x, scale_inv if scaling > Scaling.CURRENT else one, scaling, format)


def _multiplied(a: Tensor, b: Tensor, group: int, f: Factors) -> Tensor:
    if f.a_scaling in (Scaling.TENSOR, Scaling.CURRENT):
        a, b = a * f.a_scale_inv[group], b * f.b_scale_inv[group]
    # With `out`, torch.autocast leaves the product alone.
    return torch.mm(a, b.T, out=a.new_empty(len(a), len(b)))


def product(out: Tensor, bias: Tensor | None, b_transposed: bool, *factors: Any) -> None:
    """`out[rows of g] = a[rows of g] @ b[g].T + bias[g]`. Rows past the last group give 0."""
    f, out = Factors(*factors), as_matrix(out).zero_()
    a, b = _values(f.a, f.a_scale_inv, f.a_scaling, f.a_format), each(f.b)
    for group, tight, spread in _groups(f.sizes, len(out)):
        scale_inv = f.b_scale_inv[group] if f.b_scaling else None
        weight = _values(b[group], scale_inv, f.b_scaling, f.b_format)
        rows = a[spread if f.a_scaling else tight]
        y = _multiplied(rows, weight.T if b_transposed else weight, group, f)[:, : out.shape[1]]
        out[tight] = y if bias is None else y + bias[group]


def outer_product(out: list[Any], accumulate: bool, rows: int, *factors: Any) -> None:
    """`out[g] = a[rows of g].T @ b[0][rows of g]`, where `out[g]` is not None.

    FP8 factors come transposed.
    """
    f = Factors(*factors)
    a = _values(f.a, f.a_scale_inv, f.a_scaling, f.a_format)
    b = _values(f.b[0], f.b_scale_inv, f.b_scaling, f.b_format)
    a, b = (a, b) if f.a_scaling else (a.T, b.T)
    for result, (group, tight, spread) in zip(each(out), _groups(f.sizes, rows)):
        if result is not None:
            own = spread if f.a_scaling else tight
            total = _multiplied(a[:, own], b[:, own], group, f)[: len(result), : result.shape[1]]
            result.copy_(total + result if accumulate else total)


def spread(
    x: Tensor, sizes: Tensor, out: Any, data: Any, data_t: Any, scale_inv: Any, amax: Any,
    scale: Any, slot: int, *cast: Any,
) -> None:  # fmt: skip
    """Copies tight `x` to spread `out`, or casts it with a scale for each group, as `quantize`.

    `amax` and `scale` have the same number of slots for each group. Under Scaling.CURRENT, `amax`
    starts at 0. The `scale_inv` of a group with no rows is not meaningful.
    """
    x = as_matrix(x)
    for form in (out, data, data_t):
        if form is not None:
            form.zero_()

    def own(slots: Any, group: int) -> Any:
        return None if slots is None else slots.view(len(sizes), -1, 1)[group, slot]

    for group, tight, rows in _groups(sizes, len(x)):
        quantize(
            x[tight], None if out is None else out[rows], None if data is None else data[rows],
            None if scale_inv is None else scale_inv[group],
            None if data_t is None else data_t[:, rows], None,
            own(scale, group), own(amax, group), None, None, *cast,
        )  # fmt: skip


def _present(places: Tensor, rows: int) -> tuple[Any, Tensor]:
    """The tokens and columns that have a place, and those places."""
    where = (places >= 0).nonzero(as_tuple=True)
    if (places >= rows).any():
        raise ValueError(f"inp has {rows} rows, fewer than its map or its sizes ask for.")
    return where, places[where].long()


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gather(
    out: Tensor, out_extra: Any, x: Tensor, places: Tensor, weights: Any, extra: Any
) -> None:
    """`out[t]` is the sum of `x[places[t, c]] * weights[t, c]`, and `out_extra[t, c]` is
    `extra[places[t, c]]`. A place of -1 gives 0."""
    where, place = _present(places, len(x))
    rows = _wide(x[place])
    rows = rows if weights is None else rows * weights[where][:, None].to(rows.dtype)
    out.copy_(rows.new_zeros(out.shape).index_add_(0, where[0], rows))
    if extra is not None:
        out_extra.zero_()[where] = extra[place]


def scatter(
    out: Tensor, out_extra: Any, dots: Any, x: Tensor, places: Tensor, weights: Any, extra: Any,
    other: Any,
) -> None:  # fmt: skip
    """`out[places[t, c]] = x[t] * weights[t, c]` and `out_extra[places[t, c]] = extra[t, c]`, with
    0 elsewhere. `dots[t, c]` is the dot product of `x[t]` and `other[places[t, c]]`."""
    where, place = _present(places, len(out))
    rows = _wide(x[where[0]])
    if dots is not None:
        dots.zero_()[where] = (rows * other[place]).sum(1).to(dots.dtype)
    rows = rows if weights is None else rows * weights[where][:, None].to(rows.dtype)
    out.zero_()[place] = rows.to(out.dtype)
    if extra is not None:
        out_extra.zero_()[place] = extra[where]


def _scores(logits: Tensor, pool: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """Those of `pool` before they are normalized, and their derivatives."""
    if score == "softmax":
        values = slopes = logits.masked_fill(~pool, -torch.inf).softmax(-1)
    elif score == "sigmoid":
        values, slopes = logits.sigmoid(), logits.sigmoid() * (-logits).sigmoid()
    else:
        values = F.softplus(logits).sqrt()
        slopes = logits.sigmoid() / (2 * values.clamp(min=TINY))
    return values.where(pool, 0), slopes


def _top(keys: Tensor, pool: Tensor, count: int) -> Tensor:
    keys = keys.nan_to_num(torch.inf, torch.inf).masked_fill(~pool, -torch.inf)
    best = keys.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(keys, dtype=torch.bool).scatter_(-1, best, True)


def route(probs: Tensor, chosen: Tensor, logits: Tensor, bias: Any, *routing: Any) -> None:
    """See `fused_topk_with_score_function`."""
    r, logits = Routing(*routing), logits.float()
    every = allowed = torch.ones_like(chosen)
    keys = logits
    if r.score != "softmax" or r.over == "all":
        keys = _scores(logits, every, r.score)[0] + (0 if bias is None else bias.float())
    if r.groups > 1:
        size = keys.shape[-1] // r.groups
        merits = keys.unflatten(-1, (r.groups, size)).topk(r.topk // r.group_topk).values.sum(-1)
        allowed = _top(merits, every[..., : r.groups], r.group_topk).repeat_interleave(size, -1)
    chosen.copy_(_top(keys, allowed, r.topk))
    scores, _ = _scores(logits, every if r.over == "all" else chosen, r.score)
    if r.over != "none":
        scores = scores / (scores.sum(-1, keepdim=True) + TINY)
    probs.copy_((scores * r.scale).where(every if r.keep_all else chosen, 0))


def route_backward(
    dlogits: Tensor, dprobs: Tensor, chosen: Tensor, logits: Tensor, *routing: Any
) -> None:
    r, every = Routing(*routing), torch.ones_like(chosen)
    pool = every if r.over == "all" else chosen
    grads = (dprobs.float() * r.scale).where(every if r.keep_all else chosen, 0)
    scores, slopes = _scores(logits.float(), pool, r.score)
    if r.over != "none":
        total = scores.sum(-1, keepdim=True) + TINY
        grads = (grads - (grads * scores).sum(-1, keepdim=True) / total) / total
    dlogits.copy_((grads * slopes).where(pool, 0))


def balance(
    loss: Tensor, scale: Tensor, probs: Tensor, counts: Tensor, total: Any, known_total: float,
    factor: float,
) -> None:  # fmt: skip
    """`loss = sum(probs * counts) * scale` and `scale = factor / (total * known_total) ** 2`.

    Both totals count as at least 1, and `total` may be None. Sums are in the dtype of `scale`.
    """
    scale.fill_(factor / max(known_total, 1) ** 2)
    if total is not None:
        scale /= total.to(scale.dtype).clamp(min=1).square()
    loss.copy_((probs.sum(0, dtype=scale.dtype) * counts.to(scale.dtype)).sum() * scale)


def balance_backward(dprobs: Tensor, dloss: Tensor, scale: Tensor, counts: Tensor) -> None:
    dprobs.copy_(counts.to(scale.dtype) * (dloss.to(scale.dtype) * scale))
