"""Finds what a small module computes, by running its `forward` on symbols.

A symbol has no values, shape or device, and knows only a few operations. So a `forward` that does
anything else, or that branches on its input or on `training`, is not recognized.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .._checks import FLOATS

Formula = Any  # a name, a number, or a tuple of an operation and its operands
Dtypes = dict[tuple[torch.dtype, torch.dtype], torch.dtype]
Settings = list[tuple[torch.nn.Module, str, Any]]  # attributes that a formula depends on, as read

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_OPERATIONS = {"add", "mul", "pow", "square", "rsqrt", "mean", "silu", "relu", "gelu"}
_GATED = {("silu",): "swiglu", ("relu",): "reglu", ("gelu", ("approximate", "tanh")): "geglu"}


class _Unknown(Exception):
    """Not an AttributeError, which `hasattr` would take for an answer."""


def _refuse(*_: Any) -> Any:
    raise _Unknown


def _formula(operation: str, *operands: Formula) -> Formula:
    """In one spelling for the ways to write it."""
    if operation == "square":
        return ("pow", *operands, 2)
    if operation == "pow" and operands[1] == -0.5:
        return ("rsqrt", operands[0])
    if operation not in ("add", "mul"):
        return (operation, *operands)
    nested = (o[1:] if isinstance(o, tuple) and o[0] == operation else (o,) for o in operands)
    return (operation, *sorted(itertools.chain(*nested), key=repr))


class _Symbol:
    """A tensor; or with no dtype, a number that the module holds."""

    __bool__ = __eq__ = __ne__ = _refuse

    def __init__(self, formula: Formula, dtype: Any, exact: Collection[torch.dtype]) -> None:
        self.formula, self.dtype = formula, dtype
        self._exact = exact  # a cast to any other dtype would round on purpose

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return _apply(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., _Symbol]:
        if name in _CASTS:
            return lambda: self.to(_CASTS[name])
        if name not in _OPERATIONS:
            raise _Unknown
        return lambda *args, **kwargs: _apply(name, self, *args, **kwargs)

    def to(self, dtype: Any) -> _Symbol:
        if dtype not in self._exact:
            raise _Unknown
        return _Symbol(self.formula, dtype, self._exact)

    def type_as(self, other: _Symbol) -> _Symbol:
        return self.to(other.dtype)

    def __add__(self, other: Any) -> _Symbol:
        return _apply("add", self, other)

    def __mul__(self, other: Any) -> _Symbol:
        return _apply("mul", self, other)

    def __pow__(self, other: Any) -> _Symbol:
        return _apply("pow", self, other)

    def __iadd__(self, other: Any) -> _Symbol:
        return _apply("add", self, other, inplace=True)

    def __imul__(self, other: Any) -> _Symbol:
        return _apply("mul", self, other, inplace=True)

    __radd__, __rmul__ = __add__, __mul__


def _apply(operation: str, *args: Any, inplace: bool = False, **options: Any) -> _Symbol:
    if operation not in _OPERATIONS or not torch.is_grad_enabled():
        raise _Unknown
    args += tuple(options.pop(name) for name in ("dim", "keepdim") if name in options)
    symbols = [arg for arg in args if isinstance(arg, _Symbol)]
    if not all(isinstance(arg, _Symbol | int | float) for arg in args):
        raise _Unknown
    dtypes = {symbol.dtype for symbol in symbols} - {None}
    operands = [arg.formula if isinstance(arg, _Symbol) else float(arg) for arg in args]
    formula = _formula(operation, *operands, *sorted(options.items()))
    if inplace:
        args[0].formula = formula
        return args[0]
    return _Symbol(formula, dtypes.pop() if len(dtypes) == 1 else torch.float32, symbols[0]._exact)


class _StandIn:
    """The `self` of a `forward` that runs on symbols. `known` replaces attributes."""

    def __init__(self, module: Any, known: dict[str, Any], x: _Symbol, read: Settings) -> None:
        vars(self).update(known, _stands_for=(module, x, read))

    __setattr__ = _refuse

    def __getattr__(self, name: str) -> Any:
        module, x, read = self._stands_for
        value = getattr(module, name)
        if name == "training":
            raise _Unknown
        if isinstance(value, float):
            return _Symbol(f"self.{name}", None, x._exact)
        if isinstance(value, torch.nn.Module):
            return lambda x: _run(value, {}, x, read)
        if name in vars(module) or not inspect.ismethod(value):
            read.append((module, name, value))
        if inspect.ismethod(value):
            return value.__func__.__get__(self) if value.__self__ is module else _refuse()
        return value if callable(value) or isinstance(value, bool | str | None) else _refuse()


def _run(module: Any, known: dict[str, Any], x: _Symbol, read: Settings) -> _Symbol:
    forward = type(module).forward
    if "forward" in vars(module) or len(inspect.signature(forward).parameters) != 2:
        raise _Unknown
    result = forward(_StandIn(module, known, x, read), x)
    return result if isinstance(result, _Symbol) else _refuse()


def _traced(module: Any, known: dict[str, Any], x: _Symbol, read: Settings) -> _Symbol | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _run(module, known, x, read)
    except Exception:  # the model's own code, which may reject a symbol in any way
        return None


class RmsNorm(NamedTuple):
    eps_name: str
    zero_centered: bool
    dtypes: Dtypes  # of the output, by those of the input and the weight


def as_rms_norm(module: torch.nn.Module) -> RmsNorm | None:
    """None unless it is an RMSNorm over the last dimension, times `weight` or `1 + weight`."""
    formulas, dtypes = set(), {}
    for given in itertools.product(FLOATS, FLOATS):
        exact = (*given, torch.float32)
        x, weight = _Symbol("x", given[0], exact), _Symbol("weight", given[1], exact)
        if (y := _traced(module, {"weight": weight}, x, [])) is None:
            return None
        formulas.add(y.formula)
        dtypes[x.dtype, weight.dtype] = y.dtype
    variance = ("mean", ("pow", "x", 2.0), -1.0, 1.0)
    for name in (name for name, value in vars(module).items() if isinstance(value, float)):
        rstd = ("rsqrt", _formula("add", variance, f"self.{name}"))
        for gamma in ("weight", _formula("add", "weight", 1.0)):
            if formulas == {_formula("mul", "x", rstd, gamma)}:
                return RmsNorm(name, gamma != "weight", dtypes)
    return None


class GatedMlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, by the names of its layers."""

    gate: str
    up: str
    down: str
    activation: str
    settings: Settings


def as_gated_mlp(module: torch.nn.Module, linears: Collection[str]) -> GatedMlp | None:
    """`linears` name those of its children that are linear layers."""

    def layer(name: str) -> Callable[[_Symbol], _Symbol]:
        return lambda x: _Symbol((name, x.formula), x.dtype, ())

    read: Settings = []
    x = _Symbol("x", torch.float32, ())
    y = _traced(module, {name: layer(name) for name in linears}, x, read)
    for gate, up, down in itertools.permutations(linears, 3) if y is not None else ():
        for (function, *options), activation in _GATED.items():
            hidden = _formula("mul", (function, (gate, "x"), *options), (up, "x"))
            if y is not None and y.formula == (down, hidden):
                return GatedMlp(gate, up, down, activation, read)
    return None
