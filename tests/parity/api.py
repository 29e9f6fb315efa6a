"""NVIDIA's public names, and those that Megatron and other clients touch, with their signatures.

In `data/api.json`, `a.b:C.d` is the attribute d of what `from a.b import C` gives. Parameters are
written as in Python, without `self`. A default of `@Owner.name` is a constant, and `?` is computed.
A plain run of some client uses the names marked `needed`.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import json
import re
from inspect import Parameter

from . import DATA

NAMES = json.loads((DATA / "api.json").read_text())

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_KINDS = {
    "module": inspect.ismodule,
    **dict.fromkeys(("class", "enum"), inspect.isclass),
    **dict.fromkeys(("dataclass", "flax"), dataclasses.is_dataclass),
    **dict.fromkeys(("function", "native"), callable),
}


def find(name):
    module, _, rest = name.partition(":")
    return functools.reduce(getattr, filter(None, rest.split(".")), importlib.import_module(module))


def _parsed(recorded):
    """Defaults stay text."""
    kind = Parameter.POSITIONAL_ONLY if "/" in recorded else Parameter.POSITIONAL_OR_KEYWORD
    for item in recorded:
        name, _, default = item.lstrip("*").partition("=")
        if item == "/":
            kind = Parameter.POSITIONAL_OR_KEYWORD
        elif item.startswith("*"):
            kind = Parameter.KEYWORD_ONLY
            yield from [Parameter(name, _VARIADIC[item.startswith("**")])] if name else ()
        else:
            yield Parameter(name, kind, default=default or Parameter.empty)


def _is_default(recorded, actual):
    if recorded is Parameter.empty or actual is Parameter.empty:
        return recorded is actual
    if recorded[0] in "?@":  # only an enum member or a dtype can be told by its name
        named = re.match(r"@(Format|DType|torch|jnp|\w+Type|\w+Strategy)\.(\w+)", recorded)
        label = getattr(actual, "name", None) or getattr(actual, "__name__", None) or str(actual)
        return not named or label.rpartition(".")[2] == named[2]
    expected = ast.literal_eval(recorded)
    alike = type(expected) is type(actual) or {type(expected), type(actual)} == {int, float}
    return alike and expected == actual


def _signature_faults(recorded, actual):
    """More parameters are allowed where no existing call can notice them."""
    wanted, ours = {p.name: p for p in _parsed(recorded)}, {p.name: p for p in actual}
    for name, want in wanted.items():
        if want.kind in _VARIADIC:
            agrees = any(p.kind == want.kind for p in actual)
        else:
            have = ours.get(name)
            agrees = have and have.kind == want.kind and _is_default(want.default, have.default)
        yield from () if agrees else [f"{name} differs"]
    for p in actual:
        if p.name not in wanted and p.kind not in _VARIADIC and p.default is Parameter.empty:
            yield f"{p.name} is required"
    order = [name for name, p in wanted.items() if p.kind in _POSITIONAL]
    if [p.name for p in actual if p.kind in _POSITIONAL][: len(order)] != order:
        yield "the order differs"


def _parameters(owner, method):
    function = getattr(owner, method)
    found = list(inspect.signature(function).parameters.values())
    static = isinstance(inspect.getattr_static(owner, method), staticmethod) and method != "__new__"
    return found if static or inspect.ismethod(function) else found[1:]


def faults(found, entry):
    """How an object differs from its record."""
    for key, recorded in entry.items():
        if key == "kind" and recorded in _KINDS and not _KINDS[recorded](found):
            yield f"it is no {recorded}"
        elif key == "value" and not _is_default(recorded, found):
            yield f"it is not {recorded}"
        elif key == "members":
            yield from (f"it lacks {name}" for name in recorded if not hasattr(found, name))
        elif key in ("params", "fields"):
            yield from _signature_faults(recorded, [*inspect.signature(found).parameters.values()])
        elif isinstance(recorded, list):
            yield from (f"{key}: {f}" for f in _signature_faults(recorded, _parameters(found, key)))
