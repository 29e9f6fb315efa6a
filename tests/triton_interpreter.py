"""Triton's interpreter, which importing this relieves of two chores that have no effect."""

import dataclasses
import functools
import importlib.util

from triton.runtime import interpreter

from transformer_engine.common._environment import environment


@functools.cache
def interpreted(name):
    """A second copy of a module of kernels, so that other tests can still compile the first."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    with environment(TRITON_INTERPRET="1"):
        spec.loader.exec_module(module)
    return module


def _patch_the_language_once(function):
    """Each call inside a kernel patches it, where once for each launch and module is enough."""
    run, call, patched = function.run, function.__call__, set()

    def launch(self, *args, **named):
        patched.clear()
        return run(self, *args, **named)

    def call_inside(self, *args, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **named)
        patched.add(self.fn.__module__)
        return call(self, *args, **named)

    function.run, function.__call__ = launch, call_inside


def _drop_unread_overflow_checks(builder):
    """It works out whether each integer operation overflows, but only looks when debugging."""
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


_patch_the_language_once(interpreter.InterpretedFunction)
_drop_unread_overflow_checks(interpreter.interpreter_builder)
