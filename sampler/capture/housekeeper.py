"""The recording's one Python thread: telemetry, clock anchors and flushes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from sampler.capture.telemetry import Telemetry

_POLL_S = 0.05  # NVML's sensors change no faster than this
_FLUSH_S = 1.0


class Housekeeper(threading.Thread):
    def __init__(
        self, anchor: Callable[[], None], telemetry: Telemetry, flush: Callable[[], None]
    ) -> None:
        super().__init__(name="sampler-housekeeper", daemon=True)
        self.error: Exception | None = None
        self._anchor = anchor
        self._telemetry = telemetry
        self._flush = flush
        self._anchored = threading.Event()
        self._stopping = threading.Event()

    def begin(self) -> None:
        self.start()
        self._anchored.wait()

    def end(self) -> None:
        self._stopping.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        for step in (
            self._anchor,
            self._anchored.set,
            self._keep_house,
            self._stopping.wait,
            self._anchor,
        ):
            try:
                step()
            except Exception as error:
                self.error = error

    def _keep_house(self) -> None:
        flushed = time.monotonic()
        self._telemetry.poll()
        while not self._stopping.wait(_POLL_S):
            self._telemetry.poll()
            if time.monotonic() - flushed >= _FLUSH_S:
                flushed = time.monotonic()
                self._flush()
        self._telemetry.poll()
