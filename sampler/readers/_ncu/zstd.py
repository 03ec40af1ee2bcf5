"""Unpacking .ncu-repz with the system's libzstd, so that its size and framing can be checked."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

from sampler.errors import FileFormatError, LibraryError

MAGIC = b"\x28\xb5\x2f\xfd"
_CHUNK_BYTES = 1 << 18


class _Buffer(ctypes.Structure):
    """ZSTD_inBuffer and ZSTD_outBuffer."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("pos", ctypes.c_size_t))


def unpacked_chunks(file: BinaryIO, path: Path) -> Iterator[bytes]:
    library = _library()
    packed, unpacked = (ctypes.create_string_buffer(_CHUNK_BYTES) for _ in range(2))
    stream = library.ZSTD_createDStream()
    try:
        wanted = 0  # 0 at the end of a frame
        while data := file.read(_CHUNK_BYTES):
            ctypes.memmove(packed, data, len(data))
            source = _Buffer(ctypes.addressof(packed), len(data), 0)
            has_more = True
            while has_more:
                target = _Buffer(ctypes.addressof(unpacked), _CHUNK_BYTES, 0)
                wanted = library.ZSTD_decompressStream(stream, target, source)
                if library.ZSTD_isError(wanted):
                    cause = library.ZSTD_getErrorName(wanted).decode()
                    raise FileFormatError(f"{path}: it is damaged (zstd: {cause}). Copy it again.")
                if target.pos:
                    yield ctypes.string_at(unpacked, target.pos)
                has_more = source.pos < source.size or (wanted > 0 and target.pos == target.size)
        if wanted:
            raise FileFormatError(
                f"{path}: it is truncated: its compressed data ends early. "
                "Copy it again, or let ncu finish writing it."
            )
    finally:
        library.ZSTD_freeDStream(stream)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libzstd.so.1")
    except OSError as error:
        raise LibraryError(
            f"A compressed report needs libzstd ({error}). Install your system's zstd package, "
            "or unpack it with `ncu --import FILE.ncu-repz --export FILE.ncu-rep`."
        ) from error
    buffer = ctypes.POINTER(_Buffer)
    library.ZSTD_createDStream.restype = ctypes.c_void_p
    library.ZSTD_freeDStream.argtypes = [ctypes.c_void_p]
    library.ZSTD_decompressStream.argtypes = [ctypes.c_void_p, buffer, buffer]
    library.ZSTD_decompressStream.restype = ctypes.c_size_t
    library.ZSTD_isError.argtypes = library.ZSTD_getErrorName.argtypes = [ctypes.c_size_t]
    library.ZSTD_getErrorName.restype = ctypes.c_char_p
    return library
