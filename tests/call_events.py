"""Sees each call that a piece of code makes."""

import gc
import sys


def profile(function, on_event):
    """Call `function` under `sys.setprofile`, without the collector, whose callbacks are calls."""
    outer, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()
    sys.setprofile(on_event)
    try:
        function()
    finally:
        sys.setprofile(outer)
        if was_collecting:
            gc.enable()
