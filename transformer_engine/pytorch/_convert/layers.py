"""What linear layers and norms become, and which modules are such layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import module as te
from .._backend import ops_for
from .._backend.device import compute_dtype
from .._checks import FLOATS, check_tensor
from .._core.dense import Dense
from .._core.function import Call, apply_eagerly
from .._core.norm import Norm
from .._core.plan import Mode, chain_of
from ..module._base import GemmModule, StatelessModule, prepared_input
from ..module._parameters import checked_eps
from ..tensor._model_init import quantized_model_init
from .classes import Converted, become, only_argument
from .formulas import Dtypes, RmsNorm, as_rms_norm

_CONV1D = ("transformers.pytorch_utils", "Conv1D.forward")


class OriginalKeys(StatelessModule):
    """Has `_extra_state` in its state dict only if asked to, and loads one either way."""

    _saves_extra_state = False

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._saves_extra_state:
            del destination[f"{prefix}_extra_state"]


class Layer(Converted, OriginalKeys):
    """Takes only its `forward` from this library, and starts and prints as it did."""

    @classmethod
    def _members_for(cls, original: Any) -> dict[str, Any]:
        def reset_parameters(self: Any) -> None:
            original.reset_parameters(self)

        # Callers ask whether there is such a method, and ours would not suit the layer.
        reset = reset_parameters if hasattr(original, "reset_parameters") else property()
        return {"reset_parameters": reset, "extra_repr": original.extra_repr}


class Projected:
    """Stands for a norm's output. It has what the linear layers that read that would return."""

    def __init__(self, shape: torch.Size, layers: Any, outputs: Any) -> None:
        self.shape, self._layers, self._outputs = shape, layers, outputs

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def output_of(self, layer: nn.Module) -> Tensor:
        return next(y for known, y in zip(self._layers, self._outputs) if known is layer)


class Linear(Layer, te.Linear):
    _CHAIN_ATTRIBUTES = te.Linear._CHAIN_ATTRIBUTES | {"in_features", "out_features"}

    def forward(self, input: Any, is_first_microbatch: bool | None = None) -> Tensor:  # type: ignore[override]
        if type(input) is not Tensor:
            if type(input) is Projected:
                return input.output_of(self)
            if hasattr(input, "device_mesh"):
                raise TypeError(
                    f"{self.name} got a DTensor, but a converted layer cannot be split by "
                    "parallelize_module. Split the model first, and convert leaves it alone."
                )
        tensors = (prepared_input("input", input), self.weight, self.bias)
        return self._run(self._chain, tensors, is_first_microbatch)


class TransposedLinear(Layer, GemmModule):
    """GPT-2's `Conv1D`, whose weight is [in_features, out_features]."""

    weight: Tensor
    bias: Tensor
    fuse_wgrad_accumulation = False

    def __repr__(self) -> str:
        return f"te.{self._original.__repr__(self)}"

    def forward(self, x: Tensor) -> Tensor:
        return self._run(self._chain, (prepared_input("x", x), self.weight.T, self.bias), None)


class _Norm(Layer):
    """Its output has the dtype that the original's has, which is often that of a residual."""

    _CENTERED: Any
    _chain: Any
    weight: Tensor
    normalized_shape: tuple[int, ...]
    zero_centered_gamma: bool
    _eps_name: str
    _dtypes: Dtypes | None  # None for those of torch.nn

    def _build_chains(self) -> None:
        eps = getattr(self, self._eps_name)
        eps = checked_eps(torch.finfo(torch.float32).eps if eps is None else eps)
        norm = Norm("", self._CENTERED, eps, bool(self.zero_centered_gamma))
        self._chain = chain_of(math.prod(self.normalized_shape), norm)

    def _output_dtype(self, x: Tensor) -> torch.dtype:
        check_tensor("input", x)
        check_tensor("weight", self.weight)
        if self._dtypes is not None:
            return self._dtypes[x.dtype, self.weight.dtype]
        return torch.float32 if x.is_cuda and compute_dtype(x)[1] else x.dtype

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x = prepared_input("input", only_argument(self, args, kwargs))
        result, weight = self._output_dtype(x), self.weight
        dtypes = (result if x.dtype == weight.dtype == result else torch.float32, True)
        tensors = (x, weight, self.bias if self._CENTERED else None)
        if torch.compiler.is_compiling():
            from ..module._compiled import apply_chain

            y = apply_chain(self._chain.key, None, False, dtypes, tensors)
        else:
            plan = self._chain.plan(Mode(None, False, False, *dtypes), tensors)
            y = apply_eagerly(Call(plan, ops_for(x)), *tensors)
        return y if y.dtype == result else y.to(result)


class LayerNorm(_Norm, te.LayerNorm):
    pass


class RMSNorm(_Norm, te.RMSNorm):
    pass


def _make_linear(module: Any, name: str) -> None:
    features, width = module.weight.shape
    with quantized_model_init(False):
        like = te.Linear(width, features, bias=module.bias is not None, device="meta", name=name)
    become(module, Linear, vars(like))


def _make_transposed(module: Any, name: str) -> None:
    (width, features), like = module.weight.shape, GemmModule()
    like._chain, like._scaler.shapes = chain_of(width, Dense("", features)), ((features, width),)
    become(module, TransposedLinear, {**vars(like), "name": name})


def _make_norm(mixin: type[_Norm], formula: RmsNorm | None, module: Any, name: str) -> None:
    eps_name, zero_centered, dtypes = formula or ("eps", False, None)
    shape = tuple(module.weight.shape)
    become(module, mixin, {"_eps_name": eps_name, "_dtypes": dtypes, "sequence_parallel": None})
    vars(module).update(normalized_shape=shape, zero_centered_gamma=zero_centered)
    module._CHAIN_ATTRIBUTES = frozenset((eps_name, "zero_centered_gamma"))
    module._build_chains()


Maker = Callable[[Any, str], None]  # of a module and its name

_MAKERS: dict[Any, Maker] = {
    nn.Linear: _make_linear,
    nn.LayerNorm: functools.partial(_make_norm, LayerNorm, None),
    nn.RMSNorm: functools.partial(_make_norm, RMSNorm, None),
}


def maker_for(module: nn.Module) -> Maker | str | None:
    """What converts a module; or why nothing does; or None if it only holds or routes others."""
    maker = _maker_for_class(module)
    return (_why_not(module) or maker) if callable(maker) else maker


def _maker_for_class(module: nn.Module) -> Maker | str | None:
    kind, own = type(module), dict(module.named_parameters(recurse=False))
    if isinstance(module, StatelessModule):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript" if own else None
    for base, maker in _MAKERS.items():
        if isinstance(module, base):
            same = kind.forward is base.forward and kind.__call__ is base.__call__
            return maker if same else f"{kind.__name__} has a forward of its own"
    if tuple(getattr(kind.forward, f"__{n}__", "") for n in ("module", "qualname")) == _CONV1D:
        return _make_transposed
    if list(own) == ["weight"] and own["weight"].ndim == 1 and not module._modules:
        if len(own["weight"]) > 1 and (formula := as_rms_norm(module)):  # one would broadcast
            return functools.partial(_make_norm, RMSNorm, formula)
        return f"the forward of {kind.__name__} is not that of a plain RMSNorm"
    return f"{kind.__name__} has no counterpart here" if own else None


def _why_not(module: Any) -> str:
    if "forward" in vars(module):
        return "its forward has been replaced, as by a device map"
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        return "it has an extra state of its own"
    weight = module._parameters.get("weight")
    if weight is None:
        return "it has no weight" if module.weight is None else "its weight is parametrized"
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter:
            return f"it holds a {type(parameter).__name__}: convert before sharding or quantizing"
        if parameter.dtype not in FLOATS:
            return f"its dtype is {parameter.dtype}, not float32, float16 or bfloat16"
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) and weight.ndim > 1:
        return "it normalizes more than the last dimension"
    return "" if weight.numel() else "its weight is empty"
