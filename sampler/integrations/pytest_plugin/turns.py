"""xdist workers take turns: a measurement has its GPU to itself, and other tests wait for it.

Each GPU is a byte of one file, held with POSIX locks, which end with their process.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

_SLOTS = 1 << 32
_EVERY_GPU = (0, _SLOTS)


class Turns:
    def __init__(self, path: Path | None) -> None:
        """Without a path there is no one to wait for."""
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else None
        # Asking which GPU this is would start CUDA before the project's fixtures have chosen one.
        self._bytes = _EVERY_GPU
        self._mode: int | None = None

    @classmethod
    def of(cls, config: pytest.Config) -> Turns:
        worker = getattr(config, "workerinput", None)
        if worker is None:
            return cls(None)
        base = getattr(config.option, "basetemp", None)  # a folder within the controller's
        folder = Path(base).parent if base else Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return cls(folder / f"gpu-turns-{worker['testrunuid']}.lock")

    def beside_others(self) -> contextlib.AbstractContextManager[None]:
        return self._holding(fcntl.LOCK_SH)

    def alone(self, uuids: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        self._bytes = (zlib.crc32(uuids[0].encode()), 1) if len(uuids) == 1 else _EVERY_GPU
        return self._holding(fcntl.LOCK_EX)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    @contextlib.contextmanager
    def _holding(self, mode: int) -> Iterator[None]:
        before = self._mode
        try:
            self._change_to(mode)
            yield
        finally:
            self._change_to(before)

    def _change_to(self, mode: int | None) -> None:
        if self._file is None or mode == self._mode:
            return
        fcntl.lockf(self._file, fcntl.LOCK_UN)  # first, so that no two workers wait on each other
        self._mode = None
        if mode is not None:
            start, length = self._bytes
            # All pass a turnstile, or a stream of shared locks would keep a measurement waiting.
            fcntl.lockf(self._file, fcntl.LOCK_EX, length, _SLOTS + start)
            fcntl.lockf(self._file, mode, length, start)
            fcntl.lockf(self._file, fcntl.LOCK_UN, length, _SLOTS + start)
            self._mode = mode
