"""Waiting for something in a guest that gives no notice."""

import time
from collections.abc import Callable


def happens(holds: Callable[[], object], patience_s: float, pause_s: float) -> bool:
    """Returns as soon as it holds, or false once the patience has run out."""
    deadline = time.monotonic() + patience_s
    while not holds():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause_s)
    return True
