"""The enumerations of attention, and their spellings."""

from __future__ import annotations

from enum import Enum
from typing import TypeVar

from ...common._checks import check_choice


class AttnBiasType(Enum):
    """Whether a bias is added to the scores before they are scaled, or after."""

    NO_BIAS = 0
    PRE_SCALE_BIAS = 1
    POST_SCALE_BIAS = 2


class AttnMaskType(Enum):
    """Causal types line up the first query with the first key, or bottom-right the last ones."""

    NO_MASK = 0
    PADDING_MASK = 1
    CAUSAL_MASK = 2
    PADDING_CAUSAL_MASK = 3
    CAUSAL_BOTTOM_RIGHT_MASK = 4
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = 5

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


class AttnSoftmaxType(Enum):
    """The sink that competes with the keys: none, a logit of 0, or a learned one for each head."""

    VANILLA_SOFTMAX = 0
    OFF_BY_ONE_SOFTMAX = 1
    LEARNABLE_SOFTMAX = 2

    @classmethod
    def from_str(cls, softmax_type: str) -> AttnSoftmaxType:
        """The member for "vanilla", "off_by_one" or "learnable"."""
        return member_of(cls, "softmax_type", softmax_type)


class QKVFormat(Enum):
    """THD has the shape of BSHD, with several sequences in each row of the batch."""

    SBHD = 0
    BSHD = 1
    THD = 2


class QKVLayout(Enum):
    """Whether Q, K and V come as [b, s, 3, h, d], as Q and [b, s, 2, h, d], or as three arrays."""

    BS3HD = 5
    BSHD_BS2HD = 7
    BSHD_BSHD_BSHD = 9
    T3HD = 10
    THD_T2HD = 12
    THD_THD_THD = 14

    def is_qkvpacked(self) -> bool:
        return "3" in self.name

    def is_kvpacked(self) -> bool:
        return "2" in self.name

    def is_separate(self) -> bool:
        return not (self.is_qkvpacked() or self.is_kvpacked())

    def is_thd(self) -> bool:
        return self.name.startswith("T")

    def get_qkv_format(self) -> QKVFormat:
        return QKVFormat.THD if self.is_thd() else QKVFormat.BSHD

    def to_qkvpacked(self) -> QKVLayout:
        return QKVLayout.T3HD if self.is_thd() else QKVLayout.BS3HD

    def to_kvpacked(self) -> QKVLayout:
        return QKVLayout.THD_T2HD if self.is_thd() else QKVLayout.BSHD_BS2HD

    def to_separate(self) -> QKVLayout:
        return QKVLayout.THD_THD_THD if self.is_thd() else QKVLayout.BSHD_BSHD_BSHD


class CPStrategy(Enum):
    """How keys and values reach the other shards of a sequence. The default is to gather them."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(Enum):
    """Orders of tokens that give each of n shards the same causal work.

    With `DualChunkSwap`, shard i holds chunks i and 2n - 1 - i of 2n. With `Striped`, stripes of
    tokens are dealt to the shards in turn.
    """

    DualChunkSwap = 0
    Striped = 1


Member = TypeVar("Member", bound=Enum)

_ALIASES = {
    "allgather": "all_gather",
    "causal_padding": "padding_causal",
    "bottom_right_causal": "causal_bottom_right",
    "causal_padding_bottom_right": "padding_causal_bottom_right",
    "bottom_right_causal_padding": "padding_causal_bottom_right",
    "bottom_right_padding_causal": "padding_causal_bottom_right",
}


def _spelling(member: Enum) -> str:
    name = member.name.lower().removesuffix("_softmax")
    return name if name == "no_mask" else name.removesuffix("_mask")


def member_of(kind: type[Member], name: str, value: object) -> Member:
    """The member that the argument `name` is, or spells in either case."""
    if isinstance(value, kind):
        return value
    members = {_spelling(member): member for member in kind}
    plain = str(value).lower().replace("-", "_")
    if (plain := _ALIASES.get(plain, plain)) not in members:
        check_choice(name, value, members)
    return members[plain]
