"""Converts CUPTI's stamps to nanoseconds from the recording's origin.

They are Unix time already, unless another client has given CUPTI a clock of its own, as
torch.profiler does for good with CPU ticks. So a traced driver call is made now and then between
two readings of the host's clock, and its record ties the one clock to the other.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sampler import units
from sampler.model.findings import Finding

Stamps = NDArray[np.int64]

ANCHOR_CALL = "cuDeviceGetCount"
_TRIES = 4  # calls per anchor, of which the most tightly bracketed counts
_SLACK_NS = 1_000_000_000  # a stamp this far outside the recording is on some other clock
_STEP_NS = 1_000_000


@functools.cache
def _anchor_call() -> Callable[[object], int]:
    # PyDLL keeps the GIL, which could take milliseconds to get back.
    return ctypes.PyDLL("libcuda.so.1")[ANCHOR_CALL]


def _boot_time_ns() -> int:
    """Changes only when the system clock is set. A pause between the readings can only lower it."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(_TRIES))


class Clock:
    def __init__(self) -> None:
        self.origin_ns = time.time_ns()
        self._boot_ns = _boot_time_ns()
        self._brackets: list[tuple[int, int]] = []
        self._stamps: list[int] = []
        self.is_foreign = False

    def now(self) -> int:
        return time.time_ns() - self.origin_ns

    def anchor(self) -> None:
        """Call while tracing, on a thread that makes this call for no other purpose."""
        call, count = _anchor_call(), ctypes.byref(ctypes.c_int())
        for _ in range(_TRIES):
            before = time.time_ns()
            call(count)
            self._brackets.append((before, time.time_ns()))

    def learn(self, starts: Stamps, ends: Stamps) -> None:
        """Take the stamps of anchor calls whose records have arrived, in the order of the calls."""
        self._stamps += (starts + (ends - starts) // 2).tolist()
        stamps = np.array(self._stamps, dtype=np.int64)
        self.is_foreign = len(stamps) > 0 and not self.holds(stamps - self.origin_ns).any()

    @property
    def missing_anchors(self) -> int:
        return len(self._brackets) - len(self._stamps)

    @property
    def is_ready(self) -> bool:
        """Whether enough anchors have arrived to convert stamps."""
        return len(self._stamps) >= (2 * _TRIES if self.is_foreign else 1)

    def convert(self, stamps: Stamps) -> Stamps:
        """A stamp that cannot be converted comes out far away, where `holds` rejects it."""
        if not (self.is_foreign and self.is_ready):
            return stamps - self.origin_ns
        base = self._stamps[0]
        theirs, ours = self._anchors(base)
        offsets = (stamps - base).astype(np.float64)
        beyond = offsets - np.clip(offsets, theirs[0], theirs[-1])
        scale = (ours[-1] - ours[0]) / (theirs[-1] - theirs[0])
        converted = np.interp(offsets, theirs, ours) + beyond * scale
        return np.asarray(np.clip(np.rint(converted), -(2.0**62), 2.0**62), dtype=np.int64)

    def holds(self, times: Stamps) -> NDArray[np.bool_]:
        """Which converted times can belong to this recording."""
        return (times > -_SLACK_NS) & (times < self.now() + _SLACK_NS)

    def findings(self) -> list[Finding]:
        step = _boot_time_ns() - self._boot_ns
        if abs(step) < _STEP_NS:
            return []
        message = (
            f"The system clock was set by {units.format_duration(step)} during the recording, or "
            "the machine slept, so times around that moment are wrong. Record again."
        )
        return [Finding("clock_mismatch", message)]

    def _anchors(self, base: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        count = min(len(self._stamps), len(self._brackets)) // _TRIES * _TRIES
        before, after = (np.array(self._brackets[:count]) - self.origin_ns).T
        best = (after - before).reshape(-1, _TRIES).argmin(axis=1) + np.arange(0, count, _TRIES)
        theirs = np.array(self._stamps)[best] - base
        return theirs.astype(np.float64), (before[best] + after[best]) / 2
