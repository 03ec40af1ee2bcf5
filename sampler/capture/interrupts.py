"""Keeps Ctrl-C from leaving a recording half started, or from losing one as it stops."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Deliver a Ctrl-C after the block. A second one is delivered at once."""
    earlier = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(earlier):
        yield
        return
    arrived = []

    def hold(*_: object) -> None:
        arrived.append(True)
        signal.signal(signal.SIGINT, earlier)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
        if arrived:
            earlier(signal.SIGINT, None)
