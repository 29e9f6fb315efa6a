"""Reads from the source of a `forward` where a value goes, on all of its branches."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

_SEES_ALL = {"super", "locals", "vars", "eval", "exec"}
# Hugging Face's, which rename keyword arguments, checkpoint a block and choose its RoPE kernel.
_HARMLESS_DECORATORS = (
    "transformers.utils.deprecation",
    "transformers.modeling_layers",
    "kernels.",
)
_STRAIGHT = (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)
_METADATA = {"shape", "size"}
_PROPERTIES = _METADATA | {"dtype", "device"}


def _parsed(definition: Any) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


@functools.lru_cache(maxsize=256)
def _definition(function: Any) -> ast.FunctionDef | None:
    """None if the source is not there, or is not all that runs."""
    try:
        while hasattr(function, "__wrapped__"):
            if not function.__globals__["__name__"].startswith(_HARMLESS_DECORATORS):
                return None
            function = function.__wrapped__
        tree = _parsed(function)
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    if not isinstance(tree, ast.FunctionDef) or [a.arg for a in tree.args.args[:1]] != ["self"]:
        return None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return None if names & _SEES_ALL else tree


def _is_name(node: Any, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _uses(name: str, *trees: ast.AST, kind: Any = ast.AST) -> list[Any]:
    nodes: Iterator[Any] = (node for tree in trees for node in ast.walk(tree))
    return [node for node in nodes if _is_name(node, name) and isinstance(node.ctx, kind)]


def _child_called(node: Any) -> str | None:
    """The `name` of `self.name(...)`."""
    return _own(node.func) if isinstance(node, ast.Call) else None


def _certain_calls(statement: ast.stmt) -> list[Any]:
    """The calls of children that run whenever the statement does."""
    nodes = list(ast.walk(statement))
    if not isinstance(statement, _STRAIGHT) or any(isinstance(n, _CONDITIONAL) for n in nodes):
        return []
    return [node for node in nodes if _child_called(node)]


def _own(node: Any) -> str | None:
    """The `name` of `self.name`, where that is read."""
    is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
    return node.attr if is_read and _is_name(node.value, "self") else None


@functools.lru_cache(maxsize=256)
def bypassed(kind: Any) -> frozenset[str | None]:
    """The children whose `weight` a class's `forward` takes, and that none of its methods calls."""
    bases = (base for base in kind.__mro__ if base is not nn.Module)
    methods = (f for base in bases for f in vars(base).values() if inspect.isfunction(f))
    try:
        nodes = [n for n in ast.walk(_parsed(kind.forward)) if isinstance(n, ast.Attribute)]
        inspected = [node.value for node in nodes if node.attr in _PROPERTIES]
        taken = {_own(n.value) for n in nodes if n.attr == "weight" and n not in inspected}
        everything = [n for method in methods for n in ast.walk(_parsed(method))] if taken else []
    except (AttributeError, OSError, SyntaxError, TypeError):
        return frozenset()
    opened = {n.value for n in everything if isinstance(n, ast.Attribute) and n.attr != "forward"}
    return frozenset(taken - {_own(node) for node in everything if node not in opened})


class Handover(NamedTuple):
    """One child's result is an argument of another child, and goes nowhere else."""

    producer: str
    consumer: str
    argument: int | str  # its position or its keyword


def handovers(forward: Any) -> list[Handover]:
    """Empty unless `forward` only reads attributes of `self`, so that a stand-in will do."""
    tree = _definition(forward)
    if tree is None:
        return []
    read = list(filter(None, map(_own, ast.walk(tree))))
    if len(read) != len(_uses("self", tree)) or "forward" in read:
        return []
    found = []
    for index, statement in enumerate(tree.body):
        for call in _certain_calls(statement):
            for argument, value in [
                *enumerate(call.args),
                *((k.arg, k.value) for k in call.keywords),
            ]:
                producer = _child_called(_origin(value, tree.body, index))
                if producer and argument is not None and read.count(producer) == 1:
                    found.append(Handover(producer, call.func.attr, argument))
    return [handover for handover in found if read.count(handover.consumer) == 1]


def _origin(value: Any, body: list[ast.stmt], index: int) -> Any:
    """What the statement before assigned to the variable `value`, if this is its only use."""
    previous = body[index - 1]
    if not (index and isinstance(value, ast.Name) and isinstance(previous, ast.Assign)):
        return value
    name, statement = value.id, body[index]
    assigned = len(previous.targets) == 1 and _is_name(previous.targets[0], name)
    ends = _uses(name, statement, kind=ast.Store) or not _uses(name, *body[index + 1 :])
    alone = _uses(name, statement, kind=ast.Load) == [value]
    return previous.value if assigned and ends and alone else value


def readers_of(forward: Any, argument: int | str) -> list[str]:
    """The children that are called on an argument. Empty if more than its shape is read besides."""
    tree = _definition(forward)
    names = [a.arg for a in tree.args.args[1:]] if tree else []
    name = dict(enumerate(names)).get(argument) if isinstance(argument, int) else argument
    if tree is None or name is None or name not in names:
        return []
    readers = []
    for statement in tree.body:
        calls = [c for c in _certain_calls(statement) if len(c.args) == 1 and not c.keywords]
        calls = [call for call in calls if _is_name(call.args[0], name)]
        attributes = [node for node in ast.walk(statement) if isinstance(node, ast.Attribute)]
        shapes = [a for a in attributes if _is_name(a.value, name) and a.attr in _METADATA]
        rebound = _uses(name, statement, kind=ast.Store) if isinstance(statement, _STRAIGHT) else []
        if len(_uses(name, statement)) != len(calls) + len(shapes) + len(rebound):
            return []
        readers += sorted(calls, key=lambda call: (call.lineno, call.col_offset))
        if rebound:
            break
    children = [call.func.attr for call in readers]
    return children if len(set(children)) == len(children) else []
