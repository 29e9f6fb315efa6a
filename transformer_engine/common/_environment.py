"""Changing the environment of a process that has threads."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set variables for a while, and write to no other.

    `mock.patch.dict` ends by emptying and refilling the C environment. That frees it under any
    thread that is in `getenv`, as XLA's are when a program first runs, and crashes the process.
    """
    before = {name: os.getenv(name) for name in variables}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
