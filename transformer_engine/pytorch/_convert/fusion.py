"""Runs a block's norm as one chain with the projections or the MLP that read it.

The block keeps its modules and its `forward`. That runs on a stand-in for the block, in which the
norm is the whole chain. Anything that would miss a call that is fused away turns the fusion off.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from .._backend.device import compute_dtype, concatenated
from .._core.activation import activation_stage
from .._core.dense import Dense
from .._core.plan import chain_of
from ..module._base import GemmModule, prepared_input
from . import dataflow
from .classes import Converted, become, only_argument, original_class
from .formulas import GatedMlp, as_gated_mlp
from .layers import Linear, OriginalKeys, Projected

CHILD = "fused"  # the name of a `Fused` in the module whose layers it runs


class Fused(OriginalKeys, GemmModule):
    """The chain and the scales of a fusion. The parameters stay in their own layers."""

    fuse_wgrad_accumulation = False

    def __init__(self, norm: Any, gemms: Sequence[dict[str, Any]], activation: str | None) -> None:
        self._GEMMS = len(gemms)
        super().__init__()
        self.layer_names = tuple(tuple(layers) for layers in gemms)
        self._names = tuple("+".join(str(m.name) for m in layers.values()) for layers in gemms)
        stages: list[Any] = [
            Dense("+".join(layers) + ".", sum(m.out_features for m in layers.values()), index)
            for index, layers in enumerate(gemms)
        ]
        self._scaler.shapes = tuple((stage.features,) for stage in stages)
        if activation is not None:
            stages.insert(1, activation_stage(activation, None))
        self._chain = chain_of(norm._chain.width, *norm._chain.stages, *stages)

    def _roles(self) -> tuple[str, tuple[str, ...]]:
        return "linear", self._names

    def extra_repr(self) -> str:
        return ", ".join(["norm", *("+".join(names) for names in self.layer_names)])


class _Part(NamedTuple):
    """A module that a fusion stands in for, as it was when the fusion was made."""

    parent: Any  # None for the block, which must not refer to itself
    name: str
    module: Any
    forward: Any
    chain: Any

    @staticmethod
    def of(parent: Any, name: str, module: Any) -> _Part:
        return _Part(parent, name, module, type(module).forward, getattr(module, "_chain", None))

    def is_intact(self, block: nn.Module, may_have_forward_hooks: bool) -> bool:
        module, parent = self.module, block if self.parent is None else self.parent
        return not (
            parent._modules.get(self.name) is not self.module
            or type(module).forward is not self.forward
            or type(module).__call__ is not nn.Module.__call__
            or "forward" in module.__dict__
            or (self.chain is not None and module._chain is not self.chain)
            or (module._forward_hooks and not may_have_forward_hooks)
            or module._forward_hooks_with_kwargs
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
        )


def _joined(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 or tensors[0] is None else concatenated(tensors)


class Fusion:
    """`norm`, then either all of `consumer`, or the layers of it that read the norm's output."""

    def __init__(
        self, block: Any, handover: dataflow.Handover, names: list[list[str]], mlp: GatedMlp | None
    ) -> None:
        self.norm_name, self.consumer_name, argument = handover
        self.norm, consumer = block._modules[self.norm_name], block._modules[self.consumer_name]
        self.is_whole = mlp is not None
        activation, self._settings = (mlp.activation, mlp.settings) if mlp else (None, [])
        gemms = [{name: consumer._modules[name] for name in group} for group in names]
        self.gemms = [list(layers.values()) for layers in gemms]
        self.fused = Fused(self.norm, gemms, activation).train(consumer.training)
        inner = consumer._modules if self.is_whole else gemms[0]
        self._parts = [_Part.of(consumer, name, module) for name, module in inner.items()]
        self._parts.append(_Part.of(None, self.norm_name, self.norm))
        self._consumer = _Part.of(None, self.consumer_name, consumer)
        # Such a hook sees no keyword argument. Transformers leaves them on its attention modules.
        self._hides_input = isinstance(argument, str) and not self.is_whole

    def is_intact(self, block: nn.Module) -> bool:
        intact = self._consumer.is_intact(block, self._hides_input)
        for part in self._parts:
            intact = intact and part.is_intact(block, False)
        for module, name, value in self._settings:
            intact = intact and getattr(module, name, self) is value
        for first, *others in self.gemms if intact else ():
            for layer in others:
                intact = intact and (layer.bias is None) == (first.bias is None)
        return intact

    def run(self, *args: Any, **kwargs: Any) -> Any:
        x = prepared_input("input", only_argument(self.norm, args, kwargs))
        gamma, (dtype, autocasts) = self.norm.weight, compute_dtype(x)
        mixed = not autocasts and x.dtype != gamma.dtype
        dtype = self.norm._output_dtype(x) if mixed else dtype
        if dtype == torch.float16 and x.dtype != dtype:  # x may fit only once it is normalized
            return self._consumer.module(self.norm(x)) if self.is_whole else self.norm(x)
        if mixed:
            x, gamma = x.to(dtype), gamma.to(dtype)
        tensors = [x, gamma, None]
        for layers in self.gemms:
            tensors += [_joined([m.weight for m in layers]), _joined([m.bias for m in layers])]
        y, layers = self.fused._run(self.fused._chain, tensors, None), self.gemms[0]
        if self.is_whole:
            return y
        # Copies, which the model may view in any shape or write to, as it could before.
        sizes = [layer.out_features for layer in layers]
        outputs = torch.ops.aten.split_with_sizes_copy(y, sizes, -1) if len(layers) > 1 else (y,)
        return Projected(x.shape, layers, outputs)

    def passed_on(self, *args: Any, **kwargs: Any) -> Any:
        return only_argument(self._consumer.module, args, kwargs)


class _StandIn:
    forward = None  # Transformers' checkpointing asks the class whether it is the outermost

    def __init__(self, block: nn.Module, replaced: dict[str, Any]) -> None:
        self._block, self._replaced = block, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._block, name)


def _all_are_watched() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class Block(Converted):
    """A module with fusions among its children."""

    _fusions: tuple[Fusion, ...]

    @classmethod
    def _members_for(cls, original: Any) -> dict[str, Any]:
        plain = original.forward

        def forward(self: Block, *args: Any, **kwargs: Any) -> Any:
            replaced = {}
            for fusion in () if _all_are_watched() else self._fusions:
                if fusion.is_intact(self):
                    replaced[fusion.norm_name] = fusion.run
                    if fusion.is_whole:
                        replaced[fusion.consumer_name] = fusion.passed_on
            return plain(_StandIn(self, replaced), *args, **kwargs)

        return {"forward": functools.wraps(plain, assigned=("__doc__",))(forward)}


def fuse(block: Any, norm_name: str) -> Fusion | str:
    """Fuse a converted RMSNorm of `block` with what reads it, or say why not."""
    if "forward" in vars(block):
        return "the forward of its parent has been replaced"
    if isinstance(block._modules.get(CHILD), Fused):
        return "its parent is part of another fusion"
    handovers = dataflow.handovers(original_class(block).forward)
    handover = next((each for each in handovers if each.producer == norm_name), None)
    consumer = handover and block._modules.get(handover.consumer)
    if handover is None or consumer is None:
        return "it is not seen to feed one module alone"
    if hasattr(consumer, CHILD):
        return f"{handover.consumer} has an attribute {CHILD!r} already"
    fusion = _fusion_for(block, handover, consumer)
    if isinstance(fusion, str):
        return fusion
    if not fusion.is_intact(block):
        return f"it or {handover.consumer} has hooks, a replaced call, or only some biases"
    if not isinstance(block, Block):
        become(block, Block, {"_fusions": ()})
    block._fusions += (fusion,)
    consumer.add_module(CHILD, fusion.fused)
    return fusion


def _fusion_for(block: Any, handover: dataflow.Handover, consumer: Any) -> Fusion | str:
    linears = [name for name, child in consumer._modules.items() if isinstance(child, Linear)]
    others = (child for child in consumer.children() if not isinstance(child, Linear))
    mlp = None if any(child._modules for child in others) else as_gated_mlp(consumer, linears)
    # A gate of one feature would broadcast.
    if mlp and len({consumer._modules[name].out_features for name in (mlp.gate, mlp.up)}) == 1:
        return Fusion(block, handover, [[mlp.gate, mlp.up], [mlp.down]], mlp)
    readers = dataflow.readers_of(type(consumer).forward, handover.argument)
    if not readers:
        return f"{type(consumer).__name__} is not seen to pass it to linear layers alone"
    if missing := [name for name in readers if name not in linears]:
        return f"{handover.consumer}.{missing[0]} reads it, and is no converted linear layer"
    return Fusion(block, handover, [readers], None)
