"""Limits on what is read, checked before memory is set aside. docs/files.md states them."""

from __future__ import annotations

import os

from sampler.errors import FileFormatError

MIB = 1 << 20
MAX_BYTES = 128 << 30  # an hour at 100 µs with 20 metrics is 6.2 GiB
MAX_MANIFEST_BYTES = 256 * MIB
MAX_EXPANSION = 200
ANY_EXPANSION_BYTES = 128 * MIB  # up to this size, the expansion does not matter
PIECE_BYTES = 4 * MIB


def check_size(size: int, limit: int = MAX_BYTES, what: str = "it") -> None:
    if size > limit:
        raise FileFormatError(
            f"{what} is too large: {size // MIB:,} MiB, and the limit is {limit // MIB:,} MiB. "
            "Record a shorter stretch, or use a coarser interval."
        )


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise FileFormatError(
            f"it expands to over {MAX_EXPANSION} times its size, which is the limit, and may be a "
            "decompression bomb. If you trust it, store it without compression and load that."
        )
    check_size(unpacked)


def check_fits(size: int) -> None:
    """Refuse what could only end with the kernel killing this process."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise FileFormatError(
            f"it is too large for this machine: it needs {size // MIB:,} MiB of memory, and there "
            f"are {memory // MIB:,} MiB. Load it on a larger one."
        )
