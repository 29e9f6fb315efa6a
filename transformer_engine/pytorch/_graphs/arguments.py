"""A graph's arguments: tensors on its device, which may change, and constants, which may not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import gpu


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and gpu.has_graphs(leaf.device)


def kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _described(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        grad = " that requires a gradient" * leaf.requires_grad
        return f"a {leaf.dtype} {list(leaf.shape)} on {leaf.device}{grad}"
    return repr(leaf)


def _equal(given: Any, sample: Any) -> bool:
    if isinstance(given, Tensor) and isinstance(sample, Tensor):
        return kind_of(given) == kind_of(sample) and torch.equal(given, sample)
    if isinstance(given, Tensor) or isinstance(sample, Tensor):
        return False
    return given is sample or bool(given == sample)


class Arguments:
    """The form of a sample call. It keeps none of the tensors that vary.

    If `expands_masks`, a boolean tensor may have sizes of 1 where the sample's has more. Megatron
    samples a mask for each sequence, and may then pass one for them all.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], expands_masks: bool) -> None:
        self.names, self._expands_masks = list(kwargs), expands_masks
        paths, self._spec = pytree.tree_flatten_with_path((tuple(args), dict(kwargs)))
        self._labels = [("args", "kwargs")[p[0].idx] + pytree.keystr(p[1:]) for p, _ in paths]  # type: ignore[attr-defined]
        leaves = [leaf for _, leaf in paths]
        self._expected = [_described(leaf) for leaf in leaves]
        self._places = [i for i, leaf in enumerate(leaves) if _varies(leaf)]
        self.kinds = tuple((kind_of(leaves[i]), leaves[i].requires_grad) for i in self._places)
        self._constants = {
            i: leaf.clone() if isinstance(leaf, Tensor) else leaf
            for i, leaf in enumerate(leaves)
            if not _varies(leaf)
        }

    def label(self, index: int) -> str:
        """Of one of the tensors that vary."""
        return self._labels[self._places[index]]

    def around(self, tensors: Sequence[Tensor]) -> tuple[Any, dict[str, Any]]:
        """The `args` and `kwargs` of a call with these tensors."""
        leaves = {**self._constants, **dict(zip(self._places, tensors))}
        return pytree.tree_unflatten([leaves[i] for i in range(len(leaves))], self._spec)

    def tensors_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Checks a call against the sample, but for keywords that the sample lacks."""
        if missing := [name for name in self.names if name not in kwargs]:
            raise TypeError(f"The call lacks {missing}, which the graph's sample_kwargs had.")
        leaves, spec = pytree.tree_flatten((tuple(args), {n: kwargs[n] for n in self.names}))
        if spec != self._spec:
            raise TypeError(
                f"The call has {len(args)} positional arguments and {len(leaves)} values in all, "
                f"expected the form of the graph's sample: {', '.join(self._labels)}."
            )
        for place, constant in self._constants.items():
            if not _equal(leaves[place], constant):
                raise self._mismatch(place, leaves[place])
        for place, (kind, differentiated) in zip(self._places, self.kinds):
            leaf = leaves[place]
            if not isinstance(leaf, Tensor) or not self._fits(leaf, kind):
                raise self._mismatch(place, leaf)
            if leaf.requires_grad and not differentiated and torch.is_grad_enabled():
                raise self._mismatch(place, leaf)
        return [leaves[place] for place in self._places]

    def _fits(self, tensor: Tensor, kind: tuple[Any, ...]) -> bool:
        found = kind_of(tensor)
        if found == kind or not self._expands_masks or tensor.dtype != torch.bool:
            return found == kind
        sizes = all(size in (1, wanted) for size, wanted in zip(found[0], kind[0]))
        return sizes and len(found[0]) == len(kind[0]) and found[1:] == kind[1:]

    def _mismatch(self, place: int, leaf: Any) -> ValueError:
        return ValueError(
            f"{self._labels[place]} is {_described(leaf)}, but the graph was captured with "
            f"{self._expected[place]}. Only the values of tensors on the GPU can change."
        )
