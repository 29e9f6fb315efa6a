"""Which attention calls AMD's libraries serve.

A pass cannot change its library once the other has run, so all is decided here, from sizes alone.
The adapters in csrc/attention check again what they depend on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ._arch import Arch
from ._build import build
from ._ck_kernels import HEAD_SIZES, CkKernel
from ._formats import ceil_div, round_up
from ._op_table import AttentionLibrary

NAMES = {"aiter": "AITER's assembly", "ck": "CK", "aotriton": "AOTriton"}
DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
NO_ADAPTERS = "the CPU reference has no adapters"
VECTOR = 8  # head sizes and strides are multiples of this
_INDEX_LIMIT = 1 << 31

Passes = tuple[AttentionLibrary, AttentionLibrary]  # forward and backward


class Problem(NamedTuple):
    """One call. Its head size is that of Q, K and V, and a multiple of VECTOR."""

    dtype: str  # "bf16", "fp16" or "fp32"
    head_size: int
    heads: int
    grouped: bool  # K and V have fewer heads
    tokens: int  # query tokens in all, with padding
    sequences: int
    queries: int  # in the longest sequence
    keys: int
    token_stride: int  # the largest of any operand, in elements
    packed: bool
    gaps: bool  # there is padding between packed sequences
    square: bool  # each sequence has as many queries as keys
    left: int  # the window, as in the op table
    right: int
    bottom_right: bool
    bias: str  # as in CkKernel
    dropout: bool
    training: bool  # a backward pass may follow
    deterministic: bool
    capturing: bool  # into a HIP graph

    @property
    def masked(self) -> bool:
        return self.left >= 0 or self.right >= 0

    @property
    def longest(self) -> int:
        return max(self.queries, self.keys)

    @property
    def splits(self) -> int:
        """The copies of the query gradient that AITER sums: one for each tile of keys, at most."""
        return ceil_div(self.keys, 64) if self.deterministic else 1

    def rows(self, library: AttentionLibrary) -> int:
        """The size of `lse`. AOTriton before 0.12 pads each packed sequence to the longest."""
        padded = self.sequences * self.queries if library == AttentionLibrary.AOTRITON else 0
        return self.heads * max(self.tokens, padded)

    @property
    def distinct_bias_rows(self) -> bool:
        """CK's last backward tile counts on rows past the end lying outside the bias."""
        return self.training and self.queries % 32 != 0

    @property
    def dbias_shape(self) -> tuple[int, ...] | None:
        if self.bias != "dbias":
            return None
        return self.sequences, self.heads, self.queries, round_up(self.keys, VECTOR)

    def sums_shape(self, library: AttentionLibrary) -> tuple[int, ...] | None:
        """That of `dq_sums`."""
        if library == AttentionLibrary.AOTRITON:
            return None
        batch, queries = (1, self.tokens) if self.packed else (self.sequences, self.queries)
        return batch, self.heads, self.splits, queries, self.head_size

    def gradient_heads(self, library: AttentionLibrary, groups: int) -> int:
        """Those of `dk` and `dv`."""
        return groups if library == AttentionLibrary.AOTRITON else self.heads

    def attributes(self, library: AttentionLibrary, scale: float, dropout: float) -> dict[str, Any]:
        """Those that both ops have, in the op table's order."""
        return {
            "library": int(library),
            "longest_q": self.queries,
            "longest_k": self.keys,
            "left": self.left,
            "right": self.right,
            "bottom_right": bool(self.bottom_right),
            "scale": scale,
            "dropout": dropout,
        }


def needs_counter(library: AttentionLibrary) -> bool:
    return library == AttentionLibrary.AOTRITON


def has_row_for_each_sequence(library: AttentionLibrary) -> bool:
    """Whether `lse` of packed sequences is [sequences, heads, longest], and not [heads, tokens]."""
    if library != AttentionLibrary.AOTRITON:
        return False
    return [int(part) for part in build().versions["aotriton"].split(".")[:2]] < [0, 12]


def has_forward_assembly(arch: Arch, compute_units: int) -> bool:
    return arch.aiter_forward_units is None or compute_units in arch.aiter_forward_units


def why_no_library(scale: float, dropout: float, max_logit: bool) -> str:
    """What no outside library does, AMD's or another's."""
    if max_logit:
        return "it does not return the largest logit"
    if scale <= 0 or dropout == 1:
        return "it needs a positive scale and a dropout below 1"
    return ""


def why_absent(library: str, arch: Arch) -> str:
    """Why no call can go to "aiter", "ck" or "aotriton" on a card; empty if some can."""
    if library not in arch.attention:
        return f"{NAMES[library]} does not cover {arch.name}"
    return build().why_no_attention(library, arch.name)


def choose(library: str, problem: Problem, forward_assembly: bool) -> Passes | str:
    """What runs each pass under a library that is present, or why that declines.

    `forward_assembly` is what `has_forward_assembly` says of the card.
    """
    if problem.head_size > HEAD_SIZES[-1]:
        return f"its head sizes end at {HEAD_SIZES[-1]}"
    if (
        problem.longest * problem.token_stride * (4 if problem.dtype == "fp32" else 2)
        >= _INDEX_LIMIT
    ):
        return "a sequence spans 2 GiB or more"
    if library == "aotriton":
        return _why_not_aotriton(problem) or (AttentionLibrary.AOTRITON,) * 2
    if reason := _why_not_ck(problem):  # it stands behind the assembly too
        return reason
    forward = backward = AttentionLibrary.CK
    if library == "aiter":
        if reason := _why_no_assembly(problem):
            return reason
        if forward_assembly and _suits_forward_assembly(problem):
            forward = AttentionLibrary.AITER
        if problem.training and _suits_backward_assembly(problem):
            backward = AttentionLibrary.AITER
        if forward == backward == AttentionLibrary.CK:
            return "it has no kernel for this dtype, head size, mask and layout"
    if problem.training and problem.capturing and backward == AttentionLibrary.CK:
        return "CK's backward pass is not known to be safe in a HIP graph"
    return forward, backward


def _ck_kernel(problem: Problem, bias: str) -> CkKernel:
    return CkKernel(
        problem.dtype,
        min([size for size in HEAD_SIZES if size >= problem.head_size]),
        "packed" if problem.packed else "batched",
        "mask" if problem.masked else "nomask",
        bias,
        "dropout" if problem.dropout else "nodropout",
        "deterministic" if problem.deterministic and problem.training else "atomic",
    )


def is_built(name: str) -> bool:
    return name in build().ck_kernels


def _why_not_aotriton(problem: Problem) -> str:
    if problem.bias == "alibi":
        return "it has no ALiBi"
    if problem.bias != "nobias" and (problem.masked or problem.packed):
        return "it takes no bias together with a mask or padding"
    if problem.gaps:
        return "it takes no padding between sequences"
    if problem.bias != "nobias" and problem.grouped and problem.training:
        return "before release 0.12, its backward pass reads the wrong head's bias under GQA"
    if problem.packed and not problem.square:
        return "in packed cross-attention, it reads past a sequence that is empty"
    if problem.masked and problem.queries > problem.keys and problem.head_size % 32:
        return "for queries that see no key, it writes past the end of such a head"
    return ""


def _why_not_ck(problem: Problem) -> str:
    if problem.dtype == "fp32":
        return "it takes float16 and bfloat16 only"
    if problem.bias == "alibi":
        summed = problem.training and problem.left < 0 and problem.right == 0  # row plus column
        if (problem.queries + problem.keys if summed else problem.longest) > 1 << 16:
            return "its ALiBi counts positions in 16 bits"
        if not (problem.masked or problem.square or problem.bottom_right):
            return "without a mask, its ALiBi lines up the last query with the last key"
    elif problem.bias != "nobias":
        if problem.packed:
            return "it takes no bias for padded or packed sequences"
        if problem.heads * problem.queries * (problem.keys + VECTOR) * 2 >= _INDEX_LIMIT:
            return "the bias of a sequence would span 2 GiB or more"
    rows = problem.tokens if problem.packed else problem.queries
    sums = problem.splits * rows * problem.head_size if problem.training else 0
    if max(4, problem.heads) * sums >= _INDEX_LIMIT:
        return "the partial sums of its query gradient are beyond its 32-bit indices"
    # A recomputation may want the bias gradient that the first pass did not. It must drop the same.
    either = problem.dropout and problem.bias in ("bias", "dbias")
    for bias in ("bias", "dbias") if either else (problem.bias,):
        if not is_built(name := _ck_kernel(problem, bias).name):
            return f"the build's NVTE_CK_KERNELS left out {name}"
    return ""


def _why_no_assembly(problem: Problem) -> str:
    if problem.bias != "nobias" or problem.dropout:
        return "it has no bias and no dropout"
    if problem.masked and not problem.square:
        return "it is not known to give zeros for a query that sees no key"
    if 2 * problem.token_stride >= 1 << 23:
        return "it multiplies strides as 24-bit numbers"
    # Interleaved Q, K and V take 6 bytes for each value of Q.
    if 6 * problem.tokens * problem.heads * problem.head_size >= _INDEX_LIMIT:
        return "the operands span 2 GiB or more"
    return ""


def _suits_forward_assembly(problem: Problem) -> bool:
    return (
        (problem.dtype, problem.head_size) == ("bf16", 128)
        and problem.left < 0
        and problem.right <= 0
        and problem.square  # or it gives NaN for a sequence with no keys
        and not problem.gaps
        and problem.queries > 128  # AITER itself prefers CK up to here
    )


def _suits_backward_assembly(problem: Problem) -> bool:
    plain = problem.left < 0 and problem.right <= 0
    windowed = problem.left > 0 and problem.right >= 0 and 64 < problem.head_size <= 128
    return (
        not (problem.packed or problem.deterministic)
        and 64 <= problem.head_size <= 192
        and (plain or windowed)
        and problem.queries > 16  # likewise
    )
