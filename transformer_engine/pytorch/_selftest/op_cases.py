"""Random operands for each row of the op table. An op's function here has the op's name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...common._formats import PLAIN, Fp8, Scaling, ceil_div, round_up, scale_shape
from ...common._op_table import Activation, Op, Tensor
from .._checks import FLOATS

Pick = Callable[[Sequence[Any]], Any]  # chooses one of the options; the first is the simplest
# By name: sizes, attributes, and for a tensor either itself or whether it is given.
Values = dict[str, Any]

BOOLEANS = (False, True)
ROWS = (7, 128, 1, 33, 130, 256, 0)
WIDTHS = ((128, 40, 1, 7, 129, 256, 300), range(1, 301))
# Around each change of team size and of packs held, and far beyond the last.
NORM_WIDTHS = (*WIDTHS, (512, 1000, 4096, 4099, 8192, 8200, 16384, 17389, 40001))


def operands_for(op: Op, pick: Pick, dtype: torch.dtype) -> list[Any]:
    """One call's operands, on the CPU. Their values come from PyTorch's generator."""
    values = globals()[op.name.removesuffix("_many")](pick)
    for name in {"x", "y", "a", "b"} & values.keys():
        values[name] = values[name].to(dtype)
    return [
        _tensor(spec, values, dtype) if isinstance(spec, Tensor) else values[spec.name]
        for spec in op.operands
    ]


def batch_for(op: Op, pick: Pick, dtype: torch.dtype) -> list[list[Any]]:
    """The operands of each call that one launch serves."""
    first, *rest = operands_for(op, pick, dtype)
    count = pick(range(1, 4)) if op.batched else 1
    return [[first.roll(i) * i if i else first, *rest] for i in range(count)]


def offsets_for(pick: Pick) -> list[int]:
    """How far from an aligned address each operand starts, in elements."""
    if not pick(BOOLEANS):
        return [0] * 32
    return ([pick((0, 1, 2, 3, 4, 7)) for _ in range(pick((4, 5)))] * 8)[:32]


def _tensor(spec: Tensor, values: Values, floats: torch.dtype) -> torch.Tensor | None:
    given = values.get(spec.name, not spec.optional)
    if isinstance(given, torch.Tensor):
        return given
    if not given:
        return None
    names = spec.shape.replace("*", "").split()
    shape = [int(name) if name.isdigit() else values[name] for name in names]
    dtype = floats if spec.dtype in ("T", "float") else getattr(torch, spec.dtype)
    if not dtype.is_floating_point:
        return torch.randint(256 if dtype == torch.uint8 else 1 << 62, shape, dtype=dtype)
    if spec.access == "read":
        return (torch.randn(shape) * 2 + 0.5).to(dtype)
    return torch.full(shape, math.nan, dtype=dtype)


def _one_of(pick: Pick, *groups: Sequence[int]) -> int:
    return pick(pick(groups))


def flags(pick: Pick, *names: str) -> Values:
    return {name: pick(BOOLEANS) for name in names}


def scales(scaling: Scaling, rows: int, columns: int) -> torch.Tensor:
    shape = scale_shape(scaling, rows, columns)
    if scaling >= Scaling.MX_1D:
        return torch.randint(120, 130, shape, dtype=torch.uint8)
    return torch.rand(shape) + 0.25


def sink(pick: Pick, m: int, n: int) -> Values:
    scaling = pick(list(Scaling))
    alignment = pick([16, 1, 128])
    rows, columns = round_up(m, alignment), round_up(n, alignment)
    values: Values = {"m": m, "n": n, "m_padded": rows, "n_padded": columns}
    values["row_tiles"] = ceil_div(m, 128)
    values |= flags(pick, "out", "column_sum", "power_of_two")
    values |= {"scaling": scaling, "format": pick(list(Fp8))}
    values |= {"epsilon": pick([0.0, 4.0]), "partial_sums": values["column_sum"]}
    if scaling == Scaling.CURRENT or pick(BOOLEANS):
        values["amax"] = torch.tensor([pick([0.0, 3.0, 1e4])])
    if scaling == Scaling.TENSOR:
        values["scale"] = torch.tensor([pick([37.3, 1.0, 1e-3, 3e4])])
    if scaling != Scaling.NONE:
        by_rows, by_columns = pick([(True, True), (True, False), (False, True)])
        values |= {"data": by_rows, "data_t": by_columns}
        if by_rows or scaling <= Scaling.CURRENT:
            values["scale_inv"] = scales(scaling, rows, columns)
        if by_columns and scaling > Scaling.CURRENT:
            values["scale_inv_t"] = scales(scaling, columns, rows)
    return values


def quantize(pick: Pick) -> Values:
    m, n = pick(ROWS), _one_of(pick, *WIDTHS)
    return sink(pick, m, n) | {"x": torch.randn(m, n) * 2.0 ** torch.randint(-9, 9, (m, 1))}


def dequantize(pick: Pick) -> Values:
    values = sink(pick, pick(ROWS), _one_of(pick, *WIDTHS))
    scaling = pick(list(Scaling)[1:])
    scale_inv = scales(scaling, values["m_padded"], values["n_padded"])
    return values | {"data": True, "out": True, "scaling": scaling, "scale_inv": scale_inv}


def transpose(pick: Pick) -> Values:
    return {"m": pick(ROWS), "n": _one_of(pick, *WIDTHS)}


def norm_sink(pick: Pick) -> Values:
    """Wide rows test the row kernels. The tiles behind the sink do not depend on the width."""
    n = _one_of(pick, *NORM_WIDTHS)
    if n <= 512:
        return sink(pick, pick(ROWS), n)
    options = dict(zip(("scaling", "format", "power_of_two", "epsilon"), PLAIN))
    return {"m": pick(range(1, 5)), "n": n, "out": True, **options}


def norm_forward(pick: Pick) -> Values:
    values = norm_sink(pick) | flags(pick, "residual", "mean", "beta", "zero_centered")
    return values | {"total": values["residual"], "eps": pick([1e-5, 0.1])}


def norm_backward(pick: Pick) -> Values:
    values = norm_sink(pick) | flags(pick, "residual", "mean", "zero_centered")
    values |= {"out": True, "dbeta": values["mean"], "sums": 1 + values["mean"]}
    return values | {
        "teams": pick([3, 1, 8, 40] if values["n"] <= 512 else [3, 1]),
        "rstd": torch.rand(values["m"]) / 4 + 0.25,
    }


def activation(pick: Pick) -> Values:
    return {
        "kind": pick(list(Activation)),
        "gated": pick(BOOLEANS),
        "alpha": pick([1.0, 1.702]),
        "limit": pick([math.inf, 1.5]),
        "offset": pick([0.0, 1.0]),
    }


def activation_forward(pick: Pick) -> Values:
    values = activation(pick) | sink(pick, pick(ROWS), _one_of(pick, *WIDTHS))
    return values | {"x_width": values["n"] * (1 + values["gated"])}


def activation_backward(pick: Pick) -> Values:
    values, width = activation(pick), _one_of(pick, [128, 256], *WIDTHS)
    return values | sink(pick, pick(ROWS), width * (1 + values["gated"])) | {"dy_width": width}


def activation_remake(pick: Pick) -> Values:
    values = activation_backward(pick)
    if not pick(BOOLEANS):  # what one kernel serves in bfloat16
        width = pick([128, 256])
        values = activation(pick) | sink(pick, pick(ROWS), 2 * width)
        values |= {"gated": True, "dy_width": width}
    y = sink(pick, values["m"], values["dy_width"])
    scaling = pick([values["scaling"], y["scaling"]]) or Scaling.CURRENT
    values |= {f"y_{name}": y[name] for name in ("format", "power_of_two", "epsilon")}
    values |= {"y_scaling": scaling, "y_rows": y["m_padded"], "y_columns": y["n_padded"]}
    inverse = "y_scale_inv_t" if scaling > Scaling.CURRENT else "y_scale_inv"
    values[inverse] = scales(scaling, y["n_padded"], y["m_padded"])
    if scaling <= Scaling.CURRENT:
        values["y_scale" if scaling == Scaling.TENSOR else "y_amax"] = torch.tensor([37.3])
    return values


def dropout_add(pick: Pick) -> Values:
    values = sink(pick, pick(ROWS), _one_of(pick, *WIDTHS)) | flags(pick, "bias", "residual")
    probability = pick([0.1, 0.0, 0.5, 1.0])
    return values | {"probability": probability, "seed": probability > 0}


def rope(pick: Pick) -> Values:
    values: Values = {name: pick(range(1, 5)) for name in ("outer", "inner", "groups", "heads")}
    values |= flags(pick, "batch_first", "interleaved", "transposed")
    d = pick([64, 128, 6, 33, 80, 512])
    values |= {"d": d, "r": d // 2 * 2 - pick(range(d // 2 + 1)) * 2, "length": 5}
    if pick(BOOLEANS):
        values["positions"] = torch.randint(-1, 6, (values["outer"], values["inner"]))
    return values


def split_rope(pick: Pick) -> Values:
    values = rope(pick)
    q_heads, kv_heads = values["groups"] * values["heads"], values["groups"] * pick([1, 2])
    sizes = {"q_heads": q_heads, "kv_heads": kv_heads, "tokens": values["outer"] * values["inner"]}
    return values | sizes | {"width": (q_heads + 2 * kv_heads) * values["d"]}


join_rope = split_rope


def softmax_forward(pick: Pick) -> Values:
    keys = _one_of(pick, *NORM_WIDTHS)
    sizes = (pick([2, 1]), pick([3, 1]), pick([7, 1, 40, 0])) if keys <= 512 else (1, 1, 3)
    values: Values = dict(zip(("batch", "heads", "queries", "keys"), (*sizes, keys)))
    x = torch.randn(*sizes, keys) * 3 + pick([0.0, -300.0])
    x[:, :, 2:3, keys // 2] = pick([0.0, -math.inf, math.inf, math.nan])
    if pick(BOOLEANS):
        mask = torch.randint(3, [*(pick([size, 1]) for size in sizes), keys], dtype=torch.uint8)
        mask[:, :, 1:2] = 255
        values["mask"] = mask
    return values | flags(pick, "causal", "bottom_right") | {"x": x, "scale": pick([0.5, 1, -2.0])}


def softmax_backward(pick: Pick) -> Values:
    n = _one_of(pick, *NORM_WIDTHS)
    m = pick(ROWS) if n <= 512 else pick(range(1, 5))
    y = (torch.randn(m, n) * 3).softmax(1) * (torch.rand(m, n) < 0.7)
    y[2:3, n // 2] = pick([0.0, math.nan])
    return {"m": m, "n": n, "y": y, "scale": pick([0.3, 1.0, -2.0])}


def update_scales(pick: Pick) -> Values:
    length, slots = pick([4, 1, 2, 1024, 1500]), pick(range(1, 7))
    history = torch.rand(length, slots) * 10
    odd = torch.tensor([0.0, math.inf, math.nan, 1e-42, 3e38, 1.0, 20.0])
    history[0] = odd[torch.randint(len(odd), (slots,))]
    values: Values = {
        "history": history,
        "scale": torch.rand(slots),
        "fp8_max": pick(list(Fp8)).max,
    }
    return values | flags(pick, "most_recent") | {"margin": pick([0, 2])}


def _flat(pick: Pick, *names: str) -> Values:
    """Tensors of one size, around the ends of a run, a round and a chunk, each of any dtype."""
    n = pick([1000, 1, 7, 1024, 4096, 4099, 13001, 0])
    return {"n": n} | {name: torch.randn(n).to(pick(FLOATS)) for name in names}


def _number(pick: Pick, *options: float | None) -> torch.Tensor | None:
    """A float32 or an int32 on the device, or none."""
    if (number := pick(options)) is None:
        return None
    return torch.tensor([number], dtype=torch.int32 if isinstance(number, int) else torch.float32)


def adam(pick: Pick) -> Values:
    values = _flat(pick, "grad", "param", "exp_avg", "exp_avg_sq")
    values["exp_avg_sq"] = values["exp_avg_sq"].abs() + 0.01
    values |= flags(pick, "copy", "decoupled", "bias_correction")
    values |= {"skip": _number(pick, None, 0, 0, 1), "inv_scale": _number(pick, None, 0.3)}
    values |= {"step": pick([1, 3, 100000]), "device_step": _number(pick, None, 2)}
    values |= {"lr": 0.25, "device_lr": _number(pick, None, 0.5), "eps": pick([1e-8, 0.1])}
    values |= {"beta1": pick([0.9, 0.0]), "beta2": 0.999, "weight_decay": pick([0.0, 0.3])}
    if pick([False, False, True]):  # a step would leave the last bits to the card's rounding
        values |= {"param": values["param"].bfloat16(), "lr": 0.0, "device_lr": None}
        values["remainder"] = torch.randn(values["n"]).bfloat16()
    return values


def sgd(pick: Pick) -> Values:
    values = _flat(pick, "grad", "param", *pick([["velocity"], []]))
    values |= flags(pick, "copy", "nesterov", "decay_after_momentum", "first")
    values |= {name: pick([0.0, 0.3]) for name in ("dampening", "weight_decay")}
    values |= {"skip": _number(pick, None, 0, 0, 1), "inv_scale": pick([1.0, 0.7])}
    return values | {"lr": 0.25, "momentum": 0.9}


def _gradient(pick: Pick) -> Values:
    values = _flat(pick, "x", "out")
    values["x"][-1:] = pick([1.0, 2.0, math.inf, math.nan])
    return values | {"overflow": _number(pick, 0, 0, 1)}


def rescale(pick: Pick) -> Values:
    return _gradient(pick) | {"factor": pick([1, 0.3]), "device_factor": _number(pick, None, -3.0)}


def partial_norms(pick: Pick) -> Values:
    return _gradient(pick) | {"parts": pick([1, 2, 5]), "inv_scale": _number(pick, None, 0.3)}


def compute_scales(pick: Pick) -> Values:
    n = pick([1, 7, 300, 0])
    amax = torch.rand(n) * 10
    amax[:1] = pick([1.0, 0.0, math.inf, math.nan, 1e-42, 1e38])
    values: Values = {"n": n, "amax": amax, "fp8_max": pick(list(Fp8)).max}
    return values | flags(pick, "power_of_two") | {"epsilon": pick([0.0, 4.0])}


def gemm(pick: Pick) -> Values:
    """Only what the reference and every library share. gemm_problem.py has the rest."""
    m, n, k = (pick([16, 48, 160]) for _ in range(3))
    values: Values = {"m": m, "n": n, "fast": False}
    values |= {"a_scaling": Scaling.NONE, "b_scaling": Scaling.NONE}
    values |= flags(pick, "a_transposed", "b_transposed", "bias", "addend")
    a, b = torch.randn(m, k) / 4, torch.randn(n, k) / 4
    values["a"] = a.T.contiguous() if values["a_transposed"] else a
    values["b"] = b.T.contiguous() if values["b_transposed"] else b
    return values | {"a_format": Fp8.E4M3, "b_format": Fp8.E4M3, "accumulate": False}
