"""Chooses the layers of a model to convert, converts all of them or none, and reports."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from ..module._base import GemmModule
from . import dataflow, fusion, layers
from .classes import original_class

Filter = Callable[[str, nn.Module], bool]

_HEADS = ("lm_head", "embed_out")
_HEADS_OF_A_MODEL = ("head", "output", "classifier", "score", "qa_outputs")


@dataclass
class Conversion:
    """What `convert` did, by the names of `named_modules`. Print it for a summary."""

    converted: list[str] = field(default_factory=list)
    fused: dict[str, list[str]] = field(default_factory=dict)  # a norm: the layers run with it
    left_alone: dict[str, str] = field(default_factory=dict)  # a layer: why
    unfused: dict[str, str] = field(default_factory=dict)  # a converted RMSNorm: why

    def __str__(self) -> str:
        lines = [f"Converted {len(self.converted)} layers, and made {len(self.fused)} fusions."]
        fused = {norm: "with " + ", ".join(map(_last, own)) for norm, own in self.fused.items()}
        parts = {"Fused": fused, "Left alone": self.left_alone, "Not fused": self.unfused}
        for title, notes in parts.items():
            lines += [f"{title}:", *_grouped(notes)] if notes else []
        return "\n".join(lines)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _grouped(notes: dict[str, str]) -> list[str]:
    """One line for the layers that differ only in their numbers."""
    groups = collections.defaultdict(list)
    for name, note in notes.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), note].append(name or "the model")
    return [
        f"  {names[0]}: {note}" if len(names) == 1 else f"  {pattern} ({len(names)}): {note}"
        for (pattern, note), names in groups.items()
    ]


def convert(
    model: nn.Module,
    *,
    filter: Filter | None = None,
    head: bool = False,
    fuse: bool = True,
    extra_state: bool = False,
) -> Conversion:
    """Make `model` follow `autocast`, in place, and return a report.

    Linear layers (GPT-2's `Conv1D` too), LayerNorms and RMSNorms are converted, but for those on
    which `filter(name, module)` is false, and the output head unless `head`. With `fuse`, an
    RMSNorm runs together with the projections or the gated MLP that alone read it, as in Llama.

    Modules, parameters and the state dict's keys stay the ones they were. `extra_state` adds keys
    for delayed scaling's state, which a resumed run needs and plain PyTorch does not know.
    After an error, nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module.")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}, expected a function of a name and a module.")
    for name, value in {"head": head, "fuse": fuse, "extra_state": extra_state}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, expected True or False.")

    report, names = Conversion(), collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    excluded = _never_called(model) | ({} if head else _heads(model))
    with _all_or_nothing(model):
        for module, aliases in names.items():
            maker = layers.maker_for(module)
            if isinstance(module, layers.Layer):
                maker = "it was converted before"
            elif callable(maker) and module in excluded:
                maker = excluded[module]
            elif callable(maker) and filter and not all(_asked(filter, n, module) for n in aliases):
                maker = "the filter leaves it out"
            if callable(maker):
                maker(module, aliases[0])
                report.converted.append(aliases[0])
            elif maker:
                report.left_alone[aliases[0]] = maker
        for module, aliases in names.items() if fuse else ():
            _fuse_children(module, aliases[0] and f"{aliases[0]}.", report)
        _close_fast_paths(model)
        for module in model.modules() if extra_state else ():
            if isinstance(module, layers.OriginalKeys) and isinstance(module, GemmModule):
                module._saves_extra_state = True
    return report


def _asked(filter: Filter, name: str, module: nn.Module) -> bool:
    answer = filter(name, module)
    if not isinstance(answer, bool):
        raise TypeError(f"filter returned {answer!r} for {name!r}, expected True or False.")
    return answer


def _fuse_children(block: nn.Module, prefix: str, report: Conversion) -> None:
    done = {each.norm_name for each in getattr(block, "_fusions", ())}
    for name, child in block.named_children():
        if not isinstance(child, layers.RMSNorm) or name in done:
            continue
        made = fusion.fuse(block, name)
        if isinstance(made, str):
            report.unfused[prefix + name] = made
        else:
            own = [layer for gemm in made.fused.layer_names for layer in gemm]
            report.fused[prefix + name] = [f"{prefix}{made.consumer_name}.{each}" for each in own]


def _never_called(model: nn.Module) -> dict[nn.Module, str]:
    return {
        child: f"{type(parent).__name__} uses its weight and never calls it"
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in dataflow.bypassed(original_class(parent))
        or isinstance(parent, nn.MultiheadAttention)
    }


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, PyTorch's encoder hands its layers' weights to a kernel of its own."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(each, GemmModule) for each in module.modules()):
            is_stack = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)


def _heads(model: nn.Module) -> dict[nn.Module, str]:
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    heads = [m for m in model.modules() if embeddings & set(map(id, m.parameters(recurse=False)))]
    for parent in model.modules():
        # Not by getattr: wrappers pass that on, and would seem to be models.
        is_model = hasattr(type(parent), "get_output_embeddings")
        known = _HEADS + (_HEADS_OF_A_MODEL if is_model or parent is model else ())
        heads += [child for name, child in parent.named_children() if name in known]
        with contextlib.suppress(NotImplementedError):
            heads += filter(None, [parent.get_output_embeddings()] if is_model else [])  # type: ignore[operator]
    reason = "it is the output head, which head=True converts"
    return {module: reason for each in heads for module in each.modules()}


@contextlib.contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    plain = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    before = [(m, type(m), dict(vars(m)), dict(m._modules)) for m in plain]
    try:
        yield
    except BaseException:
        for module, kind, attributes, children in before:
            object.__setattr__(module, "__class__", kind)
            for now, then in ((vars(module), attributes), (attributes["_modules"], children)):
                now.clear()
                now.update(then)
        raise
