"""One reader per format. Each public module here is one, with `matches` and `read`."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from sampler.model.data import RecordingData

HEAD_BYTES = 1 << 16


class Reader(Protocol):
    def matches(self, head: bytes, path: Path) -> bool:
        """Whether the contents, which start with `head`, are of this format. Not by the name."""

    def read(self, path: Path) -> RecordingData:
        """Read it all: the file may be gone afterwards. Bad contents are a `FileFormatError`."""


def find_reader(head: bytes, path: Path) -> Reader | None:
    return next((reader for reader in _readers() if reader.matches(head, path)), None)


def _readers() -> Iterator[Reader]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    # Our own format first, so that loading it imports no other reader.
    for name in sorted(names, key=lambda name: (name != "own", name)):
        if not name.startswith("_"):
            yield cast(Reader, import_module(f"{__name__}.{name}"))
