"""A progress bar that needs no thread, which would disturb the launches being timed."""

from __future__ import annotations

import shutil
import sys

from sampler.render.terminal import printable

_WIDTH = 20


class Progress:
    """On standard error. Unless told, it shows only in a terminal or a notebook."""

    def __init__(self, total: int, wanted: bool | None) -> None:
        if wanted is None:
            is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
            wanted = total > 1 and is_watched
        self._total, self._is_shown, self._length = total, wanted, 0

    def show(self, done: int, name: str) -> None:
        bar = ("#" * (_WIDTH * done // self._total)).ljust(_WIDTH, ".")
        line = f"[{bar}] {done}/{self._total} {printable(name)}"
        self._write(line[: shutil.get_terminal_size().columns - 1])

    def close(self) -> None:
        self._write("")

    def _write(self, line: str) -> None:
        if self._is_shown:
            print(f"\r{line.ljust(self._length)}\r", end="", file=sys.stderr, flush=True)
            self._length = len(line)
