"""Waiting for the GPU, and CUDA events, without breaking a graph capture."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

from sampler.capture import driver
from sampler.capture.driver import DriverError, call

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


def framework_streams() -> list[int]:
    """The current streams of PyTorch and CuPy, if they are in use and off the default stream."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream().cuda_stream)
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream().ptr)
    return [stream for stream in streams if stream]


def is_capturing() -> bool:
    """The driver answers only for a given stream, so this asks about every one that we know."""
    if driver.current_context() is None:
        return False
    try:
        streams = (_LEGACY_STREAM, _PER_THREAD_STREAM, *framework_streams())
        return any(call("cuStreamIsCapturing", stream) != 0 for stream in streams)
    except DriverError as error:
        # The legacy stream answers so while any blocking stream is capturing.
        if error.code_name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
            return True
        raise


def wait_for_gpu() -> None:
    """Wait for the work in this thread's context, and in every primary context that exists."""
    if is_capturing():
        return
    if driver.current_context() is not None:
        call("cuCtxSynchronize")
    for ordinal in filter(driver.has_context, range(driver.device_count())):
        with driver.primary_context(ordinal):
            call("cuCtxSynchronize")


class EventTimer:
    """Times on the GPU from CUDA events, for machines where kernel records do not arrive."""

    def __init__(self) -> None:
        self.device = driver.current_device()
        self._context = int(call("cuCtxGetCurrent"))
        self._events: list[Any] = []
        # An event on an idle GPU completes at once, which ties event times to the host's clock.
        brackets = []
        for _ in range(3):
            before = time.time_ns()
            event = self._record()
            call("cuEventSynchronize", event)
            brackets.append((time.time_ns() - before, before, event))
        width, before, self._base = min(brackets, key=lambda bracket: bracket[0])
        self._base_ns = before + width // 2

    def mark(self) -> Any | None:
        """An event behind the work launched so far, or None where there can be none."""
        try:
            if int(call("cuCtxGetCurrent")) == self._context and not is_capturing():
                return self._record()
        except DriverError:
            pass  # the region then has no GPU time, and the program meets the error itself
        return None

    def time_ns(self, event: Any | None) -> int | None:
        """The Unix time at which the GPU reached `event`, if it has."""
        if event is None:
            return None
        try:
            milliseconds = call("cuEventElapsedTime", self._base, event)
        except DriverError:
            return None
        return self._base_ns + round(float(milliseconds) * 1e6)

    def close(self) -> None:
        while self._events:
            with contextlib.suppress(DriverError):  # its context may be gone
                call("cuEventDestroy", self._events.pop())

    def _record(self) -> Any:
        event = call("cuEventCreate", 0)
        self._events.append(event)
        call("cuEventRecord", event, next(iter(framework_streams()), 0))
        return event
