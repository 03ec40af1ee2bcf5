"""Unpacking a file that was compressed as a whole, within the limits."""

from __future__ import annotations

import bz2
import gzip
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sampler.model import storage_limits as limits
from sampler.model.storage_manifest import blaming

_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_OPENERS))


def unpack(head: bytes, path: Path, target: Path) -> None:
    opener = next(opener for magic, opener in _OPENERS.items() if head.startswith(magic))
    with path.open("rb") as packed, opener(packed) as source, target.open("wb") as unpacked:
        while True:
            with blaming(path):  # but not for a failure to write
                piece = source.read(limits.PIECE_BYTES)
                # Against what has been read so far, so that a large bomb is refused as quickly.
                limits.check_expansion(unpacked.tell() + len(piece), packed.tell())
            if not piece:
                return
            unpacked.write(piece)
