"""The scalers that are alive, numbered in the order in which their modules were built."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_serials = itertools.count()
_by_serial: weakref.WeakValueDictionary[int | None, Any] = weakref.WeakValueDictionary()
_latest = -1


def add(scaler: Any) -> int:
    global _latest
    serial = _latest = next(_serials)
    _by_serial[serial] = scaler
    return serial


def find(serial: int | None) -> Any:
    return _by_serial.get(serial)


def count() -> int:
    """How many there have ever been."""
    return _latest + 1
