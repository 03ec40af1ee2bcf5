"""sampler's own files, finished or still streaming."""

from __future__ import annotations

from pathlib import Path

from sampler.model import journal, storage
from sampler.model.data import RecordingData


def matches(head: bytes, path: Path) -> bool:
    return head.startswith((storage.MAGIC, journal.MAGIC))


def read(path: Path) -> RecordingData:
    with path.open("rb") as file:
        streamed = file.read(len(journal.MAGIC)) == journal.MAGIC
    return journal.read(path) if streamed else storage.read(path)
