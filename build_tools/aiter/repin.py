"""Make the build accept the AITER at NVTE_AITER_PATH, by writing its hash into pins.json.

Usage: python -m build_tools.aiter.repin. Only `make doubles test-hip` then shows that it works.
"""

from __future__ import annotations

import sys

from ..libraries import Unusable, locate_aiter
from ..tables import PINS, ROOT


def main() -> None:
    try:
        aiter = locate_aiter()
        found, pinned = aiter.interface(), PINS["aiter"]["interface"]
    except (Unusable, FileNotFoundError) as problem:
        sys.exit(f"This AITER is laid out otherwise than the build expects: {problem}")
    pins = ROOT / "3rdparty/pins.json"
    pins.write_text(pins.read_text().replace(pinned, found))
    print(f"AITER {aiter.version}, with {'the pinned' if found == pinned else 'another'} interface")


if __name__ == "__main__":
    main()
