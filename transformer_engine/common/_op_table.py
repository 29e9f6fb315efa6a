"""The operands of every native op.

From this table come the C++ argument structs with their checks (build_tools/generate.py), the
bindings, the `torch.library` schemas and the test that holds each back end to the reference.

An op allocates nothing and returns nothing: it writes to tensors that the caller gives.
Arguments are positional, in the order listed here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from ._formats import Fp8, Scaling, ceil_div


class Activation(IntEnum):
    """The function that an activation op applies."""

    GELU = 0  # the tanh approximation
    SWISH = 1  # x * sigmoid(alpha * x)
    RELU = 2
    SQUARED_RELU = 3
    SIGMOID = 4


class AttentionLibrary(IntEnum):
    """Whose kernels an attention op runs. AITER's two may differ between the two passes."""

    AITER = 0  # its assembly, or else CK
    CK = 1
    AOTRITON = 2


@dataclass(frozen=True)
class Tensor:
    """A tensor operand.

    `dtype` is a dtype's name; "float" for float32, float16 or bfloat16; "T" for the one such type
    that all "T" operands of the op share; or "any" where the op checks it.
    `shape` names each dimension. Equal names must be equal sizes, and `*m` stands for any number
    of leading dimensions with the product m. An empty shape is checked by the op.
    """

    name: str
    dtype: str
    shape: str
    access: str = "read"  # or "write", "update" (read and written) or "scratch"
    optional: bool = False
    strided: bool = False  # only the last dimension has to be dense


@dataclass(frozen=True)
class Attribute:
    """A scalar operand."""

    name: str
    type: type


Operand = Tensor | Attribute


@dataclass(frozen=True)
class Op:
    """A native op."""

    name: str
    inputs: tuple[Operand, ...]
    sink: bool = False  # the operands of SINK follow
    width: str = ""  # the sink's n, as a C++ expression, where no input has that size
    batched: bool = False  # each tensor operand is a list or a stack: one launch serves them all

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + (SINK if self.sink else ())


def one_by_one(single: Callable[..., None], *operands: Any) -> None:
    """Serve a batched op's operands with one call for each item."""
    for i in range(len(operands[0])):
        single(*(value[i] if hasattr(value, "__len__") else value for value in operands))


def norm_teams(row_bytes: int, centered: bool, compute_units: int) -> int:
    """The most `teams` that `norm_backward` gains from, in a multiple of 8.

    A unit has registers for 512 of its threads, and further teams would wait for a second turn.
    A team's size is the one that csrc/kernels/norm_backward.cu chooses for an aligned `x`.
    """
    is_ragged = row_bytes % 16 > 0
    packs = ceil_div(row_bytes, 16) + is_ragged
    held = 4 if is_ragged and not centered else 2
    size = 4
    while size < 512 and size * held < packs:
        size += min(size, 64)
    return max(compute_units * (512 // size) // 8 * 8, 8)


def _maybe(name: str, dtype: str, shape: str, access: str = "read") -> Tensor:
    return Tensor(name, dtype, shape, access, optional=True)


# Where a producer's [m, n] result goes: any mix of these forms, all from values rounded to T.
SINK: tuple[Operand, ...] = (
    _maybe("out", "T", "*m n", "write"),
    _maybe("data", "uint8", "m_padded n_padded", "write"),  # the padding is written as zeros
    _maybe("scale_inv", "any", "", "write"),  # under one scale, serves `data_t` too
    _maybe("data_t", "uint8", "n_padded m_padded", "write"),  # the transpose
    _maybe("scale_inv_t", "any", "", "write"),
    _maybe("scale", "float32", "1"),  # for Scaling.TENSOR
    _maybe("amax", "float32", "1", "update"),  # raised to the amax; set to it by Scaling.CURRENT
    _maybe("column_sum", "float", "n", "write"),  # a bias gradient
    _maybe("partial_sums", "float32", "row_tiles n", "scratch"),  # row_tiles = ceil(m / 128)
    Attribute("scaling", Scaling),
    Attribute("format", Fp8),
    Attribute("power_of_two", bool),
    Attribute("epsilon", float),
)

# Gated: act(min(a, limit)) * (clamp(b, -limit, limit) + offset), for the halves a and b of x.
_ACTIVATION = (
    Attribute("kind", Activation),
    Attribute("gated", bool),
    Attribute("alpha", float),
    Attribute("limit", float),
    Attribute("offset", float),
)

_ACTIVATION_GRADIENT = (Tensor("dy", "T", "*m dy_width"), Tensor("x", "T", "*m n"), *_ACTIVATION)

# A token of `packed` is `groups` times a share of the heads of q, then of k, then of v.
_PACKED = Tensor("packed", "T", "outer inner width")
_QKV = (
    Tensor("q", "T", "*tokens q_heads d"),
    Tensor("k", "T", "*tokens kv_heads d"),
    Tensor("v", "T", "*tokens kv_heads d"),
)
_ROTATION = (
    Tensor("angles", "float32", "length r"),
    # Each token's row of `angles`. A row outside the table gives NaN.
    _maybe("positions", "int64", "outer inner"),
    Attribute("batch_first", bool),  # without `positions`: the row is `inner`, not `outer`
    Attribute("interleaved", bool),  # pairs are neighbours, not r / 2 apart
)

_QUANTIZE = Op("quantize", (Tensor("x", "T", "*m n"),), sink=True)

_TABLE = (
    _QUANTIZE,
    replace(_QUANTIZE, name="quantize_many", batched=True),
    Op(
        "dequantize",
        (
            Tensor("data", "uint8", "m_padded n_padded"),
            Tensor("scale_inv", "any", ""),
            Tensor("out", "T", "*m n", "write"),
            Attribute("scaling", Scaling),
            Attribute("format", Fp8),
        ),
    ),
    Op("transpose", (Tensor("data", "uint8", "m n"), Tensor("data_t", "uint8", "n m", "write"))),
    Op(
        "norm_forward",
        (
            Tensor("x", "T", "*m n"),
            _maybe("residual", "T", "*m n"),
            _maybe("total", "T", "*m n", "write"),  # x + residual, which is what is normalized
            Tensor("gamma", "T", "n"),
            _maybe("beta", "T", "n"),
            _maybe("mean", "float32", "m", "write"),  # absent for RMSNorm
            Tensor("rstd", "float32", "m", "write"),
            Attribute("eps", float),
            Attribute("zero_centered", bool),
        ),
        sink=True,
    ),
    Op(
        "norm_backward",  # its sink needs `out`
        (
            Tensor("dy", "T", "*m n"),
            Tensor("x", "T", "*m n"),
            _maybe("residual", "T", "*m n"),  # added to the rounded input gradient
            Tensor("gamma", "T", "n"),
            _maybe("mean", "float32", "m"),
            Tensor("rstd", "float32", "m"),
            Tensor("dgamma", "float", "n", "write"),
            _maybe("dbeta", "float", "n", "write"),  # present if `mean` is
            # Each of `teams` sets of threads sums over its own rows. `sums` is 2 with `dbeta`.
            Tensor("team_sums", "float32", "sums teams n", "scratch"),
            Attribute("zero_centered", bool),
        ),
        sink=True,
    ),
    Op(
        "activation_forward",
        (Tensor("x", "T", "*m x_width"), *_ACTIVATION),
        sink=True,
        width="gated ? x_width / 2 : x_width",
    ),
    Op("activation_backward", _ACTIVATION_GRADIENT, sink=True),
    Op(
        "activation_remake",  # `activation_backward`, and the forward result again, by columns
        (
            *_ACTIVATION_GRADIENT,
            # As the sink's operands of the same names.
            _maybe("y_scale_inv", "any", "", "write"),
            Tensor("y_data_t", "uint8", "y_columns y_rows", "write"),
            _maybe("y_scale_inv_t", "any", "", "write"),
            _maybe("y_scale", "float32", "1"),
            _maybe("y_amax", "float32", "1", "update"),
            *(replace(option, name=f"y_{option.name}") for option in SINK[-4:]),
        ),
        sink=True,
    ),
    Op(
        "dropout_add",  # residual + dropout(x + bias); with neither, also its own gradient
        (
            Tensor("x", "T", "*m n"),
            _maybe("bias", "T", "n"),
            _maybe("residual", "T", "*m n"),
            _maybe("seed", "int64", "2"),  # Philox key and stream; needed if probability > 0
            Attribute("probability", float),
        ),
        sink=True,
    ),
    Op(
        "rope",  # rotates the first r values of each head and copies the rest
        (
            Tensor("x", "T", "outer inner groups heads d", strided=True),
            Tensor("out", "T", "outer inner groups heads d", "write", strided=True),
            *_ROTATION,
            Attribute("transposed", bool),  # the gradient
        ),
    ),
    Op(
        "split_rope",  # rotates q and k as `rope` does, and copies v
        (
            _PACKED,
            *(replace(part, access="write") for part in _QKV),
            *_ROTATION,
            Attribute("groups", int),
        ),
    ),
    Op(
        "join_rope",  # its gradient
        (replace(_PACKED, access="write"), *_QKV, *_ROTATION, Attribute("groups", int)),
    ),
    Op(
        "softmax_forward",  # of x * scale. A hidden score gives 0, even if all of its row is hidden
        (
            Tensor("x", "T", "batch heads queries keys"),
            # A byte that is not 0 hides. Each of the first three sizes is 1, or that of x.
            Tensor("mask", "uint8", "mask_b mask_h mask_q keys", optional=True, strided=True),
            Tensor("out", "T", "batch heads queries keys", "write"),
            Attribute("scale", float),
            Attribute("causal", bool),  # also hides the keys after each query's own
            Attribute("bottom_right", bool),  # the last key is the last query's own
        ),
    ),
    Op(
        "softmax_backward",  # dx is 0 where y, the forward pass's `out`, is 0
        (
            Tensor("dy", "T", "*m n"),
            Tensor("y", "T", "*m n"),
            Tensor("dx", "T", "*m n", "write"),
            Attribute("scale", float),
        ),
    ),
    Op(
        "update_scales",  # row 0 of a history is the amax since the last update
        (
            Tensor("history", "float32", "length slots", "update"),
            Tensor("scale", "float32", "slots", "update"),
            Attribute("fp8_max", float),
            Attribute("margin", float),
            Attribute("most_recent", bool),
        ),
        batched=True,
    ),
    Op(
        "gemm",  # out[m, n] = A[m, k] @ B[n, k].T + bias + addend, accumulated in float32
        (
            Tensor("a", "any", "*a_rows a_columns"),  # uint8 if scaled, else float, like `b`
            Tensor("b", "any", "*b_rows b_columns"),
            _maybe("a_scale_inv", "any", ""),
            _maybe("b_scale_inv", "any", ""),
            _maybe("bias", "T", "n"),
            _maybe("addend", "T", "*m n"),
            Tensor("out", "T", "*m n", "update"),  # read only with `accumulate`
            _maybe("workspace", "uint8", "workspace_bytes", "scratch"),
            Attribute("a_transposed", bool),  # `a` is [k, m]; never for FP8
            Attribute("b_transposed", bool),  # `b` is [k, n]; never for FP8
            Attribute("a_scaling", Scaling),
            Attribute("b_scaling", Scaling),
            Attribute("a_format", Fp8),
            Attribute("b_format", Fp8),
            Attribute("accumulate", bool),  # add to `out`; excludes `addend`
            Attribute("fast", bool),  # allows FP8 fast accumulation, and TF32 for float32
        ),
    ),
)

NORM_CHUNK = 4096  # kChunk in csrc/kernels/tensor_list.h

_COPY = _maybe("copy", "float", "*n", "write")  # of the new `param`, in another dtype
_SKIP = _maybe("skip", "int32", "1")  # unless it is 0, nothing is written
_OVERFLOW = Tensor("overflow", "int32", "1", "update")  # set to 1 by an infinity or a NaN


def _attributes(kind: type, names: str) -> tuple[Attribute, ...]:
    return tuple(Attribute(name, kind) for name in names.split())


# An optional tensor may be absent from some items of a batch. A `device_` tensor takes the place
# of the attribute of that name, so that a graph can be replayed with other values.
_MULTI_TENSOR_TABLE = (
    Op(
        "adam",
        (
            Tensor("grad", "float", "*n", "update"),  # written only with `inv_scale`
            Tensor("param", "float", "*n", "update"),
            Tensor("exp_avg", "float", "*n", "update"),
            Tensor("exp_avg_sq", "float", "*n", "update"),
            _COPY,
            # The bits of an int16. Added to those of a bfloat16 `param`, they give a float32.
            _maybe("remainder", "bfloat16", "*n", "update"),
            _SKIP,
            _maybe("device_step", "int32", "1"),
            _maybe("device_lr", "float32", "1"),
            _maybe("inv_scale", "float32", "1"),  # multiplies the gradient
            Attribute("lr", float),
            Attribute("step", int),  # from 1
            *_attributes(float, "beta1 beta2 eps weight_decay"),
            *_attributes(bool, "decoupled bias_correction"),
        ),
        batched=True,
    ),
    Op(
        "sgd",
        (
            Tensor("grad", "float", "*n"),
            Tensor("param", "float", "*n", "update"),
            _maybe("velocity", "float", "*n", "update"),  # if `first`, it starts as the gradient
            _COPY,
            _SKIP,
            *_attributes(float, "lr momentum dampening weight_decay inv_scale"),
            *_attributes(bool, "nesterov decay_after_momentum first"),
        ),
        batched=True,
    ),
    Op(
        "rescale",  # out = x * factor. They may be one tensor
        (
            Tensor("x", "float", "*n"),
            Tensor("out", "float", "*n", "write"),
            _maybe("device_factor", "float32", "1"),
            _OVERFLOW,  # in x
            Attribute("factor", float),
        ),
        batched=True,
    ),
    Op(
        "partial_norms",  # L2, of x * inv_scale. Runs of NORM_CHUNK values go to the parts in turn
        (
            Tensor("x", "float", "*n"),
            _maybe("inv_scale", "float32", "1"),
            Tensor("norms", "float32", "parts", "write"),
            _OVERFLOW,  # in the norms
        ),
        batched=True,
    ),
    Op(
        "compute_scales",
        (
            Tensor("amax", "float32", "*n"),
            Tensor("scale", "float32", "*n", "write"),
            Tensor("scale_inv", "float32", "*n", "write"),
            Attribute("fp8_max", float),
            Attribute("power_of_two", bool),
            Attribute("epsilon", float),
        ),
        batched=True,
    ),
)

# With `starts_q`, the batch is 1 and holds packed sequences. Tokens of no sequence are neither read
# nor written. The values of the int32 operands are trusted: each rises, and stays in its tensor.
_ATTENTION = (
    Tensor("q", "T", "batch queries heads d", strided=True),
    Tensor("k", "T", "batch keys groups d", strided=True),
    Tensor("v", "T", "batch keys groups d", strided=True),
    Tensor("bias", "T", "batch heads queries keys", optional=True, strided=True),  # after the scale
    _maybe("slopes", "float32", "sequences heads"),  # ALiBi
    _maybe("starts_q", "int32", "bounds"),  # bounds = sequences + 1
    _maybe("starts_k", "int32", "bounds"),  # absent if the keys are laid out as the queries are
    _maybe("offsets_q", "int32", "bounds"),  # the running total of the lengths, if there are gaps
    _maybe("offsets_k", "int32", "bounds"),
    _maybe("seed", "int64", "2"),  # needed if dropout > 0
    Attribute("library", AttentionLibrary),
    Attribute("longest_q", int),
    Attribute("longest_k", int),
    Attribute("left", int),  # query i sees the keys from i - left to i + right; -1 is no limit
    Attribute("right", int),
    Attribute("bottom_right", bool),  # the last query, not the first, lines up with its key
    Attribute("scale", float),
    Attribute("dropout", float),
)

# Only vendors' libraries serve these. _attention_rules.py says when, and sizes the scratch space.
_ATTENTION_TABLE = (
    Op(
        "attention_forward",
        (
            *_ATTENTION,
            Tensor("out", "T", "batch queries heads d", "update", strided=True),
            Tensor("lse", "float32", "rows", "write"),  # in the library's own layout
            _maybe("counter", "int32", "1", "scratch"),  # for AOTriton
        ),
    ),
    Op(
        "attention_backward",
        (
            *_ATTENTION,
            Tensor("out", "T", "batch queries heads d", strided=True),
            Tensor("lse", "float32", "rows"),
            Tensor("dout", "T", "batch queries heads d", strided=True),
            Tensor("dq", "T", "batch queries heads d", "update", strided=True),
            # AOTriton sums over each group. AITER leaves that to the caller: a gradient per head.
            Tensor("dk", "T", "batch keys grad_heads d", "update", strided=True),
            Tensor("dv", "T", "batch keys grad_heads d", "update", strided=True),
            _maybe("dbias", "T", "batch heads queries padded_keys", "write"),  # a multiple of 8
            Tensor("delta", "float32", "rows", "scratch"),
            _maybe("dq_sums", "float32", "batch heads splits queries d", "scratch"),  # for AITER
            Attribute("deterministic", bool),
        ),
    ),
)

OPS = {op.name: op for op in _TABLE + _MULTI_TENSOR_TABLE}  # each has a kernel and a reference
ALL_OPS = OPS | {op.name: op for op in _ATTENTION_TABLE}
ENUMS = (Fp8, Scaling, Activation, AttentionLibrary)
